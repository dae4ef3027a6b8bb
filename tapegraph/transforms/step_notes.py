"""`StepNotes`: what one run of a captured step depended on and changed."""

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from tapegraph.backend import devices, recording
from tapegraph.backend.devices import CPU, Array, owner_of
from tapegraph.backend.recording import Recording
from tapegraph.compiler.cpu.script import Script
from tapegraph.compiler.reads import Copies
from tapegraph.engine import hooks
from tapegraph.engine.node import CONSTANT, new_key
from tapegraph.engine.state import Listener, listening
from tapegraph.engine.tensor import Tensor
from tapegraph.utils.contexts import Body, restoring


class OlderTensor(NamedTuple):
    """A tensor from before the step, as the step first found it."""

    tensor: weakref.ref[Tensor]
    array: weakref.ref[Array]
    kind: int


class FirstGradient(NamedTuple):
    """The state of a leaf's `.grad` when the step first touched it."""

    leaf: Tensor
    was_there: bool
    is_read: bool  # rather than set first


class StepNotes(Listener):
    """A listener that notes what a step depends on and changes.

    `run` is the backend's part of that: memory, runtime scalars and other guards.
    """

    def __init__(self, device: str, replays_cpu: bool = False) -> None:
        self._replays_cpu = replays_cpu
        self.script: Script | None = None  # for `compile` on a CPU: the run's work, if it can be replayed
        self.run, self._start = Recording(device), new_key()
        self.tensors: dict[int, OlderTensor] = {}  # by key
        self.modes: dict[int, tuple[Any, bool]] = {}  # by id: a module, and whether it began in training
        self.gradients: dict[int, FirstGradient] = {}  # by the leaf's id
        self.first_gradients: list[tuple[Tensor, Tensor | None]] = []  # until `settle`
        self.copies = Copies.NOTHING  # for `compile`: what its recording must copy as it reads
        self.written: list[weakref.ref[Array]] = []
        self._hooks = set(hooks.lasting)

    @restoring
    def collecting(self) -> Body:
        """Take notes on what this thread does in the context."""
        with recording.activate(self.run), listening(self):
            yield

    def settle(self, must_live: Callable[[Array | None], bool] = lambda _: False) -> None:
        """Make the guards, once the run is over. They fail if a tensor dies whose array `must_live`."""
        self.first_gradients.clear()  # a guard needs to know only whether each was there
        # Every replay goes through these, and plain tuples unpack twice as fast as named ones.
        self._tensor_guards = [(*each, must_live(each.array())) for each in self.tensors.values()]
        self._gradient_guards = [each[:2] for each in self.gradients.values() if each.is_read]

    def guards_hold(self) -> bool:
        """Return whether all that the run depended on is as it was then."""
        for tensor, array, kind, must_live in self._tensor_guards:
            if (x := tensor()) is None:
                if must_live:
                    return False
            elif x._array is not array() or (CONSTANT if x._node is None else x._node.kind) != kind:
                return False
        for leaf, was_there in self._gradient_guards:
            if (leaf._grad is not None) != was_there:
                return False
        for module, mode in self.modes.values():
            if module.training != mode:
                return False
        return self._hooks == hooks.lasting and all(map(operator.call, self.run.guards))

    def first_kinds(self) -> list[tuple[Tensor, int]]:
        """Return each older tensor that is still alive, with the kind that it had when the step found it."""
        return [(x, kind) for tensor, _, kind in self.tensors.values() if (x := tensor()) is not None]

    def changed_kinds(self) -> list[tuple[Tensor, int]]:
        """Return the tensors whose `requires_grad` the step changed, each with its new kind."""
        return [(x, x._kind) for x, kind in self.first_kinds() if x._kind != kind]

    def changed_modes(self) -> list[tuple[Any, bool]]:
        """Return the modules whose mode the step changed, each with its new mode."""
        return [(module, module.training) for module, mode in self.modes.values() if module.training != mode]

    def on_use(self, x: Tensor) -> None:
        if (x._device != CPU or self._replays_cpu) and x._device not in devices.virtual_devices:
            self.run.devices.add(x._device)
            self.run.used.append(weakref.ref(owner_of(x._array)))
            if x._key < self._start and x._key not in self.tensors:
                if self.run.stream is not None:  # the step may drop it, and the graph must still read it
                    self.run.kept[x._key] = x._array
                self.tensors[x._key] = OlderTensor(weakref.ref(x), weakref.ref(x._array), x._kind)

    def on_array(self, array: Array) -> None:
        if devices.is_gpu_array(array):
            self.run.used.append(weakref.ref(owner_of(array)))

    def on_write(self, array: Array) -> None:
        self.written.append(weakref.ref(owner_of(array)))

    def on_replace(self, x: Tensor) -> None:
        recording.refuse("giving a tensor other memory", "Write into it with assign()")

    def on_host_read(self, x: Tensor) -> None:
        if x._device == self.run.device or (x._device != CPU and x._device in self.run.devices):
            recording.refuse(
                "reading a tensor on the host", "Return it from the step, and read it afterwards"
            )

    def on_silent_hook(self) -> None:
        recording.refuse(
            "a hook that returns None",
            "A replay runs no Python, so its effect would be lost. Remove the hook, or make that call "
            "outside the step",
        )

    def on_gradient(self, leaf: Tensor, is_read: bool) -> None:
        if leaf._key < self._start and id(leaf) not in self.gradients:
            self.gradients[id(leaf)] = FirstGradient(leaf, leaf._grad is not None, is_read)
            self.first_gradients.append((leaf, leaf._grad))

    def on_mode(self, module: Any, training: bool) -> None:
        self.modes.setdefault(id(module), (module, training))

    def on_attribute(self, module: Any, name: str, value: Any) -> None:
        old = vars(module).get(name)
        is_replaced = isinstance(old, Tensor) and old is not value and old._key < self._start
        if is_replaced and (name in module._buffers or vars(module)[name]._key in self.tensors):
            recording.refuse(f"replacing {type(module).__name__}.{name}", "Write into it with assign()")
