"""What each thread is recording on."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tapegraph.engine.labels import Visit

if TYPE_CHECKING:
    from tapegraph.engine.graph import Graph
    from tapegraph.engine.tensor import Tensor


class State:
    __slots__ = ("forward", "graphs", "precision", "scope", "unwatched", "watchers")

    def __init__(self) -> None:
        self.graphs: tuple[Graph, ...] = ()  # the open graphs, outermost first; none while paused
        self.scope: tuple[str, ...] = ()
        self.precision: str | None = None  # autocast's
        self.watchers = 0  # how many entered graphs profile or check for NaN
        self.unwatched = 0  # which of the two is done for a whole closure, and so not for its ops
        # While an op's forward runs: its name, the graphs it paused, its tensor arguments with their
        # places, and a key newer than every tensor that existed before.
        self.forward: tuple[str, tuple[Graph, ...], list[tuple[Any, Tensor]], int] | None = None


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = State()


local = _Local()

# Every thread's graphs, so that they can hear of a name that a tensor gets after its op.
alive: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()


def is_tracked(x: Tensor) -> bool:
    """Whether an op on `x` would be recorded now."""
    return any(graph._tracks(x) for graph in local.state.graphs)


def require_argument(x: Tensor, state: State) -> None:
    """Inside an op's forward, refuse a tracked tensor that the op could give no gradient to."""
    assert state.forward is not None
    name, graphs, arguments, start = state.forward
    for _, argument in arguments:
        if argument is x:
            return
    if x._key < start and any(graph._tracks(x) for graph in graphs):
        raise RuntimeError(
            f"the forward of {name} uses a tracked tensor of shape {x.shape} that is not one of its "
            "arguments, so its gradient would be lost. Pass it as an argument, or use its detach()"
        )


class recording_on:
    """A context in which these are the open graphs."""

    def __init__(self, graphs: tuple[Graph, ...]) -> None:
        self._graphs = graphs

    def __enter__(self) -> None:
        state = local.state
        self._before, state.graphs = state.graphs, self._graphs

    def __exit__(self, *exception: object) -> None:
        local.state.graphs = self._before


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Pause the graphs that are open: what is computed here is a constant. Also a decorator."""
    with recording_on(()):
        yield


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    """Group the ops recorded here under `name`. Scopes nest. Also a decorator."""
    if not isinstance(name, str):
        raise TypeError(f"scope: expected a string for the name, got {type(name).__name__}")
    state = local.state
    before, state.scope = state.scope, (*state.scope, Visit(name))
    try:
        yield
    finally:
        state.scope = before
