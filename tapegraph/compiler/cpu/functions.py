"""A program's elementwise functions, on `Lanes`. A complex number is a pair of those."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tapegraph.backend import dtypes
from tapegraph.backend.dtypes import DType, bool_, float32, float64
from tapegraph.compiler.cpu import maths
from tapegraph.compiler.cpu.ir import Lanes, Unsupported, where

Parts: TypeAlias = tuple[Lanes, ...]  # one, or a complex number's two
_Table: TypeAlias = dict[str, Callable[..., Any]]


def _logaddexp(a: Lanes, b: Lanes) -> Lanes:
    return where(a > b, a, b) + maths.log1p(where(a.equals(b), 1, maths.exp(-(a - b).call("fabs"))))


def _hypot(a: Lanes, b: Lanes) -> Lanes:
    if a.dtype != float32:
        return maths.from_library("hypot", a, b)
    x, y = a.astype(float64), b.astype(float64)  # whose squares cannot overflow
    is_infinite = a.call("fabs").equals(math.inf) | b.call("fabs").equals(math.inf)
    return where(is_infinite, math.inf, (x * x + y * y).sqrt().astype(float32))


_OF_ANY: _Table = {
    "equal": Lanes.equals,
    "not_equal": lambda a, b: ~a.equals(b),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "maximum": lambda a, b: where((a >= b) | ~a.equals(a), a, b),
    "minimum": lambda a, b: where((a <= b) | ~a.equals(a), a, b),
    "logical_and": lambda a, b: a.astype(bool_) & b.astype(bool_),
    "logical_or": lambda a, b: a.astype(bool_) | b.astype(bool_),
    "logical_xor": lambda a, b: a.astype(bool_) ^ b.astype(bool_),
    "logical_not": lambda x: x.equals(0),
    "isnan": lambda x: ~x.equals(x),
}
_OF_BITS: _Table = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}
_OF_NUMBERS: _Table = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "square": lambda x: x * x,
    "absolute": lambda x: x.call("fabs") if x.dtype.kind == "f" else where(x < 0, -x, x),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x + 0)),
}
_OF_FLOATS: _Table = {
    "true_divide": operator.truediv,
    "divide_quickly": operator.truediv,
    "fma": lambda a, b, c: a.call("fmuladd", b, c),
    "isinf": lambda x: x.call("fabs").equals(math.inf),
    "isfinite": lambda x: x.call("fabs") < math.inf,
    "copysign": lambda a, b: a.call("copysign", b),
    "hypot": _hypot,
    "logaddexp": _logaddexp,
    "power": functools.partial(maths.from_library, "pow"),
    **{name: operator.methodcaller("call", name) for name in ("sqrt", "floor", "ceil", "trunc", "rint")},
    **{
        name: getattr(maths, name)
        for name in ("exp", "expm1", "expit", "tanh", "log", "log1p", "sin", "cos", "erf")
    },
    **{
        name: functools.partial(maths.from_library, name.replace("arc", "a"))
        for name in [
            "tan",
            "sinh",
            "cosh",
            "exp2",
            "log2",
            "log10",
            "cbrt",
            "fmod",
            "arcsin",
            "arccos",
            "arctan",
            "arctan2",
            "arcsinh",
            "arccosh",
            "arctanh",
        ]
    },
}
_REAL = {
    "b": _OF_ANY | _OF_BITS,
    **dict.fromkeys("iu", _OF_ANY | _OF_BITS | _OF_NUMBERS),
    "f": _OF_ANY | _OF_NUMBERS | _OF_FLOATS,
}


def _product(a: Lanes, b: Lanes, c: Lanes, d: Lanes) -> Parts:
    return a * c - b * d, a * d + b * c


def _quotient(a: Lanes, b: Lanes, c: Lanes, d: Lanes) -> Parts:
    """Smith's method, which squares nothing."""
    is_flat = c.call("fabs") >= d.call("fabs")
    a, b, c, d = where(is_flat, a, b), where(is_flat, b, -a), where(is_flat, c, d), where(is_flat, d, -c)
    ratio = where(d.equals(0), 0, d / c)
    return (a + b * ratio) / (divisor := c + d * ratio), (b - a * ratio) / divisor


def _complex_exp(a: Lanes, b: Lanes) -> Parts:
    length = maths.exp(a)
    return length * maths.cos(b), where(b.equals(0), b, length * maths.sin(b))


_COMPLEX: _Table = {  # of each operand's two parts
    "add": lambda a, b, c, d: (a + c, b + d),
    "subtract": lambda a, b, c, d: (a - c, b - d),
    "multiply": _product,
    "true_divide": _quotient,
    "negative": lambda a, b: (-a, -b),
    "square": lambda a, b: _product(a, b, a, b),
    "conjugate": lambda a, b: (a, -b),
    "exp": _complex_exp,
    "real": lambda a, b: (a,),
    "imag": lambda a, b: (b,),
    "absolute": lambda a, b: (_hypot(a, b),),
    "equal": lambda a, b, c, d: (a.equals(c) & b.equals(d),),
    "not_equal": lambda a, b, c, d: (~(a.equals(c) & b.equals(d)),),
}


def part_of(dtype: DType) -> DType:
    return dtypes.real_of(dtype) if dtype.kind == "c" else dtype


def chosen(mask: Lanes, a: Parts, b: Sequence[Any]) -> Parts:
    return tuple([where(mask, x, y) for x, y in zip(a, b, strict=False)])


def apply(name: str, operands: Sequence[Parts], dtype: DType) -> Parts:
    """Return the function of that name, whose result has that dtype."""
    first, parts = operands[0], [x for each in operands for x in each]
    if name == "cast":
        found = [x.astype(part_of(dtype)) for x in first]
        return (*found, found[0].like(0))[: 1 + (dtype.kind == "c")]
    if name == "complex":
        return tuple(parts)
    if name in ("where", "keep"):
        return chosen(first[0].astype(bool_), operands[1], operands[2] if name == "where" else (0, 0))
    table = _COMPLEX if len(first) == 2 else _REAL[first[0].dtype.kind]
    if name not in table:
        raise Unsupported(name)
    result = table[name](*parts)
    return result if len(first) == 2 else (result.astype(dtype),)
