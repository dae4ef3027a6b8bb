"""Elementwise functions and matrix products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.engine.create import as_tensor
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.ops import checks, operands
from tapegraph.ops.arrays import joining
from tapegraph.ops.elementwise import arithmetic, compare, maths
from tapegraph.ops.matrices import einsum as summation
from tapegraph.ops.matrices import linalg, norms, solving
from tapegraph.pytorch.forms import also, spelling

# fmt: off
__all__ = [
    "absolute", "acos", "acosh", "addcdiv", "addcmul", "addmm", "allclose", "asin", "asinh", "atan", "atan2",
    "atanh", "baddbmm", "bitwise_not", "bmm", "cdist", "clamp", "clamp_max", "clamp_min", "complex",
    "deg2rad", "digamma", "div", "einsum", "eq", "erfc", "erfinv", "frac", "ge", "gt", "inverse", "isclose",
    "le", "lerp", "lgamma", "logit", "lt", "mm", "mul", "mv", "nan_to_num", "ne", "neg", "polar", "pow",
    "rad2deg", "rsqrt", "sub", "true_divide", "view_as_complex", "view_as_real", "xlogy",
]
# fmt: on

absolute, neg, true_divide, atan2 = arithmetic.abs, arithmetic.negative, arithmetic.divide, maths.arctan2
eq, ne, lt, le = compare.equal, compare.not_equal, compare.less, compare.less_equal
gt, ge, bitwise_not = compare.greater, compare.greater_equal, compare.invert
clamp, inverse = compare.clip, solving.inv


def _floats(input: Operand) -> Tensor:
    """Return a tensor in which integers have become float32, as they do in PyTorch's functions."""
    x = as_tensor(input)
    return x if x.dtype in dtypes.INEXACT else x.astype(dtypes.float32)


def of_floats(op: Callable[[Operand], Tensor], name: str | None = None) -> Callable[[Operand], Tensor]:
    """Return an op for which integers count as float32, where NumPy's would give float64."""

    def call(input: Operand) -> Tensor:
        return op(
            input if isinstance(input, Tensor) and input._array.dtype in dtypes.INEXACT else _floats(input)
        )

    call.__name__ = call.__qualname__ = name or op.__name__
    call.__doc__ = op.__doc__
    return call


acos = of_floats(maths.arccos, "acos")
asin = of_floats(maths.arcsin, "asin")
atan = of_floats(maths.arctan, "atan")
acosh = of_floats(maths.arccosh, "acosh")
asinh = of_floats(maths.arcsinh, "asinh")
atanh = of_floats(maths.arctanh, "atanh")


def _promoted(a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """Return two operands, as float32 if they are integers and a Python float."""
    if isinstance(a, Tensor) and isinstance(b, float):
        return _floats(a), b
    return (a, _floats(b)) if isinstance(a, float) and isinstance(b, Tensor) else (a, b)


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor if isinstance(x, int | float) else mul(x, factor)


@spelling
def add(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """`input + alpha * other`."""
    return arithmetic.add(*_promoted(input, _times(other, alpha)))


@spelling
def sub(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """`input - alpha * other`."""
    return arithmetic.subtract(*_promoted(input, _times(other, alpha)))


@spelling
def mul(input: Operand, other: Operand) -> Tensor:
    """`input * other`."""
    return arithmetic.multiply(*_promoted(input, other))


@spelling
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, which `rounding_mode` may round by "floor" or "trunc"."""
    checks.require_choice(rounding_mode, "rounding_mode", (None, "floor", "trunc"))
    if rounding_mode is None:
        return arithmetic.divide(input, other)
    a, b = operands.tensors(*_promoted(input, other))
    if rounding_mode == "floor":
        return a // b
    return maths.trunc(a / b) if {a.dtype, b.dtype} & dtypes.INEXACT else (a - arithmetic.fmod(a, b)) // b


@spelling
def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`."""
    return arithmetic.power(*_promoted(input, exponent))


@spelling
def rsqrt(input: Operand) -> Tensor:
    """`1 / sqrt(input)`."""
    x = _floats(input)
    return operands.narrow(arithmetic.reciprocal(maths.sqrt(operands.wide(x))), x.dtype)


@spelling
def frac(input: Operand) -> Tensor:
    """The part after the point, with the sign of the input."""
    return as_tensor(input) - maths.trunc(input)


@spelling
def deg2rad(input: Operand) -> Tensor:
    """Degrees as radians."""
    return _floats(input) * (math.pi / 180)


@spelling
def rad2deg(input: Operand) -> Tensor:
    """Radians as degrees."""
    return _floats(input) * (180 / math.pi)


@spelling
def clamp_min(input: Operand, min: Operand) -> Tensor:
    """`clip` from below."""
    return compare.clip(input, min)


@spelling
def clamp_max(input: Operand, max: Operand) -> Tensor:
    """`clip` from above."""
    return compare.clip(input, None, max)


@spelling
def lerp(input: Operand, end: Operand, weight: Operand) -> Tensor:
    """The point `weight` of the way from `input` to `end`. It is exact at both ends."""
    start, stop = operands.tensors(input, end)
    gap = stop - start
    if isinstance(weight, int | float):
        return start + gap * weight if abs(weight) < 0.5 else stop - gap * (1 - weight)
    share = operands.beside(start, weight)
    return compare.where(abs(share) < 0.5, start + gap * share, stop - gap * (1 - share))


@spelling
def addcmul(input: Operand, tensor1: Operand, tensor2: Operand, *, value: float = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return arithmetic.add(input, arithmetic.multiply(_times(tensor1, value), tensor2))


@spelling
def addcdiv(input: Operand, tensor1: Operand, tensor2: Operand, *, value: float = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    return arithmetic.add(input, arithmetic.divide(_times(tensor1, value), tensor2))


@spelling
def nan_to_num(
    input: Operand, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """A copy with numbers in place of NaN and the infinities, by default 0 and the dtype's limits."""
    return np.nan_to_num(as_tensor(input), nan=nan or 0.0, posinf=posinf, neginf=neginf)  # type: ignore[return-value]


@spelling
def logit(input: Operand, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. `eps` keeps the input that far from 0 and 1."""
    x = _floats(input) if eps is None else _floats(input).clip(eps, 1 - eps)
    return maths.log(x / (1 - x))


def _special(name: str, *inputs: Operand) -> Tensor:
    from tapegraph.scipy import special  # which imports SciPy

    given = [_floats(x) for x in operands.tensors(*inputs)]
    return operands.narrow(getattr(special, name)(*map(operands.wide, given)), given[0].dtype)


@spelling
def erfc(input: Operand) -> Tensor:
    """`1 - erf(input)`."""
    return _special("erfc", input)


@spelling
def erfinv(input: Operand) -> Tensor:
    """The inverse of `erf`."""
    return _special("erfinv", input)


@spelling
def lgamma(input: Operand) -> Tensor:
    """The logarithm of the gamma function's absolute value."""
    return _special("gammaln", input)


@spelling
def digamma(input: Operand) -> Tensor:
    """The derivative of `lgamma`."""
    return _special("digamma", input)


@spelling
def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, and 0 where the input is 0."""
    return _special("xlogy", input, other)


@spelling
def isclose(
    input: Operand, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where the two are at most `atol + rtol * abs(other)` apart."""
    a, b = [operands.wide(_floats(x.detach())) for x in operands.tensors(input, other)]
    are_finite = compare.isfinite(a) & compare.isfinite(b)
    gap, scale = compare.keep(a, are_finite) - compare.keep(b, are_finite), compare.keep(abs(b), are_finite)
    is_close = (a == b) | (are_finite & (abs(gap) <= atol + rtol * scale))
    return is_close | (compare.isnan(a) & compare.isnan(b)) if equal_nan else is_close


@spelling
def allclose(
    input: Operand, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@spelling
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the two have the same shape and the same elements."""
    return input.shape == other.shape and bool((input == other).all())


@spelling
def complex(real: Operand, imag: Operand) -> Tensor:
    """`real + 1j * imag`."""
    return checks.float_input(real) + checks.float_input(imag) * 1j


@spelling
def polar(abs: Operand, angle: Operand) -> Tensor:
    """The complex numbers of those lengths and angles."""
    return complex(maths.cos(angle) * abs, maths.sin(angle) * abs)


@spelling
def view_as_complex(input: Operand) -> Tensor:
    """A complex copy of pairs along the last axis."""
    x = as_tensor(input)
    if x.shape[-1:] != (2,):
        raise ValueError(f"expected a last axis of length 2, got shape {x.shape}")
    return complex(x[..., 0], x[..., 1])


@spelling
def view_as_real(input: Operand) -> Tensor:
    """A copy with the real and the imaginary part along a new last axis."""
    x = as_tensor(input)
    if x.dtype.kind != "c":
        raise TypeError(f"expected complex numbers, got {x.dtype}")
    return joining.stack([x.real, x.imag], -1)


def _product(first: Operand, second: Operand, ndims: tuple[int, int]) -> Tensor:
    a, b = operands.tensors(first, second)
    if (a.ndim, b.ndim) != ndims or a.shape[:-2] != b.shape[:-2]:
        raise ValueError(
            f"expected {ndims[0]} and {ndims[1]} axes, with no broadcasting, got {a.shape} and {b.shape}; "
            "matmul takes any"
        )
    return linalg.matmul(a, b)


@spelling
def mm(input: Operand, mat2: Operand) -> Tensor:
    """The product of two matrices."""
    return _product(input, mat2, (2, 2))


@spelling
def bmm(input: Operand, mat2: Operand) -> Tensor:
    """The products of two batches of matrices."""
    return _product(input, mat2, (3, 3))


@spelling
def mv(input: Operand, vec: Operand) -> Tensor:
    """The product of a matrix and a vector."""
    return _product(input, vec, (2, 1))


def _added(input: Operand, product: Tensor, beta: float, alpha: float) -> Tensor:
    """Return `beta * input + alpha * product`. With `beta` 0 the input is not read, as in PyTorch."""
    scaled: Tensor = _times(product, alpha)
    return scaled + _times(input, beta) if beta else scaled


@spelling
def addmm(input: Operand, mat1: Operand, mat2: Operand, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    return _added(input, mm(mat1, mat2), beta, alpha)


@spelling
def baddbmm(input: Operand, batch1: Operand, batch2: Operand, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    return _added(input, bmm(batch1, batch2), beta, alpha)


def _is_list_of_operands(subscripts: Any, given: Any) -> bool:
    if not (isinstance(subscripts, str) and isinstance(given, list | tuple)):
        return False
    if "," in subscripts:
        return True
    # A list of one tensor could be an operand too, with one more axis than the subscripts name.
    letters = sum(map(str.isalpha, subscripts.partition("->")[0]))
    return len(given) == 1 and "." not in subscripts and getattr(given[0], "ndim", None) == letters


@also(summation.einsum, {2: _is_list_of_operands})
def einsum(equation: str, tensors: list[Tensor] | tuple[Tensor, ...], /) -> Tensor:
    return summation.einsum(equation, *tensors)


@spelling
def cdist(x1: Operand, x2: Operand, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """The `p`-norm distance from each row of x1 (..., P, M) to each of x2 (..., R, M), as (..., P, R)."""
    a, b = operands.tensors(x1, x2)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1]:
        raise ValueError(f"expected shapes (..., P, M) and (..., R, M), got {a.shape} and {b.shape}")
    if p != 2 or max(a.shape[-2], b.shape[-2]) <= 25 or compute_mode == "donot_use_mm_for_euclid_dist":
        return norms.vector_norm(a[..., :, None, :] - b[..., None, :, :], axis=-1, ord=p)
    # As in PyTorch, many rows go by a product, which is less exact but never holds all the differences.
    squares = (a * a).sum(-1)[..., :, None] + (b * b).sum(-1)[..., None, :] - 2 * (a @ b.mT)
    is_zero = squares <= 0
    return compare.keep(maths.sqrt(compare.where(is_zero, 1, squares)), ~is_zero)
