"""`Script`: the array work of one traced run on a CPU, which can be done again without the step's Python.

A GPU's driver records all that is launched. A CPU has no such thing, so a script knows only what it is told:
kernels, and *calls* of functions on real arrays, such as an op that is not fused. Whatever else touches
real memory sets its `problem`, and the step is then traced in every call.

A *slot* is memory that each run makes anew: an argument, or a result of a step. Any other array is *fixed*,
and every replay reads it. That is right for memory that outlasts the runs, such as a parameter's, and for a
*constant*, which the step's Python gave. Any other was computed behind the script's back, and would go stale.
"""

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import copying
from tapegraph.backend.common import address
from tapegraph.backend.devices import Array, owner_of
from tapegraph.backend.dtypes import DType
from tapegraph.backend.regions import Layout
from tapegraph.compiler.cpu.jit import Launch


@dataclass(eq=False, slots=True)
class Slot:
    """Memory that each run makes anew, laid out as its first array. `same_as` replaces a needless copy."""

    start: int  # that array's address in the traced run
    layout: Layout
    dtype: DType
    same_as: "View | None" = None


class View(NamedTuple):
    """An array, `offset` bytes into a slot or a fixed array."""

    of: Slot | Array
    offset: int
    layout: Layout
    dtype: DType

    def resolved(self) -> "View":
        if type(self.of) is not Slot or (other := self.of.same_as) is None:
            return self
        return self._replace(of=other.of, offset=other.offset + self.offset).resolved()

    @property
    def memory(self) -> object:
        """A key that is equal for two views if they may overlap."""
        return self.of if type(self.of) is Slot else id(owner_of(self.of, is_real=True))


@dataclass(eq=False, slots=True)
class Step:
    """A kernel's launch, or a function from the inputs to a list with an array for each of `outputs`."""

    work: Launch | Callable[..., Sequence[Array]]
    inputs: list[View]
    outputs: list[Slot | None] = field(default_factory=list)  # None for one that views older memory
    writes: list[View] = field(default_factory=list)
    is_pure: bool = True  # so that it can be left out if nothing reads its outputs
    readers: list["Step"] = field(default_factory=list)  # later calls, which use what this one has kept


class Script:
    """The steps of one run. Two runs must agree on `outline` and `fixed` before either is replayed."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.arguments: list[Slot | None] = []
        self.problem: str | None = None
        self.outline: list[Any] = []
        self.fixed: list[Array] = []
        self._constants: dict[int, Any] = {}  # weak references to the owners of their memory, by id
        self.running: Step | None = None  # the call that is being made
        self._slots: dict[int, tuple[Slot, Any]] = {}  # by the id of the memory's owner
        self._may_fetch = False

    def refuse(self, problem: str) -> None:
        self.problem = self.problem or problem

    # Arrays

    def owns(self, array: Array) -> bool:
        return id(owner_of(array, is_real=True)) in self._slots

    def new(self, array: Array) -> Slot | None:
        """Return a slot for an array's memory, unless it has one."""
        if (key := id(owner := owner_of(array, is_real=True))) in self._slots or not array.size:
            return None
        slots, slot = self._slots, Slot(address(array), Layout.of(array), array.dtype)
        slots[key] = slot, weakref.ref(owner, lambda _: slots.pop(key, None))
        return slot

    def note_constant(self, array: Array) -> None:
        owner = owner_of(array, is_real=True)
        self._constants[id(owner)] = weakref.ref(owner)

    def is_constant(self, array: Array) -> bool:
        owner = owner_of(array, is_real=True)
        return id(owner) in self._constants and self._constants[id(owner)]() is owner

    def view(self, array: Array, shift: int = 0) -> View:
        found = self._slots.get(id(owner_of(array, is_real=True))) if array.size else None
        if found is None:
            self.fixed.append(array)
            return View(array, shift, Layout.of(array), array.dtype)
        return View(found[0], address(array) - found[0].start + shift, Layout.of(array), array.dtype)

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """Let lazy arrays give their real memory, to a call that will be noted, or to a mere check."""
        before, self._may_fetch = self._may_fetch, self.running is None
        try:
            yield
        finally:
            self._may_fetch = before

    def on_fetch(self) -> None:
        if not self._may_fetch:
            self.refuse(
                "it reads an array outside any op, as a computed mask or a view at a computed index does"
            )

    def on_write(self, array: Array) -> None:
        if self.running is None:
            self.refuse("it writes into a tensor that is older than the call, outside any op or optimizer")
        else:
            self.running.writes.append(self.view(array))

    # Steps

    def launch(self, launch: Launch, inputs: list[View], outputs: Sequence[Array]) -> None:
        self.steps.append(Step(launch, inputs, list(map(self.new, outputs))))

    @contextlib.contextmanager
    def calling(
        self, again: Callable[..., Sequence[Array]], inputs: Sequence[Array], is_pure: bool
    ) -> Iterator[Step]:
        """Note a call, for which a replay calls `again`. The caller ends with `returned`."""
        step = Step(again, list(map(self.view, inputs)), is_pure=is_pure)
        if self.running is not None:
            self.refuse("an op that is not fused keeps a lazy array")
        before = self.running, self._may_fetch
        try:
            self.running, self._may_fetch = step, False
            yield step
        finally:
            self.running, self._may_fetch = before
        self.steps.append(step)

    def returned(self, step: Step, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        given = {id(owner_of(x, is_real=True)) for x in inputs}
        step.outputs = [None if id(owner_of(y, is_real=True)) in given else self.new(y) for y in results]

    def call(self, function: Callable[..., Any], arrays: Sequence[Array], is_write: bool = False) -> Any:
        """Return `function(*arrays)`: a new array, a list of them, or with `is_write` nothing."""

        def again(*given: Array) -> Sequence[Array]:
            found = function(*given)
            return [] if is_write else found if type(found) is list else [np.asarray(found)]

        with self.calling(again, arrays, not is_write) as step:
            step.writes += step.inputs[:is_write]
            self.returned(step, arrays, results := again(*arrays))
        return results

    def repeat(self, function: Callable[..., object], arrays: Sequence[Array]) -> None:
        """Call a function for its effect."""

        def again(*given: Array) -> list[Array]:
            function(*given)
            return []

        with self.calling(again, arrays, is_pure=False):
            again(*arrays)

    def copied(self, array: Array, copy: Callable[[Array], Array]) -> Array:
        """Return a copy that a replay needs only if something writes into the array while it is read."""
        if self.running is not None:  # only the trace can use it, and that is not part of the call
            self.refuse("an op that is not fused reads a lazy array")
        (made,) = self.call(copy, [array])
        step = self.steps[-1]
        if step.outputs[0] is not None and Layout.of(made) == Layout.of(array):
            step.outputs[0].same_as = step.inputs[0]
        return made

    def compare(self, other: "Script") -> None:
        """Refuse, unless an earlier run did the same, on the same memory or on equal constants."""
        pairs = list(zip(self.fixed, other.fixed, strict=False))
        anew = [(a, b) for a, b in pairs if a.size and (address(a), a.strides) != (address(b), b.strides)]
        if not all(self.is_constant(a) for a, _ in anew):
            self.refuse("it computes an array outside any op, as some tangents and second derivatives do")
        elif (
            self.outline != other.outline
            or [(x.shape, x.dtype) for x in self.fixed] != [(x.shape, x.dtype) for x in other.fixed]
            or not all(copying.has_same_bytes(a, b) for a, b in anew)
        ):
            self.refuse("its numbers or raw arrays differ from one call to the next")

    def freeze_constants(self, is_live: Callable[[Array], bool]) -> None:
        """Give the steps copies. What Python computed from a constant is frozen, so it must be too."""
        copies: dict[Any, Array] = {}

        def frozen(view: View) -> View:
            if type(x := view.of) is Slot or not self.is_constant(x) or is_live(x):
                return view
            if (key := (address(x), Layout.of(x))) not in copies:
                self.fixed.append(copies.setdefault(key, Layout.of(x).copy_of(x)))
            return view._replace(of=copies[key])

        for step in self.steps:
            step.inputs = list(map(frozen, step.inputs))
            for slot in filter(None, step.outputs):
                slot.same_as = slot.same_as and frozen(slot.same_as)


def checksums(arrays: Sequence[Array]) -> list[tuple[Array, int]]:
    """Return each distinct array with a checksum. Only that shows a write by NumPy itself."""
    distinct = {(address(x), x.strides, x.shape): x for x in arrays}
    return [
        (x, zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)) for x in distinct.values()
    ]
