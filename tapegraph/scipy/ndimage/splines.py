"""The prefilter, which turns pixels into the coefficients of a B-spline that passes through them.

It is a recursive filter. CuPy runs a whole line in one thread, and uploads its settings at each call, which a
CUDA graph cannot hold. So a GPU correlates with the filter's impulse response, which dies out quickly.
"""

import functools
from typing import Any

import numpy as np

from tapegraph.backend import dtypes, scipy_library
from tapegraph.backend.devices import CPU, Array
from tapegraph.backend.dtypes import DType
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.sampling.sampling import MAX_ORDER
from tapegraph.numpy.namespace import as_array, in_place_of
from tapegraph.ops import checks
from tapegraph.ops.arrays.layout import moveaxis
from tapegraph.scipy.ndimage.arguments import by_parts, image_and_output, require_mode
from tapegraph.scipy.ndimage.correlation import correlated_along

# How the prefilter extends a line in each mode. In all others it mirrors.
_BORDERS = {"reflect": "reflect", "grid-mirror": "reflect", "nearest": "reflect", "grid-wrap": "grid-wrap"}
_SHORT = 24  # pixels, from which SciPy's "reflect" is exact to rounding
_MAX_RADIUS = 64  # of an impulse response, which is by then below any rounding


@in_place_of("scipy.ndimage")
def spline_filter1d(
    input: Any, order: int = 3, axis: int = -1, output: Any = np.float64, mode: str = "mirror"
) -> Any:
    """The coefficients of the B-spline that interpolates an image along one axis."""
    require_order(order)
    x, out = image_and_output(input, output)
    return out.of(prefiltered(x, order, checks.one_axis(axis, x.ndim), mode))


@in_place_of("scipy.ndimage")
def spline_filter(input: Any, order: int = 3, output: Any = np.float64, mode: str = "mirror") -> Any:
    """The coefficients of the B-spline that interpolates an image."""
    require_order(order, least=2)
    x, out = image_and_output(input, output)
    for axis in range(x.ndim):
        x = prefiltered(x, order, axis, mode)
    return out.of(x)


def require_order(order: int, least: int = 0) -> None:
    if not least <= checks.integer(order, "order") <= MAX_ORDER:
        raise RuntimeError(f"expected a spline order from {least} to {MAX_ORDER}, got {order}")


def prefiltered(x: Tensor, order: int, axis: int, mode: str) -> Tensor:
    require_mode(mode)
    border, length = _BORDERS.get(mode, "mirror"), x.shape[axis]
    if order < 2 or length < 2:
        return x
    if border == "reflect" and length < _SHORT:
        # SciPy's filter is then slightly off, and not symmetric. So its own matrix is used.
        matrix = as_array(_responses(np.eye(length), order, border), x.device)
        lines = moveaxis(x, axis, -1).astype(dtypes.promote(x.dtype, dtypes.float64), copy=False)
        return moveaxis(lines @ matrix, -1, axis).astype(x.dtype, copy=False)
    if x.device != CPU:
        weights = _impulse_response(order, dtypes.real_of(x.dtype))
        return correlated_along(x, weights, axis, border.removeprefix("grid-"))
    return by_parts(lambda part: _spline_filter1d(part, order, axis, border), x)


def _responses(lines: Array, order: int, border: str) -> Array:
    return scipy_library.call("ndimage.spline_filter1d", lines, order, mode=border)


@functools.cache
def _impulse_response(order: int, dtype: DType) -> Array:
    response = _responses(np.eye(2 * _MAX_RADIUS + 1)[_MAX_RADIUS], order, "mirror")
    return response[abs(response) > dtypes.epsilon(dtype) / 8].astype(dtype)


@op(higher_order=True)
def _spline_filter1d(x: Tensor, order: int, axis: int, mode: str) -> Result:
    def backward(gy: Tensor) -> Tensor:
        if mode != "mirror":  # the filter's matrix is symmetric
            return _spline_filter1d(gy, order, axis, mode)
        # A period of a mirrored line has its ends once and the rest twice. Weighted so, it is symmetric too.
        counts = np.full((gy.shape[axis], *[1] * (gy.ndim - 1 - axis)), 2, gy.dtype)
        counts[[0, -1]] = 1
        return _spline_filter1d(gy / Tensor(counts), order, axis, mode) * Tensor(counts)

    return Tensor(
        scipy_library.call("ndimage.spline_filter1d", x._array, order, axis, x.dtype, mode)
    ), backward
