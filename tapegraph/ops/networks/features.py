"""Feature vectors: making them from labels, scaling them to unit length, and comparing them."""

from tapegraph.backend import dtypes
from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, op
from tapegraph.engine.state import whole_of
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.indexing import bounds, labels
from tapegraph.ops import checks, operands
from tapegraph.ops.arrays.layout import broadcast_to
from tapegraph.ops.checks import Axes
from tapegraph.ops.matrices.norms import vector_norm
from tapegraph.ops.operands import narrow, wide
from tapegraph.utils.errors import named

_NO_LABEL = -(2**64)  # an `ignore_index` that no integer dtype holds


@named
def one_hot(x: Operand, num_classes: int = -1) -> Tensor:
    """From labels (...) to int64 (..., num_classes), with a 1 at each label and 0 elsewhere.

    By default there is one class more than the largest label, for which the host waits.
    """
    x = as_tensor(x)
    if x.dtype not in dtypes.INTEGERS:
        raise TypeError(f"expected integer labels, got {x.dtype}; convert them with astype('int64')")
    if checks.count(num_classes, "num_classes", least=-1) == -1:
        if not x.size or whole_of(x) is not x:
            raise ValueError("expected num_classes, which cannot be inferred from no labels, or under vmap")
        num_classes = max(int(x.data.max()) + 1, 0)
    return _one_hot(x, int(num_classes))


@op
def _one_hot(x: Tensor, num_classes: int) -> Result:
    ids = bounds.check_labels(x._array, num_classes, _NO_LABEL, bounds.LABEL, dtypes.int64)
    return Tensor(labels.one_hot(ids, num_classes, ids.ndim).astype(dtypes.int64)), None


@named
def normalize(x: Operand, p: float = 2.0, axis: Axes = 1, eps: float = 1e-12) -> Tensor:
    """`x` divided by its `p`-norm along `axis`, or by `eps` where that is more."""
    x = checks.float_input(x)
    return narrow(_unit(x, p, axis, eps), x.dtype)


@named
def cosine_similarity(x1: Operand, x2: Operand, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `axis`. They broadcast, and a norm is at least `eps`."""
    a, b = operands.tensors(x1, x2)
    checks.require_float(a)
    checks.require_float(b)
    shape = operands.broadcast_shape([a, b])
    axis = checks.one_axis(axis, len(shape)) - len(shape)

    def unit(x: Tensor) -> Tensor:
        """Only `axis` is broadcast first, so that comparing all pairs takes each norm once."""
        lengths = [1] * (len(shape) - x.ndim) + list(x.shape)
        lengths[axis] = shape[axis]
        return _unit(x if x.shape == tuple(lengths) else broadcast_to(x, lengths), 2, axis, eps)

    return narrow((unit(a) * unit(b)).sum(axis), dtypes.promote(a.dtype, b.dtype))


def _unit(x: Tensor, p: float, axis: Axes, eps: float) -> Tensor:
    """Return `x` over its norm. 16-bit floats are widened first, since the usual `eps` is 0 in float16."""
    if not eps >= 0:
        raise ValueError(f"expected an eps of at least 0, got {eps}")
    x = wide(x)
    return x / vector_norm(x, axis=axis, keepdims=True, ord=p).clip(min=eps)
