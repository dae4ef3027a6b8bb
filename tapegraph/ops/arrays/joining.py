"""Joining, splitting and padding."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tapegraph.backend import copying, devices, dtypes
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.plans import Operands, planned
from tapegraph.compiler import pointwise
from tapegraph.engine.create import as_tensor, tensor
from tapegraph.engine.op import Result, declares, op
from tapegraph.engine.record import Backward
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.ops import checks, operands
from tapegraph.ops.arrays.creation import empty, zeros
from tapegraph.ops.arrays.indexing import along, select
from tapegraph.ops.arrays.layout import ravel
from tapegraph.ops.arrays.parts import Part, change, getitem, scatter
from tapegraph.utils.errors import named
from tapegraph.utils.trees import leaves_of

MODES = ("constant", "reflect", "symmetric", "edge", "wrap")
_MAX_EMPTY_PARTS = 2**16
_MAX_UNCHECKED_SIZE = 2**30  # elements

_array_of, _dtype_of, _shape_of = map(operator.attrgetter, ("_array", "dtype", "shape"))

Widths = tuple[tuple[int, int], ...]  # the padding before and after each axis


def _members(arrays: Iterable[Operand]) -> list[Any]:
    members = list(arrays)
    if not members:
        raise ValueError("expected at least one tensor, got none")
    return members if {Tensor}.issuperset(map(type, members)) else operands.tensors(*members)


def _of_one_dtype(members: Sequence[Tensor]) -> list[Array]:
    arrays = list(map(_array_of, members))
    if len(kinds := dict.fromkeys(map(_dtype_of, arrays))) == 1:
        return arrays
    dtype = functools.reduce(dtypes.promote, kinds)
    return [pointwise.cast(each, dtype, False) for each in arrays]


@named
def concatenate(arrays: Iterable[Operand], axis: int | None = 0) -> Tensor:
    """Join along an existing axis. With `axis=None` they are flattened first."""
    members = _members(arrays)
    if axis is None:
        members, axis = [ravel(x) for x in members], 0
    return _concatenate(*members, axis=checks.one_axis(axis, members[0]._array.ndim))


@op(higher_order=True)
@declares(keeps_nothing=True)
def _concatenate(*members: Tensor, axis: int) -> Result:
    arrays = _of_one_dtype(members)
    first, edges, lengths = arrays[0].shape, [0], []
    before, after = first[:axis], first[axis + 1 :]
    for shape in map(_shape_of, arrays):
        if len(shape) != len(first) or shape[:axis] != before or shape[axis + 1 :] != after:
            raise ValueError(
                f"expected shapes that differ only along axis {axis}, got {[x.shape for x in members]}"
            )
        lengths.append(shape[axis])
        edges.append(edges[-1] + shape[axis])

    def backward(gy: Tensor) -> list[Tensor]:
        if local.state.graphs:
            return _split(gy, tuple(edges), axis)
        return list(map(Tensor, _between(gy.data, edges, axis)))

    return Tensor(copying.join(arrays, axis, tuple(lengths))), backward


def _between(array: Array, edges: Sequence[int], axis: int) -> list[Array]:
    outer = (slice(None),) * axis
    return [array[(*outer, part)] for part in map(slice, edges, edges[1:])]


def _slabs(array: Array, axis: int) -> list[Array]:
    outer = (slice(None),) * axis
    return [array[(*outer, i, ...)] for i in range(array.shape[axis])]


def _joined(gys: Sequence[Tensor | None], axis: int, lengths: Shape | None) -> Tensor:
    """Join the gradients of a tensor's parts, which have those lengths or else no such axis."""
    if not local.state.graphs:
        return Tensor(copying.join([None if gy is None else gy.data for gy in gys], axis, lengths))
    like, members = next(gy for gy in gys if gy is not None), []
    for i, gy in enumerate(gys):
        shape = (*like.shape[:axis], lengths[i], *like.shape[axis + 1 :]) if lengths else like.shape
        members.append(zeros(shape, like.dtype, like.device) if gy is None else gy)
    return (_concatenate if lengths else _stack)(*members, axis=axis)


@named
def stack(arrays: Iterable[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    members = _members(arrays)
    if len(set(map(_shape_of, map(_array_of, members)))) > 1:
        raise ValueError(f"expected tensors of one shape, got {[x.shape for x in members]}")
    return _stack(*members, axis=checks.one_axis(axis, members[0]._array.ndim + 1))


def stack_nested(nested: Any, like: Tensor | None = None) -> Any:
    """Return lists that hold float tensors as one tensor. Any other value, such as a shape, stays as it is.

    The numbers in them take the precision of `like`, if it is given.
    """
    if type(nested) not in (list, tuple):
        return nested
    if not any(isinstance(x, Tensor) and x.dtype in dtypes.INEXACT for x in leaves_of(nested)):
        return nested
    members = [stack_nested(each, like) for each in nested]
    return stack(members if like is None else [operands.beside(like, each) for each in members])


@op(higher_order=True)
@declares(keeps_nothing=True)
def _stack(*members: Tensor, axis: int) -> Result:
    def backward(gy: Tensor) -> list[Tensor]:
        return unstack(gy, axis) if local.state.graphs else list(map(Tensor, _slabs(gy.data, axis)))

    return Tensor(copying.join(_of_one_dtype(members), axis, None)), backward


@op(higher_order=True)
@declares(keeps_nothing=True)
def unstack(x: Tensor, axis: int) -> tuple[list[Tensor], Backward]:
    return list(map(x._view, _slabs(x._array, axis))), lambda *gys: _joined(gys, axis, None)


@named
def split(x: Operand, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Views of `x`: that many equal parts, or the parts between those indices."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    axis = checks.one_axis(axis, x._array.ndim)
    length = x._array.shape[axis]
    if (
        type(indices_or_sections) is int
        and 0 < indices_or_sections <= length
        and not length % indices_or_sections
    ):
        return _split(x, tuple(range(0, length + 1, length // indices_or_sections)), axis)
    if np.iterable(indices_or_sections):
        cuts = checks.integers(indices_or_sections, "an index")
        edges = [0, *(slice(cut).indices(length)[1] for cut in cuts), length]
        if edges != sorted(edges):  # the parts overlap
            return [x[along(axis, slice(*pair))] for pair in itertools.pairwise(edges)]
        return _split(x, tuple(edges), axis)
    edges = even_edges(length, indices_or_sections)
    if length % (len(edges) - 1):
        raise ValueError(
            f"expected a number of sections that divides the length {length}, got {indices_or_sections}"
        )
    return _split(x, tuple(edges), axis)


def even_edges(length: int, sections: Any) -> list[int]:
    """Return the edges of parts that are as equal as can be. The longer ones come first."""
    is_whole = isinstance(sections, float) and sections.is_integer()  # as from `len(x) / 2`
    count = checks.count(int(sections) if is_whole else sections, "the number of sections")
    if count > length + _MAX_EMPTY_PARTS:
        raise ValueError(
            f"expected at most {_MAX_EMPTY_PARTS} empty sections, got {count} for the length {length}"
        )
    size, longer = divmod(length, count)
    return [size * i + min(i, longer) for i in range(count + 1)]


@op(higher_order=True)
@declares(keeps_nothing=True)
def _split(x: Tensor, edges: Shape, axis: int) -> tuple[list[Tensor], Backward]:
    parts = list(map(x._view, _between(x._array, edges, axis)))
    return parts, lambda *gys: _joined(gys, axis, tuple(map(operator.sub, edges[1:], edges)))


@named
def pad(x: Operand, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """NumPy's `pad`: `pad_width` is a number, `(before, after)`, or one such pair for each axis.

    `mode` is "constant", "reflect", "symmetric", "edge" or "wrap". The padding may be wider than `x`.
    """
    x = x if isinstance(x, Tensor) else as_tensor(x)
    widths = widths_for(x, pad_width)
    if mode == "constant" and not (type(constant_values) is int and constant_values == 0):
        values = pairs(tensor(constant_values, x.dtype, devices.CPU).numpy(), x.ndim, "constant_values")
        return _pad(x, widths, mode, values.tolist() if any(values.tobytes()) else None)
    checks.require_choice(mode, "mode", MODES)
    return _pad(x, widths, mode)


def widths_for(x: Tensor, pad_width: Any) -> Widths:
    """Return the padding before and after each axis."""
    shape, key = x._array.shape, _as_key(pad_width)
    widths, size = _widths.__wrapped__(shape, pad_width) if key is None else _widths(shape, key)
    if size > _MAX_UNCHECKED_SIZE:  # so that one too large for memory fails before its first axis is done
        empty(_padded_shape(shape, widths), x.dtype, x.device)
    return widths


def _as_key(pad_width: Any) -> Any:
    """Return a plain int, a sequence of them or a sequence of those in a form to hash, and otherwise None."""
    if type(pad_width) not in (tuple, list):
        return pad_width if type(pad_width) is int else None
    if {int}.issuperset(kinds := set(map(type, pad_width))):
        return tuple(pad_width)
    is_plain = kinds <= {tuple, list} and {int}.issuperset(map(type, itertools.chain(*pad_width)))
    return tuple(map(tuple, pad_width)) if is_plain else None


@functools.lru_cache(maxsize=1024)
def _widths(shape: Shape, pad_width: Any) -> tuple[Widths, int]:
    """Return the widths, and the padded size."""
    if isinstance(pad_width, dict):
        by_axis = {checks.one_axis(axis, len(shape)): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(len(shape))]
    given = pairs(np.asarray(pad_width), len(shape), "pad_width")
    if given.dtype.kind not in "iu" or (given < 0).any():
        raise ValueError(f"expected whole numbers of at least 0 for pad_width, got {pad_width}")
    widths = tuple(map(tuple, given.tolist()))
    return widths, math.prod(_padded_shape(shape, widths))


def _padded_shape(shape: Shape, widths: Widths) -> Shape:
    return tuple(map(operator.add, shape, map(sum, widths)))


def pairs(values: Any, ndim: int, what: str) -> Any:
    """Return an array or a tensor with a setting for each side of each axis."""
    try:
        return np.broadcast_to(values, (ndim, 2))
    except ValueError:
        raise ValueError(
            f"expected {what} to be a number, a pair (before, after), or {ndim} such pairs, "
            f"got {values.tolist()}"
        ) from None


@op(higher_order=True)
@declares(keeps_nothing=True)
def _pad(
    x: Tensor, pad_width: Widths, mode: str = "constant", constant_values: list[list[float]] | None = None
) -> Result:
    array, shape = x._array, x._array.shape
    inside = tuple([slice(before, before + n) for n, (before, _) in zip(shape, pad_width, strict=True)])
    if mode == "constant" or 0 in _padded_shape(shape, pad_width):
        # As bytes, because a key must tell 0.0 from -0.0, and find a NaN again.
        fills = np.array(constant_values, array.dtype).tobytes() if constant_values else None
        y = _pad_with((array,), pad_width, fills)
        return Tensor(y), lambda gy: gy[inside] if local.state.graphs else Tensor(gy.data[(*inside, ...)])
    if any(max(pair) >= n for n, pair in zip(shape, pad_width, strict=True) if any(pair)):
        return _pad_by_indexing(x, pad_width, mode)

    def backward(gy: Tensor) -> Tensor:
        for axis in reversed(range(len(shape))):
            _, *sides = _runs(shape[axis], *pad_width[axis], mode)
            gx = gy[along(axis, inside[axis])].copy() if sides else gy
            for put, take in sides:
                side = gy[along(axis, put)]
                side = side.sum(axis, keepdims=True) if mode == "edge" else side
                change(gx, Part(select(gx, along(axis, take))), side, adds=True)
            gy = gx
        return gy

    return Tensor(_pad_by_runs((array,), pad_width, mode)), backward


@planned
def _pad_with(arrays: Operands, widths: Widths, fills: bytes | None) -> copying.Maker:
    (x,) = arrays
    inside = tuple([slice(before, before + n) for n, (before, _) in zip(x.shape, widths, strict=True)])
    sides = np.frombuffer(fills or bytes(2 * x.ndim * x.itemsize), f"V{x.itemsize}").reshape(x.ndim, 2)
    pieces = [copying.Piece(inside, 0), *copying.margins(inside, sides.tolist())]
    return copying.assembling(arrays, pieces, _padded_shape(x.shape, widths), x)


@planned
def _pad_by_runs(arrays: Operands, widths: Widths, mode: str) -> copying.Maker:
    (x,) = arrays
    runs = [_runs(n, *pair, mode) for n, pair in zip(x.shape, widths, strict=True)]
    return copying.assembling(arrays, copying.crossed(runs), _padded_shape(x.shape, widths), x)


def _runs(n: int, before: int, after: int, mode: str) -> list[tuple[slice, slice]]:
    """Return where to put and what to take for an axis itself, and for each side of it that is padded."""
    first, last = {
        "reflect": (slice(before, 0, -1), slice(-2, -2 - after, -1)),
        "symmetric": (slice(before - 1, None, -1), slice(-1, -1 - after, -1)),
        "edge": (slice(1), slice(-1, None)),
        "wrap": (slice(n - before, n), slice(after)),
    }[mode]
    runs = [(slice(before, before + n), slice(None))]
    if before:
        runs.append((slice(before), first))
    if after:
        runs.append((slice(before + n, None), last))
    return runs


def _pad_by_indexing(x: Tensor, widths: Widths, mode: Any) -> Result:
    """Pad by more than an axis's length, where the runs could be any number."""
    steps = []
    for axis in np.flatnonzero(np.any(widths, axis=-1)).tolist():
        selection = select(x, along(axis, np.pad(np.arange(x.shape[axis]), widths[axis], mode)))
        steps.append((selection, x.shape))
        x = getitem(x, selection)

    def backward(gy: Tensor) -> Tensor:
        for selection, shape in reversed(steps):
            gy = scatter(gy, selection, shape)
        return gy

    return x, backward
