"""TIFF, with the metadata of OME and of ImageJ, by tifffile."""

import itertools
import math
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from tapegraph.backend.devices import Shape
from tapegraph.imaging.formats import ome
from tapegraph.imaging.formats.arrays import RawArray
from tapegraph.imaging.formats.stack import Format, Layout, Result, Stack, unclear
from tapegraph.imaging.formats.tiff_pages import Pages

_ALPHA = {tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA}
# What each kind of metadata can describe.
_DTYPES = {
    "imagej": ("uint8", "uint16", "int16", "float32"),
    "ome": ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"),
}
_AXES = {"imagej": "T?Z?C?YXS?", "ome": "[TZC]*(S?YX|YXS)"}
_IMAGEJ_KEYS = {"unit", "yunit", "zunit", "tunit", "spacing", "finterval", "fps"}
_IMAGEJ_KEYS |= {"xorigin", "yorigin", "zorigin", "Info"}
# The function that calibrates the values, as for signed or Hounsfield units, and how channels are shown.
_IMAGEJ_VALUE_KEYS = {"cf", "c0", "c1", "c2", "c3", "c4", "vunit", "mode", "LUTs", "Labels"}
_MAX_CLASSIC_BYTES = 2**31


class Tiff(Format):
    """Every series of a file is read, each as a stack, unless one is asked for."""

    def open(self, path: Path, dataset: str | None) -> list[Stack]:
        stacks = _open(path)
        if dataset is None or len(stacks) == 1:
            return stacks
        titles = [each.metadata["ome"].name if each.metadata["ome"] else "" for each in stacks]
        for number, stack in enumerate(stacks):
            if dataset in (str(number), titles[number]):
                return [stack]
        found = [
            f"{title} {each.layout.shape} {each.dtype}" for title, each in zip(titles, stacks, strict=True)
        ]
        raise unclear(
            f"{path} has no series {dataset!r}, only", {str(i): s.strip() for i, s in enumerate(found)}
        )

    def dtypes_for(self, source: Stack) -> tuple[str, ...] | None:
        return _DTYPES.get(source.metadata["kind"])

    def layout_for(self, source: Stack, channels: int) -> Layout:
        axes = source.layout.axes
        if channels == 1:
            return source.layout.with_channels(1, None, 0)
        if "C" in axes:
            return source.layout.with_channels(channels, "C", axes.index("C"))
        is_interleaved = axes.endswith("S") or ("S" not in axes and channels == 3)
        if is_interleaved and (source.metadata["kind"] != "imagej" or ("S" in axes and channels == 3)):
            return source.layout.with_channels(channels, "S", len(axes))
        name = "S" if "SYX" in axes else "C"
        return source.layout.with_channels(channels, name, axes.replace("S", "").index("Y"))

    def create(self, path: Path, results: list[Result]) -> list[int]:
        kind = self._kind(results)
        size = sum(math.prod(each.layout.shape) * each.dtype.itemsize for each in results)
        is_big = size > _MAX_CLASSIC_BYTES and kind != "imagej"
        offsets = []
        with (
            warnings.catch_warnings(),
            tifffile.TiffWriter(path, bigtiff=is_big, ome=kind == "ome", imagej=kind == "imagej") as file,
        ):
            warnings.filterwarnings("ignore", ".*truncating ImageJ")  # which is how ImageJ exceeds 4 GiB
            for each in results:
                place = file.write(returnoffset=True, **_arguments(each, kind))
                assert place is not None
                offsets.append(place[0])
        return offsets

    def _kind(self, results: list[Result]) -> str:
        """Return the source's kind of metadata, or else tifffile's own, which can describe anything."""
        kind = results[0].source.metadata["kind"]
        for each in results:
            source, layout, dtype = each.source, each.layout, each.dtype
            is_renamed = source.layout.axes != source.metadata["axes"]
            if kind in _AXES:
                has_axes = not is_renamed or re.fullmatch(_AXES[kind], layout.axes)
                is_deep_colour = kind == "imagej" and layout.axes[-1] == "S" and dtype != "u1"
                if not has_axes or is_deep_colour or dtype.name not in _DTYPES[kind]:
                    return "shaped"
            elif is_renamed or set(layout.axes) - set("IQYXS"):  # which plain pages cannot name
                return "shaped"
        return str(kind)


class PlainTiff(Tiff):
    """Results as plain pages with interleaved channels, whatever their source."""

    def dtypes_for(self, source: Stack) -> None:
        return None

    def layout_for(self, source: Stack, channels: int) -> Layout:
        layout = Layout("RZYX", (source.layout.volumes, *source.layout.size))
        return layout.with_channels(channels, "S" if channels > 1 else None, 4)

    def _kind(self, results: list[Result]) -> str:
        return "plain"


FORMAT, PLAIN = Tiff(), PlainTiff()


class _Part(NamedTuple):
    """The pages of a file that make one stack."""

    first: Any  # page, whose tags the others share
    axes: str
    shape: Shape
    pages: Any
    series: Any = None  # if tifffile takes them for one


def _open(path: Path) -> list[Stack]:
    # Micro-Manager's own index spans a set of files, and lacks the sizes that its OME metadata has.
    with tifffile.TiffFile(path, is_mmstack=False) as file:
        images = ome.images(file)
        if not any(each.is_spread for each in images):
            stacks = list(_stacks(path, file, images))
            _require_all_pages(file, stacks)
            return stacks
    # With its OME metadata, one file of a set would stand for them all.
    with tifffile.TiffFile(path, is_mmstack=False, is_ome=False) as file:
        return list(_stacks(path, file, images))


def _require_all_pages(file: Any, stacks: list[Stack]) -> None:
    planes = sum(each.layout.volumes * each.layout.channels * each.layout.size[0] for each in stacks)
    if planes < (expected := (file.imagej_metadata or {}).get("images", 0)):
        raise ValueError(f"it is cut short, with {planes} of its {expected} images")
    if file.series[0].kind in ("generic", "uniform", "shaped"):
        # The last page may point to another past the file's end, which tifffile only logs.
        file.filehandle.seek(file.pages.next_page_offset)
        pointer = file.filehandle.read(file.tiff.offsetsize)
        if int.from_bytes(pointer, "little" if file.byteorder == "<" else "big") >= file.filehandle.size:
            raise ValueError(f"it is cut short, after {len(file.pages)} pages")


def _stacks(path: Path, file: Any, images: list[ome.Image]) -> Iterator[Stack]:
    """Yield a file's stacks, without its thumbnails."""
    parts = list(_parts(file))
    parts = [each for each in parts if not each.first.is_reduced] or parts
    for number, (first, axes, shape, pages, series) in enumerate(parts):
        palette, image, description = None, None, {}
        if first.colormap is not None:
            palette = (first.colormap.T >> 8 * int(first.colormap.max() > 255)).astype("u1")
        kind = series.kind if series and series.kind in ("ome", "imagej", "shaped") else "plain"
        if kind == "ome" and len(images) == len(file.series):
            image = images[file.series.index(series)]
        elif kind == "ome":  # whose other files are missing
            image = next((each for each in images if each.name == series.name), None)
        elif kind == "imagej":
            description = file.imagej_metadata
        elif kind == "shaped":
            entries = file.shaped_metadata[file.series.index(series)].items()
            description = {key: value for key, value in entries if key not in ("shape", "axes", "truncated")}
        elif images and set(axes) <= set("IYXS"):  # a part of an image that is spread over files
            kind, axes, image = "ome", axes.replace("I", "Z"), ome.Image(images[0].sizes)
        if series is not None and series.dataoffset is not None:
            array: Any = RawArray(path, series.dataoffset, shape, first.dtype.newbyteorder(file.byteorder))
            if series.dataoffset + series.nbytes > file.filehandle.size:
                raise ValueError("it is cut short")
        else:
            array = Pages(path, shape, first, pages, file)
        yield Stack(
            path,
            FORMAT,
            array,
            Layout(axes, shape),
            name=f"series {number}" if len(parts) > 1 else None,
            has_alpha=bool(set(first.extrasamples) & _ALPHA),
            palette=palette,
            is_indexed=first.photometric == tifffile.PHOTOMETRIC.PALETTE and not file.is_imagej,
            metadata={
                "kind": kind,
                "axes": axes,
                "ome": image,
                "description": description,
                "resolution": _resolution(first),
            },
        )


def _parts(file: Any) -> Iterator[_Part]:
    is_loose = all(each.kind == "shaped" and each.shape == each.keyframe.shape for each in file.series)
    if file.series[0].kind != "generic" and not (is_loose and len(file.series) > 1):
        for series in file.series:
            if series.keyframe.parent is file:  # OME metadata also lists those of the other files of a set
                yield _Part(series.keyframe, series.axes, series.shape, series, series)
        return
    # tifffile makes a series of each page that was appended alone. Without metadata it groups the pages that
    # look alike, which loses their order.
    file.pages.useframes = False
    pages = [each.aspage() for each in file.pages]
    pages = [each for each in pages if not each.is_reduced] or pages
    for _, alike in itertools.groupby(pages, lambda page: (page.shape, page.dtype, _palette_bytes(page))):
        first = (run := list(alike))[0]
        if len(run) == 1:
            yield _Part(first, first.axes, first.shape, run)
        else:
            yield _Part(first, f"I{first.axes}", (len(run), *first.shape), run)


def _palette_bytes(page: Any) -> bytes:
    return b"" if page.colormap is None else bytes(page.colormap.tobytes())


def _resolution(page: Any) -> dict[str, Any]:
    sides = [page.tags.valueof(name) for name in ("XResolution", "YResolution")]
    if not all(isinstance(side, tuple) and len(side) == 2 and all(side) for side in sides):
        return {}
    unit = page.resolutionunit if page.resolutionunit in list(tifffile.RESUNIT) else "none"
    return {"resolution": tuple(sides), "resolutionunit": unit}


def _arguments(result: Result, kind: str) -> dict[str, Any]:
    """Return what `TiffWriter.write` needs to make room for a result."""
    source, layout, dtype = result.source, result.layout, result.dtype
    arguments = {"shape": layout.shape, "dtype": dtype, "photometric": "minisblack"}
    if layout.axes.endswith(("S", "SYX")):
        arguments["planarconfig"] = "contig" if layout.axes.endswith("S") else "separate"
        arguments["photometric"] = "rgb" if layout.channels == 3 else "minisblack"
    # ImageJ stretches 256 colours over the values' range, which suits measurements but only 8-bit labels.
    if kind == "imagej" and result.keeps_values:
        palette = source.palette
    else:
        palette = result.palette if dtype == "u1" or (dtype == "u2" and kind != "imagej") else None
    if palette is not None and layout.channels == 1:
        table = np.zeros((3, 256 if kind == "imagej" else 256**dtype.itemsize), np.uint16)
        table[:, : len(palette)] = palette[: table.shape[1]].T.astype(np.uint16) * 257
        arguments |= {"photometric": None if kind == "imagej" else "palette", "colormap": table}
    resolution: dict[str, Any] = source.metadata.get("resolution", {})
    if "dpi" in source.metadata:
        resolution = {"resolution": source.metadata["dpi"], "resolutionunit": "inch"}
    return arguments | resolution | {"metadata": None if kind == "plain" else _description(result, kind)}


def _description(result: Result, kind: str) -> dict[str, Any]:
    """Return the result's axes, and those entries of its source's description that are true of it too."""
    metadata, axes = result.source.metadata, result.layout.axes
    kept = dict(metadata["description"])
    if metadata["ome"] is not None:
        kept = ome.for_result(metadata["ome"], result)
    elif metadata["kind"] == "imagej":
        keys = _IMAGEJ_KEYS | _IMAGEJ_VALUE_KEYS if kind == "imagej" and result.keeps_values else _IMAGEJ_KEYS
        kept = {key: value for key, value in kept.items() if key in keys}
    if "Q" not in axes or "C" in axes:
        kept["axes"] = axes
    return kept
