"""Attention in 16 bits by cuDNN, which keeps one statistic for each query in place of its scores.

A mask reaches it as a finite bias, and a query that saw no key is cleared afterwards. So nothing depends on
what a version of cuDNN makes of -inf.

cuDNN takes a large part of a second over each new shape. Sequences that come with a mask or dropout tend to
have many lengths, so they are padded to one of a few. Each planner gives None if cuDNN is absent or declines.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tapegraph.backend import copying, cudnn, devices, driver, dtypes
from tapegraph.backend.common import WIDEST_ACCESS, power_of_two
from tapegraph.backend.copying import Piece
from tapegraph.backend.cudnn import Spec
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.plans import Operands, planned
from tapegraph.kernels.attention.form import Saved, Settings
from tapegraph.kernels.training import random

_ALIGNED = WIDEST_ACCESS // 2  # elements
_MIN_LENGTH, _TILE = 16, 64  # a padded length is a power of two between these, or a multiple of a tile
_WORD = Spec.packed((1, 1, 1, 1), dtypes.int64)
_SEED_WORDS = 2 * WIDEST_ACCESS // 8  # a seed and an offset, each at an aligned address
# The places of the operands that follow the query, the key and the value. The forward has only the mask.
_MASK, _Y, _GY, _STATISTICS, _SEED, _BIAS = range(3, 9)

_Change = Callable[[Array], Array]


def plan_forward(
    operands: Operands, shape: Shape, settings: Settings
) -> Callable[[Operands], tuple[Array, Saved]] | None:
    """Plan for (query, key, value, mask). A fifth operand is the seed of an earlier call, to use again."""
    if not _is_supported(settings.split_all(*operands[:3]), shape, settings):
        return None
    padded, xp = _padded_shape(shape, operands[_MASK], settings), devices.xp_of(operands[0])
    device = devices.device_of(operands[0])
    prepare = _plan_inputs(operands, [padded[-2], padded[-1], padded[-1]], settings)
    ready = prepare(operands)
    (q, k, v), find = _located(ready[:3], settings)
    lead, features = q.shape[:3], v.shape[3]
    width = settings.heads * features or features
    make_result, crop = _plan_output(ready[0], (*operands[0].shape[:-1], width))
    y, statistics = _spec(settings.split(make_result())), Spec.packed((*lead, 1), dtypes.float32)
    make_bias = _plan_bias(operands, shape, padded, settings)
    inputs = [
        q,
        k,
        v,
        make_bias and _bias_spec(make_bias(operands[_MASK]), padded),
        *[_WORD if settings.dropout_p else None] * 2,
    ]
    options = settings.scale_for(q), settings.is_causal, settings.dropout_p
    if (execute := cudnn.plan(cudnn.library(), inputs, [y, statistics], _attend, *options)) is None:
        return None
    rows, clear_blind = math.prod(lead), None
    if operands[_MASK] is not None:
        samples = xp.ndarray(rows, dtypes.float32), xp.ndarray(math.prod(y.shape), y.dtype)
        clear_blind = _CLEAR_BLIND.plan(samples, (*lead[1:], features, *y.strides[:3]), outs=2)

    def forward(given: Operands) -> tuple[Array, Saved]:
        given, bias, seed = prepare(given), None, None
        addresses = find(given)
        if make_bias is not None:
            bias = make_bias(given[_MASK])
            addresses.append(bias.data.ptr)
        if settings.dropout_p:
            seed = given[4] if len(given) > 4 else _new_seed(xp, device)
            addresses += seed.data.ptr, seed.data.ptr + WIDEST_ACCESS
        result, totals = make_result(), xp.ndarray(rows, dtypes.float32)
        execute(*addresses, result.data.ptr, totals.data.ptr)
        if clear_blind is not None:
            clear_blind((totals, result))
        small_bias = bias if bias is not None and bias.shape[2] == 1 else None
        return crop(result) if crop else result, Saved(totals, seed, small_bias)

    return forward


def plan_backward(
    operands: Operands, shape: Shape, settings: Settings, to_mask: bool
) -> Callable[[Operands], Sequence[Array]] | None:
    """Plan (query, key, value, mask, y, gy, statistics, seed, bias) -> the first four's gradients."""
    padded, xp = _padded_shape(shape, operands[_MASK], settings), devices.xp_of(operands[0])
    if not cudnn.takes(operands[0], operands[_Y], operands[_GY]) or (
        to_mask and math.prod(padded) > cudnn.MAX_ELEMENTS
    ):
        return None
    queries, keys = padded[-2:]
    prepare = _plan_inputs(operands, [queries, keys, keys, None, queries, queries], settings)
    ready = prepare(operands)
    (q, k, v), find = _located(ready[:3], settings)
    y, gy = (_spec(settings.split(x)) for x in (ready[_Y], ready[_GY]))
    gradients = [_plan_output(ready[i], x.shape) for i, x in enumerate(operands[:3]) if x is not None]
    absent = [None] * (3 - len(gradients))
    outputs, find_outputs = _located([make() for make, _ in gradients] + absent, settings)
    make_bias = _plan_bias(operands, shape, padded, settings) if operands[_BIAS] is None else None
    sample = make_bias(operands[_MASK]) if make_bias else operands[_BIAS]
    bias = None if sample is None else _bias_spec(sample, padded)
    # The mask's gradient has every axis. Our own sum, whose order is fixed, takes those that broadcast.
    of_mask = Spec.packed(_in_four(padded), q.dtype) if to_mask else None
    words = [_WORD if settings.dropout_p else None] * 2
    inputs = [q, k, v, y, gy, Spec.packed((*y.shape[:3], 1), dtypes.float32), bias, of_mask, *words]
    options = settings.scale_for(q), settings.is_causal, settings.dropout_p
    if (execute := cudnn.plan(cudnn.library(), inputs, outputs, _attend_backward, *options)) is None:
        return None

    def backward(given: Operands) -> Sequence[Array]:
        given, slopes = prepare(given), None
        addresses = [*find(given), given[_Y].data.ptr, given[_GY].data.ptr, given[_STATISTICS].data.ptr]
        if (bias := make_bias(given[_MASK]) if make_bias else given[_BIAS]) is not None:
            addresses.append(bias.data.ptr)
        if to_mask:  # a causal pass may skip some of it
            slopes = xp.zeros(padded, q.dtype)[..., : shape[-2], : shape[-1]]
            addresses.append(slopes.data.ptr)
        if settings.dropout_p:
            addresses += given[_SEED].data.ptr, given[_SEED].data.ptr + WIDEST_ACCESS
        made = [make() for make, _ in gradients]
        execute(*addresses, *find_outputs(made))
        return (
            *[crop(x) if crop else x for x, (_, crop) in zip(made, gradients, strict=True)],
            *absent,
            slopes,
        )

    return backward


def _is_supported(arrays: Sequence[Array], shape: Shape, settings: Settings) -> bool:
    query, key, value = arrays
    inner, longest = 3 if settings.enable_gqa else 2, max(shape[-2:]) + _TILE
    return (
        query.dtype in dtypes.HALVES
        and len(shape) <= 4
        and query.shape[:-inner] == key.shape[:-inner]
        and key.shape[:-1] == value.shape[:-1]
        and not (query.shape[-1] % _ALIGNED or value.shape[-1] % _ALIGNED)
        and settings.dropout_p < 1
        and 3 * math.prod(shape[:-2]) * longest * max(query.shape[-1], value.shape[-1]) <= cudnn.MAX_ELEMENTS
        and cudnn.takes(*arrays)
    )


def _padded_shape(shape: Shape, mask: Array, settings: Settings) -> Shape:
    if mask is None and not settings.dropout_p and len(shape) == 4:
        return shape
    lengths = [max(power_of_two(n), _MIN_LENGTH) if n < _TILE else -(-n // _TILE) * _TILE for n in shape[-2:]]
    return *shape[:-2], *lengths


def _axis_of_positions(x: Array, settings: Settings) -> int:
    return 0 if settings.heads and not settings.batch_first else x.ndim - 2


def _plan_inputs(
    operands: Operands, lengths: Sequence[int | None], settings: Settings
) -> Callable[[Operands], Operands]:
    """Return a function that pads operands to those lengths, or copies them if cuDNN cannot read them."""
    changes: dict[int, _Change] = {}
    for i, (x, length) in enumerate(zip(operands, lengths, strict=False)):
        if x is None or length is None:
            continue
        steps = [step for step, n in zip(x.strides[:-1], x.shape, strict=False) if n > 1]
        has_rows = x.strides[-1] == x.itemsize and all(n > 0 and not n % WIDEST_ACCESS for n in steps)
        if x.shape[axis := _axis_of_positions(x, settings)] != length:
            changes[i] = _plan_padding(x, axis, length)
        elif x.data.ptr % WIDEST_ACCESS or not (x.flags.c_contiguous if settings.heads else has_rows):
            changes[i] = copying.copy
    if not changes:
        return lambda given: given
    return lambda given: [changes[i](x) if i in changes else x for i, x in enumerate(given)]


def _plan_padding(x: Array, axis: int, length: int) -> _Change:
    """Return a function that makes a row-major copy, with zeros up to that length."""
    outer, count = (slice(None),) * axis, x.shape[axis]
    pieces = [Piece((*outer, slice(count)), 0), Piece((*outer, slice(count, None)), bytes(x.itemsize))]
    pad = copying.assembling(
        (x,), pieces, (*x.shape[:axis], length, *x.shape[axis + 1 :]), x, keeps_order=False
    )
    return lambda x: pad((x,))


def _plan_output(like: Array, shape: Shape) -> tuple[Callable[[], Array], _Change | None]:
    """Return a function that allocates a result as long as `like`, and one that crops it to `shape`, or None.

    With four axes, its heads lie inside its positions, so that joining them again needs no copy.
    """
    allocate, dtype, padded = devices.xp_of(like).ndarray, like.dtype, (*like.shape[:-1], shape[-1])
    part, is_whole = tuple(map(slice, shape)), padded == shape
    if len(shape) < 4:
        return lambda: allocate(padded, dtype), None if is_whole else lambda y: copying.packed(y[part])
    stored = padded[0], padded[2], padded[1], padded[3]
    return (
        lambda: allocate(stored, dtype).swapaxes(1, 2),
        None if is_whole else lambda y: copying.packed(y[part].swapaxes(1, 2)).swapaxes(1, 2),
    )


def _in_four(shape: Shape) -> Shape:
    return (1,) * (4 - len(shape)) + shape


def _spec(x: Array) -> Spec:
    """Return an array's spec, in four axes. Those of length 1, whose strides are arbitrary, go outermost."""
    shape, strides = _in_four(x.shape), _in_four(tuple([step // x.itemsize for step in x.strides]))
    extent = max([n * step for n, step in zip(shape, strides, strict=True) if n > 1])
    steps = [step if n > 1 else extent for n, step in zip(shape, strides, strict=True)]
    return Spec(shape, tuple(steps), x.dtype)


def _located(arrays: Operands, settings: Settings) -> tuple[list[Spec], Callable[[Operands], list[int]]]:
    """Return the specs of a query, a key and a value, and a function that gives a later call's addresses."""
    parts = settings.split_all(*arrays)
    specs = list(map(_spec, parts))
    if arrays[1] is not None:
        return specs, lambda given: [given[0].data.ptr, given[1].data.ptr, given[2].data.ptr]
    step = parts[1].data.ptr - parts[0].data.ptr
    return specs, lambda given: [first := given[0].data.ptr, first + step, first + 2 * step]


def _plan_bias(operands: Operands, shape: Shape, padded: Shape, settings: Settings) -> _Change | None:
    """Return the function that makes a bias of the mask, or None if none is needed.

    The bias also hides the padding. It has four axes, and those that repeat have length 1.
    """
    mask, allocate = operands[_MASK], devices.xp_of(operands[0]).ndarray
    if mask is None and padded[-1] == shape[-1]:
        return None
    own = (..., *[slice(None if step else 1) for step in (() if mask is None else mask.strides)])
    copies = mask is not None and not mask[own].flags.c_contiguous
    source = None if mask is None else copying.packed(mask[own])
    sizes, kind = ((), dtypes.bool_) if source is None else (source.shape, source.dtype)
    *lead, rows, columns = _in_four(sizes)
    stored = *lead, 1 if rows == 1 else padded[-2], padded[-1]
    is_narrow = operands[0].dtype == dtypes.bfloat16 and kind in (dtypes.bool_, dtypes.bfloat16)
    dtype = dtypes.bfloat16 if is_narrow else dtypes.float32
    args = source, rows, columns, *stored[2:], shape[-1], settings.hides
    template = {"M": kind, "IsBool": kind == dtypes.bool_}
    launch = _BIAS_OF.plan((source, allocate(stored, dtype)), args, template=template, outs=1)

    def make_bias(mask: Array) -> Array:
        launch((copying.copy(mask[own]) if copies else mask, bias := allocate(stored, dtype)))
        return bias

    return make_bias


def _bias_spec(bias: Array, padded: Shape) -> Spec:
    """Return a bias's spec at full size, with strides of 0.

    Given a bias of one row, cuDNN 9.19 makes wrong gradients.
    """
    full, strides = _in_four(padded), Spec.packed(bias.shape, bias.dtype).strides
    steps = [step if n == length else 0 for step, n, length in zip(strides, bias.shape, full, strict=True)]
    return Spec(full, tuple(steps), bias.dtype)


def _new_seed(xp: Any, device: str) -> Array:
    numbers, live = random.draw_on(device)
    _store_seed((*numbers, live, words := xp.ndarray(_SEED_WORDS, dtypes.int64)))
    return words


@planned
def _store_seed(operands: Operands) -> driver.Launch:
    return _SEED_OF.plan(operands, block=_SEED_WORDS, outs=1)


def _options(scale: float, is_causal: bool, p: float, seed: Any, offset: Any) -> dict[str, Any]:
    return {"attn_scale": scale, "use_causal_mask": is_causal, "dropout": (p, seed, offset) if p else None}


def _attend(graph: Any, scale: float, is_causal: bool, p: float, *tensors: Any) -> Any:
    *operands, bias, seed, offset = tensors
    return graph.sdpa(
        *operands, bias=bias, generate_stats=True, **_options(scale, is_causal, p, seed, offset)
    )


def _attend_backward(graph: Any, scale: float, is_causal: bool, p: float, *tensors: Any) -> Any:
    *operands, bias, of_bias, seed, offset = tensors
    options = _options(scale, is_causal, p, seed, offset)
    return graph.sdpa_backward(
        *operands, bias=bias, dBias=of_bias, use_deterministic_algorithm=True, **options
    )


_SOURCE = driver.read(Path(__file__).with_suffix(".cu"))
_BIAS_OF, _CLEAR_BLIND, _SEED_OF = (
    driver.Function(_SOURCE, name) for name in ("bias_of", "clear_blind", "seed_of")
)
