"""Elementwise mathematical functions. Integers are converted to floats as in NumPy."""

import math

import numpy as np

from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels import elementwise
from tapegraph.kernels.devices import CPU
from tapegraph.kernels.dtypes import floating
from tapegraph.ops import checks
from tapegraph.ops.compare import keep, where
from tapegraph.ops.creation import zeros_like
from tapegraph.ops.operands import apply, tensors, with_first

_ONE = np.ones((), np.float32)  # NumPy takes this twice as fast as a Python number


@op(higher_order=True)
def exp(x: Operand) -> Result:
    """e to the power `x`."""
    y = apply("exp", x, integers_as=floating)
    return y, lambda gy: gy * y


@op(higher_order=True)
def exp2(x: Operand) -> Result:
    """2 to the power `x`."""
    y = apply("exp2", x, integers_as=floating)
    return y, lambda gy: gy * y * math.log(2)


@op(higher_order=True)
def expm1(x: Operand) -> Result:
    """`exp(x) - 1`, accurate near 0."""
    return apply("expm1", x, integers_as=floating), lambda gy: gy * exp(x)


@op(higher_order=True)
def log(x: Operand) -> Result:
    """The natural logarithm."""
    return apply("log", x, integers_as=floating), lambda gy: gy / x


@op(higher_order=True)
def log2(x: Operand) -> Result:
    """The logarithm to base 2."""
    return apply("log2", x, integers_as=floating), lambda gy: gy / x / math.log(2)


@op(higher_order=True)
def log10(x: Operand) -> Result:
    """The logarithm to base 10."""
    return apply("log10", x, integers_as=floating), lambda gy: gy / x / math.log(10)


@op(higher_order=True)
def log1p(x: Operand) -> Result:
    """`log(1 + x)`, accurate near 0."""
    x = as_tensor(x)
    return apply("log1p", x, integers_as=floating), lambda gy: gy / (1 + x)


@op(higher_order=True)
def sqrt(x: Operand) -> Result:
    """The square root."""
    y = apply("sqrt", x, integers_as=floating)
    return y, lambda gy: gy * 0.5 / y


@op(higher_order=True)
def sin(x: Operand) -> Result:
    """The sine."""
    return apply("sin", x, integers_as=floating), lambda gy: gy * cos(x)


@op(higher_order=True)
def cos(x: Operand) -> Result:
    """The cosine."""
    return apply("cos", x, integers_as=floating), lambda gy: -gy * sin(x)


@op(higher_order=True)
def tan(x: Operand) -> Result:
    """The tangent."""
    y = apply("tan", x, integers_as=floating)
    return y, lambda gy: gy * (1 + y * y)


@op(higher_order=True)
def arcsin(x: Operand) -> Result:
    """The inverse sine."""
    x = as_tensor(x)
    return apply("arcsin", x, integers_as=floating), lambda gy: gy / sqrt((1 - x) * (1 + x))


@op(higher_order=True)
def arccos(x: Operand) -> Result:
    """The inverse cosine."""
    x = as_tensor(x)
    return apply("arccos", x, integers_as=floating), lambda gy: -gy / sqrt((1 - x) * (1 + x))


@op(higher_order=True)
def arctan(x: Operand) -> Result:
    """The inverse tangent."""
    x = as_tensor(x)
    return apply("arctan", x, integers_as=floating), lambda gy: gy / (1 + x * x)


@op(higher_order=True)
def sinh(x: Operand) -> Result:
    """The hyperbolic sine."""
    return apply("sinh", x, integers_as=floating), lambda gy: gy * cosh(x)


@op(higher_order=True)
def cosh(x: Operand) -> Result:
    """The hyperbolic cosine."""
    return apply("cosh", x, integers_as=floating), lambda gy: gy * sinh(x)


@op(higher_order=True)
def tanh(x: Operand) -> Result:
    """The hyperbolic tangent."""
    y = apply("tanh", x, integers_as=floating)
    return y, with_first(_tanh_backward, y)


@op(higher_order=True)
def _tanh_backward(y: Tensor, gy: Tensor) -> Result:
    """`gy * (1 - y * y)` as one op, which is cheaper than three and rounds 16-bit floats once."""
    if y._data.itemsize == 2:
        gx = _tanh_backward(y.astype("float32"), gy.astype("float32")).astype(y.dtype)
    else:
        one = _ONE if y._device is CPU else 1.0
        gx = Tensor(gy._data * (one - y._data * y._data))
    return gx, (lambda g: -2 * g * gy * y, with_first(_tanh_backward, y))


@op(higher_order=True)
def arcsinh(x: Operand) -> Result:
    """The inverse hyperbolic sine."""
    return apply("arcsinh", x, integers_as=floating), lambda gy: gy / hypot(x, 1)


@op(higher_order=True)
def arccosh(x: Operand) -> Result:
    """The inverse hyperbolic cosine."""
    x = as_tensor(x)
    return apply("arccosh", x, integers_as=floating), lambda gy: gy / (sqrt(x - 1) * sqrt(x + 1))


@op(higher_order=True)
def arctanh(x: Operand) -> Result:
    """The inverse hyperbolic tangent."""
    x = as_tensor(x)
    return apply("arctanh", x, integers_as=floating), lambda gy: gy / ((1 - x) * (1 + x))


@op(higher_order=True)
def sigmoid(x: Operand) -> Result:
    """`1 / (1 + exp(-x))`, without overflow."""
    y = apply("expit", x, integers_as=floating)
    return y, lambda gy: gy * y * (1 - y)


@op(higher_order=True)
def erf(x: Operand) -> Result:
    """The error function."""
    x = as_tensor(x)
    return apply("erf", x, integers_as=floating), lambda gy: gy * exp(-x * x) * (2 / math.sqrt(math.pi))


@op(higher_order=True)
def hypot(a: Operand, b: Operand) -> Result:
    """`sqrt(a**2 + b**2)`, without overflow. The gradient at the origin is 0."""
    y = apply("hypot", a, b, integers_as=floating)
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

    y = apply("arctan2", a, b, integers_as=floating)
    return y, (lambda gy: gy * over_squared_radius(b), lambda gy: -gy * over_squared_radius(a))


@op(higher_order=True)
def logaddexp(a: Operand, b: Operand) -> Result:
    """`log(exp(a) + exp(b))`, without overflow."""

    def share(own: Operand, other: Operand) -> Tensor:
        own, other = tensors(own, other)
        are_comparable = (own != other) | (abs(own) < math.inf)  # equal infinities have no difference
        return sigmoid(keep(own, are_comparable) - keep(other, are_comparable))

    return apply("logaddexp", a, b, integers_as=floating), (
        lambda gy: gy * share(a, b),
        lambda gy: gy * share(b, a),
    )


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
