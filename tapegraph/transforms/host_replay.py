"""`HostReplay`: replays a compiled step on a CPU, as `Replay` does on a GPU."""

import threading
from collections.abc import Sequence

from tapegraph.backend import copying
from tapegraph.backend.devices import Array, owner_of
from tapegraph.compiler.cpu.player import Player, Unplayable
from tapegraph.compiler.cpu.script import Script, Slot
from tapegraph.engine import storage
from tapegraph.engine.tensor import Tensor
from tapegraph.transforms.step_notes import StepNotes


class HostReplay:
    """The replay of a traced run that has just given `outputs`. Making it may raise `Unplayable`.

    The script's arguments are the step's, and then the `.grad` of each of the leaves `gradients_in`.
    """

    def __init__(
        self, script: Script, notes: StepNotes, gradients_in: Sequence[Tensor], outputs: Sequence[Array]
    ) -> None:
        older = notes.first_kinds()
        written = [view.of for step in script.steps for view in step.writes if type(view.of) is not Slot]
        self._written = {id(owner_of(array, is_real=True)) for array in written}
        of_tensors = {id(owner_of(x._array, is_real=True)) for x, _ in older}
        if not self._written <= of_tensors:
            raise Unplayable("it writes into a raw array")
        found = {id(each.leaf) for each in notes.gradients.values() if each.is_read and each.was_there}
        if found != set(map(id, gradients_in)):
            raise Unplayable("an op reads a gradient from before the call")
        self._gradients_in = gradients_in
        self._cleared = [each.leaf for each in notes.gradients.values()]
        self._leaves = [leaf for leaf in self._cleared if leaf._grad is not None]
        results = [*outputs, *[leaf._grad._array for leaf in self._leaves]]  # type: ignore[union-attr]
        if not all(script.owns(each) for each in results if each.size):
            raise Unplayable("it sets a gradient to an array from elsewhere")
        script.freeze_constants(lambda array: id(owner_of(array, is_real=True)) in of_tensors)
        self._player, self._count = Player(script, list(map(script.view, results))), len(outputs)
        self._modes = notes.changed_modes()
        self._kinds = notes.changed_kinds()
        self._storages = list({id(x): x for x in map(storage.storage_of, written)}.values())
        self._lock = threading.Lock()

    def writes(self, array: Array) -> bool:
        return id(owner_of(array, is_real=True)) in self._written

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        gradients = [copying.packed(leaf._grad._array) for leaf in self._gradients_in]  # type: ignore[union-attr]
        with self._lock:
            results = self._player([*arguments, *gradients])
        for leaf in self._cleared:
            leaf._grad = None
        for leaf, array in zip(self._leaves, results[self._count :], strict=True):
            leaf._grad = Tensor(array)
        for x, kind in self._kinds:
            x._own_node().kind = kind
        for module, mode in self._modes:
            module.training = mode
        storage.after_write(self._storages)
        return results[: self._count]
