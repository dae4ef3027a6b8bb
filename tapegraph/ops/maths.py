"""Elementwise mathematical functions. Integers are converted to floats as in NumPy."""

import math

from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels import dtypes, elementwise
from tapegraph.ops import checks
from tapegraph.ops.compare import keep, where
from tapegraph.ops.creation import zeros_like
from tapegraph.ops.operands import apply, tensors


def _of_floats(name: str, *operands: Operand) -> Tensor:
    return apply(name, *operands, integers_as=dtypes.floating)


@op(higher_order=True)
def exp(x: Operand) -> Result:
    """e to the power `x`."""
    y = _of_floats("exp", x)
    return y, lambda gy: gy * y


@op(higher_order=True)
def exp2(x: Operand) -> Result:
    """2 to the power `x`."""
    y = _of_floats("exp2", x)
    return y, lambda gy: gy * y * math.log(2)


@op(higher_order=True)
def expm1(x: Operand) -> Result:
    """`exp(x) - 1`, accurate near 0."""
    return _of_floats("expm1", x), lambda gy: gy * exp(x)


@op(higher_order=True)
def log(x: Operand) -> Result:
    """The natural logarithm."""
    return _of_floats("log", x), lambda gy: gy / x


@op(higher_order=True)
def log2(x: Operand) -> Result:
    """The logarithm to base 2."""
    return _of_floats("log2", x), lambda gy: gy / x / math.log(2)


@op(higher_order=True)
def log10(x: Operand) -> Result:
    """The logarithm to base 10."""
    return _of_floats("log10", x), lambda gy: gy / x / math.log(10)


@op(higher_order=True)
def log1p(x: Operand) -> Result:
    """`log(1 + x)`, accurate near 0."""
    x = as_tensor(x)
    return _of_floats("log1p", x), lambda gy: gy / (1 + x)


@op(higher_order=True)
def sqrt(x: Operand) -> Result:
    """The square root."""
    y = _of_floats("sqrt", x)
    return y, lambda gy: gy * 0.5 / y


@op(higher_order=True)
def sin(x: Operand) -> Result:
    """The sine."""
    return _of_floats("sin", x), lambda gy: gy * cos(x)


@op(higher_order=True)
def cos(x: Operand) -> Result:
    """The cosine."""
    return _of_floats("cos", x), lambda gy: -gy * sin(x)


@op(higher_order=True)
def tan(x: Operand) -> Result:
    """The tangent."""
    y = _of_floats("tan", x)
    return y, lambda gy: gy * (1 + y * y)


@op(higher_order=True)
def arcsin(x: Operand) -> Result:
    """The inverse sine."""
    x = as_tensor(x)
    return _of_floats("arcsin", x), lambda gy: gy / sqrt((1 - x) * (1 + x))


@op(higher_order=True)
def arccos(x: Operand) -> Result:
    """The inverse cosine."""
    x = as_tensor(x)
    return _of_floats("arccos", x), lambda gy: -gy / sqrt((1 - x) * (1 + x))


@op(higher_order=True)
def arctan(x: Operand) -> Result:
    """The inverse tangent."""
    x = as_tensor(x)
    return _of_floats("arctan", x), lambda gy: gy / (1 + x * x)


@op(higher_order=True)
def sinh(x: Operand) -> Result:
    """The hyperbolic sine."""
    return _of_floats("sinh", x), lambda gy: gy * cosh(x)


@op(higher_order=True)
def cosh(x: Operand) -> Result:
    """The hyperbolic cosine."""
    return _of_floats("cosh", x), lambda gy: gy * sinh(x)


@op(higher_order=True)
def tanh(x: Operand) -> Result:
    """The hyperbolic tangent."""
    y = _of_floats("tanh", x)
    return y, lambda gy: gy * (1 - y * y)


@op(higher_order=True)
def arcsinh(x: Operand) -> Result:
    """The inverse hyperbolic sine."""
    return _of_floats("arcsinh", x), lambda gy: gy / hypot(x, 1)


@op(higher_order=True)
def arccosh(x: Operand) -> Result:
    """The inverse hyperbolic cosine."""
    x = as_tensor(x)
    return _of_floats("arccosh", x), lambda gy: gy / (sqrt(x - 1) * sqrt(x + 1))


@op(higher_order=True)
def arctanh(x: Operand) -> Result:
    """The inverse hyperbolic tangent."""
    x = as_tensor(x)
    return _of_floats("arctanh", x), lambda gy: gy / ((1 - x) * (1 + x))


@op(higher_order=True)
def sigmoid(x: Operand) -> Result:
    """`1 / (1 + exp(-x))`, without overflow."""
    y = _of_floats("expit", x)
    return y, lambda gy: gy * y * (1 - y)


@op(higher_order=True)
def erf(x: Operand) -> Result:
    """The error function."""
    x = as_tensor(x)
    return _of_floats("erf", x), lambda gy: gy * exp(-x * x) * (2 / math.sqrt(math.pi))


@op(higher_order=True)
def hypot(a: Operand, b: Operand) -> Result:
    """`sqrt(a**2 + b**2)`, without overflow. The gradient at the origin is 0."""
    y = _of_floats("hypot", a, b)
    return y, (
        lambda gy: gy * (a / where(y == 0, math.inf, y)),
        lambda gy: gy * (b / where(y == 0, math.inf, y)),
    )


@op(higher_order=True)
def arctan2(a: Operand, b: Operand) -> Result:
    """The angle of the point with x = `b` and y = `a`. The gradient at the origin is 0."""

    def over_squared_radius(value: Operand) -> Tensor:
        radius = hypot(a, b)
        radius = where(radius == 0, math.inf, radius)
        return value / radius / radius

    y = _of_floats("arctan2", a, b)
    return y, (lambda gy: gy * over_squared_radius(b), lambda gy: -gy * over_squared_radius(a))


@op(higher_order=True)
def logaddexp(a: Operand, b: Operand) -> Result:
    """`log(exp(a) + exp(b))`, without overflow."""

    def share(own: Operand, other: Operand) -> Tensor:
        own, other = tensors(own, other)
        are_comparable = (own != other) | (abs(own) < math.inf)  # equal infinities have no difference
        return sigmoid(keep(own, are_comparable) - keep(other, are_comparable))

    return _of_floats("logaddexp", a, b), (lambda gy: gy * share(a, b), lambda gy: gy * share(b, a))


@op(higher_order=True)
def floor(x: Operand) -> Result:
    """Round down. The gradient is 0."""
    return apply("floor", x), zeros_like


@op(higher_order=True)
def ceil(x: Operand) -> Result:
    """Round up. The gradient is 0."""
    return apply("ceil", x), zeros_like


@op(higher_order=True)
def round(x: Operand, decimals: int = 0) -> Result:
    """Round to the nearest, and halves to even. The gradient is 0."""
    x = as_tensor(x)
    rounded = elementwise.widen(x.data).round(checks.integer(decimals, "decimals"))
    return Tensor(rounded.astype(x.dtype)), zeros_like
