"""Sorting. It is always stable, and NaN is larger than any number."""

from typing import NamedTuple

from tapegraph.backend import devices
from tapegraph.backend.devices import Array
from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, op
from tapegraph.engine.record import Backward
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.indexing import sorting as kernels
from tapegraph.ops import checks
from tapegraph.ops.arrays.places import put
from tapegraph.utils.errors import named

_KINDS = (None, "stable", "mergesort", "quicksort", "heapsort")


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _rows(x: Tensor, axis: int | None, kind: str | None = None) -> tuple[Array, int]:
    """`x` with `axis` last, and where that was."""
    checks.require_choice(kind, "kind", _KINDS)
    checks.require_real(x)
    if axis is None:
        return x.data.ravel(), 0
    return x.data.swapaxes(along := checks.one_axis(axis, x.ndim), -1), along


def _pick(x: Tensor, rows: Array, order: Array, axis: int) -> Result:
    shape, length, places = x.shape, rows.shape[-1], Tensor(order)
    y = (
        devices.xp_of(rows).take_along_axis(rows, order, -1)
        if order.size
        else rows[..., : order.shape[-1]].copy()
    )

    def backward(gy: Tensor, _to_indices: None = None) -> Tensor:
        return put(gy.swapaxes(axis, -1), places, length).swapaxes(axis, -1).reshape(shape)

    return Tensor(y.swapaxes(axis, -1)), backward


@op(higher_order=True)
def sort(
    x: Operand,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Result:
    """The elements in order, along one axis or flattened. `kind` and `stable` make no difference."""
    x = as_tensor(x)
    rows, along = _rows(x, axis, kind)
    return _pick(x, rows, kernels.order(rows, descending), along)


@op
def argsort(
    x: Operand,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Result:
    """The indices from which `sort` takes its elements."""
    rows, along = _rows(as_tensor(x), axis, kind)
    return Tensor(kernels.order(rows, descending).swapaxes(along, -1)), None


@named
def topk(x: Operand, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> TopK:
    """The `k` largest or smallest elements along `axis`, and their indices. They are always sorted.

    >>> import tapegraph as tg
    >>> [each.tolist() for each in tg.topk([1, 7, 3, 7], 3)]
    [[7, 7, 3], [1, 3, 2]]
    """
    x = as_tensor(x)
    length = x.shape[checks.one_axis(axis, x.ndim)]
    if not 0 <= checks.integer(k, "k") <= length:
        raise ValueError(f"expected k from 0 to the axis's length, {length}, got {k}")
    return TopK(*_topk(x, int(k), axis, bool(largest)))


@op(higher_order=True)
def _topk(x: Tensor, k: int, axis: int = -1, largest: bool = True) -> tuple[tuple[Tensor, Tensor], Backward]:
    rows, along = _rows(x, axis)
    order = kernels.leading(rows, k, largest)
    values, backward = _pick(x, rows, order, along)
    return (values, Tensor(order.swapaxes(along, -1).copy())), backward
