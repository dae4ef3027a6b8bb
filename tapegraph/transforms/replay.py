"""One step as a CUDA graph: recording it, and giving each replay the effect of a plain call."""

import contextlib
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tapegraph.backend import copying, devices, sending
from tapegraph.backend.devices import Array
from tapegraph.engine import storage
from tapegraph.engine.tensor import Tensor, tensor_on
from tapegraph.transforms.step_notes import StepNotes
from tapegraph.utils import source


class Replay:
    """A CUDA graph of `call(inputs)`, with a memory pool of its own. Capturing it runs none of its work."""

    def __init__(self, call: Callable[[list[Tensor]], Any], inputs: list[Tensor], warm_up: StepNotes) -> None:
        device, words = warm_up.run.device, warm_up.run.scalar_count
        xp = devices.xp_on(device)
        self._inputs = [Tensor(copying.copy(x._array)) for x in inputs]
        # The gradients that it adds to, or steps by, must come in at fixed addresses too.
        before = [(each.leaf, each.leaf._grad) for each in warm_up.gradients.values()]
        self._gradients_in = [
            (leaf, copying.copy(leaf._grad._array))
            for leaf, _, is_read in warm_up.gradients.values()
            if is_read and leaf._grad is not None
        ]
        for leaf, array in self._gradients_in:
            leaf._grad = Tensor(array)
        self._notes = notes = StepNotes(device)
        notes.run.host_scalars = np.zeros(words, np.uint64)
        notes.run.device_scalars = xp.empty(words, np.uint64)
        try:
            self.results = self._record(lambda: call(self._inputs), xp)
            self._gradients_out = [
                (leaf, None if leaf._grad is None else leaf._grad._array)
                for leaf, _, _ in notes.gradients.values()
            ]
            self._modes = notes.changed_modes()
            self._kinds = notes.changed_kinds()
        finally:
            for x, kind in notes.first_kinds():
                x._own_node().kind = kind
            for leaf, first in notes.first_gradients + before:
                leaf._grad = first
            for module, mode in notes.modes.values():
                module.training = mode
        written = notes.run.kept["written"] = _alive(notes.written)
        self._written = set(map(id, written))
        self._storages = list(map(storage.storage_of, written))
        self._written_inputs = [
            i for i, x in enumerate(self._inputs) if any(x._array is each for each in written)
        ]
        # If an older tensor dies, such as a module's buffer, it has been replaced, and the graph is stale.
        own = {id(array) for _, array in self._gradients_in}
        notes.settle(must_live=lambda array: id(array) not in own)
        self.is_valid = notes.guards_hold  # whether a replay would still do what a plain call does
        self._send = sending.sender(notes.run.host_scalars, notes.run.device_scalars) if words else None
        self._sent = b""  # the runtime scalars that the device has
        self._last_gradients: list[weakref.ref[Tensor]] = []  # the gradients that the last replay left
        notes.run.kept["used"], notes.run.used = _alive(notes.run.used), []

    def _record(self, call: Callable[[], Any], xp: Any) -> Any:
        run, self._pool = self._notes.run, xp.cuda.MemoryPool()
        xp.cuda.get_current_stream().synchronize()
        xp.get_default_memory_pool().free_all_blocks()  # or the step would take twice its room
        run.allocator, run.stream = xp.cuda.get_allocator(), xp.cuda.Stream(non_blocking=True)
        with run.stream, xp.cuda.using_allocator(self._pool.malloc), self._notes.collecting():
            try:
                run.stream.begin_capture()
                results = call()
                self._graph = run.stream.end_capture()
            except BaseException as error:
                with contextlib.suppress(RuntimeError):  # which says that the capture has failed, or ended
                    run.stream.end_capture()
                if isinstance(error, Exception) and not isinstance(error, MemoryError):
                    raise _cannot_capture(error) from error
                raise
        return results

    def writes(self, array: Array) -> bool:
        """Return whether the step writes into the memory in which that array lies."""
        return id(devices.owner_of(array)) in self._written

    def __call__(self, inputs: list[Tensor]) -> Any:
        """Replay the step. Its results are in the graph's memory, until the next replay."""
        run = self._notes.run
        for own, x in zip(self._inputs, inputs, strict=True) if inputs else ():
            _copy_into(x._array, own._array)
        gradients_in = self._gradients_in and [
            (leaf._grad._array, array) for leaf, array in self._gradients_in if leaf._grad is not None
        ]
        for leaf, _ in self._gradients_out:
            leaf._grad = None
        for each in self._last_gradients:
            if (gradient := each()) is not None:  # someone has kept it
                gradient._array = gradient._array.copy()
        for given, array in gradients_in:
            _copy_into(given, array)
        if self._send:
            for words, fill in run.fills:
                words[:] = fill()
            if (words := run.host_scalars.tobytes()) != self._sent:  # often an address repeats
                self._send()
                self._sent = words
        self._graph.launch()

        self._last_gradients = left = []
        for leaf, array in self._gradients_out:
            if array is not None:
                leaf._grad = gradient = tensor_on(run.device, array)
                left.append(weakref.ref(gradient))
        for x, kind in self._kinds:
            x._own_node().kind = kind
        for module, mode in self._modes:
            module.training = mode
        for i in self._written_inputs:
            inputs[i].assign(self._inputs[i])
        storage.after_write(self._storages)
        for effect in run.effects:
            effect()
        return self.results


def _copy_into(array: Array, to: Array) -> None:
    if array is not to and array.size:
        packed = copying.packed(array)
        to.data.copy_from_device_async(packed.data, packed.nbytes)


def _alive(references: list[weakref.ref[Array]]) -> list[Array]:
    return list({id(array): array for each in references if (array := each()) is not None}.values())


def _cannot_capture(error: Exception) -> RuntimeError:
    """Return the error for a failed capture, which names the user's last line in the traceback."""
    frames = [frame for frame in traceback.walk_tb(error.__traceback__) if source.is_users(frame[0])]
    where = source.report((), frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else "in the step"
    return RuntimeError(
        f"capture: a CUDA graph cannot record the work {where}\nThe cause: {error}\n"
        "Usually the host must wait for a value there, as in indexing by a mask, or check_nan. "
        "Move that out of the step. This call has changed nothing"
    )
