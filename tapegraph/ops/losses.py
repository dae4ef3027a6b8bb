"""Loss functions. `reduction` is "mean", "sum" or "none"."""

import math

from tapegraph.engine.create import as_tensor, device_among
from tapegraph.engine.errors import named
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels import bounds, devices, dtypes
from tapegraph.kernels import labels as kernels
from tapegraph.ops import checks, operands
from tapegraph.ops.activations import log_softmax, softmax
from tapegraph.ops.compare import keep, where
from tapegraph.ops.layout import expand_dims


def _require_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"expected reduction to be 'mean', 'sum' or 'none', got {reduction!r}")


def _reduce(losses: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


@op(higher_order=True)
def mse_loss(x: Operand, target: Operand, reduction: str = "mean") -> Result:
    """The squared differences between two tensors of one shape."""
    x, target = operands.tensors(x, target)
    _require_reduction(reduction)
    checks.require_float(x)
    if x.shape != target.shape:  # (N, 1) against (N,) would broadcast, and train to the wrong thing
        raise ValueError(f"expected a target of the input's shape, {x.shape}, got {target.shape}")
    dtype, count = dtypes.promote(x.dtype, target.dtype), max(x.size, 1)

    def difference() -> Tensor:
        return x.astype(dtypes.accumulator(dtype), copy=False) - target

    def to_input(gy: Tensor) -> Tensor:
        return difference() * (2 / count if reduction == "mean" else 2) * gy

    return _reduce(difference() ** 2, reduction, count).astype(dtype, copy=False), (
        to_input,
        lambda gy: -to_input(gy),
    )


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
    device = device_among([logits, target, weight])
    logits = as_tensor(logits, device)
    _require_reduction(reduction)
    checks.require_float(logits, "tensor of logits")
    if logits.ndim == 0 or logits.shape[logits.ndim > 1] == 0:
        raise ValueError(f"expected logits (N, C, ...) or (C,) with at least one class, got {logits.shape}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"expected label_smoothing from 0 to 1, got {label_smoothing}")
    axis = int(logits.ndim > 1)
    classes, labels_shape = logits.shape[axis], logits.shape[:axis] + logits.shape[axis + 1 :]
    wide = logits.astype(dtypes.float32) if logits.dtype in dtypes.HALVES else logits
    if weight is not None:
        weight = operands.tensors(wide, weight)[1].astype(wide.dtype, copy=False)
        if weight.shape != (classes,):
            raise ValueError(f"expected a weight of shape {(classes,)}, got {weight.shape}")

    given = checks.index_operand(target, logits.device)
    if given.dtype in dtypes.FLOATS and given.shape == logits.shape:
        shares = operands.tensors(wide, target)[1].astype(wide.dtype, copy=False)
        if label_smoothing:
            shares = shares * (1 - label_smoothing) + label_smoothing / classes
        loss = _reduce(_expected_loss(wide, shares, weight, axis), reduction, max(math.prod(labels_shape), 1))
    elif given.dtype in dtypes.INTEGERS and given.shape == labels_shape:
        with devices.use(logits.device):
            checked = bounds.check_labels(
                given.data, classes, checks.integer(ignore_index, "ignore_index"), bounds.LABEL, dtypes.int64
            )
            labels = Tensor(devices.to_device(checked, logits.device))
        labels._name = getattr(target, "_name", None) or "labels"
        loss = _label_loss(wide, labels, weight, axis, reduction, label_smoothing)
    else:
        raise (ValueError if given.dtype in dtypes.INTEGERS else TypeError)(
            f"expected integer labels of shape {labels_shape} "
            f"or float probabilities of shape {logits.shape}, "
            f"got {given.dtype} of shape {given.shape}"
        )
    return loss if wide is logits else loss.astype(logits.dtype)


def _expected_loss(logits: Tensor, shares: Tensor, weight: Tensor | None, axis: int) -> Tensor:
    if weight is not None:
        shares = shares * weight.reshape(-1, *[1] * (logits.ndim - axis - 1))
    log_p = log_softmax(logits, axis)
    return -(keep(log_p, (shares != 0) | (log_p != -math.inf)) * shares).sum(axis)


def _label_loss(
    logits: Tensor, labels: Tensor, weight: Tensor | None, axis: int, reduction: str, smoothing: float
) -> Tensor:
    if weight is None and not smoothing:
        return _cross_entropy(logits, labels, axis, reduction)
    counted = labels >= 0
    scale = counted if weight is None else keep(weight[labels], counted)
    losses = _cross_entropy(logits, labels, axis, "none") * scale
    if smoothing:
        where_counted = expand_dims(counted, axis)
        shares = where_counted.astype(logits.dtype) * (smoothing / logits.shape[axis])
        losses = losses * (1 - smoothing) + _expected_loss(keep(logits, where_counted), shares, weight, axis)
    total = scale.sum()
    return _reduce(losses, reduction, where(total == 0, 1, total))


@op(higher_order=True)
def _cross_entropy(logits: Tensor, labels: Tensor, axis: int, reduction: str) -> Result:
    """For labels that `bounds.check_labels` has passed."""
    counted = labels >= 0
    count = counted.sum().clip(1) if reduction == "mean" else 1
    losses = Tensor(kernels.pick(log_softmax(logits, axis).data, labels.data, axis))

    def backward(gy: Tensor) -> Tensor:
        is_label = Tensor(kernels.one_hot(labels.data, logits.shape[axis], axis))
        scale = expand_dims(gy, axis) if reduction == "none" else gy / count
        return keep((softmax(logits, axis) - is_label) * scale, expand_dims(counted, axis))

    return _reduce(keep(-losses, counted), reduction, count), backward
