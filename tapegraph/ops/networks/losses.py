"""Losses between two tensors of one shape. `reduction` is "mean", "sum" or "none"."""

import math
from collections.abc import Callable

from tapegraph.backend import dtypes
from tapegraph.backend.devices import CPU
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.ops import checks, operands
from tapegraph.ops.arrays.layout import broadcast_to
from tapegraph.ops.elementwise.activations import logsigmoid
from tapegraph.ops.elementwise.arithmetic import sign
from tapegraph.ops.elementwise.blending import weighted
from tapegraph.ops.elementwise.compare import keep, maximum, where
from tapegraph.ops.elementwise.maths import exp, log, log1p, sigmoid
from tapegraph.ops.elementwise.rules import Formula, at_once
from tapegraph.ops.operands import narrow, overflow_safe, wide
from tapegraph.ops.precision import loss_dtype

REDUCTIONS = ("mean", "sum", "none")
KL_REDUCTIONS = ("batchmean", *REDUCTIONS)
_LEAST_LOG, _LEAST_VARIANCE = -100.0, 1e-12  # PyTorch's bounds for a probability of exactly 0 or 1

_Function = Callable[[Tensor], Tensor]


def reduce(losses: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


def _pair(x: Operand, target: Operand, reduction: str) -> tuple[Tensor, Tensor]:
    x, target = operands.tensors(x, target)
    checks.require_choice(reduction, "reduction", REDUCTIONS)
    checks.require_float(x)
    checks.require_real(target)
    if x.shape != target.shape:  # (N, 1) against (N,) would broadcast, and train to the wrong thing
        raise ValueError(f"expected a target of the input's shape, {x.shape}, got {target.shape}")
    return x, target


def _loss(
    x: Tensor, target: Tensor, reduction: str, losses: Tensor, *slopes: Callable[[], Tensor]
) -> tuple[Tensor, tuple[_Function, ...]]:
    """The reduced `losses`, with a backward made from their slope for each argument."""
    count = max(losses.size, 1)
    if reduction == "batchmean":
        reduction, count = "mean", max(len(x), 1) if x.ndim else 1

    def closure(slope: Callable[[], Tensor]) -> _Function:
        return lambda gy: slope() * (wide(gy) / count if reduction == "mean" else gy)

    y = narrow(reduce(losses, reduction, count), loss_dtype(dtypes.promote(x.dtype, target.dtype)))
    return y, tuple(map(closure, slopes))


def _of_difference(x: Operand, target: Operand, reduction: str, value: _Function, slope: _Function) -> Result:
    x, target = _pair(x, target, reduction)
    losses = value(wide(x) - target)
    return _loss(
        x, target, reduction, losses, lambda: slope(wide(x) - target), lambda: -slope(wide(x) - target)
    )


@op(higher_order=True)
def mse_loss(x: Operand, target: Operand, reduction: str = "mean") -> Result:
    """The squared differences."""
    return _of_difference(x, target, reduction, lambda d: d * d, lambda d: d * 2)


@op(higher_order=True)
def l1_loss(x: Operand, target: Operand, reduction: str = "mean") -> Result:
    """The absolute differences."""
    return _of_difference(x, target, reduction, abs, sign)


def _huber(x: Operand, target: Operand, reduction: str, delta: float, scale: float) -> Result:
    def value(d: Tensor) -> Tensor:
        near = d.clip(-delta, delta)
        return near * (d - near * 0.5) * scale

    return _of_difference(x, target, reduction, value, lambda d: d.clip(-delta, delta) * scale)


@op(higher_order=True)
def huber_loss(x: Operand, target: Operand, reduction: str = "mean", delta: float = 1.0) -> Result:
    """Half the squared difference up to `delta`, and a straight line beyond."""
    if not delta > 0:
        raise ValueError(f"expected a delta above 0, got {delta}")
    return _huber(x, target, reduction, delta, 1.0)


@op(higher_order=True)
def smooth_l1_loss(x: Operand, target: Operand, reduction: str = "mean", beta: float = 1.0) -> Result:
    """`huber_loss` with a delta of `beta`, divided by `beta`. At 0 it is `l1_loss`."""
    if not beta >= 0:
        raise ValueError(f"expected a beta of at least 0, got {beta}")
    return (
        _huber(x, target, reduction, beta, 1 / beta)
        if beta
        else _of_difference(x, target, reduction, abs, sign)
    )


def _factor(x: Tensor, value: Operand | None, what: str) -> Tensor | None:
    if value is None:
        return None
    factor: Tensor = operands.like(x, value)
    if operands.broadcast_shape([x, factor]) != x.shape:
        raise ValueError(f"expected a {what} that broadcasts to {x.shape}, got {factor.shape}")
    return factor


def _times(each: Tensor, weight: Tensor | None) -> Tensor:
    """Apply an optional weight. A weight of 0 masks even a NaN."""
    return each if weight is None else weighted(each, weight)


def _cross_entropy_term(x: Tensor, share: Tensor) -> Tensor:
    """Return `-share * logsigmoid(x)`. A share of 0 gives 0, even where the logarithm is infinite."""
    each = -logsigmoid(x)
    return share * keep(each, (each != float("inf")) | (share != 0))


def _logistic_loss(x: Tensor, t: Tensor, weight: Tensor | None, positive: Tensor | None) -> Tensor:
    return _times(_times(_cross_entropy_term(x, t), positive) + _cross_entropy_term(-x, 1 - t), weight)


def _logistic_slope(x: Tensor, t: Tensor, weight: Tensor | None, positive: Tensor | None) -> Tensor:
    return _times((1 - t) * sigmoid(x) - _times(t, positive) * sigmoid(-x), weight)


@op(higher_order=True)
def binary_cross_entropy_with_logits(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    reduction: str = "mean",
    pos_weight: Operand | None = None,
) -> Result:
    """The negative log-likelihood of `target`, from 0 to 1, under `sigmoid(logits)`.

    `weight` scales each loss, and `pos_weight` only its part for a target of 1. Both broadcast.
    """
    x, t = _pair(logits, target, reduction)
    w, positive = _factor(x, weight, "weight"), _factor(x, pos_weight, "pos_weight")
    work = dtypes.accumulator(dtypes.promote(x.dtype, t.dtype))

    def of(formula: Formula, *weights: Tensor | None) -> Tensor:
        return at_once(formula, wide(x), narrow(t, work), *weights)

    y, (to_logits, to_target, to_weight, to_positive) = _loss(
        x,
        t,
        reduction,
        of(_logistic_loss, w, positive),
        lambda: of(_logistic_slope, w, positive),
        lambda: _times(logsigmoid(-wide(x)) - _times(logsigmoid(wide(x)), positive), w),
        lambda: of(_logistic_loss, None, positive),
        lambda: _times(of(_cross_entropy_term), w),
    )
    return y, (to_logits, to_target, to_weight, None, to_positive)


@op(higher_order=True)
def binary_cross_entropy(
    x: Operand, target: Operand, weight: Operand | None = None, reduction: str = "mean"
) -> Result:
    """The negative log-likelihood of `target` under probabilities `x`. Each logarithm stops at -100.

    `weight` scales each loss. Near 0 and 1, `binary_cross_entropy_with_logits` is more accurate.
    """
    p, t = _pair(x, target, reduction)
    w = _factor(p, weight, "weight")
    if overflow_safe(p.dtype) != p.dtype:
        raise TypeError("under autocast its gradient overflows float16; use binary_cross_entropy_with_logits")
    if p.device == CPU and ((p < 0) | (p > 1)).data.any():  # a GPU gives NaN, and does not wait
        raise ValueError("expected probabilities from 0 to 1; binary_cross_entropy_with_logits takes logits")

    work = dtypes.accumulator(dtypes.promote(p.dtype, t.dtype))

    def of(formula: Formula) -> Tensor:
        return at_once(formula, wide(p), narrow(t, work))

    def to_target() -> Tensor:
        one, zero = _logs(wide(p))
        return _times(zero - one, w)

    losses = _times(of(_binary_loss), w)
    return _loss(
        p, t, reduction, losses, lambda: _times(of(_binary_slope), w), to_target, lambda: of(_binary_loss)
    )


def _logs(p: Tensor) -> tuple[Tensor, Tensor]:
    one = where(p == 0, _LEAST_LOG, maximum(log(where(p == 0, 1, p)), _LEAST_LOG))
    return one, where(p == 1, _LEAST_LOG, log1p(-keep(p, p != 1)))


def _binary_loss(p: Tensor, t: Tensor) -> Tensor:
    one, zero = _logs(p)
    return -(one * t + zero * (1 - t))


def _binary_slope(p: Tensor, t: Tensor) -> Tensor:
    return (p - t) / maximum(p * (1 - p), _LEAST_VARIANCE)


def _nested_pair(x: Operand, target: Operand) -> tuple[Tensor, Tensor, Callable[..., Tensor]]:
    """Check a pair of which one may broadcast to the other, as a prior does to a batch.

    The third result applies a formula to the two, and to any further numbers, in float32 or wider.
    """
    x, t = operands.tensors(x, target)
    checks.require_float(x)
    checks.require_real(t)
    shape, work = operands.broadcast_shape([x, t]), dtypes.accumulator(dtypes.promote(x.dtype, t.dtype))
    if shape not in (x.shape, t.shape):
        raise ValueError(
            f"expected the input or the target to have the shape of both, got {x.shape} and {t.shape}"
        )

    def of(formula: Formula, *numbers: float) -> Tensor:
        pair = [narrow(each, work) for each in (x, t)]
        first, second = [each if each.shape == shape else broadcast_to(each, shape) for each in pair]
        return at_once(formula, first, second, *numbers)

    return x, t, of


@op(higher_order=True)
def kl_div(x: Operand, target: Operand, *, reduction: str = "mean", log_target: bool = False) -> Result:
    """The Kullback-Leibler terms `target * (log(target) - x)`, for log-probabilities `x`.

    With `log_target`, the target is a logarithm too. "batchmean" divides the sum by `len(x)`, and so gives
    the mean divergence. A probability of 0 in the target costs nothing, and has no gradient.
    """
    checks.require_choice(reduction, "reduction", KL_REDUCTIONS)
    x, t, of = _nested_pair(x, target)
    value, to_x, to_target = _KL_OF_LOGS if log_target else _KL_OF_SHARES
    return _loss(x, t, reduction, of(value), lambda: of(to_x), lambda: of(to_target))


def _log_ratio(x: Tensor, t: Tensor) -> Tensor:
    return keep(log(where(t == 0, 1, t)) - x, t != 0)


def _log_gap(x: Tensor, log_t: Tensor) -> Tensor:
    return keep(log_t, log_t != -math.inf) - keep(x, log_t != -math.inf)


# The loss, and its slopes for the input and for the target.
_KL_OF_SHARES: tuple[Formula, ...] = (
    lambda x, t: t * _log_ratio(x, t),
    lambda x, t: -t,
    lambda x, t: keep(_log_ratio(x, t) + 1, t != 0),
)
_KL_OF_LOGS: tuple[Formula, ...] = (
    lambda x, t: exp(t) * _log_gap(x, t),
    lambda x, t: -exp(t),
    lambda x, t: exp(t) * (_log_gap(x, t) + 1),
)


@op(higher_order=True)
def poisson_nll_loss(
    x: Operand,
    target: Operand,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Result:
    """The negative log-likelihood of the counts `target`, under Poisson rates `exp(x)`.

    Without `log_input` the rates are `x`, and `eps` is added inside their logarithm. `full` adds the term
    `log(target!)`, by Stirling's formula, for counts above 1.
    """
    checks.require_choice(reduction, "reduction", REDUCTIONS)
    x, t, of = _nested_pair(x, target)
    value, to_x, to_target = _POISSON_OF_LOGS if log_input else _POISSON_OF_RATES
    eps = float(eps)
    return _loss(
        x,
        t,
        reduction,
        of(value, eps) + of(_stirling) if full else of(value, eps),
        lambda: of(to_x, eps),
        lambda: of(to_target, eps) + of(_stirling_slope) if full else of(to_target, eps),
    )


_POISSON_OF_LOGS: tuple[Formula, ...] = (
    lambda x, t, eps: exp(x) - t * x,
    lambda x, t, eps: exp(x) - t,
    lambda x, t, eps: -x,
)
_POISSON_OF_RATES: tuple[Formula, ...] = (
    lambda x, t, eps: x - t * log(x + eps),
    lambda x, t, eps: 1 - t / (x + eps),
    lambda x, t, eps: -log(x + eps),
)


def _stirling(_: Tensor, t: Tensor) -> Tensor:
    n = where(t > 1, t, 1)
    return keep((n + 0.5) * log(n) - n + math.log(2 * math.pi) / 2, t > 1)


def _stirling_slope(_: Tensor, t: Tensor) -> Tensor:
    n = where(t > 1, t, 1)
    return keep(log(n) + 0.5 / n, t > 1)
