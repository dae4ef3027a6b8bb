"""`Tensor`: a mutable name for an array, and for the node that stands for its present values."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy import ndarray

from tapegraph.backend import devices, dtypes
from tapegraph.backend.devices import CPU, Array, Shape, owner_of
from tapegraph.backend.dtypes import DType
from tapegraph.engine import hooks, storage
from tapegraph.engine.node import CONSTANT, DETACHED, LEAF, RESULT, Node, new_key, new_node
from tapegraph.engine.state import is_tracked, local
from tapegraph.methods.arrays import ArrayMethods
from tapegraph.methods.conversions import Conversions
from tapegraph.methods.hooks import HookMethods
from tapegraph.methods.writes import WriteMethods
from tapegraph.utils.labels import Origin, origin_of

if TYPE_CHECKING:
    from tapegraph.pytorch.methods import PyTorchMethods
else:  # its members are added to `Tensor` once the ops exist
    PyTorchMethods = type("PyTorchMethods", (), {"__slots__": ()})

_new = object.__new__


class Tensor(PyTorchMethods, ArrayMethods, WriteMethods, Conversions, HookMethods):  # type: ignore[misc]
    """A NumPy or CuPy array that graphs can track. Make one with `tensor` or `asarray`."""

    __slots__ = (
        "__weakref__",
        "_array",
        "_base",
        "_device",
        "_grad",
        "_key",
        "_node",
        "_snapshot",
        "_synced",
    )
    _is_parameter = False

    def __init__(self, data: Array, *lengths: int) -> None:
        if lengths:
            data = self._array_for(data, *lengths)
        if type(data) is ndarray:
            self._device = CPU
        elif type(data) is devices.gpu_array:
            self._device = devices.gpu_names[data.data.device_id]
        elif isinstance(data, np.generic | np.ndarray):
            data, self._device = np.asarray(data), CPU
        else:
            data = devices.without_subclass(data) if devices.is_array(data) else self._array_for(data)
            self._device = devices.device_of(data)
        self._array: Array = data
        self._node: Node | None = None  # made when it is first needed
        self._base: Tensor | None = None  # for a view, the tensor that its writes are recorded on
        self._snapshot: Tensor | None = None  # the last one taken, which ops may share
        self._grad: Tensor | None = None
        # When it was made, and when its node last took a recorded write into account.
        self._key = self._synced = new_key()

    @property
    def name(self) -> str | None:
        """What pictures, tables and errors call it. A result can be named at any time after its op."""
        return None if type(self._label) is Origin else self._label

    @name.setter
    def name(self, name: str | None) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name: expected a string or None, got {type(name).__name__}")
        if name != self._label:
            self._own_node().name = name

    @property
    def data(self) -> Array:
        """The raw array. Neither reads nor writes through it are seen by any graph.

        Setting it makes the tensor hold another array of the same shape and dtype.
        """
        if not (state := local.state).listeners:
            return self._array
        for listener in state.listeners:
            listener.on_use(self)
        return self._array if state.tracer is None else state.tracer.data_of(self._array)

    @data.setter
    def data(self, values: Array) -> None:
        if values is self.data:  # `x.data -= step` has already written
            return
        array = self._conform(values, converts=False)
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"data: expected a {self.dtype} array of shape {self.shape}, "
                f"got {array.dtype} of {array.shape}. assign() converts and broadcasts"
            )
        self._replace(array)

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._array.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of its elements."""
        return self._array.dtype  # type: ignore[no-any-return]

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda:N"`."""
        return self._device

    @property
    def requires_grad(self) -> bool:
        """Whether gradients reach it. It can be set only on a leaf."""
        return self._kind != CONSTANT or is_tracked(self)

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if self._kind != LEAF and self.requires_grad:
            raise RuntimeError("requires_grad can be set only on a leaf, not on a result; use detach()")
        if required and self.dtype not in dtypes.INEXACT:
            raise TypeError(f"only a float or complex tensor can require a gradient, got {self.dtype}")
        if self._kind != (kind := LEAF if required else CONSTANT):
            node = self._own_node()
            _ = self.data  # which tells the listeners
            node.kind, node.leaf, self._base = kind, weakref.ref(self), None

    @property
    def grad(self) -> Tensor | None:
        """What `Graph.backward` has added up for a leaf, or after `retain_grad`. Setting it copies."""
        for listener in local.state.listeners:
            listener.on_gradient(self, True)
        return self._grad

    @grad.setter
    def grad(self, value: Operand | None) -> None:
        for listener in local.state.listeners:
            listener.on_gradient(self, False)
        if value is None or value is self._grad:
            self._grad = value
            return
        if self._kind == RESULT:
            raise RuntimeError("grad can be set only on a leaf, not on a result")
        if isinstance(value, Tensor) and value.dtype != self.dtype:
            raise TypeError(f"grad: expected dtype {self.dtype}, got {value.dtype}")
        array = self._conform(value)
        if array.shape != self.shape:
            raise ValueError(f"grad: expected shape {self.shape}, got {array.shape}")
        with devices.use(self._device):
            self._grad = Tensor(array.copy())

    def detach(self) -> Tensor:
        """A constant that shares this tensor's memory."""
        for listener in local.state.listeners:
            listener.on_detach(self)
        x = Tensor(self._array)
        if self._node is not None and self._node.name:
            x._own_node().name = origin_of([self._node.name])
        return x

    @property
    def _kind(self) -> int:
        return CONSTANT if self._node is None else self._node.kind

    @property
    def _label(self) -> str | None:
        """Its name, or else what it came from."""
        return None if self._node is None else self._node.name

    @property
    def _root(self) -> Tensor:
        """The tensor that it is a view of, or itself."""
        base = self._base
        return self if base is None or owner_of(base._array) is not owner_of(self._array) else base

    def _own_node(self) -> Node:
        if self._node is None:
            self._node = new_node(self._array, self._device)
            self._node.is_parameter = self._is_parameter
        return self._node

    def _is_stale(self) -> bool:
        """Return whether it is a view, and a write to its base has been recorded since its node was made."""
        return self._base is not None and self._base._synced > self._synced and self._root is not self

    def _view(self, array: Array) -> Tensor:
        """Return a tensor of `array`. If that lies in this tensor's memory, the two follow each other."""
        y = Tensor(array)
        if owner_of(array) is owner_of(self._array):
            y._base, state = self if self._base is None else self._base, local.state
            if self._synced >= DETACHED:
                y._synced = self._synced
            elif state.is_paused and any(graph._tracks(self._root._own_node()) for graph in state.entered):
                y._synced = DETACHED
        return y

    def _alias(self, synced: int) -> Tensor:
        """Return another tensor with this one's array and node. With `SNAPSHOT`, that is a snapshot."""
        x = _new(Tensor)
        x._array, x._device, x._node = self._array, self._device, self._node
        x._key, x._synced = self._key, synced
        x._base = x._snapshot = x._grad = None
        return x

    def _replace(self, array: Array) -> None:
        """Hold another array, of any dtype or device. Closures that kept this tensor will raise."""
        for listener in local.state.listeners:
            listener.on_replace(self)
        old, device = self._own_node(), devices.device_of(array)
        storage.after_write([storage.storage_of(self._array)], only=old)
        storage.storage_of(array).version = new_key()
        self._array, self._device, self._base, self._snapshot = array, device, None, None
        old.memory = id(owner_of(array))
        if (old.dtype, old.device) != (array.dtype, device):
            self._node = new_node(array, device, old.kind, old.graphs)
            self._node.name, self._node.leaf, self._node.is_parameter = old.name, old.leaf, old.is_parameter
            hooks.move(old, self._node)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must get a node of its own, or it would share the original's gradient."""
        if self._kind != LEAF:
            self._untracked("copying with `copy` or `pickle`", "Use x.copy(), or copy x.detach()")
        return _restore, (type(self), self._array, self._kind == LEAF, self.name)


def tensor_on(device: str, array: Array) -> Tensor:
    """Return `Tensor(array)`, in half the time, for an array that is known to be on that device."""
    if not array.ndim:  # NumPy may have given a scalar
        return Tensor(array)
    x = _new(Tensor)
    x._array = array
    x._device = device
    x._node = x._base = x._snapshot = x._grad = None
    x._key = x._synced = new_key()
    return x


Operand: TypeAlias = Tensor | Array | complex | Sequence[Any]


def _restore(cls: type[Tensor], array: Array, is_leaf: bool, name: str | None) -> Tensor:
    x = cls.__new__(cls)
    Tensor.__init__(x, array)
    x.requires_grad, x.name = is_leaf, name
    return x
