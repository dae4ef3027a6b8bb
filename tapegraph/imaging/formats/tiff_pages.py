"""Reading a box of a TIFF whose pixels are not one run of plain bytes."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from tapegraph.backend.devices import Array, Shape
from tapegraph.imaging.formats.arrays import Box, ChunkedArray, RawArray, enlarged, shape_of


class Pages:
    """A series whose pages are compressed, tiled or apart. Only the strips or tiles in a box are decoded."""

    def __init__(self, path: Path, shape: Shape, first: Any, pages: Any, file: Any) -> None:
        self.shape, self.dtype = shape, np.dtype(first.dtype)
        self._pages = [_page_array(path, each, file) for each in pages]
        # The series has a page's axes, except those of length 1, after the axes that number its pages.
        page_shape = first.shaped
        self._outer = max(i for i in range(len(shape)) if math.prod(shape[i:]) == math.prod(page_shape))
        if len(self._pages) != math.prod(shape[: self._outer]):
            raise ValueError(f"it has {len(self._pages)} of the pages that its shape {shape} needs")
        self._page_shape = page_shape

    def __getitem__(self, box: Box) -> Array:
        outer, inner = box[: self._outer], box[self._outer :]
        cuts = iter(part for part, n in zip(inner, self.shape[self._outer :], strict=True) if n > 1)
        within = tuple(next(cuts) if n > 1 else slice(0, 1) for n in self._page_shape)
        numbers = np.arange(len(self._pages)).reshape(self.shape[: self._outer])[outer]
        return np.stack([self._pages[n][within] for n in np.ravel(numbers)]).reshape(shape_of(box))


def _page_array(path: Path, page: Any, file: Any) -> Any:
    """Return a page as an array (separate samples, depth, height, width, interleaved samples)."""
    if page is None:
        raise ValueError("it lacks some of the pages that its metadata lists")
    if page.parent is not file:
        raise ValueError("some of its pages are in other files. Save it as OME-TIFF")
    tags, offsets, counts = page.keyframe, page.dataoffsets, page.databytecounts
    shape = tags.shaped
    if max(a + n for a, n in zip(offsets, counts, strict=True)) > file.filehandle.size:
        raise ValueError("it is cut short")
    is_unbroken = all(a + n == b for a, n, b in zip(offsets, counts, offsets[1:], strict=False))
    if tags.is_final and is_unbroken:
        return RawArray(path, offsets[0], shape, tags.dtype.newbyteorder(file.byteorder))
    sides = (tags.tiledepth, tags.tilelength, tags.tilewidth) if tags.is_tiled else None
    segment = (1, *(sides or (1, min(tags.rowsperstrip, shape[2]), shape[3])), shape[4])
    grid = [-(-length // side) for length, side in zip(shape, segment, strict=True)]
    decode, tables = tags.decode, {"jpegtables": page.jpegtables, "jpegheader": tags.jpegheader}

    def load(box: Box) -> Array:
        block = np.full(shape_of(box), tags.nodata, tags.dtype)
        corners = [range(part.start, part.stop, side) for part, side in zip(box, segment, strict=True)]
        with path.open("rb") as handle:
            for corner in itertools.product(*corners):
                cell = [start // side for start, side in zip(corner, segment, strict=True)]
                if counts[index := int(np.ravel_multi_index(cell, grid))]:
                    handle.seek(offsets[index])
                    values = decode(handle.read(counts[index]), index, **tables)[0][None]
                    starts = [start - part.start for start, part in zip(corner, box, strict=True)]
                    target = block[tuple(slice(a, a + n) for a, n in zip(starts, segment, strict=True))]
                    target[...] = values[tuple(map(slice, target.shape))]
        return block

    return ChunkedArray(shape, tags.dtype, enlarged(segment, shape, tags.dtype.itemsize, 2**18), load)
