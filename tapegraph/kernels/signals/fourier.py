"""Discrete Fourier transforms, by SciPy or cuFFT. Each result is divided by the length to the `power`."""

import functools
import math
from typing import Any

import numpy as np

from tapegraph.backend import copying, cufft, dtypes
from tapegraph.backend.common import WIDEST_ACCESS
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.compiler import fused, lazy

_NORMS = {0: "backward", 0.5: "ortho", 1: "forward"}  # by power, for the forward direction
_WORTH_THREADS = 2**16  # elements


def transform(z: Array, axes: Shape, is_inverse: bool, power: float) -> Array:
    """Return the transform of complex numbers along distinct axes."""
    if type(z) is lazy.LazyArray:  # whose scaling is fused with what follows
        y = z.namespace.on_real(lambda real: transform(real, axes, is_inverse, 0), z)
        return y * math.prod([z.shape[axis] for axis in axes]) ** -float(power)
    if isinstance(z, np.ndarray):
        return _on_host("ifftn" if is_inverse else "fftn", z, power, axes=axes)
    for start in range(0, len(axes), cufft.MAX_AXES):
        z = _on_gpu(z, axes[start : start + cufft.MAX_AXES], None, z.dtype, is_inverse, power)
    return z


def to_half(x: Array, axis: int, power: float) -> Array:
    """Return the transform of real numbers, at the frequencies from 0 up."""
    if isinstance(x, np.ndarray):
        return _on_host("rfft", x, power, axis=axis)
    return _on_gpu(x, (axis,), x.shape[axis] // 2 + 1, dtypes.complex_of(x.dtype), False, power)


def from_half(z: Array, axis: int, length: int, power: float) -> Array:
    """Return real numbers from their `length // 2 + 1` frequencies."""
    if isinstance(z, np.ndarray):
        return _on_host("irfft", z, power, n=length, axis=axis)
    z = copying.copy(z.swapaxes(axis, -1))  # cuFFT overwrites it, and does not ignore these parts
    z.imag[..., :: length if length % 2 else length // 2] = 0
    return _on_gpu(z, (z.ndim - 1,), length, dtypes.real_of(z.dtype), True, power).swapaxes(axis, -1)


def _on_host(name: str, x: Array, power: float, **options: Any) -> Array:
    import scipy.fft

    norm = _NORMS[1 - power if name.startswith("i") else power]
    return getattr(scipy.fft, name)(x, norm=norm, workers=-1 if x.size >= _WORTH_THREADS else 1, **options)


def _on_gpu(x: Array, axes: Shape, last: int | None, dtype: DType, is_inverse: bool, power: float) -> Array:
    """Transform up to three axes. `last` is the result's length along the last of them, if that changes."""
    order, is_moved = _with_last(axes, x.ndim)
    x = x.transpose(order) if is_moved else x
    if not x.flags.c_contiguous:
        x = copying.copy(x)
    if x.data.ptr % WIDEST_ACCESS:
        x = x.copy()
    shape = x.shape if last is None else (*x.shape[:-1], last)
    lengths = (x.shape if dtype.kind == "c" else shape)[-len(axes) :]
    y = cufft.transform((x, cufft.INVERSE if is_inverse else cufft.FORWARD), shape, dtype, lengths)
    if power:
        y = fused.evaluate("multiply", dtype, [y, math.prod(lengths) ** -float(power)])
    return y.transpose(copying.inverse(order)) if is_moved else y


@functools.cache
def _with_last(axes: Shape, ndim: int) -> tuple[Shape, bool]:
    order = (*[axis for axis in range(ndim) if axis not in axes], *sorted(axes))
    return order, order != tuple(range(ndim))
