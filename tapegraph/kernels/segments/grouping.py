"""`Partition`: pixels grouped by segment."""

import functools
import math
from pathlib import Path

import numpy as np

from tapegraph.backend import devices, launcher
from tapegraph.backend.binding import Struct
from tapegraph.backend.common import DIVIDER, WARP, divider
from tapegraph.backend.devices import Array, Shape, xp_of
from tapegraph.backend.launcher import Kernel

# The limit on pixels in a row, and on segments. Both are counted in 32 bits, with room to overshoot.
LIMIT = 2**31 - 2**16

_PASS = np.dtype(
    [("unit", DIVIDER), ("bins", DIVIDER), ("pixels", "i4"), ("tile", "i4"), ("tiles", "i4")], align=True
)
_MAX_BINS = 8192
_STRETCH = 8 * WARP  # the places that a warp has in flight
_MIN_TILE = 4 * _STRETCH


class Partition:
    """Rows of pixels, each in one of `count` segments. `ids` is (rows, pixels), with -1 for none.

    `channels_last` says how the arrays that are pooled over it lie; see segments.py. `width` is the length
    of the images' lines, and matters only for speed.
    """

    channels_last, width = False, 1  # for pickles that lack them

    def __init__(self, ids: Array, count: int, channels_last: bool = False, width: int = 1) -> None:
        self.ids, self.count, self.channels_last, self.width = ids, count, channels_last, width
        self.rows, self.pixels = ids.shape

    def to(self, device: str) -> "Partition":
        return Partition(devices.to_device(self.ids, device), self.count, self.channels_last, self.width)

    @functools.cached_property
    def order(self) -> Array:
        """Each row's pixels, sorted by segment and then by position. Those in no segment come first."""
        if not launcher.launches(self.ids):
            return self.ids.argsort(axis=1, kind="stable")
        xp, order = xp_of(self.ids), None
        warps = -(-self.pixels // _STRETCH)
        for digit, bins, tiles in _passes(self.pixels, self.count + 1):
            counts = xp.zeros(self.rows * bins * tiles + 1, np.uint32)
            _COUNT(self.ids, order, digit, warps, out=counts, size=self.rows * warps * WARP)
            outputs = counts.cumsum(dtype=np.uint32), xp.empty(self.ids.shape, np.int32)
            _, order = _PLACE(
                self.ids, order, digit, out=outputs, size=self.rows * tiles * WARP, block=2 * WARP
            )
        return order

    @functools.cached_property
    def starts(self) -> Array:
        """(rows, count + 1): where each segment starts in `order`, and where the last one ends."""
        if not launcher.launches(self.ids):
            return (
                np.bincount(self.keys().ravel(), minlength=self.rows * (self.count + 1))
                .reshape(-1, self.count + 1)
                .cumsum(axis=1)
            )
        return _FIND_STARTS(
            self.ids, self.order, self.pixels, self.count + 1, shape=(self.rows, self.count + 1)
        )

    def keys(self, rows: slice = slice(None)) -> Array:
        """Return, on the host, each pixel's index in a table of these rows' segments.

        A row's first entry is for the pixels in no segment.
        """
        ids = self.ids[rows]
        return ids + (1 + np.arange(len(ids))[:, None] * (self.count + 1))

    def shape_for(self, channels: int, length: int) -> Shape:
        """Return the shape of an array with `length` pixels or segments in each row."""
        return (self.rows, length, channels) if self.channels_last else (self.rows, channels, length)

    def channels_of(self, x: Array) -> int:
        return int(x.shape[2 if self.channels_last else 1])

    def sizes(self) -> Array:
        return self.starts[:, 1:] - self.starts[:, :-1]


@functools.lru_cache(maxsize=128)
def _passes(pixels: int, keys: int) -> list[tuple[Struct, int, int]]:
    """Return the settings of each pass of the radix sort.

    A tile has at least as many pixels as bins, so that the counts take no more room than the pixels.
    """
    passes = max(1, math.ceil(math.log(keys, _MAX_BINS)))
    bins = math.ceil(keys ** (1 / passes))
    bins += bins**passes < keys
    tile = max(_MIN_TILE, -(-(bins - 1) // _STRETCH) * _STRETCH)
    tiles = -(-pixels // tile)
    return [
        (Struct(_PASS, divider(bins**i), divider(bins), pixels, tile, tiles), bins, tiles)
        for i in range(passes)
    ]


_SOURCE = Path(__file__).with_suffix(".cu")
_COUNT = Kernel(_SOURCE, "count_digits")
_PLACE = Kernel(_SOURCE, "place_digits")
_FIND_STARTS = Kernel(_SOURCE, "find_starts")
