"""What each thread is recording on, and the hooks by which features follow what it does."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tapegraph.backend.devices import Array, xp_on
from tapegraph.utils.contexts import Body, Context, restoring
from tapegraph.utils.labels import Visit

if TYPE_CHECKING:
    from tapegraph.engine.graph import Graph
    from tapegraph.engine.record import Definition, Record
    from tapegraph.engine.tensor import Tensor


class Listener:
    """The events that a feature can hear, inside `listening`. Each comes just before the thing happens."""

    def on_use(self, x: Tensor) -> None:
        """A tensor is read or changed."""

    def on_detach(self, x: Tensor) -> None:
        """A tensor is taken as a constant, on purpose. By default that counts as a use."""
        self.on_use(x)

    def on_array(self, array: Array) -> None:
        """A raw array is turned into a tensor."""

    def on_write(self, array: Array) -> None:
        """Memory is overwritten."""

    def on_replace(self, x: Tensor) -> None:
        """A tensor is given other memory."""

    def on_host_read(self, x: Tensor) -> None:
        """The host reads a tensor's values."""

    def on_gradient(self, leaf: Tensor, is_read: bool) -> None:
        """A `.grad` is read or set."""

    def on_mode(self, module: Any, training: bool) -> None:
        """A module's mode is read or set."""

    def on_attribute(self, module: Any, name: str, value: Any) -> None:
        """A module's attribute is set."""

    def on_silent_hook(self) -> None:
        """A user's hook has returned None, so it was there for some effect of its own."""


class Tracer:
    """The hook by which `compile` runs ops on lazy arrays. transforms/tracer.py implements it."""

    def op_for(self, definition: Definition, tensors: Sequence[Tensor], is_operator: bool) -> Any:
        """Return what to call in place of an op, or None."""
        raise NotImplementedError

    def closure_for(self, record: Record, backward: Any) -> Any:
        """Return what to call in place of a record's closure, or its tuple of them."""
        raise NotImplementedError

    def library(self, device: str) -> Any:
        """Return the module, such as NumPy, that is to make new arrays."""
        raise NotImplementedError

    def from_host(self, array: Array, device: str) -> Array:
        """Return a new row-major array on that device."""
        raise NotImplementedError

    def operand(self, array: Array, needs_copy: bool) -> Array:
        """Return the array for a tensor of a raw operand."""
        raise NotImplementedError

    def note_raw(self, results: Sequence[Any], sources: Sequence[Any]) -> None:
        """Note that the results stand for raw arrays, if all the tensors among the sources do."""
        raise NotImplementedError

    def is_raw(self, x: Tensor) -> bool:
        """Return whether the tensor stands for a raw array."""
        raise NotImplementedError

    def known_values(self, x: Tensor) -> Array:
        """Return a host copy of a tensor that is the same in every call, and None for any other."""
        raise NotImplementedError

    def state_of(self, array: Array) -> Array:
        """Like `data_of`, for an array that only an op of ours will read and update."""
        raise NotImplementedError

    def cannot_replay(self, problem: str) -> None:
        """Note work on real memory that the tracer has not seen."""
        raise NotImplementedError

    def repeat(self, function: Callable[..., object], arrays: Sequence[Array]) -> None:
        """Call a function that changes older tensors. On a CPU, each replay calls it too."""
        raise NotImplementedError

    def data_of(self, array: Array) -> Array:
        """Return what `x.data` is to give."""
        raise NotImplementedError


class Batch:
    """The hook by which `vmap` makes one tensor stand for each *member* of a batch.

    Graphs never record such a tensor. transforms/batching.py implements it.
    """

    def run(self, op: Any, tensors: Sequence[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        """Return what an op gives for each member."""
        raise NotImplementedError

    def read(self, x: Tensor, index: Any) -> Tensor | None:
        """Return `x[index]` if the index differs between members, and otherwise None."""
        raise NotImplementedError

    def write(self, x: Tensor, index: Any, values: Tensor, adds: bool) -> None:
        """Do `x[index] = values` for each member, or add them."""
        raise NotImplementedError

    def drawn(self, draw: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        """Return other random numbers for each member. `draw` takes the lengths of the leading axes."""
        raise NotImplementedError

    def whole_of(self, x: Tensor) -> Tensor:
        """Return the plain tensor that holds all the members of `x`, which may be `x` itself."""
        raise NotImplementedError


class State:
    """One thread's settings. Every op reads them, so they are slots of a plain object."""

    __slots__ = (
        *("array_device", "batch", "closure_filter", "entered", "graphs", "in_backward", "is_numpy_code"),
        *("is_paused", "listeners", "precision", "rebinding", "scope", "tracer", "watch"),
    )

    def __init__(self) -> None:
        self.entered: tuple[Graph, ...] = ()  # the graphs whose `with` is running, outermost first
        self.graphs: tuple[Graph, ...] = ()  # those that record now
        self.is_paused = False  # by `no_grad`
        self.in_backward = False
        self.is_numpy_code = False  # where a tracked `x += v` writes in place
        self.array_device: str | None = None  # where `tapegraph.numpy` makes arrays, if not the default
        self.rebinding: Any = None  # while the names of NumPy and SciPy mean ours in the user's code
        self.closure_filter: Any = None  # gives what to record in place of an op's backward
        self.scope: tuple[str, ...] = ()
        self.precision: str | None = None  # autocast's
        self.listeners: tuple[Listener, ...] = ()
        self.tracer: Tracer | None = None  # which must also be among the listeners
        self.batch: Batch | None = None  # that of the innermost `vmap`
        self.watch: Any = None  # runs each op for a graph that profiles or checks for NaN


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = State()


local = _Local()

# The keys of the graphs that are open in any thread.
open_graphs: set[int] = set()


def known_values(x: Tensor) -> Array:
    """Return a host copy of `x` if a step is being compiled and `x` is the same in each call, else None."""
    return None if (tracer := local.state.tracer) is None else tracer.known_values(x)


def noted_refusal(error: Exception) -> Exception:
    """Return the error for a dropped gradient, after noting it for `differentiable` in case it is caught."""
    if (rebinding := local.state.rebinding) is not None:
        rebinding.refusals.append(str(error))
    return error


def library_on(device: str) -> Any:
    """Return the module, such as NumPy or CuPy, that is to make a new tensor's array."""
    return xp_on(device) if (tracer := local.state.tracer) is None else tracer.library(device)


def whole_of(x: Tensor) -> Tensor:
    """Return the plain tensor that holds all the members of a batched one, and any other as it is."""
    return x if (batch := local.state.batch) is None else batch.whole_of(x)


def is_tracked(x: Tensor) -> bool:
    """Return whether an op on `x` would be recorded now."""
    graphs = (state := local.state).graphs
    if not graphs:
        return False
    if state.batch is not None:
        x = state.batch.whole_of(x)
    node = x._base._node if x._base is not None and x._is_stale() else x._node
    return (
        node is not None and bool(node.kind or node.graphs) and any(graph._tracks(node) for graph in graphs)
    )


@restoring
def recording_on(graphs: tuple[Graph, ...]) -> Body:
    """Make these the graphs that record."""
    state = local.state
    entered = [graph for graph in state.graphs if graph._is_open]
    before, was_paused = state.graphs, state.is_paused
    state.graphs, state.is_paused = graphs, not graphs
    try:
        yield
    finally:
        now, state.graphs, state.is_paused = state.graphs, before, was_paused
        # A generator can hold this open while a graph closes or opens.
        if now != graphs or not all(graph._is_open for graph in entered):
            kept = [graph for graph in before if graph._is_open or graph not in entered]
            state.graphs = (*kept, *[graph for graph in now if graph not in (*graphs, *kept)])


@restoring
def setting(name: str, value: Any) -> Body:
    """Give one field of this thread's state that value."""
    state = local.state
    before = getattr(state, name)
    try:
        setattr(state, name, value)
        yield
    finally:
        setattr(state, name, before)


def listening(listener: Listener) -> Context:
    """Tell `listener` what this thread does."""
    return setting("listeners", (*local.state.listeners, listener))


def no_grad() -> Context:
    """Pause the graphs that are open: what is computed here is a constant. Also a decorator."""
    return recording_on(())


def scope(name: str) -> Context:
    """Group the ops recorded here under `name`. Scopes nest. Also a decorator."""
    if not isinstance(name, str):
        raise TypeError(f"scope: expected a string for the name, got {type(name).__name__}")
    return _inside(name)


@restoring
def _inside(name: str) -> Body:
    state = local.state
    before, state.scope = state.scope, (*state.scope, Visit(name))
    try:
        yield
    finally:
        state.scope = before
