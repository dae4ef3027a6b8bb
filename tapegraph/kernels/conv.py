"""The three faces of convolution, as matrix products on unfolded images.

With images x (N, C, *input), filters w (O, C / groups, *kernel) and outputs y (N, O, *output), each
function gives one of the three from the other two, and is an adjoint of the other functions.
"""

import functools
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from tapegraph.kernels import dtypes
from tapegraph.kernels.devices import Array, xp_of
from tapegraph.kernels.elementwise import cast, widen
from tapegraph.kernels.launcher import Kernel
from tapegraph.kernels.window import Layout, Sliding

# Elements unfolded at a time: what a CPU's cache holds, and a bound on a GPU's extra memory.
_CPU_COLUMNS = 2**20
_GPU_COLUMNS = 2**27


def convolve(x: Array, w: Array, bias: Array | None, window: Layout, groups: int) -> Array:
    y = xp_of(x).empty((len(x), len(w), *window.output), x.dtype)
    filters = _grouped(w, groups)
    for part in _parts(x, x.shape[1], window):
        product = filters @ _grouped_columns(x[part], window, groups)
        product = product.reshape(len(w), len(x[part]), *window.output)
        if bias is not None:
            product += widen(bias).reshape(-1, *[1] * (product.ndim - 1))
        y[part] = product.swapaxes(0, 1)
    return y


def image_adjoint(y: Array, w: Array, bias: Array | None, window: Layout, groups: int) -> Array:
    channels = w.shape[1] * groups
    x = xp_of(y).empty((len(y), channels, *window.input), y.dtype)
    filters = _grouped(w, groups).swapaxes(1, 2)
    for part in _parts(y, channels, window):
        batch = len(y[part])
        columns = filters @ _grouped(y[part].swapaxes(0, 1), groups)
        columns = columns.reshape(channels, window.taps, batch, *window.output)
        images = _FOLD(columns, window, batch, channels, shape=x[part].shape, G=window.c_type())
        x[part] = images if bias is None else images + widen(bias).reshape(-1, *[1] * len(window.input))
    return x


def filter_adjoint(x: Array, y: Array, window: Layout, groups: int) -> Array:
    shape = (y.shape[1], x.shape[1] // groups, *window.kernel)
    w = xp_of(x).zeros(shape, dtypes.accumulator(x.dtype))
    for part in _parts(x, x.shape[1], window):
        columns = _grouped_columns(x[part], window, groups)
        w += (_grouped(y[part].swapaxes(0, 1), groups) @ columns.swapaxes(1, 2)).reshape(shape)
    return cast(w, x.dtype)


def _parts(batch: Array, channels: int, window: Layout) -> list[slice]:
    limit = _CPU_COLUMNS if isinstance(batch, np.ndarray) else _GPU_COLUMNS
    step = max(1, limit // max(1, channels * window.taps * math.prod(window.output)))
    return [slice(start, start + step) for start in range(0, len(batch), step)]


def _grouped(array: Array, groups: int) -> Array:
    """(rows, ...) as one matrix for each group of rows."""
    return widen(array).reshape(groups, len(array) // groups, math.prod(array.shape[1:]))


def _grouped_columns(x: Array, window: Layout, groups: int) -> Array:
    batch, channels = x.shape[:2]
    windows = batch * math.prod(window.output)
    shape = (channels, window.taps, batch, *window.output)
    columns = _UNFOLD(
        widen(x), window, batch, channels, shape=shape, size=channels * windows, G=window.c_type()
    )
    return columns.reshape(groups, channels // groups * window.taps, windows)


@functools.lru_cache(maxsize=128)
def _tap_slices(window: Layout) -> list[tuple[int, Any, Any]]:
    """Each tap, with the windows where it is real and the elements that it reads."""
    steps = [map(axis.step_slices, range(axis.steps)) for axis in window.axes if isinstance(axis, Sliding)]
    return [
        (tap, (..., *(outputs for outputs, _ in pairs)), (..., *(inputs for _, inputs in pairs)))
        for tap, pairs in enumerate(itertools.product(*steps))
    ]


def _unfold_twin(images: Array, window: Layout, batch: int, channels: int) -> Array:
    columns = np.zeros((channels, window.taps, batch, *window.output), images.dtype)
    for tap, outputs, inputs in _tap_slices(window):
        columns[:, tap][outputs] = images.swapaxes(0, 1)[inputs]
    return columns


def _fold_twin(columns: Array, window: Layout, batch: int, channels: int) -> Array:
    images = np.zeros((channels, batch, *window.input), columns.dtype)
    for tap, outputs, inputs in _tap_slices(window):
        images[inputs] += columns[:, tap][outputs]
    return images.swapaxes(0, 1)


_SOURCE = Path(__file__).with_suffix(".cu")
_UNFOLD = Kernel(_SOURCE, "unfold", twin=_unfold_twin)
_FOLD = Kernel(_SOURCE, "fold", twin=_fold_twin)
