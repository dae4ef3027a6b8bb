"""Comparisons, logic, and the ops that choose between values."""

from typing import Any

from tapegraph.backend import devices, dtypes, elementwise
from tapegraph.compiler import pointwise
from tapegraph.engine.create import as_tensor, tensor
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.ops.elementwise.rules import Rule
from tapegraph.ops.operands import NUMPY_SCALARS, apply, as_arrays, broadcast_shape, promote, tensors


def _compare(name: str, a: Operand, b: Operand) -> Result:
    if any(isinstance(x, Tensor) and x.dtype in dtypes.HALVES for x in (a, b)):
        a, b = tensors(a, b)  # a number is rounded first, so that it equals a tensor made from it
    return apply(name, a, b), None


@op
def equal(a: Operand, b: Operand) -> Result:
    """`a == b`, elementwise."""
    return _compare("equal", a, b)


@op
def not_equal(a: Operand, b: Operand) -> Result:
    """`a != b`, elementwise."""
    return _compare("not_equal", a, b)


@op
def less(a: Operand, b: Operand) -> Result:
    """`a < b`, elementwise."""
    return _compare("less", a, b)


@op
def less_equal(a: Operand, b: Operand) -> Result:
    """`a <= b`, elementwise."""
    return _compare("less_equal", a, b)


@op
def greater(a: Operand, b: Operand) -> Result:
    """`a > b`, elementwise."""
    return _compare("greater", a, b)


@op
def greater_equal(a: Operand, b: Operand) -> Result:
    """`a >= b`, elementwise."""
    return _compare("greater_equal", a, b)


@op
def logical_and(a: Operand, b: Operand) -> Result:
    """True where both are non-zero."""
    return apply("logical_and", a, b), None


@op
def logical_or(a: Operand, b: Operand) -> Result:
    """True where either is non-zero."""
    return apply("logical_or", a, b), None


@op
def logical_xor(a: Operand, b: Operand) -> Result:
    """True where exactly one is non-zero."""
    return apply("logical_xor", a, b), None


@op
def bitwise_and(a: Operand, b: Operand) -> Result:
    """`a & b`, for bools and integers."""
    return apply("bitwise_and", a, b), None


@op
def bitwise_or(a: Operand, b: Operand) -> Result:
    """`a | b`, for bools and integers."""
    return apply("bitwise_or", a, b), None


@op
def bitwise_xor(a: Operand, b: Operand) -> Result:
    """`a ^ b`, for bools and integers."""
    return apply("bitwise_xor", a, b), None


@op
def logical_not(x: Operand) -> Result:
    """True where `x` is zero."""
    return apply("logical_not", x), None


@op
def invert(x: Operand) -> Result:
    """`~x`, for bools and integers."""
    return apply("invert", x), None


@op
def isnan(x: Operand) -> Result:
    """True at NaN."""
    return apply("isnan", x), None


@op
def isinf(x: Operand) -> Result:
    """True at either infinity."""
    return apply("isinf", x), None


@op
def isfinite(x: Operand) -> Result:
    """True except at NaN and the infinities."""
    return apply("isfinite", x), None


@op(higher_order=True)
def keep(x: Tensor, mask: Tensor) -> Result:
    """`where(mask, x, 0)`. Unlike `x * mask`, it stops an infinite or NaN gradient."""
    return Tensor(pointwise.keep(x._array, mask._array)), Rule(_where_true, mask)


def _where_true(gy: Tensor, mask: Tensor) -> Tensor:
    return keep(gy, mask)


@op(higher_order=True)
def where(condition: Operand, a: Operand, b: Operand) -> Result:
    """`a` where `condition` holds, and `b` elsewhere.

    The branch not taken gets a gradient of 0, which its own backward may turn into NaN:
    write `sqrt(where(x > 0, x, 1))` inside `where(x > 0, ..., 0)`.
    """
    if isinstance(condition, Tensor) and not isinstance(a, Tensor) and not isinstance(b, Tensor):
        dtype = promote([as_tensor(x, devices.CPU) for x in (a, b)])[1]
        a = tensor(a, dtype, condition.device)
    first, second = as_arrays([a, b])
    mask = as_tensor(condition, devices.device_of(first))
    if mask.dtype != dtypes.bool_:
        mask = mask != 0
    broadcast_shape([mask, first, second])
    chosen = devices.xp_of(first).where(mask.data, elementwise.widen(first), elementwise.widen(second))
    y = Tensor(elementwise.cast(chosen, first.dtype))
    return y, (None, Rule(_where_true, mask), Rule(lambda gy, mask: keep(gy, ~mask), mask))


def _rounded(value: Any, beside: Any) -> Any:
    """Round a number as a comparison with a 16-bit tensor does, since a rule compares in float32."""
    is_half = isinstance(beside, Tensor) and beside.dtype in dtypes.HALVES
    if is_half and NUMPY_SCALARS.get(type(value), type(value)) in (int, float):
        return float(beside.dtype.type(float(value)))
    return value


def _share(gy: Tensor, low: Operand, high: Operand) -> Tensor:
    """Return `gy` where `low` is below `high` or either is NaN, half of it at a tie, and 0 elsewhere."""
    return where(equal(low, high), gy * 0.5, keep(gy, ~less(high, low)))


@op(higher_order=True)
def maximum(a: Operand, b: Operand) -> Result:
    """The larger of the two, or NaN if either is. A tie shares the gradient equally."""
    return apply("maximum", a, b), (Rule(_share, _rounded(b, a), a), Rule(_share, _rounded(a, b), b))


@op(higher_order=True)
def minimum(a: Operand, b: Operand) -> Result:
    """The smaller of the two, or NaN if either is. A tie shares the gradient equally."""
    return apply("minimum", a, b), (Rule(_share, a, _rounded(b, a)), Rule(_share, b, _rounded(a, b)))


@op(higher_order=True)
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Result:
    """`x` limited to [min, max]; None is no limit. At a limit the gradient goes to `x`."""
    x = x if isinstance(x, Tensor) else tensors(x, *[each for each in (min, max) if each is not None])[0]
    raised = x.copy() if min is None else apply("maximum", x, min)
    values = x, _rounded(min, x), _rounded(max, x)
    return raised if max is None else apply("minimum", raised, max), (
        Rule(_between, *values),
        Rule(lambda gy, x, low, high: keep(_not_above(gy, x, low, high), x < low), *values),
        Rule(lambda gy, x, low, high: keep(gy, _is_above(x, low, high)), *values),
    )


def _is_above(x: Tensor, low: Operand | None, high: Operand) -> Tensor:
    """Return where the upper limit wins, as it does everywhere that the limits cross."""
    return x > high if low is None else (x > high) | greater(*tensors(x, low, high)[1:])


def _not_above(gy: Tensor, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    return gy if high is None else keep(gy, ~_is_above(x, low, high))


def _between(gy: Tensor, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    gy = _not_above(gy, x, low, high)
    return gy if low is None else keep(gy, ~(x < low))
