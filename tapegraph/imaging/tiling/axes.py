"""Seeing a stored array as a model's images, which an HDF5 data set or a Zarr array cannot do by itself."""

from typing import Any

import numpy as np

from tapegraph.backend import devices
from tapegraph.backend.devices import Array, Shape
from tapegraph.imaging.formats.arrays import Box


class AsImages:
    """An array with named `axes`, such as "YXC", that is read and written as (N, C, *spatial).

    It is indexed by a tile's box, which has no slice for the channels.
    """

    def __init__(self, array: Any, axes: str) -> None:
        self.array, self.axes = array, axes
        order = _model_axes(axes)
        self.shape = tuple(array.shape[axes.index(name)] if name in axes else 1 for name in order)
        self._absent = tuple(i for i, name in enumerate(order) if name not in axes)
        self._transposition = [axes.index(name) for name in order if name in axes]

    def __getitem__(self, box: Box) -> Array:
        values = self.array[_arranged(with_channels(box), self.axes)]
        values = np.asarray(values.get() if devices.is_gpu_array(values) else values)
        return np.expand_dims(values.transpose(self._transposition), self._absent)

    def __setitem__(self, box: Box, values: Array) -> None:
        stored = values.squeeze(self._absent).transpose(np.argsort(self._transposition))
        self.array[_arranged(with_channels(box), self.axes)] = stored

    def for_result(self, shape: Shape) -> tuple[str, Shape]:
        """Return the axes and the shape that store a result (N, C, *spatial) like this array."""
        axes = self.axes
        if "C" not in axes and shape[1] > 1:
            axes = f"NC{axes[1:]}" if axes[0] == "N" else f"C{axes}"
        return axes, _arranged(shape, axes)


def as_images(images: Any, axes: str | None) -> AsImages:
    """Check the arguments of `predict_tiled` that have these names."""
    shape = tuple(getattr(images, "shape", ()))
    is_real = bool(shape) and 0 not in shape and np.dtype(images.dtype).kind in "biufV"
    if not is_real or (axes is None and len(shape) not in (4, 5)):
        got = f"{images.dtype} {shape}" if shape else type(images).__name__
        hint = '. Name other axes with `axes`, such as "NYX" or "ZYX"' if is_real else ""
        raise ValueError(
            f"expected real images (N, C, H, W) or (N, C, D, H, W) with some pixels, got {got}{hint}"
        )
    if axes is None:
        return AsImages(images, "NCYX" if len(shape) == 4 else "NCZYX")
    names = set(axes := axes.upper())
    if not (len(names) == len(axes) == len(shape) and set("YX") <= names <= set("NCZYX")):
        raise ValueError(
            f"expected axes to have a letter for each axis of {shape}, of NCZYX with Y and X, got {axes!r}"
        )
    return AsImages(images, axes)


def with_channels(box: Box) -> Box:
    """Return a box of a `Tile` as an index of images (N, C, *spatial)."""
    return (box[0], slice(None), *box[1:])


def _model_axes(axes: str) -> str:
    return "NCZYX" if "Z" in axes else "NCYX"


def _arranged(parts: tuple[Any, ...], axes: str) -> tuple[Any, ...]:
    """Return those of the parts, one for each of the model's axes, that belong to `axes`."""
    return tuple(parts[_model_axes(axes).index(name)] for name in axes)
