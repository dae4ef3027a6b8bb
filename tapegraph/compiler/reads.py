"""`Reads`: keeps the values that a trace has read from real memory as they were at the time of reading.

A pending value reads its operands only when its kernel runs, and by then something may have written there:

    y = x * buffer      # only noted
    buffer[...] = 0     # y must still get the old values

A write through a tensor is announced, so the readers first get a copy. A write by raw NumPy or CuPy is not.
So a run that executes reads copies, and notes whether any original changed while it was needed. If one did,
the run that is recorded as a CUDA graph copies too, and otherwise it reads the originals.
"""

import weakref
from typing import Any

import numpy as np

from tapegraph.backend import copying, devices, recording
from tapegraph.backend.devices import Array, owner_of
from tapegraph.backend.regions import Footprint
from tapegraph.compiler.values import Value

_MAX_GAPS = (
    4  # a copy keeps a view's strides, and so its kernels, if it then takes at most this much more room
)


class Read:
    """One view of real memory, and the stored value that stands for it. It is that value's `detail`."""

    __slots__ = ("array", "copy", "footprint", "is_lent", "value")

    def __init__(self, array: Array, footprint: Footprint, copy: Array, value: Value) -> None:
        self.array, self.footprint, self.copy, self.value = array, footprint, copy, weakref.ref(value)
        self.is_lent = False  # to an op that may keep it, and that a copy could not reach any more


class Reads:
    """`must_copy` says that the originals cannot be trusted. A run that executes sets it if it finds so."""

    def __init__(self, must_copy: bool) -> None:
        self.must_copy, self._is_recorded = must_copy, recording.capturing() is not None
        self._by_owner: dict[int, dict[Any, Read]] = {}

    def value_of(self, array: Array) -> Value:
        """Return the present values of an array that is neither empty nor broadcast."""
        footprint = Footprint.of(array)
        if self.must_copy and self._is_recorded:
            return Value.of(_copied(array, footprint))
        reads, key = self._by_owner.setdefault(id(owner_of(array)), {}), (footprint, array.dtype)
        if (known := reads.get(key)) and self._is_unchanged(known) and (value := known.value()):
            return value
        copy = None if self._is_recorded else _copied(array, footprint)
        value = Value.of(array if copy is None else copy)
        value.detail = reads[key] = Read(array, footprint, copy, value)
        return value

    def before_write(self, array: Array) -> None:
        """Give copies to the values that stand for any of that memory."""
        if not (reads := self._by_owner.get(id(owner_of(array)))):
            return
        written = Footprint.of(array)
        for key, read in list(reads.items()):
            if (value := read.value()) is None and not read.is_lent:
                del reads[key]
            elif written.overlaps(read.footprint):
                del reads[key]
                self.must_copy |= not self._is_recorded and (read.is_lent or not self._is_unchanged(read))
                if value is not None:
                    value.store(_copied(read.array, read.footprint) if self._is_recorded else read.copy)

    def sweep(self, is_last: bool = False) -> None:
        """Check and forget the reads that nothing needs any more."""
        for owner, reads in list(self._by_owner.items()):
            for key, read in list(reads.items()):
                if is_last or (read.value() is None and not read.is_lent):
                    self._is_unchanged(reads.pop(key))
            if not reads:
                del self._by_owner[owner]

    def _is_unchanged(self, read: Read) -> bool:
        if read.copy is None:
            return True
        now, then = (copying.packed(each).reshape(-1).view(np.uint8) for each in (read.array, read.copy))
        is_same = bool(devices.xp_of(now).array_equal(now, then))
        self.must_copy |= not is_same
        return is_same


def _copied(array: Array, footprint: Footprint) -> Array:
    if array.flags.c_contiguous or footprint.layout.span > _MAX_GAPS * array.nbytes:
        return copying.copy(array)
    return footprint.layout.copy_of(array)
