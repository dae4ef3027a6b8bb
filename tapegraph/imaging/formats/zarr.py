"""Zarr 2 and 3, and OME-Zarr, by zarr-python."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from tapegraph.backend.devices import Array
from tapegraph.imaging.formats.arrays import ChunkedArray, enlarged
from tapegraph.imaging.formats.stack import Format, Layout, Result, Stack, choose, is_metadata, letters

_XARRAY_NAMES = "_ARRAY_DIMENSIONS"
_MAX_CHUNK, _MAX_LABEL = (16, 512, 512), 2**16 - 1


class Zarr(Format):
    """An OME-Zarr pyramid is one data set, which is its finest level. A result has that level only."""

    def open(self, path: Path, dataset: str | None) -> list[Stack]:
        root: Any = zarr.open(path, mode="r")
        name, data = None, root
        if isinstance(root, zarr.Group):
            name = (dataset or "").strip("/")
            node = root.get(name) if name else None
            if isinstance(node, zarr.Group) and (pyramid := _pyramid(node)):
                name = f"{name}/{pyramid['datasets'][0]['path']}"
            elif not _is_image(node):
                name = choose(path, dict(_images(root, "")), dataset)
            data = root[name]
        chunks = enlarged(data.chunks, data.shape, data.dtype.itemsize)
        array = ChunkedArray(data.shape, np.dtype(data.dtype), chunks, data.__getitem__)
        layout = Layout(letters(_names(root, name)), data.shape)
        return [Stack(path, self, array, layout, name, palette=_palette(root, name) if name else None)]

    def create(self, path: Path, results: list[Result]) -> list[int]:
        (result,) = results
        source, layout = result.source, result.layout
        old: Any = zarr.open(source.path, mode="r")
        data, version = old[source.name] if source.name else old, old.metadata.zarr_format
        names = _names(old, source.name)
        if letters(names) != source.layout.axes and set(source.layout.axes) - set("QYXS"):
            names = list(source.layout.axes.lower())  # as --axes gave them
        new_channel = layout.axes.index("C") if len(layout.axes) > len(names) else None
        names = _inserted(names, new_channel, "c")
        attributes = {key: value for key, value in data.attrs.items() if key not in result.stale_attributes}
        if _XARRAY_NAMES in attributes or (version == 2 and all(names)):
            attributes[_XARRAY_NAMES] = names
        if isinstance(attributes.get("axes"), list | str) and new_channel is not None:
            attributes["axes"] = names
        if result.palette is not None:
            attributes["palette"] = result.palette[:256].tolist()
        if source.name:
            _copy_groups(old, path, result, new_channel)
        sides = tuple(map(_chunk_side, result.tile, layout.size, _MAX_CHUNK))
        settings: dict[str, Any] = {"dimension_names": names} if version == 3 and any(names) else {}
        if version == 2:
            separator = data.metadata.dimension_separator
            settings["chunk_key_encoding"] = {"name": "v2", "separator": separator}
            settings["fill_value"] = 0 if data.fill_value == 0 else None  # which xarray reads as NaN
        zarr.create_array(
            path,
            name=source.name,
            shape=layout.shape,
            dtype=result.dtype,
            chunks=layout.from_space(sides),
            attributes=attributes,
            zarr_format=version,
            **settings,
        )
        return [0]

    def target(self, path: Path, result: Result, offset: int) -> Any:
        return zarr.open_array(path, path=result.source.name or "", mode="r+")


FORMAT = Zarr()


def _chunk_side(tile: int, length: int, most: int) -> int:
    """Return a side with which no chunk lies in two tiles, since those may be written at once."""
    if tile >= length:
        return min(length, most)
    return max((n for n in range(most // 16, most + 1) if tile % n == 0), default=tile)


def _is_image(node: Any) -> bool:
    return isinstance(node, zarr.Array) and node.ndim >= 2 and node.dtype.kind in "biuf"


def _pyramid(group: Any) -> dict[str, Any] | None:
    """Return a group's OME-Zarr metadata, which since version 0.5 is under "ome"."""
    found: dict[str, Any] | None = (group.attrs.get("ome", group.attrs).get("multiscales") or [None])[0]
    return found


def _images(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if pyramid := _pyramid(group):  # its coarser levels and its labels are read only by name
        finest = pyramid["datasets"][0]["path"]
        yield prefix + finest, group[finest]
        return
    for name, node in sorted(group.members()):
        if isinstance(node, zarr.Group):
            yield from _images(node, f"{prefix}{name}/")
        elif _is_image(node):
            yield prefix + name, node


def _ancestors(root: Any, name: str) -> Iterator[tuple[Any, str]]:
    """Yield each group above an array, with the array's path from there."""
    parts = name.split("/")
    for depth in range(len(parts)):
        yield (root["/".join(parts[:depth])] if depth else root), "/".join(parts[depth:])


def _names(root: Any, name: str | None) -> list[Any]:
    data = root[name] if name else root
    candidates = [
        getattr(data.metadata, "dimension_names", None),
        *map(data.attrs.get, (_XARRAY_NAMES, "axes")),
    ]
    for group, rest in _ancestors(root, name) if name else ():
        if (pyramid := _pyramid(group)) and rest in [level["path"] for level in pyramid["datasets"]]:
            candidates.insert(0, pyramid.get("axes", "tczyx"))  # before version 0.3, there were always five
    for names in candidates:
        if isinstance(names, list | tuple | str) and len(names) == data.ndim:
            return [each["name"] if isinstance(each, dict) else each for each in names]
    return [None] * data.ndim


def _palette(root: Any, name: str) -> Array | None:
    """Return the colours that an OME-Zarr label image gives its values."""
    *_, (group, _) = _ancestors(root, name)
    entries = group.attrs.get("ome", group.attrs).get("image-label", {}).get("colors") or ()
    colours = {int(each["label-value"]): each["rgba"][:3] for each in entries if "rgba" in each}
    if not colours or min(colours) < 0 or max(colours) > _MAX_LABEL:
        return None
    palette = np.zeros((max(colours) + 1, 3), np.uint8)
    palette[list(colours)] = list(colours.values())
    return palette


def _copy_groups(root: Any, path: Path, result: Result, new_channel: int | None) -> None:
    """Make the groups above a result, with their attributes and their coordinates."""
    for group, rest in _ancestors(root, str(result.source.name)):
        attributes = copy.deepcopy(dict(group.attrs))
        _adapt_ome(attributes.get("ome", attributes), rest, result, new_channel)
        version = root.metadata.zarr_format
        new = zarr.create_group(path, path=group.path, attributes=attributes, zarr_format=version)
        for key, each in group.arrays():
            if key != rest and is_metadata(each.shape) and (each.ndim < 2 or not _pyramid(group)):
                new.create_array(
                    key,
                    data=each[...],
                    fill_value=each.fill_value,
                    attributes=dict(each.attrs),
                    dimension_names=getattr(each.metadata, "dimension_names", None),
                )


def _adapt_ome(ome: dict[str, Any], level: str, result: Result, new_channel: int | None) -> None:
    """Change a group's OME-Zarr metadata to that of a result, which is its only level."""
    ome.pop("image-label", None)
    if not result.keeps_values:
        ome.pop("omero", None)  # the channels' names, colours and ranges
    if pyramid := (ome.get("multiscales") or [None])[0]:
        pyramid["datasets"] = [each for each in pyramid["datasets"] if each["path"] == level]
        ome["multiscales"] = [pyramid] if pyramid["datasets"] else []
        if new_channel is not None:
            _add_channel_axis(pyramid, new_channel)
        if result.palette is not None:
            used = [(n, rgb) for n, rgb in enumerate(result.palette.tolist()) if n == 0 or any(rgb)]
            ome["image-label"] = {"colors": [{"label-value": n, "rgba": [*rgb, 255]} for n, rgb in used]}


def _add_channel_axis(pyramid: dict[str, Any], place: int) -> None:
    is_described = isinstance(pyramid["axes"][0], dict)
    pyramid["axes"].insert(place, {"name": "c", "type": "channel"} if is_described else "c")
    for holder in pyramid, *pyramid["datasets"]:
        for step in holder.get("coordinateTransformations", ()):
            for key, neutral in ("scale", 1.0), ("translation", 0.0):
                if key in step:
                    step[key].insert(place, neutral)


def _inserted(values: list[Any], place: int | None, value: Any) -> list[Any]:
    return values if place is None else [*values[:place], value, *values[place:]]
