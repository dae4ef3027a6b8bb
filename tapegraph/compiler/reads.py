"""`Reads`: keeps the values that a trace has read from real memory as they were at the time of reading.

A pending value reads its operands only when its kernel runs, and by then something may have written there:

    y = x * buffer      # only noted
    buffer[...] = 0     # y must still get the old values

A write through a tensor is announced, so the readers first get a copy. A write by raw NumPy or CuPy is not.
So a run that executes always reads copies. The run that is recorded as a CUDA graph reads the originals,
unless one of two checks fails.

- The run that executed found that some original changed while it was needed.
- Memory is *exposed*: the step has it as a raw array. And while its values were needed, the graph gained
  work that is not ours, which may write there in a later call. The step is then recorded again.
"""

import contextlib
import enum
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from tapegraph.backend import copying, recording
from tapegraph.backend.devices import Array, owner_of
from tapegraph.backend.regions import Footprint
from tapegraph.compiler.cpu.script import Script
from tapegraph.compiler.values import ITSELF, Value

# A copy keeps a view's strides, and so its kernels, if it then takes at most this many times the room.
_MAX_GAPS = 4


class Copies(enum.IntEnum):
    NOTHING, EXPOSED, ALL = range(3)


class Read:
    """One view of real memory, and the stored value that stands for it. It is that value's `detail`."""

    __slots__ = ("array", "copy", "footprint", "foreign_count", "is_lent", "value")

    def __init__(
        self, array: Array, footprint: Footprint, copy: Array, value: Value, foreign_count: int
    ) -> None:
        self.array, self.footprint, self.copy, self.value = array, footprint, copy, weakref.ref(value)
        self.foreign_count = foreign_count
        self.is_lent = False  # to an op that may keep it, and that a copy could not reach any more


class Reads:
    """`copies` is what a recording must copy as it reads. A failed check raises it, for the next run."""

    def __init__(self, copies: Copies, script: Script) -> None:
        self._step, self._script = recording.capturing(), script
        self._last_work = self._step and self._step.last_work()
        is_blind = self._step is not None and self._last_work is None
        self.copies, self._copying = copies, max(copies, Copies.EXPOSED) if is_blind else copies
        self._by_owner: dict[int, dict[Any, Read]] = {}
        self._exposed: set[int] = set()  # the ids of the owners
        self._foreign_count = 0  # how often the graph has gained work that is not ours
        self._depth = 0  # of nested `own_work` contexts

    def expose(self, array: Array) -> None:
        self._exposed.add(_memory_of(array))

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Surround launches that announce their writes."""
        self._count_foreign_work()
        try:
            self._depth += 1
            yield
        finally:
            self._depth -= 1
        self._last_work = self._step and self._step.last_work()

    def value_of(self, array: Array) -> Value:
        """Return the present values of an array that is neither empty nor broadcast."""
        footprint, owner = Footprint.of(array), _memory_of(array)
        if self._step and self._copying >= (Copies.EXPOSED if owner in self._exposed else Copies.ALL):
            return Value.of(_copied(array, footprint))
        reads, key = self._by_owner.setdefault(owner, {}), (footprint, array.dtype)
        if (known := reads.get(key)) and self._is_unchanged(known) and (value := known.value()):
            return value
        if isinstance(array, np.ndarray):
            copy = self._script.copied(array, lambda x: _copied(x, footprint))
        else:
            copy = None if self._step else _copied(array, footprint)
        value = Value.of(array if copy is None else copy)
        if isinstance(copy, np.ndarray) and owner in self._exposed:  # as a GPU's trace would have uploaded it
            value.twin = ITSELF
        value.detail = reads[key] = Read(array, footprint, copy, value, self._count_foreign_work())
        return value

    def before_write(self, array: Array) -> None:
        """Give copies to the values that stand for any of that memory."""
        if not (reads := self._by_owner.get(_memory_of(array))):
            return
        written = Footprint.of(array)
        for key, read in list(reads.items()):
            if (value := read.value()) is None and not read.is_lent:
                del reads[key]
            elif written.overlaps(read.footprint):
                del reads[key]
                self._is_unchanged(read)
                if read.is_lent:
                    self.copies = max(self.copies, Copies.EXPOSED)
                if value is not None:
                    with self.own_work():
                        value.store(_copied(read.array, read.footprint) if self._step else read.copy)

    def sweep(self, is_last: bool = False) -> None:
        """Check and forget the reads that nothing needs any more."""
        for owner, reads in list(self._by_owner.items()):
            for key, read in list(reads.items()):
                if is_last or (read.value() is None and not read.is_lent):
                    self._is_unchanged(reads.pop(key))
            if not reads:
                del self._by_owner[owner]

    def _is_unchanged(self, read: Read) -> bool:
        """Make the check that this kind of run can."""
        is_exposed = _memory_of(read.array) in self._exposed
        if self._step:
            is_same = not is_exposed or read.foreign_count == self._count_foreign_work()
        else:
            is_same = copying.has_same_bytes(read.array, read.copy)
        if not is_same:
            self.copies = max(self.copies, Copies.EXPOSED if is_exposed else Copies.ALL)
        return is_same

    def _count_foreign_work(self) -> int:
        if self._step and not self._depth and (last := self._step.last_work()) != self._last_work:
            self._last_work, self._foreign_count = last, self._foreign_count + 1
        return self._foreign_count


def _memory_of(array: Array) -> int:
    return id(owner_of(array, is_real=True))


def _copied(array: Array, footprint: Footprint) -> Array:
    if array.flags.c_contiguous or footprint.layout.span > _MAX_GAPS * array.nbytes:
        return copying.copy(array)
    return footprint.layout.copy_of(array)
