"""What a write means for the closures that kept the old values.

A recorded op works on *snapshots*: tensors that share an operand's memory and node, but that only closures
can reach. So a write can move them out of its way, and nobody else notices.

    y = x * x    # the closure keeps a snapshot of x
    x[0] = v     # recorded: the snapshot first moves to a copy, so y's gradient stays right
    x.assign(0)  # not recorded: a record that still keeps some of this memory now raises in backward

A snapshot moves at most once, which costs no more than its op did. A write looks only at the records whose
inputs or results lie in its memory, and a program without writes looks at none.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tapegraph.backend import devices
from tapegraph.backend.devices import Array, owner_of
from tapegraph.backend.regions import Layout, Region, restrided, writable_alias
from tapegraph.engine.closures import held_by
from tapegraph.engine.node import SNAPSHOT, Node, new_key
from tapegraph.engine.state import local
from tapegraph.utils.trees import map_leaves

if TYPE_CHECKING:
    from tapegraph.engine.record import Record
    from tapegraph.engine.tensor import Tensor


@dataclass(slots=True)
class Storage:
    """An allocation that has been written. All the tensors in that memory share it."""

    owner: weakref.ref[Array]
    version: int = 0  # the key of the last write
    notices: dict[Any, Any] = field(default_factory=dict)  # for its other tensors; see ops/arrays/aliases.py


# By the id of the array that owns the memory: all storages, and those that have notices.
_storages: dict[int, Storage] = {}
noticed: dict[int, Storage] = {}


def storage_of(array: Array) -> Storage:
    owner = owner_of(array)
    if (found := _storages.get(id(owner))) is None:
        made = Storage(weakref.ref(owner, functools.partial(_forget, id(owner))))
        found = _storages.setdefault(id(owner), made)
    return found


def _forget(key: int, _: object, tables: Any = (_storages, noticed)) -> None:
    for table in tables:
        table.pop(key, None)


def version_of(array: Array) -> int:
    found = _storages.get(id(owner_of(array)))
    return 0 if found is None else found.version


def before_write(arrays: Iterable[Array], preserves: bool = False) -> None:
    """Announce a write. With `preserves`, closures first get copies of what they keep in that memory."""
    for array in arrays:
        if preserves:
            _preserve(owner_of(array))
        for listener in local.state.listeners:
            listener.on_write(array)


def after_write(storages: Sequence[Storage], only: Node | None = None) -> None:
    """Finish a write. From now on, the backward of a record that still keeps that memory raises.

    With `only`, that holds just for the records that keep this node.
    """
    key = new_key()
    for storage in storages if only is None else ():
        storage.version = key
    for index in _indexes():
        for storage in storages if index.readers else ():
            if id(owner := storage.owner()) in index.readers:
                for record, array, x in index.find(owner):
                    # A user's closure may hold a whole module, so its guard waits for a tensor to be read.
                    is_guarded = (
                        x is not None and x._synced != SNAPSHOT and record._definition.calls_user_code
                    )
                    if not is_guarded if only is None else x is not None and x._node is only:
                        record.backward = Overwritten(str(record), array.shape)


@contextlib.contextmanager
def writing(arrays: Sequence[Array]) -> Iterator[None]:
    """Surround a write that is not recorded. While it is under way, the memory counts as just written."""
    before_write(arrays)
    storages = list(map(storage_of, arrays))
    try:
        for storage in storages:
            storage.version = sys.maxsize
        yield
    finally:
        after_write(storages)


@dataclass(slots=True)
class Overwritten:
    """The closure of a record whose memory was written without being preserved."""

    record: str
    shape: devices.Shape

    def __call__(self, *_: object) -> None:
        raise RuntimeError(
            f"the backward of {self.record} needs a tensor of shape {self.shape} that has been written in "
            "place since. Run backward before the write (an optimizer's step is one), or write to a copy"
        )


class ReaderIndex:
    """The records of one tape that may keep each allocation. It catches up with the tape at each write."""

    def __init__(self, tape: list[Record]) -> None:
        self.tape = tape
        self.count = 0  # how many of the tape's records have been entered
        self.readers: dict[int, dict[Record, None]] = {}  # by the id of the array that owns the memory
        _all_indexes.add(weakref.ref(self, _all_indexes.discard))

    def add(self, record: Record, memory: Iterable[int]) -> None:
        for owner in memory:
            self.readers.setdefault(owner, {})[record] = None

    def catch_up(self) -> None:
        with _lock:
            for record in self.tape[self.count : (end := len(self.tape))]:
                if record.backward is None or record._definition.keeps_nothing:
                    continue
                self.add(record, [node.memory for node in (*record._inputs, *record._outputs)])
                if record._definition.calls_user_code:  # such a closure may keep anything
                    self.add(record, [id(owner_of(array)) for array, _ in held_by(record.backward, {})])
            self.count = end

    def find(self, owner: Array) -> list[tuple[Record, Array, Any]]:
        """Return what closures keep in that memory, as (record, array, its tensor or None)."""
        records = self.readers.get(id(owner))
        if not records:
            return []
        found = [
            (record, array, x)
            for record in list(records)
            for array, x in held_by(record.backward, {})
            if owner_of(array) is owner
        ]
        self.readers[id(owner)] = {record: None for record, _, _ in found}
        return found


_lock = threading.RLock()
_all_indexes: set[weakref.ref[ReaderIndex]] = set()


def _indexes() -> list[ReaderIndex]:
    found = [index for reference in _all_indexes.copy() if (index := reference()) is not None]
    for index in found:
        if index.count != len(index.tape):
            index.catch_up()
    return found


def _preserve(owner: Array) -> None:
    """Give the closures that keep some of this memory their own copies, before it is written."""
    indexes = _indexes()
    found = [each for index in indexes for each in index.find(owner)]
    if not found:
        return
    snapshots = [x for _, _, x in found if x is not None and x._synced == SNAPSHOT]
    arrays = {id(x._array): x._array for x in snapshots}
    with devices.use(devices.device_of(owner)):
        are_real = not any(isinstance(x, devices.VirtualArray) for x in (owner, *arrays.values()))
        if are_real and sum([x.nbytes for x in arrays.values()]) > owner.nbytes:  # as for a stencil's slices
            whole = Layout.of(owner).copy_of(owner)
            copies = {
                key: restrided(whole, Region.of(array, owner).offset, Layout.of(array), array.dtype)
                for key, array in arrays.items()
            }
        else:
            copies = {key: array.copy(order="K") for key, array in arrays.items()}
        for record, array, x in found:
            if x is None or x._synced != SNAPSHOT:
                record.backward = map_leaves(_OldValues(array).around, record.backward)
    for x in snapshots:
        x._array = copies.get(id(x._array), x._array)
    for index in indexes:
        index.readers.pop(id(owner), None)


class _OldValues:
    """The old values of an array that a closure holds directly, and that so cannot move to a copy.

    They are swapped back into its memory for as long as the closure runs.
    """

    def __init__(self, array: Array) -> None:
        self._array, self._version = array, version_of(array)
        self._values = writable_alias(array).copy()

    def around(self, closure: Any) -> Any:
        return _WithOldValues(self, closure)

    def exchange(self) -> None:
        """Swap its values and their version with those in the memory."""
        before_write([self._array], preserves=True)
        storage, memory = storage_of(self._array), writable_alias(self._array)
        with devices.use(devices.device_of(memory)):
            memory[...], self._values = self._values, memory.copy()
        storage.version, self._version = self._version, storage.version


@dataclass(slots=True)
class _WithOldValues:
    old: _OldValues
    closure: Any

    def __call__(self, *incoming: Tensor | None) -> Any:
        incoming = map_leaves(_copied, incoming)
        self.old.exchange()
        try:
            return map_leaves(_copied, self.closure(*incoming))
        finally:
            self.old.exchange()

    def _held(self) -> list[Any]:
        """Return what else the closure keeps, which later writes must still look after."""
        held = held_by(self.closure, {})
        return [array if x is None else x for array, x in held if array is not self.old._array]


def _copied(value: Any) -> Any:
    return value.copy() if hasattr(value, "copy") else value
