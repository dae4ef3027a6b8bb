"""Activation functions that are not plain mathematics."""

from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels import dtypes
from tapegraph.kernels import softmax as kernels
from tapegraph.ops import checks
from tapegraph.ops.compare import keep
from tapegraph.ops.maths import exp
from tapegraph.ops.operands import apply


@op(higher_order=True)
def relu(x: Operand) -> Result:
    """`maximum(x, 0)`, but with gradient 0 at 0."""
    y = apply("maximum", x, 0)
    return y, lambda gy: keep(gy, y != 0)


def _normalised(x: Operand, axis: int, log: bool) -> Tensor:
    x = as_tensor(x)
    checks.require_float(x)
    return Tensor(kernels.softmax(x.data, checks.one_axis(axis, x.ndim), log))


@op(higher_order=True)
def softmax(x: Operand, axis: int = -1) -> Result:
    """`exp(x)`, scaled to sum to 1 along `axis`. Where all are -inf it gives zeros."""
    y = _normalised(x, axis, log=False)
    return y, lambda gy: y * (gy - (gy * y).sum(axis, keepdims=True))


@op(higher_order=True)
def log_softmax(x: Operand, axis: int = -1) -> Result:
    """The logarithm of `softmax`, without its underflow."""
    y = _normalised(x, axis, log=True)
    return y, lambda gy: gy - exp(y) * gy.sum(axis, dtypes.accumulator(gy.dtype), keepdims=True)
