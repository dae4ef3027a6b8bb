"""Writing into a tensor: assignment, `+=` and the functions that come down to them.

A write is recorded if either side is tracked. It is then an op on the view's base, which gets a new node.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.backend.devices import Array
from tapegraph.backend.regions import Footprint, Region
from tapegraph.compiler import lazy
from tapegraph.engine import frozen, guards, storage
from tapegraph.engine.create import as_tensor, tensor
from tapegraph.engine.node import DETACHED, LEAF, RESULT, new_key
from tapegraph.engine.state import is_tracked, local, no_grad, whole_of
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.indexing import bounds
from tapegraph.ops import checks
from tapegraph.ops.arrays import aliases
from tapegraph.ops.arrays.indexing import fitted, select, zero_d_arrays
from tapegraph.ops.arrays.joining import stack_nested
from tapegraph.ops.arrays.parts import Part, change
from tapegraph.ops.replaying import scripted

_ON_A_LEAF = (
    "a leaf that requires a gradient cannot change while a graph records. "
    "Update it after the `with` or under tg.no_grad(), or write into its copy()"
)


def write(x: Tensor, index: Any, values: Operand, adds: bool = False) -> None:
    """Do `x[index] = values`. With `adds` the values are added instead, and repeated indices sum."""
    if (state := local.state).batch is not None:
        state.batch.write(x, index, as_values(x, values), adds)
        return
    selection, values = select(x, index), as_values(x, values)
    is_back = values._is_stale() and values._root is x._root and not (adds or selection.has_arrays)
    if is_back and Footprint.of(values._array) == Footprint.of(selection.gather(x._array)):
        return  # the last step of `x[i] += v`, whose first has written already
    aliases.note_stored(x, values)
    root = x._root
    guards.before_reading([root, values], state)
    devices.require_writable(x._array)
    if selection.has_arrays:
        bounds.wait(x._device)  # a bad index must not change anything
    if x.dtype in dtypes.INEXACT and (is_tracked(x) or is_tracked(values)):
        _require_recordable(x, root)
        if state.rebinding is not None:
            state.rebinding.before_recorded_write(x)
        part = Part(selection, None if root is x else Region.of(x._array, root._array))
        storage.before_write([x._array], preserves=True)
        change(root, part, fitted(values, selection), adds)
        aliases.note_write(root)
    else:
        # NumPy code does not know which of its arrays are tracked, so there every write preserves.
        target = scripted(x)
        array = _source_for(target, values._array)
        storage.before_write([target], preserves=state.is_numpy_code and bool(state.graphs))
        with devices.use(x._device):
            dtype = dtypes.accumulator(x.dtype) if adds else x.dtype
            (selection.add if adds else selection.set)(target, array.astype(dtype, copy=False))
        if root._kind == RESULT:
            root._own_node().edited = new_key()
        frozen.note_write(x, values, is_whole=not adds and values.shape == x.shape)
    x._snapshot = root._snapshot = None  # they may have moved to copies, which only closures should keep
    storage.after_write([storage.storage_of(x._array)])


def _source_for(target: Array, array: Array) -> Array:
    """Return what to write. For real memory it is computed now, while the old values are still there."""
    return array if type(target) is lazy.LazyArray else lazy.concrete(array)


def assign(x: Tensor, values: Operand) -> None:
    """Overwrite `x` without recording it. Its gradient stays that of its old values."""
    target = scripted(x)
    array = _source_for(target, x._conform(values))
    for listener in local.state.listeners:
        listener.on_use(x)
    storage.before_write([target])
    with devices.use(x._device):
        select(x, ...).set(target, array)
    storage.after_write([storage.storage_of(x._array)])


def as_values(x: Tensor, values: Operand) -> Tensor:
    """Return what is to be written into `x` as a tensor."""
    values = values._as_array() if hasattr(values, "_as_array") else stack_nested(values, x)
    if not isinstance(values, Tensor):
        return Tensor(x._conform(values))
    dtypes.require_same_field(values.dtype, x.dtype)
    return as_tensor(values, x._device)


def _require_recordable(x: Tensor, root: Tensor) -> None:
    if root._kind == LEAF:
        raise RuntimeError(f"writing in place: {_ON_A_LEAF}")
    if x._synced >= DETACHED:
        raise RuntimeError(
            "a tracked value cannot be written into a view that was made under no_grad, into a leaf that "
            "your own op has returned, or into what an op's backward has kept. Write into a copy"
        )
    devices.require_writable(root._array)


def augment(x: Tensor, op: Callable[[Operand, Operand], Tensor], other: Operand) -> Tensor:
    """Do `x += other` or its kin, and return what the name `x` is to mean afterwards."""
    state = local.state
    is_recorded = is_tracked(x) or (isinstance(other, Tensor) and is_tracked(other))
    is_scalar = not x.ndim and x._key not in zero_d_arrays and _is_made_in_a_transform(x)
    if not is_scalar and (state.is_numpy_code or not is_recorded):
        return update(x, op, other)
    if is_recorded and x._kind == LEAF:
        raise RuntimeError(f"{op.__name__} in place: {_ON_A_LEAF}")
    result = op(x, other)
    # A scalar cannot change, so NumPy gives `x + other` whatever its shape and dtype.
    if not (is_scalar and state.is_numpy_code and (result.ndim or result.dtype.kind != x.dtype.kind)):
        _require_fit(x, result, op.__name__)
        result = result if result.dtype == x.dtype else result.astype(x.dtype)
    if not is_scalar and not state.in_backward:
        aliases.note_left_behind(whole_of(x), whole_of(result))
    return result


def _is_made_in_a_transform(x: Tensor) -> bool:
    state = local.state
    is_newer = any(not graph._tracks_leaves and graph._key < x._key for graph in state.graphs)
    return is_newer or state.rebinding is not None


def update(x: Tensor, op: Callable[..., Tensor], *others: Operand | None) -> Tensor:
    """Write `op(x, *others)` into `x`, and return `x`."""
    return overwrite(x, op(x, *others), op.__name__)


def overwrite(x: Tensor, result: Tensor, name: str) -> Tensor:
    """Write the result of the op `name` into `x`, whose shape it must have, and return `x`."""
    _require_fit(x, result, name)
    write(x, ..., result)
    return x


def _require_fit(x: Tensor, result: Tensor, name: str) -> None:
    if result.shape != x.shape:
        raise ValueError(f"{name} in place: shape {result.shape} does not fit in {x.shape}")
    require_castable(result.dtype, x.dtype, f"{name} in place: ")


def require_castable(source: dtypes.DType, target: dtypes.DType, prefix: str = "") -> None:
    """Raise unless NumPy's "same_kind" casting allows it."""
    dtypes.require_same_field(source, target)
    if target not in dtypes.INEXACT and not np.can_cast(source, target, "same_kind"):
        raise TypeError(f"{prefix}{source} does not fit in {target}")


def on_host(indices: Operand) -> np.ndarray[Any, Any]:
    with no_grad():
        return tensor(indices, device=devices.CPU).data  # type: ignore[no-any-return]


def cycled(x: Tensor, values: Operand, count: int) -> Tensor:
    """Return `count` values to write into `x`, starting over if there are fewer."""
    values = as_values(x, values).ravel()
    return values if values.size in (1, count) else values[np.arange(count) % max(values.size, 1)]


def put(x: Tensor, indices: Operand, values: Operand, mode: str = "raise") -> None:
    """Do NumPy's `put`."""
    checks.require_choice(mode, "mode", ("raise", "wrap", "clip"))
    places = on_host(indices).ravel()
    places = places if places.size else places.astype(np.int64)
    if mode != "raise":
        places = places % x.size if mode == "wrap" else places.clip(0, x.size - 1)
    Flat(x)[places] = values


class Flat:
    """What `x.flat` is. Reading from it gives a copy, as in NumPy."""

    def __init__(self, x: Tensor) -> None:
        self._x = x if x.ndim else x[None]

    def __len__(self) -> int:
        return self._x.size

    def __iter__(self) -> Iterator[Tensor]:
        return map(self._x.__getitem__, np.ndindex(self._x.shape))

    def __getitem__(self, index: Any) -> Tensor:
        return self._x[self._coordinates(index)]

    def __setitem__(self, index: Any, values: Operand) -> None:
        coordinates = self._coordinates(index)
        if count := math.prod(np.shape(coordinates[0])):
            self._x[tuple(map(np.ravel, coordinates))] = cycled(self._x, values, count)

    def _coordinates(self, index: Any) -> tuple[Any, ...]:
        size = self._x.size
        if isinstance(index, slice) or index is ...:
            places = np.arange(*(slice(None) if index is ... else index).indices(size))
        elif (places := on_host(index)).dtype == bool:
            places = np.arange(size)[places.ravel()]
        elif ((places < -size) | (places >= size)).any():
            raise IndexError(f"expected flat indices from {-size} up to {size}, got {index}")
        return np.unravel_index(places % max(size, 1), self._x.shape)
