"""HDF5, by h5py. Axes are named by dimension labels, or as NeXus, Data Exchange or ilastik do it."""

import importlib
import re
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np

from tapegraph.backend.devices import Array
from tapegraph.imaging.formats.arrays import Box, ChunkedArray, RawArray, enlarged
from tapegraph.imaging.formats.stack import Format, Layout, Result, Stack, choose, is_metadata, letters

# The attributes that have an entry for each axis.
_NAMING = "axes", "axistags", "DIMENSION_LABELS", "_ARRAY_DIMENSIONS"
_OF_SCALES = "DIMENSION_LIST", "REFERENCE_LIST"  # which point into their own file


class Hdf5(Format):
    def open(self, path: Path, dataset: str | None) -> list[Stack]:
        with h5py.File(path, "r") as file:
            if dataset is None or not _is_image(file.get(dataset)):
                dataset = choose(path, _images(file), dataset)
            name, data = dataset.strip("/"), file[dataset]
            linked = tuple(each for each in _files_of(data) if not each.samefile(path))
            layout = Layout(_axes(data, file[name.rpartition("/")[0] or "/"]), data.shape)
            return [Stack(path, self, _array(path, name, data), layout, name, linked=linked)]

    def create(self, path: Path, results: list[Result]) -> list[int]:
        (result,) = results
        source, shape = result.source, result.layout.shape
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with h5py.File(source.path, "r") as old, h5py.File(path, "w") as new:
            data = new.create_dataset(source.name, shape, result.dtype, dcpl=settings, fill_time="never")
            _copy_metadata(old, new, result)
            if result.palette is not None:
                data.attrs["palette"] = result.palette[:256]
            return [data.id.get_offset()]


FORMAT = Hdf5()


def _is_image(node: Any) -> bool:
    return isinstance(node, h5py.Dataset) and len(node.shape or ()) >= 2 and node.dtype.kind in "biuf"


def _paths(file: Any) -> list[str]:
    """Return every path in a file, including the links."""
    paths: list[str] = []
    file.visit_links(paths.append)
    return paths


def _images(file: Any) -> dict[str, Any]:
    """Return each array that could be an image, once, also if a link leads to it in another file."""
    found: dict[Any, str] = {}
    for name in _paths(file):
        if _is_image(node := file.get(name)):
            found.setdefault(node, name)
    return {name: node for node, name in found.items()}


def _files_of(data: Any) -> list[Path]:
    """Return a data set's own file, and those that a virtual one draws on.

    A missing one is an error, since HDF5 would give a fill value there without a word.
    """
    found = [own := Path(data.file.filename)]
    for name in dict.fromkeys(each.file_name for each in (data.virtual_sources() if data.is_virtual else ())):
        places = [each for each in (own.parent / name, Path(name)) if each.exists()]
        if name != "." and "%" not in name:
            if not places:
                raise ValueError(f"its data is in {name}, which is missing")
            found.append(places[0])
    return found


def _array(path: Path, name: str, data: Any) -> Any:
    shape, dtype, settings = data.shape, data.dtype, data.id.get_create_plist()
    filters = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
    if not all(map(h5py.h5z.filter_avail, filters)):
        try:
            importlib.import_module("hdf5plugin")  # which registers its filters
        except ImportError:
            raise ValueError("its compression needs a plugin: pip install hdf5plugin") from None

    def load(box: Box) -> Array:
        with h5py.File(path, "r") as file:
            return file[name][box]

    if data.chunks is not None:
        return ChunkedArray(shape, dtype, enlarged(data.chunks, shape, dtype.itemsize), load)
    is_plain = data.id.get_type() == h5py.h5t.py_create(dtype)
    if is_plain and (offset := data.id.get_offset()) is not None and data.id.get_storage_size():
        return RawArray(Path(data.file.filename), offset, shape, dtype)  # h5py lets only one thread read
    return ChunkedArray(shape, dtype, enlarged((1,) * len(shape), shape, dtype.itemsize), load)


def _axes(data: Any, group: Any) -> str:
    scales = [each[0].name.rpartition("/")[2] if len(each) else "" for each in data.dims]
    candidates = [[each.label for each in data.dims], scales]
    candidates += [_names(data.attrs.get(key)) for key in _NAMING] + [_names(group.attrs.get("axes"))]
    found = [letters(names) for names in candidates if len(names) == data.ndim]
    return next((axes for axes in found if "Y" in axes and "X" in axes), "Q" * data.ndim)


def _names(value: Any) -> list[str]:
    """Return the names in a list, in "zyx", in "theta:y:x" or in ilastik's JSON."""
    parts = [
        each.decode(errors="replace") if isinstance(each, bytes) else str(each)
        for each in np.ravel(value).tolist()
    ]
    if len(parts) != 1:
        return parts
    if parts[0].lstrip().startswith("{"):
        return re.findall(r'"key"\s*:\s*"(\w+)"', parts[0])
    words = re.findall(r"\w+", parts[0])
    return list(words[0]) if len(words) == 1 else words


def _copy_metadata(old: Any, new: Any, result: Result) -> None:
    """Copy attributes, and the small arrays in which files keep pixel sizes and coordinates.

    What has several paths keeps them all, since NeXus gathers an image and its axes by links.
    """
    name, before, after = str(result.source.name), result.source.layout, result.layout
    is_reshaped = len(before.axes) != len(after.axes)
    source, target = old[name], new[name]
    copies = {source: target}
    for path in [*map(str, reversed(PurePosixPath("/", name).parents)), *_paths(old)]:
        if (node := old.get(path)) in copies:
            if path not in new:
                new[path] = copies[node]
        elif isinstance(node, h5py.Group):
            copies[node] = new.require_group(path)
            _copy_attributes(node, copies[node], _NAMING if is_reshaped else ())
        elif isinstance(node, h5py.Dataset) and _is_metadata(node):
            copies[node] = new.create_dataset(path, data=node[()], dtype=node.dtype)
            _copy_attributes(node, copies[node], ())
    _copy_attributes(source, target, (*result.stale_attributes, *(_NAMING if is_reshaped else ())))
    if _axes(target, target.parent) != after.axes and (is_reshaped or set(after.axes) - set("QYXS")):
        for letter, axis in zip(after.axes, target.dims, strict=True):
            axis.label = letter.replace("S", "C").lower()
    pairs = [[i for i, letter in enumerate(each.axes) if letter not in "CS"] for each in (before, after)]
    for i, j in zip(*pairs, strict=True):
        for scale in source.dims[i].values():
            if scale in copies:
                target.dims[j].attach_scale(copies[scale])


def _is_metadata(data: Any) -> bool:
    return data.shape is not None and is_metadata(data.shape) and h5py.check_ref_dtype(data.dtype) is None


def _copy_attributes(source: Any, target: Any, left_out: tuple[str, ...]) -> None:
    for key in source.attrs:
        dtype = source.attrs.get_id(key).dtype
        if key not in (*left_out, *_OF_SCALES) and h5py.check_ref_dtype(dtype) is None:
            target.attrs.create(key, _as_stored(source.attrs[key]), dtype=dtype)


def _as_stored(value: Any) -> Any:
    """Return an attribute with its text as bytes. h5py reads a Latin-1 "µm", but cannot write that back."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.frompyfunc(_as_stored, 1, 1)(value)
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value
