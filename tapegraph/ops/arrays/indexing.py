"""Reading by NumPy's indices, and `at`, which writes by them into a copy."""

import weakref
from typing import Any

from tapegraph.backend import devices, dtypes, recording
from tapegraph.backend.regions import Region
from tapegraph.compiler.lazy import LazyArray, Namespace
from tapegraph.engine import guards
from tapegraph.engine.create import as_tensor, from_array, tensor
from tapegraph.engine.node import DETACHED
from tapegraph.engine.state import known_values, library_on, local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.indexing.selection import Selection, is_large, known
from tapegraph.ops.arrays.parts import Part, change, getitem
from tapegraph.ops.replaying import scripted
from tapegraph.utils.errors import named

# By key, the tensors without axes that NumPy would give as arrays. Any other stands for a scalar.
zero_d_arrays: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """Return the index that applies `index` to `axis`, which counts from the front."""
    return (*[slice(None)] * axis, index)


def select(x: Tensor, where: Any) -> Selection:
    """Check an index into `x`."""
    items = where if isinstance(where, tuple) else (where,)
    if (selection := known(items, x._array.shape)) is not None:
        return selection
    if type(where) is Selection:
        return where
    state = local.state
    for each in items if state.listeners else ():
        if isinstance(each, Tensor):
            guards.before_reading([each], state)
        elif devices.is_gpu_array(each):
            from_array(each, False)  # which announces it
    items = tuple([_index_array(each) if isinstance(each, Tensor) else each for each in items])
    if recording.local.step is not None and any(map(_is_unread, items)):
        items = _without_host_reads(items, x._array.ndim)
    library = library_on(x._device)
    with devices.use(x._device):
        selection = Selection(
            items, x._array.shape, x._device, trace=library.trace if type(library) is Namespace else None
        )
    return selection if selection.has_arrays else known(selection.items, x._array.shape) or selection


def _index_array(x: Tensor) -> devices.Array:
    """Return the array to index by. The host reads masks and single indices, so known values go first."""
    known = known_values(x) if x._array.dtype == dtypes.bool_ or not x._array.shape else None
    return scripted(x) if known is None else known


def _is_unread(item: Any) -> bool:
    """Return whether an index is one integer, whose value the host has not got."""
    is_elsewhere = type(item) is LazyArray or devices.is_gpu_array(item)
    return bool(is_elsewhere and not item.shape and item.dtype in dtypes.INTEGERS)


def _picks_one(items: tuple[Any, ...], ndim: int) -> bool:
    """Return whether an index is one integer for each axis."""

    def is_integer(item: Any) -> bool:
        return type(item) is int or (getattr(item, "shape", None) == () and item.dtype in dtypes.INTEGERS)

    return len(items) == ndim and all(map(is_integer, items))


def _without_host_reads(items: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    """Return the index with an array of length 1 for each such integer, unless it must give a view."""
    if _picks_one(items, ndim) or any(isinstance(each, list) or getattr(each, "ndim", 0) for each in items):
        return tuple([each.reshape(1) if _is_unread(each) else each for each in items])
    if recording.capturing():
        recording.refuse(
            "a view at a computed integer, as x[k] is of a matrix,", "np.take(x, k, axis=0) gives a copy"
        )
    return items


@named
def index(x: Operand, where: Any) -> Tensor:
    """Return `x[where]`."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    if (batch := local.state.batch) is not None and (y := batch.read(x, where)) is not None:
        return y
    y = getitem(x, selection := select(x, where))
    if selection.result_axes and _picks_one(where if isinstance(where, tuple) else (where,), x.ndim):
        return index(y, 0)  # see `_without_host_reads`
    if y._base is not None and not y._array.shape:
        zero_d_arrays[y._key] = y
    is_tracked_view = x._base is not None and y._node is not None and y._node.graphs
    if is_tracked_view and not is_large(y._array, x._array.size):
        _place_in_base(x)
    return y


def _place_in_base(x: Tensor) -> None:
    """Send small reads' gradients straight to the base, or each `x.T[i, j]` would cost all of `x.T`."""
    node, root = x._own_node(), x._root
    if node.within is None and root is not x and x._synced < DETACHED:
        region = Region.of(x._array, root._array)
        if region.base.is_dense and not region.view.repeated_axes:
            node.within = root._own_node(), region


def fitted(values: Tensor, selection: Selection) -> Tensor:
    """Drop the leading axes of length 1 that NumPy lets the values of an assignment have."""
    spare = values.ndim - selection.ndim
    return values.reshape(values.shape[spare:]) if spare > 0 and set(values.shape[:spare]) == {1} else values


class At:
    """What `x.at` and `x.at[index]` are. The result has the dtype of `x`."""

    def __init__(self, x: Operand, where: Any = ...) -> None:
        self._x, self._where = as_tensor(x), where

    def __getitem__(self, where: Any) -> "At":
        return At(self._x, where)

    @named
    def set(self, values: Operand) -> Tensor:
        """A copy of `x` with `values` at the index. At a repeated index the last value stays."""
        return self._changed(values, adds=False)

    @named
    def add(self, values: Operand) -> Tensor:
        """A copy of `x` with `values` added at the index. At a repeated index they sum."""
        return self._changed(values, adds=True)

    def _changed(self, values: Operand, adds: bool) -> Tensor:
        x = self._x
        if x.dtype not in dtypes.INEXACT and as_tensor(values, x.device).dtype in dtypes.INEXACT:
            raise TypeError(f"expected values that fit in {x.dtype}, got floats; convert one with astype")
        values = as_tensor(
            values if hasattr(values, "dtype") else tensor(values, x.dtype, x.device), x.device
        )
        dtypes.require_same_field(values.dtype, x.dtype)
        if (batch := local.state.batch) is not None:
            batch.write(y := x.copy(), self._where, values, adds)
            return y
        selection = select(x, self._where)
        return change(x.copy(), Part(selection), fitted(values, selection), adds)
