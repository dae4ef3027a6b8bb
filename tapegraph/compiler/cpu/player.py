"""`Player`: does a script's work again, for other arguments.

It first drops the steps whose results nothing reads, and the copies of arrays that did not change. Kernels
then get buffers that are reused once their last reader is done, and each row of kernels is one native call.
"""

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tapegraph.backend.common import address
from tapegraph.backend.devices import Array
from tapegraph.backend.regions import Layout, restrided
from tapegraph.compiler.cpu import jit
from tapegraph.compiler.cpu.jit import Launch
from tapegraph.compiler.cpu.script import Script, Slot, Step, View

_LINE = 64  # bytes


class Unplayable(Exception):
    """Raised for a script that cannot be replayed. The message says why."""


def aligned(count: int) -> Array:
    """Return that many bytes, which start on a cache line."""
    memory = np.empty(count + _LINE, np.uint8)
    return memory[-address(memory) % _LINE :][:count]


def _bytes(slot: Slot) -> int:
    return math.prod(slot.layout.shape) * slot.dtype.itemsize


def _empty(slot: Slot) -> Array:
    """Return a new array for a kernel's output, which owns its memory."""
    return np.ndarray(slot.layout.shape, slot.dtype, strides=slot.layout.strides)


def _slots_in(views: Iterable[View]) -> list[Slot]:
    return [each.of for each in views if type(each.of) is Slot]


def _last_uses(steps: list[Step], results: Sequence[View]) -> dict[Slot, int]:
    """Return the last step that needs each slot. What a call keeps lasts as long as its readers."""
    numbers, last = {step: n for n, step in enumerate(steps)}, dict[Slot, int]()
    for n, step in enumerate(steps):
        until = max([n, *[numbers.get(each, n) for each in step.readers]])
        for slot in (*_slots_in(step.inputs), *filter(None, step.outputs)):
            last[slot] = max(until, last.get(slot, n))
    return last | dict.fromkeys(_slots_in(results), len(steps))


def _simplified(script: Script, results: list[View]) -> tuple[list[Step], list[View]]:
    steps, writes = script.steps, collections.defaultdict[object, list[int]](list)
    for n, step in enumerate(steps):
        for view in step.writes:
            writes[view.memory].append(n)

    def is_written(memory: object, after: int, until: int) -> bool:
        numbers = writes.get(memory, ())
        return bisect.bisect_right(numbers, after) < bisect.bisect_right(numbers, until)

    last, numbers, kept = (
        _last_uses(steps, results),
        {step: n for n, step in enumerate(steps)},
        _slots_in(results),
    )
    for n, step in enumerate(steps):
        for slot in filter(None, step.outputs):
            if slot.same_as and (
                slot in writes or slot in kept or is_written(slot.same_as.memory, n, last[slot])
            ):
                slot.same_as = None
        # The tape would have moved what the closure keeps to a copy, and a replay has no tape.
        until = max([numbers[each] for each in step.readers], default=n)
        memories = [*[x.memory for x in step.inputs], *step.outputs] if step.readers else []
        if any(is_written(each, n, until) for each in memories):
            raise Unplayable("it overwrites an array that the backward of an op that is not fused needs")
    results = [each.resolved() for each in results]
    needed, found = set(_slots_in(results)), []
    for step in reversed(steps):
        if not step.is_pure or not needed.isdisjoint(step.outputs):
            step.inputs = [each.resolved() for each in step.inputs]
            needed.update(_slots_in(step.inputs))
            found.append(step)
    return found[::-1], results


class Player:
    """Replays a script, and returns its `results` in new memory.

    It has one set of buffers, so one thread at a time may call it.
    """

    def __init__(self, script: Script, results: list[View]) -> None:
        steps, results = _simplified(script, results)
        last = _last_uses(steps, results)
        self._arguments, self._fixed = script.arguments, script.fixed
        self._fresh = list(dict.fromkeys(_slots_in(results)))
        self._only = steps[0] if len(steps) == 1 else None
        self._buffers: dict[Slot, Array] = {}
        self._assign_buffers(steps, last)
        launched = {x for step in steps if type(step.work) is Launch for x in step.outputs}
        self._fresh = [x for x in self._fresh if x in launched]
        self._arrays: dict[Slot, Array] = {}  # of the slots that have no buffer, during a call
        self._results = list(map(self._getter, results))
        ending = collections.defaultdict[int, list[Slot]](list)
        for slot, n in last.items():
            if slot not in self._buffers:
                ending[n].append(slot)
        self._parts: list[tuple[Callable[[], None], list[Slot]]] = []
        for is_launch, group in itertools.groupby(
            enumerate(steps), lambda each: type(each[1].work) is Launch
        ):
            for part in [list(group)] if is_launch else [[each] for each in group]:
                work = self._launches([x for _, x in part]) if is_launch else self._call(part[0][1])
                self._parts.append((work, [slot for n, _ in part for slot in ending[n]]))

    def _assign_buffers(self, steps: list[Step], last: dict[Slot, int]) -> None:
        free, ending = (
            collections.defaultdict[int, list[Array]](list),
            collections.defaultdict[int, list[Array]](list),
        )
        for n, step in enumerate(steps):
            for slot in filter(None, step.outputs) if type(step.work) is Launch else ():
                if last[slot] < len(steps):
                    # The buffer that was freed last is the likeliest to be in a cache.
                    self._buffers[slot] = (free[_bytes(slot)] or [aligned(_bytes(slot))]).pop()
                    ending[last[slot]].append(self._buffers[slot])
            for buffer in ending.pop(n, ()):
                free[len(buffer)].append(buffer)

    def _getter(self, view: View) -> Callable[[], Array]:
        slot, offset, layout, dtype = view
        if type(slot) is not Slot or slot in self._buffers:
            base = self._buffers[slot] if type(slot) is Slot else slot
            is_whole = base is slot and (offset, layout, dtype) == (0, Layout.of(base), base.dtype)
            array = base if is_whole else restrided(base, offset, layout, dtype)
            return lambda: array
        if (offset, layout, dtype) == (0, slot.layout, slot.dtype):
            return lambda: self._arrays[slot]
        return lambda: restrided(self._arrays[slot], offset, layout, dtype)

    def _call(self, step: Step) -> Callable[[], None]:
        function: Any = step.work
        getters, outputs, arrays = list(map(self._getter, step.inputs)), step.outputs, self._arrays

        def call() -> None:
            for slot, y in zip(outputs, function(*[get() for get in getters]), strict=True):
                if slot is not None:
                    is_alike = (y.shape, y.strides, y.dtype) == (
                        slot.layout.shape,
                        slot.layout.strides,
                        slot.dtype,
                    )
                    arrays[slot] = y if is_alike else _laid_out(y, slot)

        return call

    def _launches(self, steps: list[Step]) -> Callable[[], None]:
        words, moving = list[int](), collections.defaultdict[Slot, list[int]](list)
        for step in steps:
            assert type(step.work) is Launch
            words += step.work.header
            for memory, offset in [x[:2] for x in step.inputs] + [(x, 0) for x in step.outputs]:
                if type(memory) is Slot and memory not in self._buffers:
                    moving[memory].append(len(words))
                    words.append(offset)
                else:
                    words.append(address(self._buffers[memory] if type(memory) is Slot else memory) + offset)
            words += step.work.numbers
        table, pool = np.array(words, np.int64), jit.pool()
        places = np.array([*itertools.chain(*moving.values())], np.intp)
        offsets, which = table[places], np.repeat(np.arange(len(moving)), [*map(len, moving.values())])
        start, threads = address(table), max([x.work.threads for x in steps])  # type: ignore[union-attr]

        def launch() -> None:
            if moving:
                table[places] = np.array([address(self._arrays[x]) for x in moving])[which] + offsets
            pool.run(start, start + table.nbytes, threads)

        return launch

    def as_one_launch(self) -> tuple[Launch, list[int]] | None:
        """Return its only step, with the places of that one's arrays among the arguments and the results."""
        if self._only is None or type(launch := self._only.work) is not Launch:
            return None
        slots = [*self._arguments, *self._fresh]
        return launch, [
            slots.index(x) for x in [*[each.of for each in self._only.inputs], *self._only.outputs]
        ]

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        """Return the results. The arguments must be laid out as those of the script's run were."""
        arrays = self._arrays
        try:
            arrays.update(zip(self._arguments, arguments, strict=True))  # type: ignore[arg-type]
            arrays.update({slot: _empty(slot) for slot in self._fresh})
            for work, ending in self._parts:
                work()
                for slot in ending:
                    del arrays[slot]
            return [get() for get in self._results]
        finally:
            arrays.clear()


def _laid_out(y: Array, slot: Slot) -> Array:
    """Return a call's result with the strides that it had in the script's run."""
    if (y.shape, y.dtype) != (slot.layout.shape, slot.dtype):
        raise RuntimeError(
            f"compile: an op gave {y.dtype} of shape {y.shape}, and in an earlier call {slot.dtype} of shape "
            f"{slot.layout.shape}. A compiled step's shapes must not depend on its values"
        )
    return y if Layout.of(y) == slot.layout else slot.layout.copy_of(y)
