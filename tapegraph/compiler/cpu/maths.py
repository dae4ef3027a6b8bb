"""Vectorised exp, log, sin and related functions, accurate to 4 ulp. The C library's are scalar.

Each brings its argument near 0 by an identity, and sums a series there.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapegraph.backend.dtypes import bool_, float32, float64
from tapegraph.compiler.cpu.ir import Lanes, Variable, alike, subroutine, suffix, where

# The first part of each constant ends in zeros, so that its product with a whole number is exact.
_LN2 = {
    float32: (0.693359375, math.log(2) - 0.693359375),
    float64: (float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")),
}
_HALF_PI = tuple(map(float.fromhex, ("0x1.921fb544p0", "0x1.0b4611a6p-34", "0x1.3198a2e037073p-69")))
_MAX_ANGLE = 1e6  # for which those parts suffice
_TERMS = {float32: (7, 4, 5), float64: (13, 10, 9)}  # of exp, log and sin
_ERF_NEAR, _ERF_FAR = 1.0, 4.0  # beyond the second, float32's erf is 1


def from_library(name: str, *given: Lanes) -> Lanes:
    """Call the C library's function for each lane."""
    x, *_ = operands = alike(*given)
    name += "f" if x.dtype == float32 else ""
    if x.width == 1:
        return x.code.call(name, operands, x.dtype)
    y = Lanes(x.code, "poison", x.dtype, x.width)
    for lane in range(x.width):
        one = x.code.call(name, [each.picked([lane]) for each in operands], x.dtype)
        y = x.code.emit(f"insertelement {y}, {one}, i32 {lane}", x.dtype, x.width)
    return y


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Evaluate a polynomial whose coefficients begin with the constant term."""
    return functools.reduce(
        lambda y, c: y.call("fmuladd", x, c), coefficients[-2::-1], x.like(coefficients[-1])
    )


def _bits(x: Lanes) -> Lanes:
    return x.converted("bitcast", np.dtype(f"i{x.dtype.itemsize}"))


def _rounded(x: Lanes, factor: float) -> tuple[Lanes, Lanes]:
    """Return the whole number nearest to a product, as a float and as an integer."""
    large = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)  # beside which a float has no fraction
    shifted = x.call("fmuladd", factor, large)
    return shifted - large, _bits(shifted) - _bits(large)


def _less_multiples(x: Lanes, count: Lanes, parts: Sequence[float]) -> Lanes:
    return functools.reduce(lambda rest, part: count.call("fmuladd", -part, rest), parts, x)


def _power_of_two(n: Lanes, dtype: Any) -> Lanes:
    info = np.finfo(dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).converted("bitcast", dtype)


def _clipped(x: Lanes, low: float, high: float) -> Lanes:
    x = where(x < low, low, x)  # which keeps NaN
    return where(x > high, high, x)


def _exp_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return p and n such that exp(x) = (1 + p) * 2**n."""
    count, n = _rounded(x, 1 / math.log(2))
    r, terms = _less_multiples(x, count, _LN2[x.dtype]), _TERMS[x.dtype][0]
    return (r * r).call("fmuladd", _polynomial(r, [1 / math.factorial(k) for k in range(2, terms + 1)]), r), n


@subroutine
def exp(x: Lanes) -> Lanes:
    info = np.finfo(x.dtype)
    least = (info.minexp - info.nmant - 2) * math.log(2)
    # A result that is to be 0 is not computed, because subnormal arithmetic is very slow.
    p, n = _exp_parts(where(is_zero := x < least, 0, where(x > info.maxexp, info.maxexp, x)))
    y = (p + 1) * _power_of_two(half := n >> 1, x.dtype) * _power_of_two(n - half, x.dtype)
    return where(is_zero, 0, y)


def _expm1_near(x: Lanes) -> Lanes:
    """Return expm1 of x, clipped to [-40, 40]."""
    p, n = _exp_parts(_clipped(x, -40, 40))
    return (scale := _power_of_two(n, x.dtype)).call("fmuladd", p, scale - 1)


@subroutine
def expm1(x: Lanes) -> Lanes:
    return where(x > 40, exp(x), _expm1_near(x).call("copysign", x))


@subroutine
def tanh(x: Lanes) -> Lanes:
    grown = _expm1_near(x.call("fabs") * 2)
    return (grown / (grown + 2)).call("copysign", x)


@subroutine
def expit(x: Lanes) -> Lanes:
    small = exp(-x.call("fabs"))
    return where(x < 0, small, 1) / (small + 1)


@subroutine
def log(x: Lanes) -> Lanes:
    info = np.finfo(x.dtype)
    is_tiny = x < info.tiny
    bits = _bits(x * where(is_tiny, x.like(2.0**info.nmant), 1))
    n = (bits - _bits(x.like(math.sqrt(0.5)))) >> info.nmant  # so that x is 2**n times a number near 1
    f = (bits - (n << info.nmant)).converted("bitcast", x.dtype) - 1
    count = n.astype(np.dtype(np.int32)).astype(x.dtype) - where(is_tiny, x.like(info.nmant), 0)
    s = f / (f + 2)  # log(1 + f) = 2 artanh(s), and 2 s = f - s f
    rest = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(_TERMS[x.dtype][1])])
    y = _less_multiples(f - s * (f - rest), -count, _LN2[x.dtype][::-1])
    return where(x > 0, where(x < math.inf, y, x), where(x.equals(0), x.like(-math.inf), math.nan))


@subroutine
def log1p(x: Lanes) -> Lanes:
    y = log(whole := x + 1)
    lost = (x - (whole - 1)) / whole  # by rounding the sum
    return where(y.call("fabs") < math.inf, y + lost, y).call("copysign", x)


def _wave(x: Lanes, name: str) -> Lanes:
    """Return "sin" or "cos". The angle is reduced in float64, and by the C library if it is very large."""
    count, n = _rounded(wide := x.astype(float64), 2 / math.pi)
    r, terms = _less_multiples(wide, count, _HALF_PI).astype(x.dtype), _TERMS[x.dtype][2]
    series = [(-1) ** (k // 2) / math.factorial(k) for k in range(2 * terms + 1)]
    sine, cosine = r * _polynomial(r * r, series[1::2]), _polynomial(r * r, series[::2])
    quarter = n + (name == "cos")
    y = where((quarter & 1).equals(0), sine, cosine)
    result, is_far = Variable(where((quarter & 2).equals(0), y, -y)), x.call("fabs") > _MAX_ANGLE
    any_far = (
        is_far if x.width == 1 else x.code.call(f"llvm.vector.reduce.or.{suffix(is_far)}", [is_far], bool_)
    )
    with x.code.only_if(any_far):
        result.set(where(is_far, from_library(name, x), result.get()))
    return result.get()


@subroutine
def sin(x: Lanes) -> Lanes:
    return _wave(x, "sin")


@subroutine
def cos(x: Lanes) -> Lanes:
    return _wave(x, "cos")


@functools.cache
def _erf_polynomials() -> list[Any]:
    """Fit erf(x) / x by x**2 near 0, and beyond that log(erfc(x)) by the distance from there."""
    near = np.vectorize(lambda square: math.erf(math.sqrt(square)) / math.sqrt(square))
    far = np.vectorize(lambda past: math.log(math.erfc(_ERF_NEAR + past)))
    fits = (near, 6, [0, _ERF_NEAR**2]), (far, 8, [0, _ERF_FAR - _ERF_NEAR])
    return [
        np.polynomial.Chebyshev.interpolate(*each).convert(kind=np.polynomial.Polynomial).coef.tolist()
        for each in fits
    ]


@subroutine
def erf(x: Lanes) -> Lanes:
    if x.dtype != float32:
        return from_library("erf", x)
    (near, far), size = _erf_polynomials(), _clipped(x.call("fabs"), 0, _ERF_FAR)
    p, n = _exp_parts(_polynomial(size - _ERF_NEAR, far))
    beyond = x.like(1) - (p + 1) * _power_of_two(n, x.dtype)
    return where(size < _ERF_NEAR, size * _polynomial(size * size, near), beyond).call("copysign", x)
