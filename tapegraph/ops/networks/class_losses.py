"""Losses for a choice among classes. `reduction` is "mean", "sum" or "none"."""

import math

from tapegraph.backend import devices, dtypes
from tapegraph.engine import frozen
from tapegraph.engine.create import as_tensor, device_among
from tapegraph.engine.op import Result, op
from tapegraph.engine.state import is_tracked, local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.indexing import bounds
from tapegraph.kernels.indexing import labels as kernels
from tapegraph.kernels.reductions import softmax as fused_loss
from tapegraph.ops import checks, operands
from tapegraph.ops.arrays.creation import zeros
from tapegraph.ops.arrays.layout import expand_dims
from tapegraph.ops.elementwise.activations import log_softmax, softmax
from tapegraph.ops.elementwise.blending import weighted
from tapegraph.ops.elementwise.compare import keep, where
from tapegraph.ops.members import per_member
from tapegraph.ops.networks.losses import REDUCTIONS, reduce
from tapegraph.ops.operands import narrow, wide
from tapegraph.ops.precision import loss_dtype
from tapegraph.ops.replaying import in_each_replay
from tapegraph.utils.errors import named


@named
def cross_entropy(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The negative log-likelihood of `target` under softmax of logits (N, C, ...) or (C,).

    `target` is integer labels (N, ...), or probabilities of the shape of `logits`. `weight` (C,) scales
    each class. Labels equal to `ignore_index` count for nothing; if all are, the loss is 0.
    """
    logits, weight, axis = _checked(logits, target, weight, reduction, "logits")
    checks.require_probability(label_smoothing, "label_smoothing")
    given = checks.index_operand(target, logits._device)
    if given._array.dtype in dtypes.FLOATS and given.shape == logits.shape:
        x, classes, labels_shape = wide(logits), logits.shape[axis], _without(logits.shape, axis)
        shares = narrow(operands.like(x, target), x.dtype)
        if label_smoothing:
            shares = shares * (1 - label_smoothing) + label_smoothing / classes
        loss = reduce(_expected_loss(x, shares, weight, axis), reduction, max(math.prod(labels_shape), 1))
    else:
        labels, ignored = _labels(given, target, logits, axis, ignore_index, takes_floats=True)
        if weight is None or not is_tracked(weight):
            loss = _cross_entropy(logits, labels, weight, axis, reduction, float(label_smoothing), ignored)
        else:
            ids = _ids(labels, logits.shape[axis], ignored)
            x = keep(wide(logits), expand_dims(ids >= 0, axis))
            losses = _expected_loss(x, _shares(ids, x, axis, label_smoothing), weight, axis)
            loss = _reduced(losses, _scale(ids, weight), reduction)
    return narrow(loss, loss_dtype(logits.dtype))


@named
def nll_loss(
    log_p: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy` with integer labels, for what `log_softmax` has already made of the logits."""
    log_p, weight, axis = _checked(log_p, target, weight, reduction, "log-probabilities")
    labels, ignored = _labels(checks.index_operand(target, log_p.device), target, log_p, axis, ignore_index)
    labels = _ids(labels, log_p.shape[axis], ignored)
    scale = _scale(labels, weight)
    losses = _nll_loss(wide(log_p), labels, axis)
    return narrow(
        _reduced(losses if weight is None else weighted(losses, scale), scale, reduction),
        loss_dtype(log_p.dtype),
    )


def _checked(
    x: Operand, target: Operand, weight: Operand | None, reduction: str, what: str
) -> tuple[Tensor, Tensor | None, int]:
    """The input, the weight in the dtype of its arithmetic, and the axis of the classes."""
    x = as_tensor(x, device_among([x, target, weight]))
    checks.require_choice(reduction, "reduction", REDUCTIONS)
    checks.require_float(x, f"tensor of {what}")
    shape = x._array.shape
    axis = int(len(shape) > 1)
    if not shape or shape[axis] == 0:
        raise ValueError(f"expected {what} (N, C, ...) or (C,) with at least one class, got {x.shape}")
    if weight is None:
        return x, None, axis
    work = dtypes.accumulator(x.dtype)
    weight = (
        as_tensor(weight, x.device)
        if isinstance(weight, Tensor)
        else operands.like(zeros((), work, x.device), weight)
    )
    weight = narrow(weight, work)
    if weight.shape != (x.shape[axis],):
        raise ValueError(f"expected a weight of shape {(x.shape[axis],)}, got {weight.shape}")
    return x, weight, axis


def _without(shape: devices.Shape, axis: int) -> devices.Shape:
    return shape[:axis] + shape[axis + 1 :]


def _labels(
    given: Tensor, target: Operand, x: Tensor, axis: int, ignore_index: int, takes_floats: bool = False
) -> tuple[Tensor, int]:
    """Return the labels as int64 on the device of `x`, and the label to ignore.

    Labels that need converting are checked here, and the others by the loss's kernel.
    """
    array, ignored = given.detach()._array, checks.integer(ignore_index, "ignore_index")
    if array.dtype not in dtypes.INTEGERS or array.shape != _without(x._array.shape, axis):
        or_else = f" or float probabilities of shape {x.shape}" if takes_floats else ""
        raise (ValueError if array.dtype in dtypes.INTEGERS else TypeError)(
            f"expected integer labels of shape {_without(x.shape, axis)}{or_else}, "
            f"got {array.dtype} of shape {array.shape}"
        )
    if given._device != x._device or array.dtype != dtypes.int64 or ignored.bit_length() > 63:
        array, ignored = _converted(given, x.shape[axis], ignored, x.device)._array, -1
    labels = Tensor(array)
    labels._own_node().name = getattr(target, "_label", None) or "labels"
    frozen.note_write(labels, target)
    return labels, ignored


@per_member
def _converted(labels: Tensor, classes: int, ignored: int, device: str) -> Tensor:
    return in_each_replay("check_labels", device, _checked_copy, labels, classes, ignored, device)


def _checked_copy(labels: Tensor, classes: int, ignored: int, device: str) -> Tensor:
    with devices.use(device):
        array = bounds.check_labels(labels.data, classes, ignored, bounds.LABEL, dtypes.int64)
        return Tensor(devices.to_device(array, device))


def _ids(labels: Tensor, classes: int, ignored: int) -> Tensor:
    """A checked copy of the labels, with -1 for those ignored."""
    ids = _converted(labels, classes, ignored, labels.device)
    ids._own_node().name = labels._label
    return ids


@per_member
def _one_hot(ids: Tensor, classes: int, axis: int) -> Tensor:
    with devices.use(ids.device):
        return Tensor(kernels.one_hot(ids.data, classes, axis))


def _shares(ids: Tensor, x: Tensor, axis: int, smoothing: float) -> Tensor:
    """The probabilities that the labels stand for, in the dtype of `x`. An ignored label has none."""
    shares = _one_hot(ids, x.shape[axis], axis).astype(x.dtype)
    return keep(shares * (1 - smoothing) + smoothing / x.shape[axis], expand_dims(ids >= 0, axis))


def _scale(labels: Tensor, weight: Tensor | None) -> Tensor:
    return labels >= 0 if weight is None else keep(weight[labels], labels >= 0)


def _reduced(losses: Tensor, scale: Tensor, reduction: str) -> Tensor:
    total = scale.sum()
    return reduce(losses, reduction, where(total == 0, 1, total))


def _by_class(shares: Tensor, weight: Tensor | None, axis: int) -> Tensor:
    return shares if weight is None else shares * weight.reshape(-1, *[1] * (shares.ndim - axis - 1))


def _expected_loss(logits: Tensor, shares: Tensor, weight: Tensor | None, axis: int) -> Tensor:
    return -weighted(log_softmax(logits, axis), _by_class(shares, weight, axis)).sum(axis)


@op(higher_order=True)
def _nll_loss(log_p: Tensor, labels: Tensor, axis: int) -> Result:
    classes = log_p.shape[axis]
    losses = keep(-Tensor(kernels.pick(log_p.data, labels.data, axis)), labels >= 0)
    return losses, lambda gy: keep(
        -expand_dims(gy, axis), Tensor(kernels.one_hot(labels.data, classes, axis))
    )


@op(higher_order=True)
def _cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    axis: int,
    reduction: str,
    label_smoothing: float = 0.0,
    _ignored: int = -1,
) -> Result:
    """The fused loss, for labels from `_labels` and an untracked weight. It is at least float32."""
    given = logits._array, labels._array, None if weight is None else weight._array, label_smoothing
    y, checked, known, divisor = fused_loss.cross_entropy(given, axis, _ignored, reduction)
    ids = Tensor(checked)

    def backward(gy: Tensor) -> Tensor:
        if not local.state.graphs:
            given = logits._array, gy._array, None if weight is None else weight._array, label_smoothing
            return Tensor(fused_loss.cross_entropy_backward((*given, ids._array, known, divisor), axis)[0])
        # The same in ops, which can be differentiated.
        x = wide(logits)
        target = _by_class(_shares(ids, x, axis, label_smoothing), weight, axis)
        scale = expand_dims(gy, axis) if divisor is None else gy / Tensor(divisor)
        slope = softmax(x, axis) * target.sum(axis, keepdims=True) - target
        return keep(slope * scale, expand_dims(ids >= 0, axis))

    return Tensor(y), backward
