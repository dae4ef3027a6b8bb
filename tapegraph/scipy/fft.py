"""`scipy.fft` on tensors. `overwrite_x` and `workers` are hints, and are ignored.

Each cosine or sine transform of n numbers is the real or imaginary part of a Fourier transform of length 2m:

    y[k] = 2 * sum(x[j] * cos(pi * (k + p) * (j + q) / m) for j in range(n))

Its type sets the offsets p and q, and m, which is n or next to it. A sample with `j + q` at 0 or m is its own
mirror image, and so counts half.
"""

import math
from typing import Any

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.engine.create import tensor
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import Function, Lacking, as_arrays, in_place_of, the_rest_of
from tapegraph.ops import checks
from tapegraph.ops.arrays.layout import moveaxis
from tapegraph.ops.elementwise.complex_numbers import is_complex
from tapegraph.ops.elementwise.rules import conjugated
from tapegraph.ops.operands import inexact
from tapegraph.ops.signals import fourier

_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}

# For each type, p, q and `m - n`.
_COSINES = {1: (0, 0, -1), 2: (0, 0.5, 0), 3: (0.5, 0, 0), 4: (0.5, 0.5, 0)}
_SINES = {1: (1, 1, 1), 2: (1, 0.5, 0), 3: (0.5, 1, 0), 4: (0.5, 0.5, 0)}


def _published(name: str, ours: Function) -> Function:
    ours.__name__ = ours.__qualname__ = name
    return in_place_of("scipy.fft")(ours)


def _opposite(norm: str | None) -> str:
    """Return the norm that makes one direction scale as `norm` makes the other."""
    checks.require_choice(norm, "norm", _OPPOSITE_NORMS)
    return _OPPOSITE_NORMS[norm]


def _operand(x: Any, plan: Any = None) -> Tensor:
    if plan is not None:
        raise Lacking("a plan")
    return inexact(as_arrays(x)[0])


def _lengths(s: Any) -> tuple[int, ...] | None:
    return None if s is None else checks.integers(s, "a length")


def _of_one_axis(transform: Function) -> Function:
    def ours(
        x: Any,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        *,
        plan: Any = None,
    ) -> Any:
        return transform(_operand(x, plan), n, axis, norm)

    return _published(transform.__name__, ours)


def _of_many_axes(name: str, transform: Function) -> tuple[Function, Function]:
    """Return the functions such as `fft2` and `fftn`, which differ only in their default axes."""

    def with_default(default: tuple[int, int] | None) -> Function:
        def ours(
            x: Any,
            s: Any = None,
            axes: Any = default,
            norm: str | None = None,
            overwrite_x: bool = False,
            workers: int | None = None,
            *,
            plan: Any = None,
        ) -> Any:
            return transform(_operand(x, plan), _lengths(s), axes, norm)

        return ours

    return _published(f"{name}2", with_default((-2, -1))), _published(f"{name}n", with_default(None))


def _hfftn(x: Tensor, s: Any, axes: Any, norm: str | None) -> Tensor:
    return fourier.irfftn(conjugated(x), s, axes, _opposite(norm))


def _ihfftn(x: Tensor, s: Any, axes: Any, norm: str | None) -> Tensor:
    return conjugated(fourier.rfftn(x, s, axes, _opposite(norm)))


fft, ifft = _of_one_axis(fourier.fft), _of_one_axis(fourier.ifft)
rfft, irfft = _of_one_axis(fourier.rfft), _of_one_axis(fourier.irfft)
hfft, ihfft = _of_one_axis(fourier.hfft), _of_one_axis(fourier.ihfft)
fft2, fftn = _of_many_axes("fft", fourier.fftn)
ifft2, ifftn = _of_many_axes("ifft", fourier.ifftn)
rfft2, rfftn = _of_many_axes("rfft", fourier.rfftn)
irfft2, irfftn = _of_many_axes("irfft", fourier.irfftn)
hfft2, hfftn = _of_many_axes("hfft", _hfftn)
ihfft2, ihfftn = _of_many_axes("ihfft", _ihfftn)


@in_place_of("scipy.fft")
def fftshift(x: Any, axes: Any = None) -> Tensor:
    """Roll frequency 0 to the middle."""
    return fourier.fftshift(as_arrays(x)[0], axes)


@in_place_of("scipy.fft")
def ifftshift(x: Any, axes: Any = None) -> Tensor:
    """The inverse of `fftshift`."""
    return fourier.ifftshift(as_arrays(x)[0], axes)


def _trigonometric(
    x: Tensor, n: int, is_sine: bool, type: int, norm: str | None, is_orthogonal: bool
) -> Tensor:
    """Return the cosine or sine transform along the last axis, which is first cropped or padded to `n`."""
    if is_complex(x):
        real, imag = (
            _trigonometric(part, n, is_sine, type, norm, is_orthogonal) for part in (x.real, x.imag)
        )
        return real + 1j * imag
    p, q, extra = (_SINES if is_sine else _COSINES)[type]
    if min(n, m := n + extra) < 1:
        raise ValueError(f"expected a length of at least {max(1, 1 - extra)} to transform, got {n}")
    x = x[..., :n]
    j, k = np.arange(x.shape[-1]), np.arange(n)
    before = np.where((j + q) % m, 1, math.sqrt(0.5) if is_orthogonal else 0.5)
    after = np.where((k + p) % m, 2, math.sqrt(2) if is_orthogonal else 2)
    after = after * np.exp(-1j * np.pi * (k + p) * q / m) * (1j if is_sine else 1)
    after = after / {"ortho": math.sqrt(2 * m), "forward": 2 * m}.get(norm or "backward", 1)
    dtype = dtypes.complex_of(x.dtype)
    if p % 1:
        spectrum = fourier.fft(x * tensor(before * np.exp(-1j * np.pi * p * j / m), dtype, x.device), 2 * m)
    else:  # a whole offset only moves the frequencies, so the input stays real
        spectrum = fourier.rfft(x * tensor(before, x.dtype, x.device), 2 * m)[..., int(p) :]
    return (spectrum[..., :n] * tensor(after, dtype, x.device)).real.copy()


def _trigonometric_pair(name: str) -> tuple[Function, Function]:
    """Return the functions such as `idct` and `idctn`."""
    is_inverse, is_sine = name.startswith("i"), name.endswith("dst")

    def of_many_axes(
        x: Any,
        type: int = 2,
        s: Any = None,
        axes: Any = None,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        orthogonalize: bool | None = None,
    ) -> Tensor:
        checks.require_choice(type, "type", _COSINES)
        checks.require_choice(norm, "norm", _OPPOSITE_NORMS)
        y, lengths = _operand(x), _lengths(s)
        axes = checks.many_axes(range(-len(lengths), 0) if axes is None and lengths else axes, y.ndim)
        if lengths is not None and len(lengths) != len(axes):
            raise ValueError(f"expected a length for each of the axes {axes}, got {s}")
        is_orthogonal = norm == "ortho" if orthogonalize is None else orthogonalize
        if is_inverse:
            type, norm = {2: 3, 3: 2}.get(type, type), _opposite(norm)
        for axis, length in zip(axes, lengths or [-1] * len(axes), strict=True):
            rows, n = moveaxis(y, axis, -1), y.shape[axis] if length == -1 else length
            y = moveaxis(_trigonometric(rows, n, is_sine, type, norm, is_orthogonal), -1, axis)
        return y

    def of_one_axis(
        x: Any,
        type: int = 2,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        orthogonalize: bool | None = None,
    ) -> Tensor:
        length = None if n is None else checks.count(n, "n")
        return of_many_axes(x, type, length, axis, norm, orthogonalize=orthogonalize)

    return _published(name, of_one_axis), _published(f"{name}n", of_many_axes)


dct, dctn = _trigonometric_pair("dct")
idct, idctn = _trigonometric_pair("idct")
dst, dstn = _trigonometric_pair("dst")
idst, idstn = _trigonometric_pair("idst")

__getattr__ = the_rest_of("scipy.fft")
