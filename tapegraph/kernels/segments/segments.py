"""Pooling over a `Partition`: from x (rows, channels, pixels) to y (rows, channels, count).

If the partition has `channels_last`, they are (rows, pixels, channels) and (rows, count, channels).
"""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np

from tapegraph.backend import dtypes, launcher
from tapegraph.backend.binding import Struct
from tapegraph.backend.common import DIVIDER, WARP, divider, narrowest_signed, pack_width, threads_for
from tapegraph.backend.devices import Array, xp_of
from tapegraph.backend.dtypes import DType
from tapegraph.backend.launcher import Kernel
from tapegraph.kernels import ordering
from tapegraph.kernels.indexing import places
from tapegraph.kernels.segments import row_twins, segment_twins, sweeping
from tapegraph.kernels.segments.grouping import Partition

_HOW = {"sum": 0, "mean": 1, "max": 2, "min": 3, "moments": 4}
_PIECE_BITS = 10
_SHORT_PIECE_BITS = 8  # for sums in which a lane on its own often meets a long segment
_EXTENT = np.dtype(
    [
        ("items", DIVIDER),
        ("groups", DIVIDER),
        ("chunks", DIVIDER),
        ("taps", DIVIDER),
        ("rows", "i8"),
        ("channels", "i8"),
    ]
    + [(name, "i4") for name in ("pixels", "count", "pieces", "piece_bits", "x_pixels")],
    align=True,
)
_CHUNK = 2**16  # packs of pixels that `spread` writes in all channels before it goes on
_CHANNELS = 4  # that a thread takes
# From this mean size of a segment on: the lanes that share one, and the pixels that each has in flight.
_TEAMS = [(128, WARP, 4), (16, 8, 2), (0, 1, 2)]
# With channels last, lanes read neighbouring memory only if they are in different teams.
_NARROW_TEAMS = [(64, 8, 4), (0, 1, 4)]


def total(x: Array, partition: Partition, how: str) -> Array:
    """Return each segment's "sum" or "mean"."""
    return _pool(x, partition, how, x.dtype, None)[0]


def weighted_total(x: Array, weights: Array, partition: Partition) -> Array:
    """Return each segment's sum on a GPU, where a whole number of the partition's pixels read each one of x.

    They are neighbours, and each has its own weight. So this is a product with a sparse matrix.
    """
    return _pool(x, partition, "sum", x.dtype, None, weights)[0]


def extreme(x: Array, partition: Partition, how: str) -> tuple[Array, Array]:
    """Return each segment's "max" or "min", and the pixel that has it, or -1."""
    if sweeping.should_sweep(x, partition):
        return sweeping.extreme(x, partition, how)
    return _pool(x, partition, how, x.dtype, narrowest_signed(partition.pixels))


def moments(x: Array, partition: Partition) -> tuple[Array, Array]:
    """Return each segment's mean and variance, in float64."""
    return _pool(x, partition, "moments", dtypes.float64, dtypes.float64)


def spread(y: Array, partition: Partition, how: str) -> Array:
    """Share each segment's value out over its pixels. This is the adjoint of `total`."""
    return _spread(y, partition, how, y.dtype)


def to_winners(y: Array, winners: Array, partition: Partition) -> Array:
    """Return zeros, with each segment's value at the pixel that `extreme` chose."""
    if not launcher.launches(y):
        return (row_twins.put if partition.channels_last else places.put)(y, winners, partition.pixels)
    return _spread(y, partition, "max", y.dtype, winners)


def spread_linear(y: Array, slopes: Array, means: Array, x: Array, partition: Partition) -> Array:
    """Return `y + slopes * (x - means)`, where each pixel takes its segment's values."""
    return _spread(y, partition, "moments", x.dtype, slopes, means, x)


def _pool(
    x: Array, partition: Partition, how: str, dtype: DType, extra: DType | None, weights: Array = None
) -> tuple[Array, Array]:
    rows, count, pixels, is_last = partition.rows, partition.count, partition.pixels, partition.channels_last
    if not launcher.launches(x):
        return (row_twins.pool if is_last else segment_twins.pool)(x, partition, how, dtype, extra)
    channels, taps = partition.channels_of(x), 1 if weights is None else pixels // x.shape[2 - is_last]
    group, shape = _group(x, partition), partition.shape_for(channels, count)
    bits = _SHORT_PIECE_BITS if is_last or weights is not None else _PIECE_BITS
    groups, pieces = rows * -(-channels // group), -(-pixels >> bits) if pixels > 2 << bits else 0
    teams = _NARROW_TEAMS if is_last and channels > group else _TEAMS
    _, team, turns = next(each for each in teams if pixels >= each[0] * count)
    arrays = x, partition.ids, partition.order, partition.starts
    sizes = group, rows, channels, pixels, count, pieces, bits, taps
    template: dict[str, Any] = {"How": _HOW[how], "Channels": group, "IsLast": is_last}
    y, extras, partials = _POOL(
        *arrays, weights, _extent(count + pieces, *sizes),
        shape=[shape, (0,) if extra is None else shape, (rows, channels, pieces, 2)],
        size=threads_for(groups * (count + pieces) * team),
        Out=dtype, Extra=extra or dtype, IsWeighted=weights is not None, Team=team, Turns=turns, **template,
    )  # fmt: skip
    _JOIN(
        *arrays, partials, _extent(pieces, *sizes), out=(y, extras), size=groups * pieces * WARP, **template
    )
    return y, extras


def _spread(
    y: Array,
    partition: Partition,
    how: str,
    dtype: DType,
    extra: Array = None,
    means: Array = None,
    x: Array = None,
) -> Array:
    rows, count, pixels, is_last = partition.rows, partition.count, partition.pixels, partition.channels_last
    shape = partition.shape_for(channels := partition.channels_of(y), pixels)
    if count == 0:
        return xp_of(y).zeros(shape, dtype)
    if not launcher.launches(y):
        return (row_twins if is_last else segment_twins).spread(y, partition, how, dtype, extra, means, x)
    group, width = _group(y, partition), 1 if is_last else pack_width(dtype.itemsize, pixels)
    packs = pixels // width
    chunks = 1 if is_last else max(1, -(-packs // _CHUNK))
    items = packs if chunks == 1 else threads_for(packs, chunks)
    return _SPREAD(
        y, partition.ids, partition.starts if how == "mean" else None, extra, means, x,
        _extent(items, group, rows, channels, pixels, count, chunks=chunks),
        shape=shape, size=rows * -(-channels // group) * chunks * items,
        T=dtype, Extra=dtype if extra is None else extra.dtype, How=_HOW[how], Channels=group,
        IsLast=is_last, Width=width,
    )  # fmt: skip


def _group(x: Array, partition: Partition) -> int:
    """Return how many channels a thread takes. If they are last, it moves them as one pack."""
    channels = partition.channels_of(x)
    if partition.channels_last:
        return math.gcd(ordering.width_for(channels, x), _CHANNELS)
    return 1 if channels == 1 else _CHANNELS


@functools.lru_cache(maxsize=512)
def _extent(
    items: int,
    group: int,
    rows: int,
    channels: int,
    pixels: int,
    count: int,
    pieces: int = 0,
    piece_bits: int = 0,
    taps: int = 1,
    chunks: int = 1,
) -> Struct:
    dividers = map(divider, (items, -(-channels // group), chunks, taps))
    return Struct(_EXTENT, *dividers, rows, channels, pixels, count, pieces, piece_bits, pixels // taps)


_SOURCE = Path(__file__).with_suffix(".cu")
_POOL = Kernel(_SOURCE, "pool_segments")
_JOIN = Kernel(_SOURCE, "join_pieces")
_SPREAD = Kernel(_SOURCE, "spread")
