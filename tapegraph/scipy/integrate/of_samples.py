"""Integrals of sampled values."""

from typing import Any

import numpy as np

from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import Lacking, as_array, device_for, in_place_of
from tapegraph.ops.arrays.joining import concatenate, stack
from tapegraph.ops.arrays.layout import broadcast_to, moveaxis
from tapegraph.ops.operands import beside, inexact

_integrate = in_place_of("scipy.integrate")


def _samples_and_steps(y: Any, x: Any, dx: Any, axis: int) -> tuple[Tensor, Tensor]:
    """Return the samples and the lengths of the intervals between them, with `axis` last."""
    device = device_for((y, x, dx))
    samples = moveaxis(inexact(as_array(y, device)), axis, -1)
    if x is not None:
        given = inexact(as_array(x, device))
    else:
        given = beside(samples, dx) if type(dx) in (int, float) else inexact(as_array(dx, device))
    given = moveaxis(given, axis, -1) if given.ndim > 1 else given
    if x is None:
        return samples, broadcast_to(given, (*given.shape[:-1], max(samples.shape[-1] - 1, 0)))
    if given.shape[-1:] != samples.shape[-1:]:
        raise ValueError(f"expected x to have {samples.shape[-1]} points along the axis, got {np.shape(x)}")
    return samples, given[..., 1:] - given[..., :-1]


def _under_lines(y: Tensor, h: Tensor) -> Tensor:
    """Return the area over each interval, by the trapezoidal rule."""
    return h * (y[..., 1:] + y[..., :-1]) / 2


def _under_parabolas(y: Tensor, h: Tensor) -> Tensor:
    """Return the area over each interval. Each pair shares a parabola, and an odd one borrows a neighbour."""
    if y.shape[-1] < 3:
        return _under_lines(y, h)
    left, middle, right = y[..., :-2:2], y[..., 1:-1:2], y[..., 2::2]
    first, second = h[..., :-1:2], h[..., 1::2]
    pairs = stack([_area(left, middle, right, first, second), _area(right, middle, left, second, first)], -1)
    areas = pairs.reshape(*pairs.shape[:-2], 2 * pairs.shape[-2])
    if y.shape[-1] % 2:
        return areas
    return concatenate(
        [areas, _area(y[..., -1], y[..., -2], y[..., -3], h[..., -1], h[..., -2])[..., None]], -1
    )


def _area(near: Tensor, middle: Tensor, far: Tensor, h: Tensor, other: Tensor) -> Tensor:
    """Return the area under the parabola through three samples, between the first two, `h` apart."""
    bend = ((far - middle) * (h / other) - (middle - near)) * (h / (h + other))
    return h * ((near + middle) / 2 - bend / 6)


def _running(areas: Tensor, initial: Any, axis: int) -> Tensor:
    sums = areas.cumsum(-1)
    if initial is not None:
        start = beside(sums, initial)
        start = broadcast_to(moveaxis(start, axis, -1) if start.ndim else start, (*sums.shape[:-1], 1))
        sums = concatenate([start, start + sums], -1)
    return moveaxis(sums, -1, axis)


@_integrate
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """The integral by the trapezoidal rule."""
    return _under_lines(*_samples_and_steps(y, x, dx, axis)).sum(-1)


@_integrate
def cumulative_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None) -> Tensor:
    """The integral up to each sample, by the trapezoidal rule."""
    if initial is not None and (isinstance(initial, Tensor) or initial != 0):
        raise ValueError(f"expected None or 0 for initial, got {initial}")
    return _running(_under_lines(*_samples_and_steps(y, x, dx, axis)), None if initial is None else 0, axis)


@_integrate
def simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """The integral by Simpson's rule."""
    return _under_parabolas(*_samples_and_steps(y, x, dx, axis)).sum(-1)


@_integrate
def cumulative_simpson(
    y: Any, *, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None
) -> Tensor:
    """The integral up to each sample, by Simpson's rule."""
    return _running(_under_parabolas(*_samples_and_steps(y, x, dx, axis)), initial, axis)


@_integrate
def romb(y: Any, dx: Any = 1.0, axis: int = -1, show: bool = False) -> Tensor:
    """The integral of 2**k + 1 samples by Romberg's method."""
    if show:
        raise Lacking("show")
    samples, h = _samples_and_steps(y, None, 1.0, axis)
    count = h.shape[-1]
    if count.bit_count() != 1:
        raise ValueError(f"expected 2**k + 1 samples, got {samples.shape[-1]}")
    strides = [2**k for k in range(count.bit_length())]
    estimates = stack([_under_lines(samples[..., ::n], n * h[::n]).sum(-1) for n in strides])
    for n in strides[1:]:  # each round of Richardson's extrapolation removes a term of the error
        estimates = estimates[:-1] + (estimates[:-1] - estimates[1:]) / (n * n - 1)
    return estimates[0] * dx  # type: ignore[no-any-return]
