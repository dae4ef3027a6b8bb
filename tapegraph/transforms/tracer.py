"""`Tracer`: makes ops and their closures run on lazy arrays, or on real ones where they must.

A *fusible* op gets lazy arrays, and so only adds values to the trace. Any other is *opaque*: it calls a
library or a hand-written kernel. Its operands are stored first, it runs as in a plain call, and its results
become lazy arrays again. A user's own op gets its tensors as they are, since `x.data` gives it real memory.
"""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import devices, recording
from tapegraph.backend.common import address
from tapegraph.backend.devices import CPU, Array, owner_of
from tapegraph.backend.regions import Layout
from tapegraph.compiler import lazy
from tapegraph.compiler.lazy import LazyArray
from tapegraph.compiler.trace import Launched, Trace
from tapegraph.compiler.values import Origin
from tapegraph.engine import guards, op, state
from tapegraph.engine.node import new_key
from tapegraph.engine.record import Definition, Record
from tapegraph.engine.state import Listener, local
from tapegraph.engine.tensor import Tensor
from tapegraph.transforms.opaque_calls import OpaqueCalls
from tapegraph.transforms.recorded_calls import IdleGraph
from tapegraph.utils import source
from tapegraph.utils.trees import leaves_of, map_leaves

MAX_OPS = 100_000  # in one call, without those of backward passes and of tangents
# Where the thread is: outside any op, inside a fusible one, or inside an opaque one.
OUTSIDE, FUSIBLE, OPAQUE = range(3)

# The ops of these modules are fusible, except those listed with each.
_FUSIBLE = {
    **dict.fromkeys(
        ("engine.backward", "engine.graph", "transforms.recorded_calls", "ops.custom.fusion"), ()
    ),
    **{f"ops.arrays.{name}": () for name in ("arranging", "joining", "parts")},
    **{
        f"ops.elementwise.{name}": ()
        for name in ("arithmetic", "blending", "compare", "complex_numbers", "maths")
    },
    "ops.arrays.layout": ("to",),
    "ops.elementwise.activations": ("softmax", "log_softmax"),
    "ops.matrices.linalg": ("linear",),
    "ops.networks.losses": ("binary_cross_entropy",),
    "ops.signals.fourier": ("rfft", "irfft"),
    "ops.stats.reductions": ("prod", "argmax", "argmin", "cumsum"),
}
_NO_CONTEXT = contextlib.nullcontext()


class Report(NamedTuple):
    """What became of a step's ops. It holds no arrays."""

    launched: list[Launched]
    opaque: list[Origin]
    records: dict[int, Record]  # a copy of each recorded op, by the key of its origin in either pass
    problem: str | None = None  # why a CPU cannot replay it


class Tracer(Listener, state.Tracer):
    def __init__(self, trace: Trace) -> None:
        self.trace, self.place = trace, OUTSIDE
        self._records: dict[int, Record] = {}
        self._leaves: dict[int, Tensor] = {}  # whose `.grad` may be lazy, by id
        self._aliased: list[Array] = []
        self._raw: set[int] = set()  # the keys of the tensors that a plain call would have as raw arrays
        self._count, self._start = 0, new_key()
        self.gradients_in: list[Tensor] = []  # the leaves whose older `.grad` is an argument of the script
        self._calls = OpaqueCalls(trace.script)
        self.noted_scalars = 0  # the runtime scalars that were taken inside the script's calls

    # Ops

    def op_for(self, definition: Definition, tensors: Sequence[Tensor], is_operator: bool) -> Any:
        if hasattr(definition.forward, "_is_traced"):
            return None
        if (tensors[0]._device if tensors else devices.get_default_device()) != self.trace.device:
            return None
        if self.place == OPAQUE and not lazy.among([x._array for x in tensors]):
            return None
        if self.place != OUTSIDE:
            return functools.partial(self._call, definition, tensors, None)
        frame = source.users_frame(sys._getframe())
        if local.state.graphs or not local.state.in_backward:  # otherwise it is part of the last closure
            self._begin(Origin(definition.name, frame.f_code.co_filename, frame.f_lineno, False, new_key()))
        is_raw = all(map(self.is_raw, tensors)) and _is_array_call(frame, is_operator)
        return functools.partial(self._call, definition, tensors, is_raw)

    def _begin(self, origin: Origin) -> None:
        is_tangent = any(type(x) is IdleGraph and x.is_for_tangents for x in local.state.graphs)
        self._count += not (local.state.in_backward or is_tangent)
        if self._count > MAX_OPS:
            raise RuntimeError(
                f"compile: expected at most {MAX_OPS:,} ops in a call. Compile a function for some of the "
                "loop's steps, and call that in a loop. For a gradient, compile its tg.vjp too, and call "
                "that for each part, last to first"
            )
        self.trace.flush_if_long()
        self.trace.builder.origin = origin

    def _call(
        self,
        definition: Definition,
        tensors: Sequence[Tensor],
        is_raw: bool | None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        origin, graphs = self.trace.builder.origin, local.state.graphs
        # A user's op bypasses the cache, which would keep its closures alive.
        traced = _traced if definition.is_built_in else _traced.__wrapped__
        result = traced(definition)(*args, **kwargs)
        results = [y for y in leaves_of(result) if isinstance(y, Tensor)]
        if self._place_of(definition) == OPAQUE and self._keeps_results(definition):
            with self.trace.script.fetching():
                self._take_over(results, tensors)
        if is_raw is not None:
            (self._raw.update if is_raw else self._raw.difference_update)([y._key for y in results])
        if is_raw is not None and origin is not None:
            tapes = [
                graph.tape for graph in graphs if graph.tape and graph.tape[-1]._outputs[0].key > origin.key
            ]
            if tapes:
                record = _without_closure(tapes[-1][-1])
                self._records[origin.key] = self._records[record._outputs[0].key] = record
        return result

    def _place_of(self, definition: Definition) -> int:
        is_fusible = self.place != OPAQUE and local.state.watch is None and _is_fusible(definition)
        return FUSIBLE if is_fusible else OPAQUE

    def _keeps_results(self, definition: Definition) -> bool:
        """Return whether nothing but the trace can reach the results of an opaque op."""
        return self.place != OPAQUE and local.state.watch is None and not definition.calls_user_code

    def run(self, definition: Definition, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call an op's forward or one of its closures, with the kind of arrays that it needs."""
        if definition.calls_user_code:
            self.cannot_replay(f"{definition.name} runs code of your own")
        if not definition.is_built_in:
            self.trace.note_opaque()
            return function(*args, **kwargs)
        place, outside = self._place_of(definition), self.place
        given = {id(x): x for x in leaves_of([args, kwargs]) if isinstance(x, Tensor)}
        if place == OPAQUE:
            lazy.store([x._array for x in given.values()])
            if outside != OPAQUE:
                self.trace.note_opaque()
            convert = lazy.concrete if self._keeps_results(definition) else self._exposed
        else:
            convert = self._viewing
        with self.trace.script.fetching():
            aliases = {
                key: _with_array(x, array)
                for key, x in given.items()
                if (array := convert(x._array)) is not x._array
            }
        if aliases:
            args, kwargs = map_leaves(lambda x: aliases.get(id(x), x), (args, kwargs))
        try:
            self.place = place
            is_ours = place == OPAQUE and not definition.calls_user_code
            with self.trace.reads.own_work() if is_ours else _NO_CONTEXT:
                if is_ours and outside != OPAQUE and self.trace.device == CPU:
                    with self._counting_scalars():
                        returned = self._calls.run(function, function is definition.forward, args, kwargs)
                else:
                    returned = function(*args, **kwargs)
        finally:
            self.place = outside
        originals = {id(alias): given[key] for key, alias in aliases.items()}
        for y in leaves_of(returned) if aliases else ():
            if isinstance(y, Tensor) and id(y._base) in originals:
                y._base = originals[id(y._base)]
        return returned

    @contextlib.contextmanager
    def _counting_scalars(self) -> Iterator[None]:
        step: Any = recording.local.step
        before = step.scalar_count
        yield
        self.noted_scalars += step.scalar_count - before

    def repeat(self, function: Callable[..., object], arrays: Sequence[Array]) -> None:
        if self.trace.device != CPU:
            function(*arrays)
            return
        with self._counting_scalars():
            self.trace.script.repeat(function, arrays)

    def cannot_replay(self, problem: str) -> None:
        self.trace.script.refuse(problem)

    def _viewing(self, array: Array) -> Array:
        is_ours = type(array) is not LazyArray and devices.device_of(array) == self.trace.device
        return lazy.viewing(self.trace, array) if is_ours else array

    def _take_over(self, results: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
        """Make the results of an opaque op lazy. One that views an operand becomes a view of that again."""
        sources = {id(owner_of(lazy.concrete(x._array))): x._array for x in operands}
        owners = [id(owner_of(y._array)) for y in results]
        for y, owner in zip(results, owners, strict=True):
            array, x = y._array, sources.get(owner)
            if (
                type(array) is LazyArray
                or y._device != self.trace.device
                or (owners.count(owner) > 1 and x is None)
            ):
                continue
            if x is None:
                y._array = lazy.owning(self.trace, array)
            elif type(x) is LazyArray:
                y._array = x.restrided(address(array) - address(x.concrete()), Layout.of(array), array.dtype)
            y._snapshot = None
            if y._node is not None:
                y._node.memory = id(owner_of(y._array))

    def closure_for(self, record: Record, backward: Any) -> Any:
        definition = record._definition
        if self.place == OPAQUE or record._outputs[0].device != self.trace.device:
            return backward
        self._begin(Origin(record.op, record.filename, record.lineno, True, record._outputs[0].key))

        def traced(closure: Callable[..., Any], *incoming: Tensor | None) -> Any:
            gradients = self.run(definition, closure, incoming, {})
            if self._place_of(definition) == OPAQUE and self._keeps_results(definition):
                # A closure may give a tensor that it keeps, and that must stay real.
                gradients = map_leaves(
                    lambda x: _with_array(x, x._array) if isinstance(x, Tensor) else x, gradients
                )
                with self.trace.script.fetching():
                    self._take_over(
                        [x for x in leaves_of(gradients) if isinstance(x, Tensor)], leaves_of(incoming)
                    )
            return gradients

        return map_leaves(lambda closure: functools.partial(traced, closure), backward)

    # Arrays

    def library(self, device: str) -> Any:
        return lazy.Namespace(self.trace) if self._is_lazy_on(device) else devices.xp_on(device)

    def from_host(self, array: Array, device: str) -> Array:
        if not (self._is_lazy_on(device) and isinstance(array, np.ndarray)):
            return devices.to_device(array, device)
        return lazy.wrapped(self.trace, self.trace.from_host(array), array.shape, tuple(range(array.ndim)))

    def operand(self, array: Array, needs_copy: bool) -> Array:
        if not self._is_lazy_on(devices.device_of(array)):
            return array.copy() if needs_copy else array
        self.trace.reads.expose(array)
        if isinstance(array, np.ndarray):
            self.trace.script.note_constant(array)
        x = self._viewing(array)
        if needs_copy:
            x = x.copy("K")
            x.memory.may_lend = True
        return x

    def known_values(self, x: Tensor) -> Array:
        if type(x._array) is not LazyArray or x._array.memory.real is not None:
            return None
        values = self.trace.on_host(x._array.read())
        return None if values is None else np.broadcast_to(values, x.shape).copy()

    def data_of(self, array: Array) -> Array:
        if self.place == OUTSIDE:
            if self.trace.script.running is None and isinstance(array, np.ndarray | LazyArray):
                self.cannot_replay("it takes a tensor's raw array, as x.data does")
            return self._exposed(array)
        return array if self.place == FUSIBLE else lazy.pinned(array)

    def state_of(self, array: Array) -> Array:
        return self.data_of(array) if type(array) is LazyArray else self._exposed(array)

    def _exposed(self, array: Array) -> Array:
        """Return real memory, into which a user's code may write now or later."""
        array = lazy.pinned(array)
        if devices.device_of(array) == self.trace.device:
            self.trace.reads.before_write(array)
            self.trace.reads.expose(array)
        return array

    def note_raw(self, results: Sequence[Any], sources: Sequence[Any]) -> None:
        if all(self.is_raw(x) for x in leaves_of(sources) if isinstance(x, Tensor)):
            self._raw.update([y._key for y in leaves_of(results) if isinstance(y, Tensor)])

    def is_raw(self, x: Tensor) -> bool:
        return x._key in self._raw

    def _is_lazy_on(self, device: str) -> bool:
        return self.place != OPAQUE and device == self.trace.device and local.state.watch is None

    # Events

    def on_write(self, array: Array) -> None:
        if type(array) is not LazyArray:  # a lazy array's write does this itself
            self.trace.reads.before_write(array)
            if self.trace.device == CPU:
                self.trace.script.on_write(array)

    def on_array(self, array: Array) -> None:
        if type(owner := owner_of(array)) is LazyArray:  # which must go on standing for that memory
            self._aliased.append(owner)

    def on_gradient(self, leaf: Tensor, is_read: bool) -> None:
        is_older = is_read and leaf._grad is not None and leaf._grad._key < self._start
        if is_older and leaf._device == self.trace.device == CPU and self.trace.script.running is None:
            leaf._grad = Tensor(lazy.argument(self.trace, leaf._grad._array, None))  # type: ignore[union-attr]
            self.gradients_in.append(leaf)
            with self.trace.script.fetching():  # only this one: the other leaves' totals are not yet set
                make_real([leaf._grad])
        if is_read and leaf._grad is not None and type(leaf._grad._array) is LazyArray:
            self._leaves[id(leaf)] = leaf
            self.store_gradients()
        self._leaves[id(leaf)] = leaf

    def lazy_gradients(self) -> list[Tensor]:
        found = [leaf._grad for leaf in self._leaves.values() if leaf._grad is not None]
        return [x for x in found if type(x._array) is LazyArray]

    def store_gradients(self) -> None:
        """Give every `.grad` real memory, which optimizers and replays need."""
        with self.trace.script.fetching():
            make_real(self.lazy_gradients())
        self._leaves.clear()

    def report(self) -> Report:
        return Report(self.trace.launched, self.trace.opaque, self._records)

    def end(self) -> None:
        self.store_gradients()
        self._aliased.clear()
        self.trace.end()


def make_real(tensors: Sequence[Tensor]) -> None:
    lazy.store([x._array for x in tensors])
    for x in tensors:
        x._array, x._snapshot = lazy.pinned(x._array), None
    for x in tensors:
        if x._node is not None:
            x._node.memory = id(owner_of(x._array))


@functools.lru_cache(maxsize=1024)
def _traced(definition: Definition) -> Any:
    """Return the same op, with a forward that goes through the thread's tracer."""

    @functools.wraps(definition.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return local.state.tracer.run(definition, definition.forward, args, kwargs)  # type: ignore[union-attr]

    vars(forward)["_is_traced"] = True
    return op.from_definition(dataclasses.replace(definition, forward=forward))


def _is_fusible(definition: Definition) -> bool:
    exceptions = _FUSIBLE.get(definition.forward.__module__.removeprefix("tapegraph."))
    return exceptions is not None and definition.name not in exceptions


def _is_array_call(users: FrameType, is_operator: bool) -> bool:
    """Return whether the user's line came here by an operator, a method or one of NumPy's functions."""
    frame: Any = sys._getframe(2)
    calls = []
    while frame is not users:
        if not (module := frame.f_globals["__name__"]).startswith("tapegraph.utils."):  # wrappers
            calls.append((module, frame.f_code.co_name))
        frame = frame.f_back
    module, name = calls[-1]
    is_method = module.startswith("tapegraph.methods.") or name == "array_method"  # see pytorch/forms.py
    return is_method or (is_operator and len(calls) == 1)


def _with_array(x: Tensor, array: Array) -> Tensor:
    alias = guards.with_class_of(x, x._alias(x._synced))
    alias._array, alias._base = array, x._base
    return alias


def _without_closure(record: Record) -> Record:
    copy = Record()
    for name in set(Record.__slots__) - {"_measured"}:
        setattr(copy, name, None if name == "backward" else getattr(record, name))
    return copy
