"""Normalisation and its first derivative.

On a GPU the usual cases have kernels of their own, in row_norm.py and channel_norm.py. The others, such as
float64 or a very long row, are fused programs, as all are on a CPU. Either way the forward gives `y` and then
what is *known* of each set: arrays that backward takes back, as does `standardised`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tapegraph.backend import copying, devices, dtypes, launcher
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType, accumulator
from tapegraph.backend.elementwise import widen
from tapegraph.backend.plans import Operands, planned
from tapegraph.compiler import fused, symbols
from tapegraph.kernels import ordering
from tapegraph.kernels.reductions import channel_norm, moments, row_norm
from tapegraph.kernels.reductions.reduce import reduce, sums


class Sets(NamedTuple):
    """Which elements share statistics: those along `axes`, once the input has the shape `shape`."""

    shape: Shape
    axes: Shape
    affine: Shape  # the shape in which the weight and the bias broadcast against that
    group: int = 0  # the number of channels in a set, or 0 if a set is the input's last axes
    centres: bool = True
    is_fixed: bool = False  # whether the statistics are the running ones, and do not come from the input

    @property
    def size(self) -> int:
        """The number of elements in a set."""
        return math.prod([self.shape[axis] for axis in self.axes])

    @property
    def weights(self) -> Shape:
        """The shape that the weight and the bias come in."""
        return (math.prod(self.affine),) if self.group else self.affine

    @property
    def shared(self) -> Shape:
        """The axes along which the weight and the bias are broadcast."""
        lead = len(self.shape) - len(self.affine)
        return *range(lead), *(axis for axis, n in enumerate(self.affine, lead) if n == 1)


def plan_forward(operands: Operands, sets: Sets, eps: float) -> fused.Work:
    """Plan (x, weight, bias, running mean, running variance, batches, momentum) -> (y, *known).

    Unless the statistics are fixed, the plan adds 1 to `batches` and moves the running statistics, in place.
    With a momentum of None, all the batches so far weigh alike in them.
    """
    x, *_, mean, _, batches, momentum = operands
    kind = _kind_of_kernels(x, sets, operands[1:5])
    can_update = (
        all(each is None or each.flags.c_contiguous for each in operands[3:5])
        and (mean is None or 0 in sets.axes)
        and (batches is None or (batches.dtype, batches.size) == (dtypes.int64, 1))
        and not devices.is_array(momentum)
    )
    if kind is None or not can_update:
        return functools.partial(_forward_by_programs, sets, eps)
    order, cells = _layout(x, sets)
    if sets.group:
        plan = functools.partial(channel_norm.forward, shape=cells, group=sets.group, is_fixed=sets.is_fixed)
    else:
        plan = functools.partial(row_norm.forward, row=sets.affine, centres=sets.centres)
    return ordering.in_order(operands, 1, order, functools.partial(plan, eps=eps, kind=kind))


@planned
def backward(operands: Operands, sets: Sets, affine: int) -> fused.Work:
    """Plan (gy, x, weight, *known) -> gx, and the first `affine` of the weight's and the bias's gradients."""
    gy, x, weight, *known = operands
    kind = _kind_of_kernels(x, sets, [weight])
    if kind is None or len(known) > 1 or gy.dtype != x.dtype:
        return functools.partial(_backward_by_programs, sets, affine)
    order, cells = _layout(x, sets)
    if sets.group:
        plan = functools.partial(channel_norm.backward, shape=cells, group=sets.group, is_fixed=sets.is_fixed)
    else:
        plan = functools.partial(row_norm.backward, row=sets.affine, centres=sets.centres)
    return ordering.in_order(operands, 2, order, functools.partial(plan, affine=affine, kind=kind))


def standardised(x: Array, known: Sequence[Array], sets: Sets) -> tuple[Array, Array]:
    """Return `x`, in the sets' shape, less its mean and times its scale; and that scale."""
    *centre, scale = _unpacked(known, sets)
    given = [copying.reshape(x, sets.shape), *centre, scale, None, None]
    return fused.apply(given, _normalised, scale.dtype)[0], scale


def _kind_of_kernels(x: Array, sets: Sets, others: Operands) -> DType | None:
    """Return the dtype of the weights and statistics, or None if the hand-written kernels do not apply."""
    kinds: set[DType] = {each.dtype for each in others if each is not None} or {dtypes.float32}
    fits = launcher.launches(x) and x.size and (sets.group or sets.size <= row_norm.MAX_LENGTH)
    is_usual = x.dtype != dtypes.float64 and kinds in ({x.dtype}, {dtypes.float32})
    return kinds.pop() if fits and is_usual else None


def _layout(x: Array, sets: Sets) -> tuple[Shape, Shape]:
    """Return the order in memory that the kernels give the axes, and the shape that channel_norm.cu sees."""
    if not sets.group:
        return tuple(range(x.ndim)), ()
    batch, channels, pixels = x.shape[0], x.shape[1], sets.shape[-1]
    samples, rows = (1, batch) if 0 in sets.axes else (batch, 1)
    if channels > 1 and pixels > 1 and abs(x.strides[1]) == x.itemsize:
        return (0, *range(2, x.ndim), 1), (samples, rows * pixels, channels, 1)
    return tuple(range(x.ndim)), (samples, rows, channels, pixels)


def _unpacked(known: Sequence[Array], sets: Sets) -> Sequence[Array]:
    """Return each set's mean, residual and scale. The hand-written kernels keep them in one array."""
    if len(known) > 1:
        return known
    mean, residual, scale = known[0].reshape(
        3, *[1 if i in sets.axes else n for i, n in enumerate(sets.shape)]
    )
    return (mean, residual, scale) if sets.centres else (None, None, scale)


def _forward_by_programs(sets: Sets, eps: float, operands: Operands) -> Sequence[Array]:
    x, weight, bias, running_mean, running_var, batches, momentum = operands
    array, work = copying.reshape(x, sets.shape), accumulator(x.dtype)
    if sets.is_fixed:
        mean, variance = (each.astype(work).reshape(sets.affine) for each in (running_mean, running_var))
        centre, (scale,) = moments.Centre(mean), fused.apply([variance, eps], _scale)
    else:
        grows = eps < 1 / moments.GROWTH[work]  # squares that underflow matter only beside a tiny `eps`
        (variance, scale), centre = moments.measure(
            array, sets.axes, _variance_and_scale, eps, sets.centres, grows
        )
        if batches is not None:
            batches += 1
        if running_mean is not None and x.size:
            for old, new, factor in (
                (running_mean, centre.mean, 1),
                (running_var, variance, sets.size / (sets.size - 1)),
            ):
                measured = reduce(new, "mean", (0, 2)) if len(new) > 1 else new.reshape(-1)
                copying.write(old, fused.apply([old, measured, float(factor), momentum, batches], _blend)[0])
    gain, shift = (None if each is None else each.reshape(sets.affine) for each in (weight, bias))
    (y,) = fused.apply([array, *centre, scale, gain, shift], _normalised, x.dtype)
    return copying.reshape(y, x.shape), *centre, scale


def _backward_by_programs(sets: Sets, affine: int, operands: Operands) -> Sequence[Array]:
    gy, x, weight, *known = operands
    given = [copying.reshape(x, sets.shape), copying.reshape(gy, sets.shape), *_unpacked(known, sets)]
    gain = None if weight is None else weight.reshape(sets.affine)
    totals = sums([*given, None], sets.shared, 1, _products) if affine else ()
    if sets.is_fixed:
        (gx,) = fused.apply([*given, gain, None, None, None], _to_input, False)
    else:
        is_common = bool(affine) and sets.axes == sets.shared  # then the weight can come out of each sum
        products = totals if is_common else sums([*given, gain], sets.axes, 1, _products)
        (gx,) = fused.apply([*given, gain, *products, 1 / max(sets.size, 1)], _to_input, is_common)
    return copying.reshape(gx, x.shape), *[total.reshape(sets.weights) for total in totals[:affine]]


def _blend(old: Any, new: Any, factor: Any, momentum: Any, batches: Any) -> Any:
    work = dtypes.promote(accumulator(old.dtype), new.dtype)
    share = (
        symbols.call("true_divide", 1, batches.astype(work)) if momentum is None else momentum.astype(work)
    )
    return (old.astype(work) * (1 - share) + new.astype(work) * (share * factor.astype(work))).astype(
        old.dtype
    )


def _standard(x: Any, mean: Any, residual: Any, scale: Any) -> Any:
    return moments.centred(x, mean, residual) * scale


def _weighted(x: Any, weight: Any) -> Any:
    return x if weight is None else x * widen(weight)


def _scale(variance: Any, eps: Any) -> Any:
    return symbols.call("true_divide", 1, symbols.call("sqrt", variance + eps.astype(variance.dtype)))


def _variance_and_scale(squares: Any, factor: Any, eps: Any) -> tuple[Any, ...]:
    return squares / factor / factor, factor * _scale(squares, eps * factor * factor)


def _normalised(dtype: DType, x: Any, mean: Any, residual: Any, scale: Any, weight: Any, bias: Any) -> Any:
    y = _weighted(_standard(x, mean, residual, scale), weight)
    return (y if bias is None else y + widen(bias)).astype(dtype)


def _products(x: Any, gy: Any, mean: Any, residual: Any, scale: Any, weight: Any) -> Any:
    gz = _weighted(widen(gy), weight)
    return gz * _standard(x, mean, residual, scale), gz


def _to_input(is_common: bool, x: Any, gy: Any, mean: Any, residual: Any, scale: Any, *rest: Any) -> Any:
    """Return the input's gradient, less the parts that would only move the variance and the mean."""
    weight, along, total, share = rest
    gz = widen(gy) if is_common else _weighted(widen(gy), weight)
    if along is not None:
        share = share.astype(scale.dtype)
        moves = _standard(x, mean, residual, scale) * (along * share)
        gz = gz - (moves if mean is None else moves + total * share)
    return (gz * (_weighted(scale, weight) if is_common else scale)).astype(x.dtype)
