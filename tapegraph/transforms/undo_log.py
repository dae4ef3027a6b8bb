"""`UndoLog`: notes what a function changes, so that things can be put back as they were before it."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from tapegraph.backend import devices
from tapegraph.backend.devices import Array, owner_of
from tapegraph.backend.regions import writable_alias
from tapegraph.engine import storage
from tapegraph.engine.node import Node, new_key
from tapegraph.engine.state import Listener
from tapegraph.engine.tensor import Tensor

_UNSET = object()
_SWEEP_EVERY = 1024  # logs


class TensorState(NamedTuple):
    """What a tensor was, apart from its values."""

    tensor: Tensor
    array: Array
    node: Node | None
    kind: int
    synced: int

    @classmethod
    def of(cls, x: Tensor) -> Self:
        return cls(x, x._array, x._node, x._kind, x._synced)

    def restore(self) -> None:
        self.tensor._node, self.tensor._synced = self.node, self.synced
        if self.node is not None:
            self.node.kind = self.kind


class _Memory(NamedTuple):
    array: Array
    values: Array
    version: int


class UndoLog(Listener):
    """Keeps the first state of each older tensor that is used, and of the memory that is written."""

    def __init__(self) -> None:
        self.start = new_key()
        self.tensors: dict[int, TensorState] = {}  # by id
        self.used: set[int] = set()  # the ids of those among them that are not merely the base of one
        self.attributes: dict[tuple[int, str], tuple[object, Any]] = {}  # by id and name: owner, value
        # By id, the owners of the memory from before the start.
        self.old_memory: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._memory: dict[int, _Memory] = {}  # by the id of the array

    def on_use(self, x: Tensor) -> None:
        if x._key < self.start and id(x) not in self.used:
            self.used.add(id(x))
            for each in x, x._root:
                self.tensors.setdefault(id(each), TensorState.of(each))
            self.on_array(x._array)

    def on_array(self, array: Array) -> None:
        owner = owner_of(array)
        self.old_memory[id(owner)] = owner

    def on_write(self, array: Array) -> None:
        if id(owner := owner_of(array)) in self.old_memory:
            self.keep(owner)

    def keep(self, array: Array) -> None:
        """Keep the present values of this array, unless it has kept some already."""
        if id(array) not in self._memory:
            with devices.use(devices.device_of(array)):
                self._memory[id(array)] = _Memory(array, array.copy(order="K"), storage.version_of(array))

    def wrote(self, array: Array) -> bool:
        return id(owner_of(array)) in self._memory

    def values(self) -> list[tuple[Array, Array]]:
        """Return each array that it has kept, with its old values."""
        return [(each.array, each.values) for each in self._memory.values()]

    def restore(self) -> None:
        for array, values, version in reversed(self._memory.values()):
            put_back(array, values)
            storage.storage_of(array).version = version
        restore_state(self.tensors.values(), self.attributes)


def put_back(array: Array, values: Array) -> None:
    """Write old values into any array. Closures that keep its present values get copies first."""
    storage.before_write([array], preserves=True)
    with devices.use(devices.device_of(array)):
        target = writable_alias(array)
        target[...] = values[tuple([slice(n) for n in target.shape])]


def restore_state(
    tensors: Iterable[TensorState], attributes: dict[tuple[int, str], tuple[object, Any]]
) -> None:
    for each in tensors:
        each.restore()
    for (_, name), (owner, value) in list(attributes.items()):
        _before_setting(owner, name)
        if value is _UNSET:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = value


# A function may read any attribute of a module, and nothing tells which. So a log that follows them hears
# of every change in its thread for as long as it lives, even after its function has returned.
class _Local(threading.local):
    def __init__(self) -> None:
        self.following: list[weakref.ref[UndoLog]] = []  # oldest first


_local = _Local()
_made_at: dict[int, int] = {}  # by id, the keys of the objects that were made while a log followed


def follow_attributes(log: UndoLog) -> None:
    following = _local.following
    while following and following[-1]() is None:
        following.pop()
    if len(following) % _SWEEP_EVERY == 0:
        following[:] = [each for each in following if each() is not None]
    following.append(weakref.ref(log))


def _before_setting(owner: object, name: str) -> None:
    key, made_at = (id(owner), name), _made_at.get(id(owner), 0)
    for reference in reversed(_local.following):
        if (log := reference()) is not None:
            if key in log.attributes or log.start < made_at:
                break  # and the same holds for all the older logs
            log.attributes[key] = owner, vars(owner).get(name, _UNSET)


class Rewindable:
    """An object whose attributes undo logs follow."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if _local.following:
            _made_at[id(self)] = new_key()
            weakref.finalize(self, _made_at.pop, id(self), None)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        _before_setting(self, name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        _before_setting(self, name)
        super().__delattr__(name)
