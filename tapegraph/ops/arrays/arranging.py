"""Rolling, repeating, inserting and picking out elements, diagonals and triangles, as in NumPy."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tapegraph.backend import copying, devices, dtypes
from tapegraph.backend.devices import Shape
from tapegraph.backend.moves import Move
from tapegraph.backend.plans import Operands, planned
from tapegraph.backend.regions import Region
from tapegraph.compiler.lazy import LazyArray
from tapegraph.engine import gradients
from tapegraph.engine.create import as_tensor
from tapegraph.engine.node import Node
from tapegraph.engine.op import Result, declares, op
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.ops import checks, operands
from tapegraph.ops.arrays.creation import arange, zeros
from tapegraph.ops.arrays.indexing import along
from tapegraph.ops.arrays.joining import concatenate
from tapegraph.ops.arrays.layout import broadcast_to, expand_dims, flip, moveaxis
from tapegraph.ops.arrays.parts import Part, Patch, whole
from tapegraph.ops.checks import Axes
from tapegraph.ops.elementwise.compare import keep
from tapegraph.utils.errors import named


@op(higher_order=True)
@declares(keeps_nothing=True)
def roll(x: Operand, shift: int | Sequence[int], axis: Axes = None) -> Result:
    """Move elements `shift` places on, and those that fall off to the start. Without `axis`, as if flat."""
    x, shifts = x if isinstance(x, Tensor) else as_tensor(x), checks.integers(shift, "shift")
    axes = None if axis is None else checks.integers(axis, "axis")

    def backward(gy: Tensor) -> Tensor | gradients.Patch:
        back = tuple(map(operator.neg, shifts))
        if local.state.graphs or local.state.tracer or axes is None or gy._array.dtype.kind == "c":
            return roll(gy, back, axes)
        return _Rolled(gy, back, axes)

    return Tensor(_roll((x._array,), shifts, axes)), backward


@dataclass(slots=True)
class _Rolled(gradients.Patch):
    """A gradient that is rolled as it is added, so that the rolls of a stencil all add into one buffer."""

    values: Tensor
    shifts: Shape
    axes: Shape

    def add_to(self, buffer: Tensor | None, node: Node) -> Tensor:
        if buffer is None:
            return Tensor(_roll((self.values.data,), self.shifts, self.axes))
        _add_rolled((self.values.data, buffer._array), self.shifts, self.axes)
        return buffer


@planned
def _roll(arrays: Operands, shifts: Shape, axes: Shape | None) -> copying.Maker:
    (x,) = arrays
    shape, size = x.shape, x.size
    if axes is None:
        return lambda given: _roll((copying.reshape(given[0], (size,)),), shifts, (0,)).reshape(shape)
    if type(x) is LazyArray:
        return lambda given: given[0].rolled(_by_axis(len(shape), shifts, axes))
    return copying.assembling(arrays, _rolled_pieces(shape, shifts, axes), shape, x)


@planned
def _add_rolled(arrays: Operands, shifts: Shape, axes: Shape) -> Move:
    return copying.placing(arrays, _rolled_pieces(arrays[0].shape, shifts, axes), adds=True)


def _by_axis(ndim: int, shifts: Shape, axes: Shape) -> list[int]:
    """Return the total shift along each axis."""
    if 1 not in (len(shifts), len(axes)) and len(shifts) != len(axes):
        raise ValueError(f"expected a shift for each axis, or one for all, got {shifts} for {axes}")
    totals = [0] * ndim
    for step, axis in zip(shifts * len(axes), axes * len(shifts) if len(axes) == 1 else axes, strict=False):
        totals[checks.one_axis(axis, ndim)] += step
    return totals


def _rolled_pieces(shape: Shape, shifts: Shape, axes: Shape) -> list[copying.Piece]:
    runs = [[(slice(None), slice(None))]] * len(shape)  # for each axis, where to put and what to take
    for axis, total in enumerate(_by_axis(len(shape), shifts, axes)):
        if shape[axis] and (k := total % shape[axis]):
            runs[axis] = [(slice(k, None), slice(-k)), (slice(k), slice(-k, None))]
    return copying.crossed(runs)


@named
def rot90(x: Operand, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    """A view turned `k` times by 90 degrees, from the first of `axes` towards the second."""
    x = as_tensor(x)
    if len(plane := checks.many_axes(axes, x.ndim)) != 2:
        raise ValueError(f"expected two axes, got {axes}")
    turns = checks.integer(k, "k") % 4
    flipped = flip(x, [(), plane[1:], plane, plane[:1]][turns])
    return flipped.swapaxes(*plane) if turns % 2 else flipped


@named
def tile(x: Operand, reps: int | Sequence[int]) -> Tensor:
    """Copies of the whole of `x`, `reps` of them along each axis."""
    x, counts = as_tensor(x), checks.shape_of(reps)
    ndim = max(x.ndim, len(counts))
    pairs = list(zip((*[1] * ndim, *counts)[-ndim:], (*[1] * ndim, *x.shape)[-ndim:], strict=True))
    spaced = x.reshape([each for _, n in pairs for each in (1, n)])
    copies = broadcast_to(spaced, [each for pair in pairs for each in pair]).copy()
    return copies.reshape([count * n for count, n in pairs])


@named
def repeat(x: Operand, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element along `axis`, or of the flattened tensor, `repeats` times: one count, or one for each."""
    x, axis = checks.with_axis(as_tensor(x), axis)
    counts = np.asarray(_on_host(repeats))
    if counts.size != 1:
        return x[along(axis, np.arange(x.shape[axis]).repeat(counts))]
    count = checks.count(counts.item(), "repeats", 0)
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = broadcast_to(expand_dims(x, axis + 1), (*before, n, count, *after)).copy()
    return copies.reshape(*before, n * count, *after)


@named
def take(x: Operand, indices: Operand, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    """The elements at `indices` along `axis`, or in the flattened tensor. `mode` may be "wrap" or "clip"."""
    checks.require_choice(mode, "mode", ("raise", "wrap", "clip"))
    x, axis = checks.with_axis(operands.first_of(x, indices), axis)
    places, n = checks.index_operand(indices, x.device), x.shape[axis]
    if places.dtype == dtypes.bool_ or not places.size:
        places = places.astype(dtypes.int64)
    places = places % n if mode == "wrap" else places.clip(0, n - 1) if mode == "clip" else places
    return x[along(axis, places)] if places.ndim else x[along(axis, places[None])].squeeze(axis)


def _on_host(index: Any) -> Any:
    if isinstance(index, Tensor):
        return np.asarray(index)
    return devices.to_host(index) if devices.is_array(index) else index


@named
def delete(x: Operand, obj: Any, axis: int | None = None) -> Tensor:
    """A copy without the elements at `obj`: an index, several, a slice or a mask."""
    x, axis = checks.with_axis(operands.first_of(x, obj if isinstance(obj, Tensor) else None), axis)
    return x[along(axis, np.delete(np.arange(x.shape[axis]), _on_host(obj)))]


@named
def insert(x: Operand, obj: Any, values: Operand, axis: int | None = None) -> Tensor:
    """A copy with `values` before the elements at `obj`, in the dtype that the two promote to."""
    x, values = operands.tensors(x, values)
    (x, axis), places = checks.with_axis(x, axis), _on_host(obj)
    n = x.shape[axis]
    places = np.arange(n)[places] if isinstance(places, slice) else np.asarray(places)
    places = (
        np.flatnonzero(places) if places.ndim == 1 and (places.dtype == bool or not places.size) else places
    )
    values = expand_dims(values, range(x.ndim - values.ndim))
    if places.ndim == 0:
        values = moveaxis(values, 0, axis)
    count = values.shape[axis] if places.size == 1 else places.size
    joined = concatenate([x, broadcast_to(values, (*x.shape[:axis], count, *x.shape[axis + 1 :]))], axis)
    return joined[along(axis, np.insert(np.arange(n), places, np.arange(n, n + count)))]


@named
def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The diagonal `offset` above the main one, of the matrices in two axes, as the last axis.

    It is a copy, except in NumPy code, where it is a view as NumPy's is.
    """
    x = as_tensor(x)
    first, second = checks.many_axes((axis1, axis2), x.ndim)
    view = diagonal_view(x, checks.integer(offset, "offset"), first, second)
    return view if local.state.is_numpy_code else view.copy()


@op(higher_order=True)
@declares(keeps_nothing=True)
def diagonal_view(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Result:
    view = x._array.diagonal(offset, axis1, axis2)
    if not getattr(view.flags, "writeable", True):
        view.flags.writeable = x._array.flags.writeable
    part = Part(whole(view.shape, x._device), Region.of_diagonal(x._array, view.shape, offset, axis1, axis2))
    return x._view(view), lambda gy: Patch(gy, part)


def as_diagonal(rows: Tensor, k: int = 0) -> Tensor:
    """Square matrices with the last axis on diagonal `k`."""
    *batch, count = rows.shape
    n = count + abs(k)
    start = k if k >= 0 else -k * n
    flat = zeros((*batch, n * n), rows.dtype, rows.device)
    return flat.at[..., start : start + count * (n + 1) : n + 1].set(rows).reshape(*batch, n, n)


@named
def diag(x: Operand, k: int = 0) -> Tensor:
    """Diagonal `k` of a matrix, or the matrix that has a vector there."""
    x = as_tensor(x)
    if x.ndim not in (1, 2):
        raise ValueError(f"expected a vector or a matrix, got shape {x.shape}")
    return diagonal(x, k) if x.ndim == 2 else as_diagonal(x, checks.integer(k, "k"))


@named
def meshgrid(*vectors: Operand, indexing: str = "xy", sparse: bool = False) -> tuple[Tensor, ...]:
    """Coordinates on a grid, from those along each axis. "xy" swaps the first two axes, and "ij" does not."""
    checks.require_choice(indexing, "indexing", ("xy", "ij"))
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [
        x.reshape([x.size if each == axis else 1 for each in range(len(axes))])
        for x, axis in zip(operands.tensors(*vectors), axes, strict=True)
    ]
    shape = operands.broadcast_shape(lines)
    return tuple([(x if sparse else broadcast_to(x, shape)).copy() for x in lines])


def _triangle(x: Operand, k: int, is_lower: bool) -> Result:
    x, k = as_tensor(x), checks.integer(k, "k")
    if x.ndim == 0:
        raise ValueError("expected at least one axis, got a 0-d tensor")
    k = max(-max(x.shape), min(k, max(x.shape)))  # a further one is no different, but could overflow
    rows, columns = (arange(n, device=x.device) for n in (x.shape * 2)[-2:])
    mask = columns <= rows[:, None] + k if is_lower else columns >= rows[:, None] + k
    return keep(x, mask), lambda gy: keep(gy, mask)


@op(higher_order=True)
def tril(x: Operand, k: int = 0) -> Result:
    """The matrices in the last two axes, with zeros above diagonal `k`. The main one has `k=0`."""
    return _triangle(x, k, is_lower=True)


@op(higher_order=True)
def triu(x: Operand, k: int = 0) -> Result:
    """The matrices in the last two axes, with zeros below diagonal `k`. The main one has `k=0`."""
    return _triangle(x, k, is_lower=False)
