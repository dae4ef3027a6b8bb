"""Max pooling on a GPU over windows that a table lists, as fractional and adaptive pooling have.

Nothing about such windows is known when a kernel is compiled, so `unpool` would test many for each element.
Here a block of threads keeps a *band* of a plane in shared memory instead: some rows along its outermost
axis. A thread takes windows from several rows, and packs their winners into one word.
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
_MAX_TAPS, _MAX_COLOURS, _MAX_TURNS = 32, 9, 12  # for the length of the code, and for its registers
# A band's elements. Its room is a multiple of the least, so that inputs of many sizes share a kernel.
_MIN_ROOM, _MAX_ROOM = 1024, 10 * 1024
_PER_THREAD = 24  # elements at most, for enough threads to hide the wait for memory


class _Cut(NamedTuple):
    """How a plane is cut into `bands`, each of `turns * depth` rows of `lines` windows."""

    bands: int
    turns: int
    depth: int
    lines: int
    room: int


def can_take(layout: Layout, dtype: DType) -> bool:
    """Return whether these kernels make the maxima of such an input, if it is on a GPU."""
    return dtype.itemsize <= 4 and _cut(layout) is not None


def are_packed(winners: Array, layout: Layout) -> bool:
    """Return whether these winners came from `plan_pool`. Any others of so few taps are bytes."""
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
    """Return a winner for each window."""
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
    return max(1, (layout.taps - 1).bit_length())


@functools.lru_cache(maxsize=512)
def _cut(layout: Layout) -> _Cut | None:
    """Return the cut, or None if a plane is not worth a block, or its rows are too long for one."""
    outer, width, lines = layout.axes[0], math.prod(layout.input[1:]), math.prod(layout.output[1:])
    is_small = outer.input * width < _MIN_ROOM * 3 // 4 or lines < WARP // 2
    if is_small or layout.taps > _MAX_TAPS or layout.reach(1) > _MAX_COLOURS:
        return None
    # n rows of windows span at most n * stride + slack rows of the input.
    height, slack, reach = min(_MAX_ROOM // width, outer.input), outer.steps + 1, outer.reach(1)
    rows = outer.output if height == outer.input else min(int((height - slack) / outer.stride), outer.output)
    # The depth is a multiple of the reach, so that a job's windows have one colour.
    max_turns, max_depth = min(_WORD_BITS // _bits(layout), _MAX_TURNS), _MAX_BLOCK // lines // reach * reach
    wanted = max(rows / max_turns, height * width / (_PER_THREAD * lines))
    depth = min(math.ceil(wanted / reach) * reach, max_depth)
    if depth < 1 or rows < max(depth, 2):
        return None
    turns = -(-rows // depth) if rows == outer.output else rows // depth
    bands = -(-outer.output // (min(turns, max_turns) * depth))
    turns = -(-outer.output // (bands * depth))  # as few as will do
    height = min(height, int(turns * depth * outer.stride) + slack)
    return _Cut(bands, turns, depth, lines, -(-height * width // _MIN_ROOM) * _MIN_ROOM)


_SOURCE = Path(__file__).with_suffix(".cu")
_POOL = Kernel(_SOURCE, "pool_band").function
_UNPOOL = Kernel(_SOURCE, "unpool_band").function
_UNPACK = Kernel(_SOURCE, "unpack")
