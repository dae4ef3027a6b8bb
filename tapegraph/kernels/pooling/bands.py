"""Max pooling on a GPU over windows that a table lists, as fractional and adaptive pooling have.

Where such windows start is not known at compile time, so pool.cu's `unpool` would test many of them for each
input element. Here a block of threads keeps a *band* of a plane in shared memory instead: some rows along its
outermost axis. The block takes `depth` rows of windows at a time, one window to a thread, and does so `turns`
times. Each thread packs the winners of its windows into one 32-bit word.

With a depth of 2, 3 turns and 4 windows in a row, these threads take the windows of a band:

    turn 0    0 1 2 3
              4 5 6 7
    turn 1    0 1 2 3
              4 5 6 7
    turn 2    0 1 2 3
              4 5 6 7
"""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tapegraph.backend import driver
from tapegraph.backend.binding import Struct
from tapegraph.backend.common import DIVIDER, WARP, divider, pack_width, threads_for
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.launcher import Kernel
from tapegraph.backend.plans import Operands
from tapegraph.kernels import ordering
from tapegraph.kernels.pooling.window import Layout

_BANDS = np.dtype([("count", DIVIDER), ("lines", DIVIDER)])
_MAX_BLOCK, _WORD_BITS = 768, 32  # as in bands.cu
_MAX_TAPS, _MAX_COLOURS, _MAX_TURNS = 32, 9, 12  # loops over these are unrolled, which costs registers
_MIN_PLANE = 768  # elements
# Only these depths and rooms are used, so that inputs of many sizes share a kernel. A room is a band's shared
# memory, in elements. With the largest, `unpool_band` only just fits in 48 KiB.
_DEPTHS, _ROOMS = (1, 2, 3, 4, 6, 12, 24, 48), (2 * 1024, 5 * 1024, 10 * 1024)
_MAX_PER_THREAD = 24  # input elements, so that a block has enough threads to hide the wait for memory


class _Cut(NamedTuple):
    """How a plane is cut into `bands`, each of `turns * depth` rows of `lines` windows.

    `room` is enough elements for the input that any one band covers.
    """

    bands: int
    turns: int
    depth: int
    lines: int
    room: int


def can_take(layout: Layout, dtype: DType) -> bool:
    """Return whether max pooling on a GPU goes through bands for these windows and this dtype."""
    return dtype.itemsize <= 4 and _cut(layout) is not None


def are_packed(winners: Array, layout: Layout) -> bool:
    """Return whether these winners came from `plan_pool`. For windows this small, pool.cu makes bytes."""
    return bool(winners.itemsize > 1 and layout.taps <= _MAX_TAPS)


def plan_pool(layout: Layout, operands: Operands) -> driver.Launch:
    """Plan (x, table, ...) -> (y, packed winners). The winners have as many axes as y."""
    cut, planes = _cut(layout), operands[0].shape[: -len(layout.axes)]
    assert cut is not None
    words = (*planes, *[1] * (len(layout.axes) - 2), cut.bands, cut.depth * cut.lines)
    width = ordering.width_for(math.prod(layout.input[1:]), operands[0])
    return _plan(_POOL, operands[:2], layout, [(*planes, *layout.output), words], width)


def plan_unpool(layout: Layout, operands: Operands) -> driver.Launch:
    """Plan (y, packed winners, table, ...) -> (x,)."""
    shape = (*operands[0].shape[: -len(layout.axes)], *layout.input)
    return _plan(_UNPOOL, operands[:3], layout, [shape], pack_width(4, math.prod(layout.input[1:])))


def unpack(words: Array, layout: Layout) -> Array:
    """Return packed winners as one byte for each window, which is how pool.cu stores them."""
    cut, shape = _cut(layout), (*words.shape[: -len(layout.axes)], *layout.output)
    assert cut is not None
    return _UNPACK(
        words, math.prod(layout.output), cut.bands, words.shape[-1], cut.turns, _bits(layout), shape=shape
    )


def _plan(
    kernel: driver.Function, arrays: Operands, layout: Layout, shapes: list[Shape], width: int
) -> driver.Launch:
    cut, planes = _cut(layout), math.prod(shapes[0][: -len(layout.axes)])
    assert cut is not None
    block = threads_for(cut.depth * cut.lines)
    template = {"Turns": cut.turns, "Depth": cut.depth, "IsWhole": cut.bands == 1, "Room": cut.room}
    return kernel.plan(
        arrays,
        (*arrays, layout, Struct(_BANDS, divider(cut.bands), divider(cut.lines))),
        shape=shapes,
        size=planes * cut.bands * block,
        block=block,
        template={"G": layout.c_type(), "Width": width, **template},
    )


def _bits(layout: Layout) -> int:
    """Return how many bits a packed winner takes, as `bits_for` does in bands.cu."""
    return max(1, (layout.taps - 1).bit_length())


@functools.lru_cache(maxsize=512)
def _cut(layout: Layout) -> _Cut | None:
    """Return the cut, or None if a plane is not worth a block, or its rows are too long for one."""
    outer, width, lines = layout.axes[0], math.prod(layout.input[1:]), math.prod(layout.output[1:])
    is_small = outer.input * width < _MIN_PLANE or lines < WARP // 2 or outer.output < 2
    if is_small or layout.taps > _MAX_TAPS or layout.reach(1) > _MAX_COLOURS:
        return None
    # n rows of windows span at most n * stride + steps + 1 rows of the input.
    room = next((n for n in _ROOMS if n >= outer.input * width), _ROOMS[-1])
    height = min(room // width, outer.input)
    rows = outer.output if height == outer.input else int((height - outer.steps - 1) / outer.stride)
    # Windows that lie `reach` rows apart never overlap. The depth is a multiple of that, so that a thread's
    # windows have one colour: see `unpool_band`.
    depths = [n for n in _DEPTHS if n % outer.reach(1) == 0 and n <= min(rows, _MAX_BLOCK // lines)]
    if not depths or rows < 2:
        return None
    max_turns = min(_WORD_BITS // _bits(layout), _MAX_TURNS)
    wanted_depth = max(rows / max_turns, height * width / (_MAX_PER_THREAD * lines))
    depth = next((n for n in depths if n >= wanted_depth), depths[-1])
    if height == outer.input:  # spare turns do no harm
        turns = min(-(-rows // (4 * depth)) * 4, max_turns)
    else:
        turns = min(rows // depth, max_turns)
        turns -= turns % 2 if turns > 4 else 0
    return _Cut(-(-outer.output // (turns * depth)), turns, depth, lines, room)


_SOURCE = Path(__file__).with_suffix(".cu")
_POOL = Kernel(_SOURCE, "pool_band").function
_UNPOOL = Kernel(_SOURCE, "unpool_band").function
_UNPACK = Kernel(_SOURCE, "unpack")
