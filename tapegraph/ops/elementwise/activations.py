"""Activation functions and softmax. `sigmoid` and `tanh` are among the mathematical functions."""

import math
from collections.abc import Callable

from tapegraph.backend import dtypes
from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, op
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.reductions import softmax as kernels
from tapegraph.ops import checks
from tapegraph.ops.arrays.creation import ones_like
from tapegraph.ops.arrays.joining import split
from tapegraph.ops.elementwise.compare import clip, keep
from tapegraph.ops.elementwise.maths import erf, exp, expm1, log1p, sigmoid, tanh
from tapegraph.ops.elementwise.rules import Rule, WideRule, evaluated
from tapegraph.ops.operands import apply, tensors
from tapegraph.utils.errors import named

_Function = Callable[..., Tensor]

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_GELU_LINEAR = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@op(higher_order=True)
def relu(x: Operand) -> Result:
    """`maximum(x, 0)`, but with gradient 0 at 0."""
    y = apply("maximum", x, 0)
    return y, Rule(lambda gy, y: keep(gy, y != 0), y)


def _activation(x: Operand, value: _Function, formula: _Function, *numbers: float) -> Result:
    """Make an activation of its value and its rule, which take `x` and the numbers and close over nothing.

    Each becomes one kernel. It keeps only `x`, and rounds a 16-bit result once.
    """
    x = as_tensor(x)
    checks.require_float(x)
    return evaluated(value, x, *numbers), WideRule(formula, x, *numbers)


def _leak(x: Tensor, passes: Tensor, slope: Operand) -> Tensor:
    return keep(x, passes) + keep(x, ~passes) * slope


@op(higher_order=True)
def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Result:
    """`x` above 0, and `negative_slope * x` elsewhere."""
    return _activation(
        x,
        lambda x, leak: _leak(x, x > 0, leak),
        lambda gy, x, leak: gy * _leak(ones_like(x), x > 0, leak),
        negative_slope,
    )


@op(higher_order=True)
def prelu(x: Operand, weight: Operand) -> Result:
    """`leaky_relu` with a learned slope: one, or one for each channel along axis 1."""
    x, weight = tensors(x, weight)
    checks.require_weights(x, weight, None)
    if weight.ndim > 1 or weight.size not in (1, *x.shape[1:2]):
        raise ValueError(f"expected one slope, or one for each channel of {x.shape}, got {weight.shape}")
    shape = () if weight.size == 1 else (-1, *[1] * (x.ndim - 2))
    others = tuple(axis for axis in range(x.ndim) if axis != 1 or not shape)
    return _leak(x, x > 0, weight.reshape(shape)), (
        lambda gy: _leak(gy, x > 0, weight.reshape(shape)),
        lambda gy: (gy * keep(x, ~(x > 0))).sum(others).reshape(weight.shape),
    )


def _exponential(x: Operand, height: float, rate: float = 1.0, scale: float = 1.0) -> Result:
    """`scale` times `x` above 0, and times `height * expm1(rate * x)` elsewhere."""
    return _activation(
        x,
        lambda x, height, rate, scale: (keep(x, x > 0) + expm1(keep(x, ~(x > 0)) * rate) * height) * scale,
        lambda gy, x, height, rate, scale: (
            gy * (_leak(exp(keep(x, ~(x > 0)) * rate), x > 0, height * rate) * scale)
        ),
        *(height, rate, scale),
    )


@op(higher_order=True)
def elu(x: Operand, alpha: float = 1.0) -> Result:
    """`x` above 0, and `alpha * (exp(x) - 1)` elsewhere."""
    return _exponential(x, alpha)


@op(higher_order=True)
def celu(x: Operand, alpha: float = 1.0) -> Result:
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if alpha == 0:
        raise ValueError("expected an alpha other than 0")
    return _exponential(x, alpha, rate=1 / alpha)


@op(higher_order=True)
def selu(x: Operand) -> Result:
    """`elu`, scaled so that standard normal inputs keep their mean and variance."""
    return _exponential(x, _SELU_ALPHA, scale=_SELU_SCALE)


@op(higher_order=True)
def gelu(x: Operand, approximate: str = "none") -> Result:
    """`x` times the chance that a standard normal is below it. `approximate` is "none" or "tanh"."""
    checks.require_choice(approximate, "approximate", ("none", "tanh"))
    if approximate == "none":
        return _activation(
            x,
            lambda x: x * _normal_below(x),
            lambda gy, x: gy * (_normal_below(x) + x * exp(x * x * -0.5) * (0.5 * _GELU_LINEAR)),
        )

    def formula(gy: Tensor, x: Tensor) -> Tensor:
        t = tanh(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))
        bend = (t + 1) * (1 - t) * x  # this comes first, since it is 0 long before a power of x overflows
        return gy * (bend * x * x * (1.5 * _GELU_CUBIC) + bend * (0.5 * _GELU_LINEAR) + (t + 1) * 0.5)

    return _activation(x, lambda x: (tanh(x * (x * x * _GELU_CUBIC + _GELU_LINEAR)) + 1) * 0.5 * x, formula)


def _normal_below(x: Tensor) -> Tensor:
    return (erf(x * math.sqrt(0.5)) + 1) * 0.5


@op(higher_order=True)
def silu(x: Operand) -> Result:
    """`x * sigmoid(x)`, also called swish."""

    def formula(gy: Tensor, x: Tensor) -> Tensor:
        gate = sigmoid(x)
        return gy * (gate * (x * (1 - gate) + 1))

    return _activation(x, lambda x: x * sigmoid(x), formula)


@op(higher_order=True)
def softplus(x: Operand, beta: float = 1.0, threshold: float = 20.0) -> Result:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above `threshold`."""
    if beta == 0:
        raise ValueError("expected a beta other than 0")

    def value(x: Tensor, beta: float, threshold: float) -> Tensor:
        is_linear = (scaled := x * beta) > threshold
        return keep(x, is_linear) + keep(logsigmoid(-scaled), ~is_linear) / -beta

    def formula(gy: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
        is_linear = (scaled := x * beta) > threshold
        return gy * (keep(sigmoid(scaled), ~is_linear) + is_linear)

    return _activation(x, value, formula, beta, threshold)


@op(higher_order=True)
def logsigmoid(x: Operand) -> Result:
    """`log(sigmoid(x))`, without its underflow."""
    return _activation(x, lambda x: keep(x, x < 0) - log1p(exp(-abs(x))), lambda gy, x: gy * sigmoid(-x))


@op(higher_order=True)
def mish(x: Operand) -> Result:
    """`x * tanh(softplus(x))`."""

    def formula(gy: Tensor, x: Tensor) -> Tensor:
        t = -tanh(logsigmoid(-x))
        return gy * (t + x * sigmoid(x) * (1 - t * t))

    return _activation(x, lambda x: -x * tanh(logsigmoid(-x)), formula)


@op(higher_order=True)
def softsign(x: Operand) -> Result:
    """`x / (1 + abs(x))`."""
    return _activation(x, lambda x: x / (abs(x) + 1), lambda gy, x: gy * (abs(x) + 1) ** -2)


def _limited(x: Operand, low: float, high: float) -> Result:
    x = as_tensor(x)
    passes = ~((x <= low) | (x >= high))
    return clip(x, low, high), Rule(lambda gy, passes: keep(gy, passes), passes)


@op(higher_order=True)
def hardtanh(x: Operand, min_val: float = -1.0, max_val: float = 1.0) -> Result:
    """`clip`, but with gradient 0 at the limits."""
    if not min_val <= max_val:
        raise ValueError(f"expected min_val to be at most max_val, got {min_val} and {max_val}")
    return _limited(x, min_val, max_val)


@op(higher_order=True)
def relu6(x: Operand) -> Result:
    """`hardtanh` from 0 to 6."""
    return _limited(x, 0, 6)


@op(higher_order=True)
def hardsigmoid(x: Operand) -> Result:
    """`relu6(x + 3) / 6`."""
    return _activation(x, lambda x: relu6(x + 3) / 6, lambda gy, x: gy * ((abs(x) < 3).astype(x.dtype) / 6))


@op(higher_order=True)
def hardswish(x: Operand) -> Result:
    """`x * hardsigmoid(x)`."""
    return _activation(
        x, lambda x: x * hardsigmoid(x), lambda gy, x: gy * (keep(x / 3 + 0.5, abs(x) < 3) + (x >= 3))
    )


@named
def glu(x: Operand, axis: int = -1) -> Tensor:
    """The first half of `x` along `axis`, times the sigmoid of the second."""
    values, gates = split(x, 2, axis)
    return values * sigmoid(gates)


def _normalised(x: Operand, axis: int, log: bool) -> Result:
    x = as_tensor(x)
    checks.require_float(x)
    axis = checks.one_axis(axis, x._array.ndim)
    y = Tensor(kernels.softmax((x._array,), axis, log)[0])

    def backward(gy: Tensor) -> Tensor:
        if not local.state.graphs and gy._array.dtype == y._array.dtype:
            return Tensor(kernels.softmax_backward((gy._array, y._array), axis, log)[0])
        # The same in ops, which can be differentiated.
        if log:
            return gy - exp(y) * gy.sum(axis, dtypes.accumulator(gy.dtype), keepdims=True)
        return y * (gy - (gy * y).sum(axis, keepdims=True))

    return y, backward


@op(higher_order=True)
def softmax(x: Operand, axis: int = -1) -> Result:
    """`exp(x)`, scaled to sum to 1 along `axis`. Where all are -inf it gives zeros."""
    return _normalised(x, axis, log=False)


@op(higher_order=True)
def log_softmax(x: Operand, axis: int = -1) -> Result:
    """The logarithm of `softmax`, without its underflow."""
    return _normalised(x, axis, log=True)
