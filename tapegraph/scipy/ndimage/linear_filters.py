"""The linear filters, with gradients for the image, the weights, `sigma` and `cval`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import as_array, in_place_of
from tapegraph.ops import checks
from tapegraph.ops.arrays.layout import expand_dims, flip
from tapegraph.ops.elementwise.compare import where
from tapegraph.ops.elementwise.maths import exp, sqrt
from tapegraph.scipy.ndimage.arguments import image_and_output, on_host, per_axis
from tapegraph.scipy.ndimage.correlation import correlated, correlated_along

Modes = str | Sequence[str]

_MIN_SIGMA = 1e-15  # up to which SciPy leaves an axis alone

ndimage = in_place_of("scipy.ndimage")


@ndimage
def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Correlate an image with weights that have an axis for each of `axes`."""
    x, out = image_and_output(input, output, weights)
    weights, origins = _over_all_axes(x, weights, origin, axes)
    return out.of(correlated(x, weights, mode, cval, origins))


@ndimage
def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Convolve an image with weights that have an axis for each of `axes`."""
    x, out = image_and_output(input, output, weights)
    weights, origins = _over_all_axes(x, weights, origin, axes)
    return out.of(correlated(x, flip(weights), mode, cval, list(map(_flipped, origins, weights.shape))))


def _over_all_axes(x: Tensor, weights: Any, origin: Any, axes: Any) -> tuple[Tensor, list[int]]:
    """Return the weights and the origins for every axis of `x`."""
    weights, axes = as_array(weights, x.device), checks.many_axes(axes, x.ndim)
    origins = per_axis(origin, len(axes), "origin")
    if weights.ndim != len(axes):
        raise RuntimeError(f"expected weights with {len(axes)} axes, got {weights.shape}")
    if len(axes) == x.ndim:  # SciPy then ignores their order
        return weights, origins
    others = [axis for axis in range(x.ndim) if axis not in axes]
    return expand_dims(weights, others), _scattered(origins, axes, x.ndim)


def _scattered(values: Sequence[Any], axes: Sequence[int], ndim: int) -> list[Any]:
    return [values[axes.index(axis)] if axis in axes else 0 for axis in range(ndim)]


def _flipped(origin: int, length: int) -> int:
    """Return the origin that marks the same weight when their order is reversed."""
    return length % 2 - 1 - origin


@ndimage
def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """Correlate an image with a vector along one axis."""
    x, out = image_and_output(input, output, weights)
    return out.of(correlated_along(x, weights, axis, mode, cval, origin))


@ndimage
def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """Convolve an image with a vector along one axis."""
    x, out = image_and_output(input, output, weights)
    weights = flip(as_array(weights, x.device))
    return out.of(correlated_along(x, weights, axis, mode, cval, _flipped(origin, weights.size)))


@ndimage
def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """The mean of `size` neighbours along one axis."""
    x, out = image_and_output(input, output)
    return out.of(_mean_along(x, checks.count(size, "size"), axis, mode, cval, origin))


@ndimage
def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Modes = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The mean of a box of neighbours."""
    x, out = image_and_output(input, output)
    for axis, length, border, offset in _by_axis(x, axes, size=size, mode=mode, origin=origin):
        if length > 1:
            x = _mean_along(x, int(length), axis, border, cval, offset)
    return out.of(x)


def _mean_along(x: Tensor, size: int, axis: int, mode: str, cval: Any, origin: int) -> Tensor:
    return correlated_along(x, np.full(size, 1 / size), axis, mode, cval, origin, is_mean=True)


def _by_axis(x: Tensor, axes: Any, **settings: Any) -> list[tuple[Any, ...]]:
    """Return each of `axes`, followed by its value of each setting."""
    axes = checks.many_axes(axes, x.ndim)
    return list(zip(axes, *[per_axis(each, len(axes), name) for name, each in settings.items()], strict=True))


@ndimage
def gaussian_filter1d(
    input: Any,
    sigma: Any,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Any:
    """Convolve with a Gaussian or its derivative along one axis. See `gaussian_filter`."""
    x, out = image_and_output(input, output, sigma)
    return out.of(_gaussian(x, sigma, order, mode, cval, truncate, radius, axis))


@ndimage
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Modes = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    """Convolve with a Gaussian or its derivatives.

    The filter's length follows from `sigma`, so without `radius` a tensor for it is read on the host.
    """
    x, out = image_and_output(input, output, sigma)
    return out.of(_gaussian(x, sigma, order, mode, cval, truncate, radius, axes))


def _gaussian(
    x: Tensor,
    sigma: Any,
    order: Any,
    mode: Modes,
    cval: Any,
    truncate: float = 4.0,
    radius: Any = None,
    axes: Any = None,
) -> Tensor:
    for axis, width, count, border, reach in _by_axis(
        x, axes, sigma=sigma, order=order, mode=mode, radius=radius
    ):
        if isinstance(width, Tensor) or not width <= _MIN_SIGMA:
            reach = int(truncate * max(on_host(width), 0) + 0.5) if reach is None else reach
            weights = _gaussian_weights(
                width, checks.count(count, "order", 0), checks.count(reach, "radius", 0)
            )
            x = correlated_along(x, weights, axis, border, cval)
    return x


def _gaussian_weights(sigma: Any, order: int, radius: int) -> Any:
    places = np.arange(-radius, radius + 1.0)
    if not isinstance(sigma, Tensor):
        return _bell(places, float(sigma), order, np.exp)
    at, is_sharp = as_array(places, sigma.device), sigma <= _MIN_SIGMA
    return where(is_sharp, at == 0, _bell(at, where(is_sharp, 1, sigma.astype(dtypes.float64)), order, exp))


def _bell(places: Any, sigma: Any, order: int, exp: Any) -> Any:
    """Return a Gaussian that sums to 1, or its derivative at `-places` by Hermite's recurrence."""
    variance = sigma * sigma
    bell = exp(-0.5 / variance * places**2)
    before, weights = 0, bell / bell.sum()
    for n in range(order):
        before, weights = weights, (places * weights - n * before) / variance
    return weights


@ndimage
def sobel(input: Any, axis: int = -1, output: Any = None, mode: Modes = "reflect", cval: Any = 0.0) -> Any:
    """The central difference along `axis`, smoothed by [1, 2, 1] along the others."""
    x, out = image_and_output(input, output)
    return out.of(_smoothed_difference(x, [1.0, 2.0, 1.0], axis, mode, cval))


@ndimage
def prewitt(input: Any, axis: int = -1, output: Any = None, mode: Modes = "reflect", cval: Any = 0.0) -> Any:
    """The central difference along `axis`, smoothed by [1, 1, 1] along the others."""
    x, out = image_and_output(input, output)
    return out.of(_smoothed_difference(x, [1.0, 1.0, 1.0], axis, mode, cval))


def _smoothed_difference(x: Tensor, smoothing: list[float], axis: int, mode: Modes, cval: Any) -> Tensor:
    axis, modes = checks.one_axis(axis, x.ndim), per_axis(mode, x.ndim, "mode")
    x = correlated_along(x, [-1.0, 0.0, 1.0], axis, modes[axis], cval)
    for other in range(x.ndim):
        if other != axis:
            x = correlated_along(x, smoothing, other, modes[other], cval)
    return x


@ndimage
def laplace(
    input: Any, output: Any = None, mode: Modes = "reflect", cval: Any = 0.0, *, axes: Any = None
) -> Any:
    """The sum of the second differences along `axes`."""
    x, out = image_and_output(input, output)
    borders = _by_axis(x, axes, mode=mode)
    terms = [correlated_along(x, [1.0, -2.0, 1.0], axis, border, cval) for axis, border in borders]
    return out.of(sum(terms[1:], terms[0]) if terms else x)


@ndimage
def gaussian_laplace(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Modes = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Any:
    """The sum of a Gaussian's second derivatives along `axes`. It smooths only along those."""
    x, out = image_and_output(input, output, sigma)
    if len(axes := checks.many_axes(axes, x.ndim)) < x.ndim:
        sigma = _scattered(per_axis(sigma, len(axes), "sigma"), axes, x.ndim)
    terms = _gaussian_derivatives(x, sigma, 2, mode, cval, axes, kwargs)
    return out.of(sum(terms[1:], terms[0]) if terms else x)


@ndimage
def gaussian_gradient_magnitude(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Modes = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Any:
    """The norm of a Gaussian's derivatives along `axes`. Where it is 0, so is its gradient."""
    x, out = image_and_output(input, output, sigma)
    squares = [y * y for y in _gaussian_derivatives(x, sigma, 1, mode, cval, axes, kwargs)]
    if not squares:
        return out.of(x)
    total = sum(squares[1:], squares[0])
    is_flat = total == 0
    return out.of(where(is_flat, 0, sqrt(where(is_flat, 1, total))))


def _gaussian_derivatives(
    x: Tensor, sigma: Any, order: int, mode: Modes, cval: Any, axes: Any, options: dict[str, Any]
) -> list[Tensor]:
    return [
        _gaussian(x, sigma, _scattered([order], [axis], x.ndim), border, cval, **options)
        for axis, border in _by_axis(x, axes, mode=mode)
    ]
