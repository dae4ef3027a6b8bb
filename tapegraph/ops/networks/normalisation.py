"""Batch, instance, layer, group and RMS normalisation. They differ in which elements share statistics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tapegraph.backend import devices, dtypes
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.plans import Operands, planned
from tapegraph.engine import guards, storage
from tapegraph.engine.op import Result, op
from tapegraph.engine.record import Backward
from tapegraph.engine.state import is_tracked, local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.reductions import normalisation as kernels
from tapegraph.kernels.reductions.normalisation import Sets
from tapegraph.ops import checks, operands
from tapegraph.ops.naming import recorded_as
from tapegraph.ops.operands import wide
from tapegraph.utils.errors import BAD_INPUT, name_error, named

_READY = (Tensor, type(None))

Arrange = Callable[[Shape, Any], Sets]  # checks the input's shape against a setting, and gives the sets


@dataclass(slots=True)
class _Call:
    """What a call has besides the tensors that get gradients."""

    arrange: Arrange
    setting: Any
    eps: float | None
    running: Operands = (None, None, None, None)  # the mean, the variance, the batches, and the momentum
    written: Sequence[Array] = ()  # those of them that it updates


@named
def layer_norm(
    x: Operand,
    normalized_shape: int | Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Take the last axes, of `normalized_shape`, to mean 0 and variance 1. Then scale and shift them."""
    call = _Call(_last_axes, checks.integers(normalized_shape, "a length"), eps)
    return _layer_norm(*_tensors(x, weight, bias), call)


@named
def rms_norm(
    x: Operand, normalized_shape: int | Sequence[int], weight: Operand | None = None, eps: float | None = None
) -> Tensor:
    """Divide the last axes, of `normalized_shape`, by their root mean square. Then scale them.

    `eps` defaults to the precision of the arithmetic, which is float32's for 16-bit floats.
    """
    call = _Call(_last_axes_uncentred, checks.integers(normalized_shape, "a length"), eps)
    return _rms_norm(*_tensors(x, weight, None), call)


@named
def group_norm(
    x: Operand, num_groups: int, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """Take each sample's groups of channels in x (N, C, ...) to mean 0 and variance 1.

    Then scale and shift each channel.
    """
    call = _Call(_groups, checks.integer(num_groups, "num_groups"), eps)
    return _group_norm(*_tensors(x, weight, bias), call)


def batch_norm(
    x: Operand,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Take each channel of x (N, C, ...) to mean 0 and variance 1. Then scale and shift it.

    In `training` it uses the batch's statistics, and moves the running ones, if given, that share
    `momentum` of the way to them. Otherwise it uses the running ones.
    """
    return by_channel(True, x, running_mean, running_var, weight, bias, training, momentum, eps)


def instance_norm(
    x: Operand,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`batch_norm` of x (N, C, ...), in which each sample has statistics of its own."""
    return by_channel(False, x, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def by_channel(
    is_batch: bool,
    x: Operand,
    mean: Any,
    variance: Any,
    weight: Operand | None,
    bias: Operand | None,
    measures: bool,
    momentum: Any,
    eps: float,
    batches: Tensor | None = None,
) -> Tensor:
    """Do `batch_norm` or `instance_norm`, and add 1 to `batches`. With that, `momentum` may be None."""
    try:
        x, weight, bias = _tensors(x, weight, bias, mean)
        count = None if batches is None else _state(batches)
        if mean is None and variance is None and measures:
            momentum = None
        elif momentum is None and measures and batches is None:
            raise TypeError("expected a number for momentum; only the layers take None")
        else:
            mean, variance = _running(x, mean, measures), _running(x, variance, measures)
            momentum = momentum if momentum is None or type(momentum) is float else _number(x, momentum)
        call = _Call(_channels, (is_batch, bool(measures)), eps, (mean, variance, count, momentum))
        if measures:
            call.written = (() if mean is None else (mean, variance)) + (() if count is None else (count,))
        return (_batch_norm if is_batch else _instance_norm)(x, weight, bias, call)
    except BAD_INPUT as error:
        name_error(error, "batch_norm" if is_batch else "instance_norm", replace=True)
        raise


def require_groups(num_groups: int, channels: int) -> None:
    if checks.integer(num_groups, "num_groups") < 1 or channels % num_groups:
        raise ValueError(f"expected num_groups to divide the {channels} channels, got {num_groups}")


def _tensors(
    x: Any, weight: Any, bias: Any, other: Any = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if isinstance(x, Tensor) and isinstance(weight, _READY) and isinstance(bias, _READY):
        return x, weight, bias
    x = checks.float_input(x, other, weight, bias)
    return x, operands.like(x, weight), operands.like(x, bias)


def _running(x: Tensor, given: Any, is_written: bool) -> Array:
    if not isinstance(given, Tensor):
        if given is None or is_written:
            raise TypeError(
                f"expected tensors for both running_mean and running_var, got {type(given).__name__}; "
                "only training can do without them"
            )
        given = operands.like(x, given)
    node = given._node
    if ((node and (node.kind or node.graphs)) or local.state.batch) and is_tracked(given):
        raise RuntimeError("running_mean and running_var get no gradient; pass their detach()")
    return _state(given)


def _state(given: Tensor) -> Array:
    """Return the raw array of a tensor that the op reads or updates, though it is no operand."""
    if (tracer := local.state.tracer) is None:
        return given.data
    guards.before_reading([given], local.state)
    return tracer.state_of(given._array)


def _number(x: Tensor, momentum: Any) -> Any:
    if isinstance(momentum, Tensor) or devices.is_array(momentum):
        return operands.like(x, momentum).data
    return float(momentum)


def _last_axes(shape: Shape, normalized_shape: Shape) -> Sets:
    row = checks.shape_of(normalized_shape)
    if not row or shape[-len(row) :] != row:
        raise ValueError(f"expected an input whose shape ends in {row}, got {shape}")
    return Sets(shape, tuple(range(len(shape))[-len(row) :]), row)


def _last_axes_uncentred(shape: Shape, normalized_shape: Shape) -> Sets:
    return _last_axes(shape, normalized_shape)._replace(centres=False)


def _groups(shape: Shape, groups: int) -> Sets:
    samples, channels, pixels = _planes(shape)
    require_groups(groups, channels)
    group = channels // groups
    return Sets((samples, groups, group, pixels), (2, 3), (groups, group, 1), max(group, 1))


def _channels(shape: Shape, setting: tuple[bool, bool]) -> Sets:
    is_batch, measures = setting
    axes = (0, 2) if is_batch or not measures else (2,)
    sets = Sets(_planes(shape), axes, (shape[1], 1), group=1, is_fixed=not measures)
    if measures and sets.size == 1:
        remedy = "; use a larger batch, or eval()" if is_batch else ""
        raise ValueError(
            "expected more than one value for each channel to take statistics of, "
            f"got an input {shape}{remedy}"
        )
    return sets


def _planes(shape: Shape) -> Shape:
    if len(shape) < 2:
        raise ValueError(f"expected an input (N, C, ...), got {shape}")
    return *shape[:2], math.prod(shape[2:])


@planned
def _forward(
    given: Operands, arrange: Arrange, setting: Any, eps: float | None, _precision: str | None
) -> Callable[[Operands], tuple[Sets, Sequence[Array]]]:
    """Check a call, and plan it. Which dtypes may meet depends on autocast's precision."""
    x, weight, bias, mean, variance, batches = (each if each is None else Tensor(each) for each in given[:6])
    assert x is not None
    checks.require_float(x)
    sets = arrange(x.shape, setting)
    if eps is None and not sets.centres:
        eps = dtypes.epsilon(dtypes.accumulator(x.dtype))
    if eps is None or not eps >= 0:
        raise (TypeError if eps is None else ValueError)(f"expected an eps of at least 0, got {eps}")
    for each in mean, variance, batches:
        if each is not None and each.device != x.device:
            raise devices.mixing_error(x.device, each.device)
    for each in () if mean is None or variance is None else (mean, variance):
        checks.require_float(each, "running statistic")
        if each.shape != x.shape[1:2]:
            raise ValueError(
                f"expected an input with the {each.size} channels of the running statistics, got {x.shape}"
            )
    for what, each in ("weight", weight), ("bias", bias):
        if each is not None:
            checks.require_weights(x, each, None)
            if each.shape != sets.weights:
                raise ValueError(
                    f"expected a {what} of shape {sets.weights} for an input {x.shape}, got {each.shape}"
                )
    work = kernels.plan_forward(given, sets, float(eps))
    return lambda given: (sets, work(given))


def _normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None, _call: _Call) -> Result:
    given = x._array, None if weight is None else weight._array, None if bias is None else bias._array
    eps = _call.eps if _call.eps is None else float(_call.eps)
    if _call.written:
        storage.before_write(_call.written)
    sets, (y, *known) = _forward(
        (*given, *_call.running), _call.arrange, _call.setting, eps, local.state.precision
    )
    if _call.written:
        storage.after_write(list(map(storage.storage_of, _call.written)))
    affine = 2 if bias is not None else int(weight is not None)  # how many of the two to find gradients for

    def backward(gy: Tensor) -> tuple[Tensor, ...]:
        if not local.state.graphs:
            gain = None if weight is None else weight._array
            return tuple(map(Tensor, kernels.backward((gy._array, x._array, gain, *known), sets, affine)))
        # The same in ops, which can be differentiated.
        gy = wide(gy).reshape(sets.shape)
        z, scale = _standardise(x, _Known(sets, known))
        gx = _to_input(gy if weight is None else gy * weight.reshape(sets.affine), z, scale, sets)
        totals = [each.sum(sets.shared).reshape(sets.weights) for each in (gy * z, gy)[:affine]]
        return gx.reshape(x.shape), *totals

    return Tensor(y), backward


_layer_norm, _rms_norm, _group_norm, _batch_norm, _instance_norm = (
    recorded_as(f"{name}_norm", _normalise) for name in ("layer", "rms", "group", "batch", "instance")
)


def _to_input(gz: Tensor, z: Tensor, scale: Tensor, sets: Sets) -> Tensor:
    """Return the input's gradient, less the parts that would only move the mean and the variance."""
    if sets.is_fixed:
        return gz * scale
    count = max(sets.size, 1)
    gx = gz - z * ((gz * z).sum(sets.axes, keepdims=True) / count)
    return (gx - gz.sum(sets.axes, keepdims=True) / count if sets.centres else gx) * scale


@dataclass(slots=True)
class _Known:
    sets: Sets
    arrays: Sequence[Array]


@op(higher_order=True)
def _standardise(x: Tensor, _known: _Known) -> tuple[tuple[Tensor, Tensor], Backward]:
    """What backward needs, as functions of `x`. The statistics are known, and are not measured again."""
    shape, sets = x.shape, _known.sets
    z, scale = map(Tensor, kernels.standardised(x.data, _known.arrays, sets))

    def backward(gz: Tensor | None, gscale: Tensor | None) -> Tensor | None:
        gx = None if gz is None else _to_input(gz, z, scale, sets)
        if gscale is not None and not sets.is_fixed:
            through_scale = z * (gscale * scale * scale / -max(sets.size, 1))
            gx = through_scale if gx is None else gx + through_scale
        return None if gx is None else gx.reshape(shape)

    return (z, scale), backward
