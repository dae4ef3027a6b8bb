"""`Trace`: the pending values of one run of a compiled function, and the kernels that store them.

Values are only noted until something needs one in memory: a library's call, a hand-written kernel, or the
end of the step. All that leads to it is then scheduled, compiled and launched at once, which is a *flush*.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tapegraph.backend import devices, recording
from tapegraph.backend.devices import CPU, Array
from tapegraph.backend.regions import Layout
from tapegraph.compiler import cuda_source, launching
from tapegraph.compiler.cpu import running
from tapegraph.compiler.cpu.script import Script
from tapegraph.compiler.reads import Copies, Reads
from tapegraph.compiler.schedule import Kernel, schedule
from tapegraph.compiler.values import ITSELF, VIEW, Builder, Origin, Value, allocate

R = TypeVar("R")
_MAX_DONE = 16
_MAX_KEPT = 2**23  # elements; a read by the host stores the steps that lead to it, if they have no more
_MAX_PENDING = 8000  # values; scheduling them in batches keeps its time and memory linear in a loop's steps


class Launched(NamedTuple):
    """What a summary says of one launch."""

    origins: Sequence[Origin]
    source: str | None  # NumPy's steps have none
    bytes: int  # read and written
    seconds: Callable[[], float]


class Trace:
    """`launched` lists the kernels so far, unless they are only being recorded."""

    def __init__(self, device: str, copies: Copies = Copies.NOTHING) -> None:
        self.script = Script()  # which only a CPU fills
        self.device, self.builder, self.reads = device, Builder(device), Reads(copies, self.script)
        self.launched: list[Launched] = []
        self.opaque: list[Origin] = []  # the ops that ran on real arrays
        self.memories: weakref.WeakSet[Any] = weakref.WeakSet()
        self.arguments: list[Array] = []  # held, so that nothing takes their memory to write there
        self.is_over = False
        self._recent: list[weakref.ref[Value]] = []  # the values that lazy arrays took since the last flush
        self._count_at_flush = 0
        self._uploads: dict[Any, Value] = {}
        self._done: dict[Any, Any] = {}

    def note(self, value: Value) -> None:
        if value.operands:
            self._recent.append(weakref.ref(value))

    def note_opaque(self) -> None:
        if self.builder.origin is not None:
            self.opaque.append(self.builder.origin)

    def read(self, array: Array) -> Value:
        """Return the present values of a real array."""
        if not array.size:
            return self.builder.constant(0, array.dtype)
        if repeated := Layout.of(array).repeated_axes:
            once = array[tuple([slice(1 if axis in repeated else None) for axis in range(array.ndim)])]
            return self.builder.broadcast(self.reads.value_of(once), array.shape)
        return self.reads.value_of(array)

    def from_host(self, array: np.ndarray[Any, Any]) -> Value:
        """Return the values of a new row-major NumPy array. Equal ones are uploaded only once."""
        if array.size <= 1:
            return self.builder.constant(array.reshape(()) if array.size else 0, array.dtype)
        if self.device == CPU:
            self.script.note_constant(array)
            value = Value.of(array)
            value.twin = ITSELF
            return value
        if (key := (array.shape, array.dtype, array.tobytes())) not in self._uploads:
            xp, step = devices.xp_on(self.device), recording.capturing()
            self._uploads[key] = Value.of(step.stage(array, xp) if step else xp.array(array))
            self._uploads[key].twin = Value.of(np.frombuffer(key[2], array.dtype).reshape(array.shape))
        return self._uploads[key]

    def on_host(self, value: Value) -> Array:
        """Return a value's elements, which broadcast to its shape, or None if they may differ in a replay."""
        if value.twin is None:
            return None
        trace, value = (self, value) if value.twin is ITSELF else (Trace(CPU), value.twin)
        if value.operands:
            trace.flush(_leading_to(value))
        return value.detail if value.array is None else value.array

    def call(self, function: Callable[..., Any], arrays: Sequence[Array], is_write: bool = False) -> Any:
        """Return a function's new array, for real arrays. With `is_write` it changes the first instead."""
        if self.device != CPU:
            return function(*arrays)
        return next(iter(self.script.call(function, arrays, is_write)), None)

    def once(self, key: Any, work: Callable[[], R]) -> R:
        """Return `work()`, or what it gave for that key not long ago."""
        if key not in self._done:
            if len(self._done) >= _MAX_DONE:
                del self._done[next(iter(self._done))]
            with self.reads.own_work():
                self._done[key] = work()
        return self._done[key]  # type: ignore[no-any-return]

    def flush_if_long(self) -> None:
        if self.builder.count - self._count_at_flush > _MAX_PENDING:
            self.flush([])

    def flush(self, wanted: Sequence[Value]) -> None:
        """Store these values, and with them any other that is held and worth storing."""
        held = [value for each in self._recent if (value := each()) is not None and value.users]
        self._recent, self._count_at_flush = [], self.builder.count
        kernels = schedule(wanted, held)
        held = value = None  # type: ignore[assignment]
        # Each kernel is dropped once it is launched, and with it the arrays that it was the last to read.
        with devices.use(self.device), self.reads.own_work():
            if self.device == CPU:
                for origins, text, count, seconds in running.run(kernels, self.script):
                    self.launched.append(Launched(origins, text, count, functools.partial(float, seconds)))
            else:
                sources = collections.deque(map(cuda_source.write, kernels))
                launches = launching.prepare(sources, self.device)
                while kernels:
                    self._launch(kernels.popleft(), sources.popleft(), launches.popleft())
            self.reads.sweep()

    def end(self) -> None:
        self.is_over = True
        self.reads.sweep(is_last=True)
        self.arguments.clear()
        self._uploads.clear()
        self._done.clear()

    def _launch(self, kernel: Kernel, source: cuda_source.Source, launch: launching.Launch) -> None:
        values, is_recorded = [*source.inputs, *kernel.outputs], recording.capturing() is not None
        for value in kernel.outputs:  # a replay puts a value that has a slot elsewhere
            shape = (1,) * len(value.shape) if is_recorded and value.slot is not None else value.shape
            value.store(allocate(shape, value.dtype, value.order, self.device))
        inputs = [None if is_recorded and x.slot is not None else launching.flat(x) for x in source.inputs]
        outputs = [each.array.transpose(each.order).reshape(-1) for each in kernel.outputs]
        addresses = [each.slot.address for each in values if each.slot is not None]
        launch(inputs, addresses, outputs)
        if not is_recorded:
            timer = launch.timer(inputs, addresses, outputs)
            self.launched.append(Launched(source.origins, launch.text, kernel.bytes, timer))


def _leading_to(value: Value) -> list[Value]:
    """Return what to store for a read by the host. A loop that reads at each step must not start over."""
    found, pending = {value.serial: value}, [value]
    while pending:
        new = {
            each.serial: each for each in pending.pop().operands if each.operands and each.serial not in found
        }
        found |= new
        pending += new.values()
    steps = [
        found[serial] for serial in sorted(found) if found[serial].function != VIEW or serial == value.serial
    ]
    return steps if sum(each.size for each in steps) <= _MAX_KEPT else [value]
