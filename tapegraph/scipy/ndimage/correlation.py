"""The correlation that every linear filter is made of.

SciPy or CuPy correlates an image that has zeros around it. The adjoint of that is a correlation too, with the
weights reversed. Any other border is padded on first and cut off afterwards, so `pad` sees to its gradient.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapegraph.backend import scipy_library
from tapegraph.backend.devices import CPU, Array, Shape
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.sampling import lags
from tapegraph.numpy.namespace import Lacking, as_array
from tapegraph.ops import checks
from tapegraph.ops.arrays.joining import pad
from tapegraph.ops.arrays.layout import flip
from tapegraph.scipy.ndimage.arguments import PAD_MODES, by_parts, extended, is_zero, require_mode

_TINY = 2.0**-20  # for the largest weight


def correlated(
    x: Tensor, weights: Tensor, mode: str, cval: Any, origins: Sequence[int], is_mean: bool = False
) -> Tensor:
    """Correlate `x` with weights that have as many axes. `is_mean` promises equal weights that sum to 1."""
    require_mode(mode)
    if weights.dtype.kind == "c":
        raise Lacking("complex weights")
    if weights.ndim != x.ndim or not weights.size:
        raise RuntimeError(f"expected weights with {x.ndim} axes, none empty, got {weights.shape}")
    centres = tuple(
        [n // 2 + checks.integer(k, "origin") for n, k in zip(weights.shape, origins, strict=True)]
    )
    widths = _reach(weights.shape, centres)
    if any(min(pair) < 0 for pair in widths):
        raise ValueError(f"expected an origin that lies within the weights {weights.shape}, got {origins}")
    if not (x.size and x.ndim):
        return x * weights.sum().astype(x.dtype)
    weights = weights.astype(x.real.dtype, copy=False)

    def correlate(part: Tensor) -> Tensor:
        return _correlate(part, weights, centres, is_mean)

    if PAD_MODES[mode] == "constant" and is_zero(cval):
        return by_parts(correlate, x)
    inside = [slice(centre, centre + n) for centre, n in zip(centres, x.shape, strict=True)]
    return by_parts(correlate, extended(x, widths, mode, cval))[tuple(inside)]


def correlated_along(
    x: Tensor, weights: Any, axis: int, mode: str, cval: Any = 0, origin: int = 0, is_mean: bool = False
) -> Tensor:
    weights, axis = as_array(weights, x.device), checks.one_axis(axis, x.ndim)
    if weights.ndim != 1:
        raise RuntimeError(f"expected a vector of weights, got shape {weights.shape}")
    shape, origins = [1] * x.ndim, [0] * x.ndim
    shape[axis], origins[axis] = len(weights), origin
    return correlated(x, weights.reshape(shape), mode, cval, origins, is_mean)


def _reach(shape: Shape, centres: Shape) -> list[tuple[int, int]]:
    """Return how many weights lie before and after the centre, along each axis."""
    return [(centre, n - 1 - centre) for n, centre in zip(shape, centres, strict=True)]


@op(higher_order=True)
def _correlate(x: Tensor, weights: Tensor, centres: Shape, is_mean: bool = False) -> Result:
    shape = weights.shape
    y = _by_library(x._array, weights._array, centres, is_mean and x.device == CPU)
    return Tensor(y), (
        lambda gy: _adjoint(gy, weights, centres, is_mean),
        lambda gy: _correlate_images(x, gy, shape, centres),
    )


def _adjoint(y: Tensor, weights: Tensor, centres: Shape, is_mean: bool = False) -> Tensor:
    return _correlate(
        y, flip(weights), tuple([after for _, after in _reach(weights.shape, centres)]), is_mean
    )


@op(higher_order=True)
def _correlate_images(x: Tensor, y: Tensor, shape: Shape, centres: Shape) -> Result:
    """Return the gradient, for weights of that shape, of the dot product of `y` and the filtered `x`."""
    padded = pad(x, _reach(shape, centres)), pad(y, [(0, n - 1) for n in shape])
    return Tensor(lags.partial_sums(padded[0]._array, padded[1]._array, shape)).sum(-1), (
        lambda gw: _adjoint(y, gw, centres),
        lambda gw: _correlate(x, gw, centres),
    )


def _by_library(x: Array, weights: Array, centres: Shape, by_running_sum: bool) -> Array:
    if isinstance(weights, np.ndarray) and 0 < (largest := float(abs(weights).max())) < _TINY:
        # SciPy takes weights under 2e-16 for 0, and a second derivative has gradients in their place.
        exponent = math.frexp(largest)[1]
        return np.ldexp(_by_library(x, np.ldexp(weights, -exponent), centres, False), exponent)
    origins = [centre - n // 2 for n, centre in zip(weights.shape, centres, strict=True)]
    if weights.size not in weights.shape:
        return scipy_library.call("ndimage.correlate", x, weights, mode="constant", origin=origins)
    axis = weights.shape.index(weights.size)
    name, line = ("uniform_filter1d", weights.size) if by_running_sum else ("correlate1d", weights.ravel())
    return scipy_library.call(f"ndimage.{name}", x, line, axis, mode="constant", origin=origins[axis])
