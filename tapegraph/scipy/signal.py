"""`scipy.signal` on tensors: convolution and correlation, by direct sums or by Fourier transforms."""

from typing import Any

import numpy as np
import scipy.fft
import scipy.signal

from tapegraph.backend import dtypes, scipy_library
from tapegraph.backend.devices import CPU, Shape
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import Lacking, as_arrays, in_place_of, the_rest_of
from tapegraph.ops import checks, operands
from tapegraph.ops.arrays import creation, joining, layout
from tapegraph.ops.elementwise import compare
from tapegraph.ops.elementwise.complex_numbers import is_complex
from tapegraph.ops.elementwise.rules import conjugated
from tapegraph.ops.signals import calculus, fourier
from tapegraph.ops.spatial import conv
from tapegraph.scipy.promotion import cast, common_floats

_ours = in_place_of("scipy.signal")

_PADDINGS = {
    **dict.fromkeys(("fill", "pad"), "constant"),
    **dict.fromkeys(("wrap", "circular"), "wrap"),
    **dict.fromkeys(("symm", "symmetric"), "symmetric"),
}
_MAX_DIRECT_AXES = 3


def _pair(in1: Any, in2: Any, mode: str) -> tuple[Tensor, Tensor, dtypes.DType]:
    """Return the checked operands, and the dtype that they promote to."""
    checks.require_choice(mode, "mode", ("full", "same", "valid"))
    a, v = as_arrays(in1, in2)
    if a.ndim != v.ndim:
        raise ValueError(f"expected as many axes in both inputs, got shapes {a.shape} and {v.shape}")
    if not (a.size and v.size):
        raise Lacking("an empty array")
    if a.dtype not in dtypes.INEXACT and v.dtype not in dtypes.INEXACT:  # which SciPy sums exactly
        raise Lacking("integers")
    return a, v, np.result_type(a.dtype, v.dtype)


def _is_second_larger(a: Tensor, v: Tensor, axes: Shape | range) -> bool:
    """Return whether the operands of mode "valid" must change places."""
    if all(a.shape[axis] >= v.shape[axis] for axis in axes):
        return False
    if any(a.shape[axis] > v.shape[axis] for axis in axes):
        raise ValueError(
            f"expected one input to fit inside the other for mode 'valid', got shapes {a.shape} and {v.shape}"
        )
    return True


def _widths(v: Tensor, mode: str) -> list[tuple[int, int]]:
    """Return the padding with which the valid part of a convolution with `v` is that of `mode`."""
    return [{"full": (m - 1, m - 1), "same": (m // 2, (m - 1) // 2), "valid": (0, 0)}[mode] for m in v.shape]


def _valid_sums(a: Tensor, v: Tensor) -> Tensor:
    """Return the valid part of the convolution, for operands of one dtype, of which `a` is the larger."""
    if a.ndim == 1:
        return calculus.convolve(a, v, "valid")
    if a.ndim == 2 and a.device == CPU:  # where `conv2d` would copy `a` for each element of `v`
        return _convolve2d_valid(a, v)
    if is_complex(a):
        real = _valid_sums(a.real, v.real) - _valid_sums(a.imag, v.imag)
        return real + 1j * (_valid_sums(a.real, v.imag) + _valid_sums(a.imag, v.real))
    layer = conv.conv2d if a.ndim == 2 else conv.conv3d
    y: Tensor = layer(a[None], layout.flip(v)[None, None])
    return y[0]


@op(higher_order=True)
def _convolve2d_valid(a: Tensor, v: Tensor) -> Result:
    return Tensor(scipy_library.call("signal.convolve2d", a.data, v.data, "valid")), (
        lambda gy: _convolve2d_valid(joining.pad(gy, _widths(v, "full")), conjugated(layout.flip(v))),
        lambda gy: _convolve2d_valid(conjugated(layout.flip(a)), gy),
    )


def _by_fourier(a: Tensor, v: Tensor, mode: str, axes: Shape) -> Tensor:
    """Convolve along `axes`, and broadcast along the others."""
    axes = tuple([axis for axis in axes if a.shape[axis] > 1 and v.shape[axis] > 1])
    full = [
        n + m - 1 if axis in axes else max(n, m)
        for axis, (n, m) in enumerate(zip(a.shape, v.shape, strict=True))
    ]
    shape = list(a.shape if mode == "same" else full)
    if mode == "valid":
        _is_second_larger(a, v, axes)
        for axis in axes:
            shape[axis] = abs(a.shape[axis] - v.shape[axis]) + 1
    if axes:
        lengths = [scipy.fft.next_fast_len(full[axis], real=True) for axis in axes]
        there, back = (fourier.fftn, fourier.ifftn) if is_complex(a) else (fourier.rfftn, fourier.irfftn)
        y = back(there(a, lengths, axes) * there(v, lengths, axes), lengths, axes)
    else:
        y = a * v
    middle = [slice((n - kept) // 2, (n - kept) // 2 + kept) for n, kept in zip(full, shape, strict=True)]
    return y[tuple(middle)].copy()


@_ours
def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Tensor:
    """The convolution along `axes`, by default all, by Fourier transforms."""
    a, v, _ = _pair(in1, in2, mode)
    if axes is not None and not np.size(axes):
        raise ValueError("expected at least one axis, got none")
    a, v = common_floats(operands.inexact(a), operands.inexact(v))
    return _by_fourier(a, v, mode, checks.many_axes(axes, a.ndim))


@_ours
def oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Any:
    """`fftconvolve`, which gives the same values as overlapping and adding."""
    return fftconvolve(in1, in2, mode, axes)


@_ours
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Tensor:
    """The convolution along all axes. `method` is "direct", "fft", or "auto" for SciPy's choice."""
    return _convolve(*_pair(in1, in2, mode), mode, method)


@_ours
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Tensor:
    """The convolution with the reversed conjugate of `in2`."""
    a, v, dtype = _pair(in1, in2, mode)
    return _convolve(a, conjugated(layout.flip(v)), dtype, mode, method)


def _convolve(a: Tensor, v: Tensor, dtype: dtypes.DType, mode: str, method: str) -> Tensor:
    checks.require_choice(method, "method", ("auto", "direct", "fft"))
    a, v = common_floats(a, v)
    if mode == "valid" and _is_second_larger(a, v, range(a.ndim)):
        a, v = v, a
    if method == "direct" and a.ndim > _MAX_DIRECT_AXES:
        raise Lacking(f"method='direct' for more than {_MAX_DIRECT_AXES} axes")
    has_sums = 1 <= a.ndim <= _MAX_DIRECT_AXES
    if method == "auto" and has_sums:  # for floats, SciPy's choice goes by the shapes alone
        method = scipy.signal.choose_conv_method(*[np.broadcast_to(0.0, x.shape) for x in (a, v)], mode)
    if method == "direct" and has_sums:
        return cast(_valid_sums(joining.pad(a, _widths(v, mode)), v), dtype)
    return cast(_by_fourier(a, v, mode, tuple(range(a.ndim))), dtype)


@_ours
def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Tensor:
    """The convolution of two matrices by direct sums. `boundary` says how `in1` goes on past its edges."""
    return _convolve2d(in1, in2, mode, boundary, fillvalue, is_correlation=False)


@_ours
def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Tensor:
    """The correlation of two matrices, with the options of `convolve2d`."""
    return _convolve2d(in1, in2, mode, boundary, fillvalue, is_correlation=True)


def _convolve2d(in1: Any, in2: Any, mode: str, boundary: str, fillvalue: Any, is_correlation: bool) -> Tensor:
    checks.require_choice(boundary, "boundary", _PADDINGS)
    a, v, fill = as_arrays(in1, in2, fillvalue)
    a, v, dtype = _pair(a, v, mode)
    if a.ndim != 2 or fill.size != 1:
        raise ValueError(
            f"expected two matrices and one fillvalue, got {a.shape}, {v.shape} and {fill.shape}"
        )
    a, v = common_floats(a, v)
    is_swapped = mode == "valid" and _is_second_larger(a, v, range(2))
    a, v = (v, a) if is_swapped else (a, v)
    widths = _widths(v, mode)
    if is_correlation:  # unlike `correlate`, it centres an even kernel from the other end
        v, widths = conjugated(layout.flip(v)), [pair[::-1] for pair in widths]
    padded = joining.pad(a, widths, _PADDINGS[boundary])
    if _PADDINGS[boundary] == "constant" and not (isinstance(fillvalue, int) and fillvalue == 0):
        is_inside = joining.pad(creation.ones_like(a, bool), widths)
        padded = compare.where(is_inside, padded, operands.narrow(fill.reshape(()), a.dtype))
    y = _valid_sums(padded, v)
    return cast(layout.flip(y) if is_swapped and is_correlation else y, dtype)


__getattr__ = the_rest_of("scipy.signal")
