"""`compile`: `capture`, with the step's array work fused into kernels that are written for it.

The step runs as usual, forward and backward, but on lazy arrays (tracer.py), whose deferred work is fused
(compiler/). It is warmed up, recorded and replayed as a captured step is. Every value is rounded as it was
written, so all three give the same bits.

A replay copies no argument in and no result out. Its kernels read those addresses from *slots*, which are
runtime scalars. A CPU has no CUDA graph, so there the run is noted in a script (compiler/cpu/script.py).
"""

import functools
import gc
import inspect
import itertools
import os
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import numpy as np

import tapegraph as tg
from tapegraph.backend import copying, devices, recording
from tapegraph.backend.common import address
from tapegraph.backend.devices import CPU, Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.compiler import lazy
from tapegraph.compiler.cpu.player import Unplayable
from tapegraph.compiler.cpu.script import Script, checksums
from tapegraph.compiler.lazy import LazyArray
from tapegraph.compiler.reads import Copies
from tapegraph.compiler.trace import Trace
from tapegraph.compiler.values import Slot, Value
from tapegraph.engine import storage
from tapegraph.engine.state import listening, setting
from tapegraph.engine.tensor import Tensor
from tapegraph.transforms.capture import (
    Recorded,
    StepCache,
    StepCall,
    copied,
    has_replay_layout,
    is_nested,
    never,
)
from tapegraph.transforms.host_replay import HostReplay
from tapegraph.transforms.replay import Replay
from tapegraph.transforms.step_notes import StepNotes
from tapegraph.transforms.tracer import Report, Tracer, make_real
from tapegraph.utils.contexts import without_collection
from tapegraph.utils.errors import named
from tapegraph.utils.trees import map_leaves

P = ParamSpec("P")
R = TypeVar("R")


def compile(f: Callable[P, R]) -> "Compiled[P, R]":
    """`capture`, with the elementwise work, slices, writes and sums of both passes fused. Also a decorator.

    `f` may be a training step, a model, or a transform such as `grad(loss)`. Its results may differ from a
    plain call's by rounding, but every call gives the same bits for the same inputs. On a CPU the kernels
    are threaded loops, or NumPy calls without llvmlite. After a call, the function that it returns shows its
    kernels: `summary()` gives a table, and `draw(path=None, *, depth=None, fold=True, interactive=False)`
    the tape's picture with a box around each.

    >>> import numpy as np, tapegraph as tg
    >>> slope = tg.compile(tg.grad(lambda x: np.sum((x[1:] - x[:-1]) ** 2)))
    >>> slope(np.array([0.0, 1.0, 3.0])).tolist()
    [-2.0, -2.0, 4.0]
    """
    if not callable(f):
        raise TypeError(f"compile: expected a function, got {type(f).__name__}")
    return Compiled(f)


class Compiled(Generic[P, R]):
    """What `compile` returns."""

    def __init__(self, f: Callable[P, R]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._reports = f, list[Report]()
        self._cache = StepCache(
            functools.partial(_warm_up, self._reports), functools.partial(_record, self._reports)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        if is_nested():
            return self._f(*args, **kwargs)
        return self._cache(StepCall(self._f, args, kwargs))  # type: ignore[no-any-return]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A decorated function is pickled by its name. A copy of anything else is compiled afresh."""
        if inspect.isfunction(self._f) and _is_found_by_name(self):
            return self._f.__qualname__
        return compile, (self._f,)

    @named
    def summary(self) -> str:
        """A text table of the kernels, with their launches, bytes and times, and the ops and lines in each.

        It is of the last call that had new shapes or settings.
        """
        return tg.viz.fused.summary(self._report())

    @named
    def draw(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        depth: int | None = None,
        fold: bool = True,
        interactive: bool = False,
    ) -> object:
        """Like `Graph.draw`, with a box around each kernel's ops. In HTML a click shows their source."""
        return tg.viz.render.draw(tg.viz.fused.picture(self._report(), fold, depth), path, interactive)

    def _report(self) -> Report:
        if not self._reports:
            raise RuntimeError("nothing has been compiled yet; call the function first, outside any Graph")
        return self._reports[0]


def _is_found_by_name(function: Any) -> bool:
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function


class _Output(NamedTuple):
    """An array that each call makes anew."""

    shape: Shape
    dtype: DType


class _Result:
    """Stands in a step's results for the output of that number."""

    def __init__(self, number: int, is_raw: bool) -> None:
        self.number, self.is_raw = number, is_raw


class _Run:
    """One traced run of a step. `addresses` has those of the arguments and then the outputs, for a replay."""

    def __init__(self, device: str, copies: Copies) -> None:
        self._device, self.copies = device, copies
        self.addresses: list[int] = []
        self.outputs: list[_Output] = []
        self._results: Any = None
        self._written: dict[int, int] = {}  # for each argument that was written, the output with its values

    def trace(self, call: StepCall, arguments: list[Array]) -> tuple[list[Array], Report]:
        """Run the step, and return its outputs."""
        tracer = Tracer(trace := Trace(self._device, self.copies))
        try:
            with without_collection(), listening(tracer), setting("tracer", tracer):
                arrays = self._store(self._call(call, arguments, tracer), tracer)
        finally:
            tracer.end()
        with trace.script.fetching():
            if _make_survivors_real(trace):
                trace.script.refuse("it keeps a tensor after the call")
        self.copies, self.script, self.gradients_in = trace.reads.copies, trace.script, tracer.gradients_in
        if self.copies > Copies.NOTHING:
            self.script.refuse("it changes a raw array that it has given to an op")
        if tracer.noted_scalars != recording.local.step.scalar_count:  # type: ignore[union-attr]
            self.script.refuse("it steps through a GradScaler, or draws random numbers outside any op")
        return arrays, tracer.report()

    def _call(self, call: StepCall, arguments: list[Array], tracer: Tracer) -> list[Array]:
        """Call the step, and return the arrays that are to be its outputs."""
        trace = tracer.trace
        inputs = [
            Tensor(x if devices.device_of(x) != trace.device else lazy.argument(trace, x, slot))
            for x, slot in zip(arguments, self._slots(0, len(arguments)), strict=True)
        ]
        for place in call.from_arrays:
            tracer.note_raw([inputs[place]], [])
        arrays: list[Array] = []

        def as_output(y: Any) -> Any:
            array = y._array if isinstance(y, Tensor) else y
            if not devices.is_array(array) or devices.device_of(array) != trace.device:
                return copied(y)
            arrays.append(array)
            return _Result(len(arrays) - 1, array is y or tracer.is_raw(y))

        self._results = map_leaves(as_output, call(inputs))
        for place, x in enumerate(inputs):
            if type(x._array) is LazyArray and (
                storage.version_of(x._array) or _is_changed(x._array, arguments[place])
            ):
                self._written[place] = as_output(x).number
        self._first_output = len(arguments)
        return arrays

    def _store(self, arrays: list[Array], tracer: Tracer) -> list[Array]:
        trace, self.outputs = tracer.trace, [_Output(x.shape, x.dtype) for x in arrays]
        values: list[Value] = []
        for slot in self._slots(self._first_output, len(arrays)):
            x = lazy.adopted(trace, arrays.pop(0))
            values.append(trace.builder.copy(x.read(), x.shape, tuple(range(x.ndim))))
            values[-1].slot = slot
        x = None  # so that it does not count as held
        trace.flush(
            [each for each in values if each.size]
            + lazy.storable([x._array for x in tracer.lazy_gradients()])
        )
        xp = devices.xp_on(trace.device)
        return [each.array if each.size else xp.empty(each.shape, each.dtype) for each in values]

    def _slots(self, first: int, count: int) -> Sequence[Any]:
        if self._device == CPU or not count:  # a CPU's script follows the arrays themselves
            return [None] * count
        _, words = recording.runtime_scalars(lambda: self.addresses[first : first + count], count, np.uint64)
        return [Slot(None if words is None else words[i : i + 1]) for i in range(count)]

    def results(self, call: StepCall, arrays: list[Array]) -> Any:
        """Write back the arguments that the step has changed, and return its results."""
        for place, number in self._written.items():
            call.inputs[place].assign(arrays[number])

        def result(y: Any) -> Any:
            if type(y) is not _Result:
                return copied(y)
            if not y.is_raw:
                return Tensor(arrays[y.number])
            return devices.to_host(arrays[y.number]) if call.has_only_host_arrays else arrays[y.number]

        return map_leaves(result, self._results)


def _is_changed(x: LazyArray, argument: Array) -> bool:
    """Return whether a host argument has been written through `x.data`."""
    return isinstance(real := x.memory.real, np.ndarray) and not copying.has_same_bytes(real, argument)


def _make_survivors_real(trace: Trace) -> bool:
    """Give real memory to the tensors that outlive a trace, such as a module's. Return whether any do."""
    if trace.memories:
        gc.collect()
    if memories := trace.memories:
        found = [
            x
            for x in gc.get_objects()
            if issubclass(type(x), Tensor) and type(getattr(x, "_array", None)) is LazyArray
        ]
        make_real(survivors := [x for x in found if x._array.memory in memories])
        return bool(survivors)
    return False


def _arguments(call: StepCall, is_unsafe: Callable[[Array], bool]) -> list[Array]:
    """Return the arguments' arrays, laid out as the kernels expect."""
    return [
        x._array
        if has_replay_layout(x) and x.is_contiguous() and not is_unsafe(x._array)
        else copying.copy(x._array)
        for x in call.inputs
    ]


def _warm_up(reports: list[Report], call: StepCall) -> tuple[StepNotes, Any]:
    earlier = reports[0].problem if reports else None  # some problems show only in a second run
    notes, run, arrays = _run_traced(reports, call)
    reports[:] = [reports[0]._replace(problem=reports[0].problem or earlier)]
    return notes, run.results(call, arrays)


def _run_traced(reports: list[Report], call: StepCall) -> tuple[StepNotes, _Run, list[Array]]:
    notes, run = StepNotes(call.device, call.device == CPU), _Run(call.device, Copies.NOTHING)
    with notes.collecting():
        arrays, report = run.trace(call, _arguments(call, lambda _: False))
    problem = run.script.problem if call.device == CPU else None
    reports[:], notes.copies = [report._replace(problem=problem)], run.copies
    notes.script = run.script if call.device == CPU and problem is None else None
    return notes, run, arrays


def _record_on_host(reports: list[Report], call: StepCall, warm_up: StepNotes) -> Recorded:
    """Record a step for a CPU. Unlike on a GPU that does the call's work, so the first replay does none."""
    before = checksums(warm_up.script.fixed)  # type: ignore[union-attr]
    notes, run, arrays = _run_traced(reports, call)
    first, script = [arrays], run.script
    try:
        script.compare(warm_up.script)  # type: ignore[arg-type]
        if script.problem:
            raise Unplayable(script.problem)
        again = HostReplay(script, notes, run.gradients_in, arrays)
        if any(checksums([x])[0][1] != total for x, total in before if not again.writes(x)):
            raise Unplayable("it changes a raw array that it has given to an op")
    except Unplayable as reason:
        reports[:] = [reports[0]._replace(problem=str(reason))]
        return Recorded(never, lambda call: run.results(call, first.pop()))
    notes.settle(must_live=lambda _: True)
    notes.script = run.script = Script()
    mine = threading.get_ident()

    def replay(call: StepCall) -> Any:
        is_first = first and threading.get_ident() == mine
        return run.results(call, first.pop() if is_first else again(_arguments(call, again.writes)))

    return Recorded(notes.guards_hold, replay)


def _record(reports: list[Report], call: StepCall, warm_up: StepNotes) -> Recorded:
    if call.device == CPU:
        return _record_on_host(reports, call, warm_up)
    run, arguments = _Run(call.device, warm_up.copies), _arguments(call, lambda _: False)

    def step(_: list[Tensor]) -> None:
        run.trace(call, arguments)

    graph, xp = Replay(step, [], warm_up), devices.xp_on(call.device)
    if run.copies > warm_up.copies:
        del graph
        warm_up.copies = run.copies
        return _record(reports, call, warm_up)
    is_unsafe = (lambda _: True) if run.copies == Copies.ALL else graph.writes

    def replay(call: StepCall) -> Any:
        given = _arguments(call, is_unsafe) if call.inputs else []
        arrays = list(itertools.starmap(xp.ndarray, run.outputs))
        run.addresses = list(map(address, given + arrays))
        graph([])
        return run.results(call, arrays)

    return Recorded(graph.is_valid, replay)
