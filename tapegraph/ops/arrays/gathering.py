"""Gathering and scattering at integer indices along one axis, and embeddings."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.backend.devices import Array, Shape
from tapegraph.compiler import lazy
from tapegraph.engine import frozen, gradients, guards
from tapegraph.engine.create import as_tensor, device_among
from tapegraph.engine.node import Node
from tapegraph.engine.op import Result, declares, op
from tapegraph.engine.state import local, no_grad, whole_of
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.indexing import bounds
from tapegraph.kernels.indexing import embedding as kernels
from tapegraph.kernels.indexing.selection import Selection
from tapegraph.ops import checks, operands
from tapegraph.ops.arrays.creation import zeros
from tapegraph.ops.arrays.parts import Part, Patch
from tapegraph.ops.elementwise.compare import keep, where
from tapegraph.ops.matrices.norms import vector_norm
from tapegraph.ops.operands import wide
from tapegraph.ops.replaying import is_scripted, scripted
from tapegraph.utils.errors import named


def integer_indices(value: Operand, device: str, length: int | None = None) -> Tensor:
    """Return `value` as a tensor of integers. With `length`, check that they are from 0 up to that."""
    indices = checks.index_operand(value, device)
    if indices._array.dtype not in dtypes.INTEGERS:
        if indices.size:
            raise TypeError(f"expected integer indices, got {indices.dtype}")
        indices = indices.astype(dtypes.int64)  # an empty list has no dtype of its own
    if length is None:
        return indices

    def check(array: Array) -> None:
        bounds.check_range(bounds.as_int64(array), 0, length)

    if is_scripted(indices._device):
        guards.before_reading([whole := whole_of(indices)], local.state)
        lazy.repeat(check, scripted(whole))
    else:
        with devices.use(device):
            check(whole_of(indices).data)
    return indices


def at_own_places(indices: Tensor, axis: int, lengths: Shape) -> tuple[Any, ...]:
    """An index that takes `indices` along `axis`, and counts up to `lengths` along the other axes."""
    grid: list[Array] = list(np.ix_(*map(np.arange, (*lengths[:axis], 0, *lengths[axis + 1 :]))))
    grid[axis] = indices
    return tuple(grid)


@named
def take_along_axis(x: Operand, indices: Operand, axis: int | None = -1) -> Tensor:
    """From each line of `x` along `axis`, the elements at that line of `indices`. The other axes broadcast.

    >>> import tapegraph as tg
    >>> tg.take_along_axis([[10, 11], [20, 21]], [[1], [0]]).tolist()
    [[11], [20]]
    """
    x = as_tensor(x, device_among([x, indices]))
    x, axis = checks.with_axis(x, axis)
    indices = integer_indices(indices, x.device)
    if indices.ndim != x.ndim or any(
        n != m and 1 not in (n, m) and each != axis
        for each, (n, m) in enumerate(zip(x.shape, indices.shape, strict=True))
    ):
        raise ValueError(
            f"expected indices that broadcast with {x.shape} except along axis {axis}, got {indices.shape}"
        )
    return x[at_own_places(indices, axis, x.shape)]


@named
def scatter_add(x: Operand, axis: int, index: Operand, src: Operand) -> Tensor:
    """A copy of `x` with each element of `src` added at its own place, but at `index` along `axis`.

    Only the part of `src` that `index` covers is used. Repeats sum, in the same order on every run.

    >>> import tapegraph as tg
    >>> tg.scatter_add([0, 0, 0], 0, [2, 0, 2], [1, 2, 4]).tolist()
    [2, 0, 5]
    """
    x = as_tensor(x, device_among([x, index, src]))
    axis = checks.one_axis(axis, x.ndim)
    index, src = integer_indices(index, x.device, x.shape[axis]), operands.like(x, src)
    if not index.ndim == src.ndim == x.ndim or any(
        n > src.shape[each] or (n > x.shape[each] and each != axis) for each, n in enumerate(index.shape)
    ):
        raise ValueError(
            f"expected an index with as many axes as src {src.shape} and x {x.shape}, no longer than src "
            f"along any, nor than x except along axis {axis}, got {index.shape}"
        )
    used = src if src.shape == index.shape else src[tuple(map(slice, index.shape))]
    return x.at[at_own_places(index, axis, index.shape)].add(used)


@named
def embedding(
    indices: Operand,
    weight: Operand,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """The rows of weight (V, E) at `indices` (...), as (..., E). Row `padding_idx` gets no gradient.

    `max_norm` first shrinks those rows, in place, to at most that norm. `scale_grad_by_freq` divides a
    row's gradient by how often it was used.
    """
    weight = as_tensor(weight, device_among([weight, indices]))
    shape = weight._array.shape
    if len(shape) != 2:
        raise ValueError(f"expected the indices and then a weight (V, E), got a weight {shape}")
    ids = integer_indices(indices, weight._device)
    if max_norm is not None or ids._device != weight._device:
        with no_grad():
            ids = integer_indices(indices, weight.device, len(weight)).to(weight.device)
            if max_norm is not None:
                _shrink_rows(weight, ids, max_norm, norm_type)
    if is_scripted(weight._device) and not scale_grad_by_freq:
        return _by_indexing(
            weight, integer_indices(ids, devices.CPU, shape[0]), padding_row(padding_idx, shape[0])
        )
    ids = Tensor(ids.data)
    ids._own_node().name = getattr(indices, "_label", None) or "indices"
    frozen.note_write(ids, indices)
    return _embedding(weight, ids, padding_row(padding_idx, shape[0]), bool(scale_grad_by_freq))


def _by_indexing(weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
    """`embedding`, in ops whose gradients a CPU's script can follow."""
    rows = weight[ids.reshape(-1)].reshape(*ids.shape, weight.shape[1])
    return rows if padding is None else where((ids == padding)[..., None], rows.detach(), rows)


def _shrink_rows(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    rows = wide(weight[ids])
    norms = vector_norm(rows, axis=-1, keepdims=True, ord=norm_type)
    if (norms > max_norm).any():
        weight[ids] = rows * where(norms > max_norm, max_norm / (norms + 1e-7), 1)


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is not None and not -rows <= checks.integer(padding_idx, "padding_idx") < rows:
        raise checks.RangeError(f"padding_idx {padding_idx} is out of range for {rows} rows")
    return None if padding_idx is None else int(padding_idx) % rows


@op(higher_order=True)
@declares(keeps_nothing=True)
def _embedding(
    weight: Tensor, ids: Tensor, padding_idx: int | None = None, scale_grad_by_freq: bool = False
) -> Result:
    y, own_ids = kernels.look_up((weight._array, ids._array))
    return Tensor(y), lambda gy: _Rows(gy, own_ids, padding_idx, scale_grad_by_freq)


@dataclass(slots=True)
class _Rows(gradients.Patch):
    """An embedding's gradient: that of each row that was looked up, and its index."""

    values: Tensor
    ids: Array
    padding_idx: int | None
    averages: bool

    def add_to(self, buffer: Tensor | None, node: Node) -> Tensor:
        if buffer is None:
            with devices.use(node.device):
                buffer = Tensor(devices.xp_on(node.device).zeros(node.shape, node.dtype))
        given = buffer.data, self.values._array, self.ids
        if not local.state.graphs and kernels.add_rows(given, self.padding_idx, self.averages):
            return buffer
        # The same in ops, which can be differentiated.
        with devices.use(node.device):
            flat = Tensor(self.ids.reshape(-1))
            part = Part(Selection((flat.data,), node.shape, node.device))
        rows = self.values.reshape(len(flat), node.shape[1])
        if self.padding_idx is not None:
            rows = keep(rows, (flat != self.padding_idx)[:, None])
        if self.averages:
            rows = rows / zeros(node.shape[0], dtypes.int64, node.device).at[flat].add(1)[flat, None]
        return Patch(rows, part).add_to(buffer, node)
