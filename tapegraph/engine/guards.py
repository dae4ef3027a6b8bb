"""Checks that turn a gradient which would be silently wrong into an error or a warning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tapegraph.backend.devices import Array, owner_of
from tapegraph.engine import storage
from tapegraph.engine.create import asarray
from tapegraph.engine.node import DETACHED, LEAF, SNAPSHOT, new_key
from tapegraph.engine.record import Definition, Record
from tapegraph.engine.state import Listener, State, listening, open_graphs, setting
from tapegraph.engine.tensor import Tensor
from tapegraph.utils import source

if TYPE_CHECKING:
    from tapegraph.engine.graph import Graph


def before_reading(tensors: Sequence[Tensor], state: State) -> None:
    """Tell the listeners of an op's inputs, and bring those up to date with writes to their memory."""
    has_other_threads = len(open_graphs) > len(state.entered)
    for x in tensors:
        for listener in state.listeners:
            listener.on_use(x)
        if storage.noticed and x._synced < DETACHED and id(owner_of(x._array)) in storage.noticed:
            x._read_notices()
        if has_other_threads:
            warn_if_tracked_elsewhere(x, state)


def warn_if_tracked_elsewhere(x: Tensor, state: State) -> None:
    """Warn if `x` is a result of a graph that is open in another thread."""
    if x._node is not None and not state.is_paused and not open_graphs.isdisjoint(x._node.graphs):
        own = {graph._key for graph in state.entered}
        if any(key in open_graphs and key not in own for key in x._node.graphs):
            source.warn(
                "a graph or a transform in another thread tracks this tensor, but records only its own "
                "thread, so no gradient will flow through this use. Compute it there, or use its detach()"
            )


def with_class_of(x: Tensor, snapshot: Tensor) -> Tensor:
    """Return the snapshot with the class and attributes of `x`, since a user's op may look at them."""
    if type(x) is Tensor:
        return snapshot
    own = object.__new__(type(x))
    for name in set(Tensor.__slots__) - {"__weakref__"}:
        setattr(own, name, getattr(snapshot, name))
    if hasattr(x, "__dict__"):
        object.__setattr__(own, "__dict__", x.__dict__)
    return own


def lies_in_a_leaf(y: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Return whether a write into an op's result would change a leaf among its inputs."""
    return any(x._root._kind == LEAF and owner_of(x._array) is owner_of(y._array) for x in tensors)


def as_new_tensors(result: Any, start: int) -> list[Tensor]:
    """Return a forward's results as tensors of their own: an op may return its input, or one tensor twice."""
    results: dict[int, Tensor] = {}
    for y in map(asarray, result if isinstance(result, tuple | list) else [result]):
        if y._key < start or y._key in results or (y._node is not None and (y._node.kind or y._node.graphs)):
            y = y._view(y._array)
        results[y._key] = y
    return list(results.values())


def run_forward(
    definition: Definition,
    args: Any,
    kwargs: dict[str, Any],
    tensors: Sequence[Tensor],
    graphs: Sequence[Graph],
) -> Any:
    """Run a user's forward, and check what it reads and what it returns."""
    with listening(_ForwardGuard(definition.name, tensors, graphs)), setting("rebinding", None):
        returned = definition.forward(*args, **kwargs)
        if type(returned) is not tuple or len(returned) != 2:
            raise TypeError(f"expected the op to return (result, backward), got {returned!r:.80}")
        result, backward = returned
        if not (backward is None or type(backward) is tuple or callable(backward)):
            got = type(backward).__name__
            raise TypeError(f"expected a closure or a tuple of closures as backward, got {got}")
        for y in result if isinstance(result, tuple | list) else [result]:
            if isinstance(y, Tensor):
                _ = y.data  # returning a tensor is a use of it
    return returned


class _ForwardGuard(Listener):
    """Refuses a tracked tensor that is not an argument, since the op could give it no gradient."""

    def __init__(self, name: str, tensors: Sequence[Tensor], graphs: Sequence[Graph]) -> None:
        self._name, self._graphs, self._start = name, graphs, new_key()
        self._arguments = {x._key for x in tensors}
        tracked = [x for x in tensors if x._node is not None and any(g._tracks(x._node) for g in graphs)]
        self._tracked_memory = {id(owner_of(x._array)) for x in tracked}

    def on_use(self, x: Tensor) -> None:
        if x._key < self._start and x._key not in self._arguments:
            node = x._root._node if x._is_stale() else x._node
            if node is not None and any(graph._tracks(node) for graph in self._graphs):
                raise RuntimeError(
                    f"the forward of {self._name} uses a tracked tensor of shape {x.shape} that is not one "
                    "of its arguments, so its gradient would be lost. Pass it as an argument, or use its "
                    "detach()"
                )

    def on_detach(self, x: Tensor) -> None:
        pass

    def on_write(self, array: Array) -> None:
        if id(owner_of(array)) in self._tracked_memory:
            raise RuntimeError(
                f"the forward of {self._name} writes into a tracked argument, whose later uses would get a "
                "wrong gradient. Write into its copy()"
            )


class BackwardGuard(Listener):
    """Watches a user's closure, which can reach tensors that are not snapshots, such as a module's."""

    def __init__(self, record: Record, incoming: Sequence[Tensor | None]) -> None:
        self._record, self._recorded_at, self._start = record, record._outputs[0].key, new_key()
        self._incoming = {id(owner_of(gy._array)) for gy in incoming if gy is not None}

    def on_use(self, x: Tensor) -> None:
        is_from_forward = x._synced != SNAPSHOT and x._key < self._recorded_at
        is_written = is_from_forward and self._recorded_at < storage.version_of(x._array) < self._start
        if is_written and id(owner_of(x._array)) not in self._incoming:  # a seed may be any tensor
            storage.Overwritten(str(self._record), x.shape)()

    def on_write(self, array: Array) -> None:
        if id(owner_of(array)) in self._incoming:
            raise RuntimeError(
                f"the backward of {self._record} wrote into its incoming gradient, which other ops may "
                "share. Use gy = gy * a instead of gy *= a"
            )
