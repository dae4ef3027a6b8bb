"""Broadcasting arithmetic."""

from tapegraph.backend import dtypes
from tapegraph.backend.dtypes import DType
from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, as_operator, declares, op
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.methods import arrays
from tapegraph.ops.elementwise.compare import keep, where
from tapegraph.ops.elementwise.complex_numbers import is_complex, real
from tapegraph.ops.elementwise.maths import log, round
from tapegraph.ops.elementwise.rules import RealRule, Rule, conjugated, flat, same
from tapegraph.ops.operands import apply, tensors

_NEGATED = Rule(lambda gy: -gy)


def _times(gy: Tensor, factor: Operand) -> Tensor:
    return gy * factor


def _twice_times(gy: Tensor, factor: Operand) -> Tensor:
    return gy * 2 * factor


def _quotient_dtype(dtype: DType) -> DType:
    real = dtypes.float32 if local.state.rebinding is None else dtypes.float64  # the second is NumPy's
    return dtypes.complex_of(real) if dtype.kind == "c" else real


@op(higher_order=True)
@declares(keeps_nothing=True, shares_memory=False)
def add(a: Operand, b: Operand) -> Result:
    """`a + b`."""
    return apply("add", a, b), (same, same)


@op(higher_order=True)
@declares(keeps_nothing=True, shares_memory=False)
def subtract(a: Operand, b: Operand) -> Result:
    """`a - b`."""
    return apply("subtract", a, b), (same, _NEGATED)


@op(higher_order=True)
def multiply(a: Operand, b: Operand) -> Result:
    """`a * b`."""
    return apply("multiply", a, b), (Rule(_times, b), Rule(_times, a))


@op(higher_order=True)
def divide(a: Operand, b: Operand) -> Result:
    """`a / b`. It is float32 unless an operand is a float or complex tensor or array."""
    y = apply("true_divide", a, b, integers_as=_quotient_dtype)
    return y, (Rule(lambda gy, b: gy / b, b), Rule(lambda gy, y, b: -gy * (y / b), y, b))


@op(higher_order=True)
def floor_divide(a: Operand, b: Operand) -> Result:
    """`a // b`. The gradient is 0."""
    return apply("floor_divide", a, b), (flat, flat)


@op(higher_order=True)
def remainder(a: Operand, b: Operand) -> Result:
    """`a % b`, which has the sign of `b`."""
    return apply("remainder", a, b), (same, Rule(lambda gy, a, b: -gy * floor_divide(a, b), a, b))


@op(higher_order=True)
def fmod(a: Operand, b: Operand) -> Result:
    """The remainder that has the sign of `a`."""
    y = apply("fmod", a, b)
    return y, (same, Rule(lambda gy, a, b, y: -gy * round((a - y) / b), a, b, y))


@op(higher_order=True)
def power(a: Operand, b: Operand) -> Result:
    """`a ** b`. Both gradients of `0 ** 0` are 0."""
    if type(b) in (int, float) and b == 2 and isinstance(a, Tensor) and a._array.dtype in dtypes.INEXACT:
        return apply("square", a), Rule(_twice_times, a)
    y = apply("power", a, b)
    if isinstance(b, int | float):
        return y, flat if b == 0 else Rule(lambda gy, a, b, less: gy * b * power(a, less), a, b, b - 1)
    return y, (RealRule(_to_base, a, b), RealRule(_to_exponent, a, y))


def _to_base(gy: Tensor, a: Operand, b: Operand) -> Tensor:
    base, exponent = (tensors(gy, x)[1].astype(gy.dtype, copy=False) for x in (a, b))
    return gy * conjugated(exponent * where((base == 0) & (exponent == 0), 1, base) ** (exponent - 1))


def _to_exponent(gy: Tensor, a: Operand, y: Tensor) -> Tensor:
    base = tensors(gy, a)[1].astype(gy.dtype, copy=False)
    return gy * conjugated(y * log(where(base == 0, 1, base)))


@op(higher_order=True)
@declares(keeps_nothing=True, shares_memory=False)
def negative(x: Operand) -> Result:
    """`-x`."""
    return apply("negative", x), _NEGATED


@op(higher_order=True)
def abs(x: Operand) -> Result:
    """The absolute value. The gradient at 0 is 0."""
    return apply("absolute", x), RealRule(lambda gy, x: gy * sign(x), x)


@op(higher_order=True)
def sign(x: Operand) -> Result:
    """-1, 0 or 1, with gradient 0. Of a complex number, `x / abs(x)`, and 0 at 0."""
    x = as_tensor(x)
    if not is_complex(x):
        return apply("sign", x), flat
    y = _over_length(x, x)
    return y, RealRule(lambda gy, x, y: _over_length(gy - y * real(conjugated(y) * gy), x), x, y)


def _over_length(value: Tensor, z: Tensor) -> Tensor:
    length = abs(z)
    return keep(value / where(length == 0, 1, length), length != 0)


@op(higher_order=True)
def copysign(a: Operand, b: Operand) -> Result:
    """The magnitude of `a` with the sign of `b`."""
    y = apply("copysign", a, b, integers_as=dtypes.floating)
    return y, (Rule(lambda gy, a, y: gy * sign(a) * sign(y), a, y), flat)


@op(higher_order=True)
def square(x: Operand) -> Result:
    """`x * x`."""
    return apply("square", x), Rule(_twice_times, x)


@op(higher_order=True)
def reciprocal(x: Operand) -> Result:
    """`1 / x`."""
    y = apply("true_divide", 1, as_tensor(x), integers_as=_quotient_dtype)
    return y, Rule(lambda gy, y: -gy * y * y, y)


# The commonest operators are the ops themselves. The methods that they replace would cost one more call.
for _name, _op in {"add": add, "sub": subtract, "mul": multiply, "truediv": divide, "pow": power}.items():
    setattr(Tensor, f"__{_name}__", as_operator(_op, arrays.takes))
