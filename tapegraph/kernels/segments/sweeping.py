"""Maxima and minima on a GPU over large segments of many channels, without sorting the pixels.

Reading a segment at a time fetches memory in small pieces. But unlike a sum, a maximum is the same in any
order. So here each warp reads whole cache lines, whatever their segments, and offers its best in each segment
to a table by an atomic maximum. An entry of that table is a 64-bit *key*, which holds the value and its pixel
and orders them as max pooling does. A warp goes down the image, not across it, so it mostly meets the same
few segments again and needs few atomics. A second kernel turns the keys into values and winners.
"""

import functools
from pathlib import Path

import numpy as np

from tapegraph.backend import driver, launcher
from tapegraph.backend.binding import Struct
from tapegraph.backend.common import DIVIDER, WARP, divider, narrowest_signed, power_of_two
from tapegraph.backend.devices import Array, xp_of
from tapegraph.backend.plans import Operands, planned
from tapegraph.compiler.fused import Work
from tapegraph.kernels import ordering
from tapegraph.kernels.segments.grouping import Partition

_SIZES = np.dtype(
    [(name, DIVIDER) for name in ("columns", "strips", "groups", "segments", "channels")]
    + [("rows", "i8"), ("pixels", "i4"), ("copies", "i4")]
)
_LINES = 6  # as in sweeping.cu
_MAX_LINE = 8192  # pixels, so that _LINES of them past `grouping.LIMIT` still fit in an `int`
_MIN_CHANNELS = WARP // 2  # a lane takes one channel, so with fewer most of a warp would be idle
_MIN_MEAN_SIZE = 64  # of a segment, below which the table costs more than it saves
_MIN_ENTRIES = 32  # for a channel. Atomics on one entry queue up, so a table of fewer segments is repeated.


def should_sweep(x: Array, partition: Partition) -> bool:
    """Return whether to use these kernels. A key has no room for a float64."""
    is_large = partition.pixels >= _MIN_MEAN_SIZE * partition.count > 0 and partition.rows > 0
    has_lanes = not partition.channels_last and x.shape[1] >= _MIN_CHANNELS
    return is_large and has_lanes and x.itemsize <= 4 and launcher.launches(x)


def extreme(x: Array, partition: Partition, how: str) -> tuple[Array, Array]:
    """Return each segment's "max" or "min", and the pixel that has it, or -1."""
    y, winners = _extreme((x, partition.ids), partition.count, partition.width, how == "min")
    return y, winners


@planned
def _extreme(operands: Operands, count: int, width: int, is_min: bool) -> Work:
    return ordering.in_order(operands, 1, (0, 1, 2), functools.partial(_plan, count, width, is_min))


def _plan(count: int, width: int, is_min: bool, operands: Operands) -> Work:
    x, ids = operands
    (rows, channels, pixels), xp = x.shape, xp_of(x)
    columns = max(1, round(width / WARP)) if width <= _MAX_LINE else 1
    strips, groups = -(-pixels // (_LINES * columns * WARP)), -(-channels // WARP)
    copies = power_of_two(-(-_MIN_ENTRIES // count))
    table = copies, rows, count, channels
    sizes = Struct(_SIZES, *map(divider, (columns, strips, groups, count, channels)), rows, pixels, copies)
    keys = xp.empty(table, np.uint64)  # only to plan with
    sweep = _SWEEP.plan(
        (x, ids, keys),
        (x, ids, sizes),
        size=rows * groups * strips * columns * WARP,
        block=WARP,
        template={"IsMin": is_min, "Width": ordering.width_for(pixels, x)},
        outs=1,
    )
    template = {"T": x.dtype, "Place": narrowest_signed(pixels), "IsMin": is_min}
    read_keys = _READ_KEYS.plan((keys,), (keys, sizes), shape=(rows, channels, count), template=template)

    def run(given: Operands) -> list[Array]:
        keys = xp.zeros(table, np.uint64)
        sweep((*given, keys))
        return read_keys((keys,))

    return run


_SOURCE = driver.read(Path(__file__).with_suffix(".cu"))
_SWEEP = driver.Function(_SOURCE, "sweep")
_READ_KEYS = driver.Function(_SOURCE, "read_keys")
