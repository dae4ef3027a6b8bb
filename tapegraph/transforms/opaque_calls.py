"""Adds the forwards and closures of ops that are not fused to a CPU's script, for a replay to call.

A replayed forward returns new closures. The replay of a backward call takes the one at the same place among
them.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from tapegraph.backend.devices import Array
from tapegraph.compiler.cpu.script import Script, Step
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Tensor
from tapegraph.utils.trees import leaves_of, map_leaves


class _Hole:
    """Stands for the tensor of that number among a call's arguments."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Forward:
    """One noted forward. It holds its last replay's `closures` until its `step`'s readers have all run."""

    def __init__(self) -> None:
        self.step: Any = None
        self.closures: list[Any] = []
        self.count = self.left = 0  # the readers: all of them, and those that have yet to run


class OpaqueCalls:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._closures: dict[int, tuple[_Forward, int, Any]] = {}  # by id: whose it is, its place, and itself

    def run(self, function: Callable[..., Any], is_forward: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return `function(*args, **kwargs)`, whose tensors have real arrays."""
        script, given = self._script, list({id(x): x for x in _tensors_in([args, kwargs])}.values())
        if is_forward:
            forward, place = _Forward(), None
        elif id(function) in self._closures:
            forward, place, _ = self._closures[id(function)]
        else:
            script.refuse("it differentiates the backward of an op that is not fused")
            return function(*args, **kwargs)
        inputs = [x._array for x in given]
        again = _again(function if is_forward else None, forward, place, given, (args, kwargs))
        script.outline.append(
            [repr(x) for x in leaves_of([args, kwargs]) if isinstance(x, int | float | str)]
        )
        with script.calling(again, inputs, is_pure=False) as step:
            returned = function(*args, **kwargs)
        results = leaves_of(returned[0] if is_forward else returned)
        if not all(isinstance(y, Tensor) for y in results):
            script.refuse("an op that is not fused gives a gradient in parts")
            return returned
        script.returned(step, inputs, [y._array for y in results])
        if is_forward:
            self._note_closures(forward, step, leaves_of(returned[1]))
        else:
            forward.step.readers.append(step)
            forward.count += 1
        return returned

    def _note_closures(self, forward: _Forward, step: Step, closures: list[Any]) -> None:
        forward.step, known = step, self._closures
        for place, closure in enumerate(closures):
            key, kept = id(closure), closure
            with contextlib.suppress(TypeError):  # if it can be, it is freed as in any other run
                kept = weakref.ref(closure, functools.partial(known.pop, key))
            known[key] = forward, place, kept


def _tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in leaves_of(tree) if isinstance(x, Tensor)]


def _again(
    function: Callable[..., Any] | None, forward: _Forward, place: Any, given: list[Tensor], arguments: Any
) -> Callable[..., Sequence[Array]]:
    """Return the same call, as a function of the tensors' arrays that keeps none of those."""
    numbers, precision = {id(x): n for n, x in enumerate(given)}, local.state.precision
    form = map_leaves(lambda x: _Hole(numbers[id(x)]) if isinstance(x, Tensor) else x, arguments)
    likes = [x._alias(x._synced) for x in given]
    for like in likes:
        like._array = None

    def again(*arrays: Array) -> Sequence[Array]:
        state, tensors = local.state, [like._alias(like._synced) for like in likes]
        for x, array in zip(tensors, arrays, strict=True):
            x._array = array
        args, kwargs = map_leaves(lambda x: tensors[x.number] if type(x) is _Hole else x, form)
        outside = state.precision
        try:
            state.precision = precision
            returned = (function or forward.closures[place])(*args, **kwargs)
        finally:
            state.precision = outside
        if function is not None:
            returned, forward.closures, forward.left = returned[0], leaves_of(returned[1]), forward.count
        else:
            forward.left -= 1
        if not forward.left:
            forward.closures = []
        return [returned._array] if type(returned) is Tensor else [y._array for y in leaves_of(returned)]

    return again
