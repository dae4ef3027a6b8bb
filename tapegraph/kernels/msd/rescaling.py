"""Moves images (N, C, *spatial) to planes and back, with a scale and a shift for each channel."""

import math
from pathlib import Path

import numpy as np

from tapegraph.backend import launcher
from tapegraph.backend.common import per_channel
from tapegraph.backend.devices import Array, Shape
from tapegraph.kernels.msd import planes


def to_planes(x: Array, rows: int, scale: Array, shift: Array = None) -> Array:
    """Return new planes, the first of which hold the channels of `x * scale + shift`."""
    images = (len(x), *x.shape[2:])
    result = planes.empty(rows, math.prod(images), x)
    if launcher.launches(x):
        sizes = len(scale), math.prod(images[1:]), result.shape[1]
        return _RESCALE(x, None, scale, shift, *sizes, out=result, size=x.size, ToPlanes=True)
    _rescale_twin(x, scale, shift, _view(result, len(scale), images))
    return result


def to_images(rows: Array, images: Shape, scale: Array, shift: Array = None, bias: Array = None) -> Array:
    """Return `(rows + bias) * scale + shift` as images, which are (N, *spatial) without their channels."""
    shape = images[0], len(scale), *images[1:]
    if launcher.launches(rows):
        sizes = len(scale), math.prod(images[1:]), rows.shape[1]
        return _RESCALE(rows, bias, scale, shift, *sizes, shape=shape, ToPlanes=False)
    view = _view(rows if bias is None else rows + bias[:, None], len(scale), images)
    return _rescale_twin(view, scale, shift, np.empty(shape, rows.dtype))


def _rescale_twin(x: Array, scale: Array, shift: Array, out: Array) -> Array:
    np.multiply(x, per_channel(scale, x), out=out)
    if shift is not None:
        out += per_channel(shift, x)
    return out


def _view(rows: Array, channels: int, images: Shape) -> Array:
    return rows[:channels].reshape(channels, *images).swapaxes(0, 1)


_RESCALE = launcher.Kernel(Path(__file__).with_suffix(".cu"))
