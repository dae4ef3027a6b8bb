"""Runs ops and their closures under `profile` and `check_nan`. Other graphs never come here."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tapegraph.backend.devices import Array
from tapegraph.backend.timing import Span
from tapegraph.compiler.lazy import concrete
from tapegraph.engine import frozen
from tapegraph.engine.node import Node
from tapegraph.engine.record import Definition, Record
from tapegraph.engine.state import local, setting
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.reductions.norms import overall as norm
from tapegraph.utils import settings, source
from tapegraph.utils.contexts import Body, restoring
from tapegraph.utils.trees import members
from tapegraph.viz import finite, kept

if TYPE_CHECKING:
    from tapegraph.engine.graph import Graph

CHECK_NAN, PROFILE = 1, 2


class Watch:
    """The engine's `watch` hook for one graph, which times or checks its ops and closures."""

    def __init__(self, check_nan: bool, profile: bool) -> None:
        self.check_nan, self.profile = check_nan, profile
        self.norms: dict[int, Array] = {}  # by the node's key, of the gradients that passes ended with

    def forward(
        self, call: Callable[..., Any], definition: Definition, args: Any, kwargs: dict[str, Any], device: str
    ) -> Any:
        """Return `call(*args, **kwargs)`, timed and checked as the open graphs ask."""
        state, flags = local.state, _open_graphs_flags()
        lists = [(graph, each, len(each)) for graph in state.graphs for each in (graph.tape, graph._frozen)]
        with setting("watch", None), _silence(flags):  # so that `call` does not come back here
            span = Span(device) if flags & PROFILE else None
            result = call(*args, **kwargs)
            span = span and span.stop()
        records = [(graph, each[-1]) for graph, each, length in lists if len(each) > length]
        for graph, record in records:
            if is_profiled(graph):
                record._facts.forward = span
        if flags & CHECK_NAN:
            name = definition.name if definition.is_built_in else None  # the user's may do anything
            given, made = [*args, *kwargs.values()], result
            if definition.edits_gradient:  # a write answers for its values, not for the rest of a buffer
                given, made = args[:1], args[0]
            if fault := finite.forward_fault(name, given, made, any(each._needed for _, each in records)):
                for _, record in records or _record_fault(definition, args, kwargs, result):
                    record._facts.fault = fault
                raise finite.NotFiniteError(f"{fault}\n{source.here(state.scope)}")
        return result

    def for_backward(self, graph: Graph) -> BackwardWatch | None:
        """Return the watch for a pass of `graph`. A graph's `check_nan` also covers those inside it."""
        flags = _flags_of(graph) | (_open_graphs_flags() & CHECK_NAN)
        return BackwardWatch(graph, flags) if flags else None


class BackwardWatch:
    """What one backward pass does around each closure."""

    def __init__(self, graph: Graph, flags: int) -> None:
        self._graph, self._flags = graph, flags
        if flags & PROFILE:
            kept.measure(graph)

    @restoring
    def running(self) -> Body:
        """Return the context for the whole pass. Each closure is watched as one, so its own ops are not."""
        before = _local.covered
        try:
            _local.covered |= self._flags
            with _silence(self._flags):
                yield
        finally:
            _local.covered = before

    def finish(self, gradients: dict[Node, Tensor]) -> None:
        if self._flags & PROFILE:
            self._graph._watch.norms.update(
                {node.key: norm(concrete(gx._array)) for node, gx in gradients.items()}
            )

    def before(self, record: Record, incoming: Sequence[Tensor | None]) -> None:
        if self._flags & PROFILE:
            given = [gy for gy in incoming if gy is not None]
            record._facts.norms = [norm(concrete(gy._array)) for gy in given]
            self._span = Span(given[0].device)

    def after(self, record: Record, incoming: Sequence[Tensor | None], gradients: dict[Node, Tensor]) -> None:
        """Look at a closure's results once they are in `gradients`, where a sum may also overflow."""
        if self._flags & PROFILE:
            record._facts.backward += (self._span.stop(),)
        for place, node in record._edges if self._flags & CHECK_NAN else ():
            if fault := finite.backward_fault(record, incoming, place, node, gradients.get(node)):
                raise finite.NotFiniteError(fault)

    def check_total(self, leaf: Tensor, total: Tensor) -> None:
        if self._flags & CHECK_NAN and (fault := finite.total_fault(leaf, total)):
            raise finite.NotFiniteError(fault)


class _Local(threading.local):
    covered = 0  # the flags that apply to a whole closure, and so not to its ops


_local = _Local()


def _record_fault(
    definition: Definition, args: Any, kwargs: dict[str, Any], result: Any
) -> list[tuple[Graph, Record]]:
    """Record an op on constants after all, so that the picture can show where `check_nan` stopped."""
    tensors = [x for x in members([*args, *kwargs.values()]) if isinstance(x, Tensor)]
    graphs = [graph for graph in local.state.graphs if tensors and _flags_of(graph) & CHECK_NAN]
    for graph in graphs:
        frozen.note_op(graph, definition, tensors, None, settings.keep(args, kwargs), result)
    return [(graph, graph._frozen[-1]) for graph in graphs]


def is_profiled(graph: Graph) -> bool:
    return bool(_flags_of(graph) & PROFILE)


def _flags_of(graph: Graph) -> int:
    watch = graph._watch
    return 0 if watch is None else CHECK_NAN * watch.check_nan | PROFILE * watch.profile


def _open_graphs_flags() -> int:
    flags = 0
    for graph in local.state.graphs:
        flags |= _flags_of(graph)
    return flags & ~_local.covered


def _silence(flags: int) -> contextlib.AbstractContextManager[Any]:
    """Turn NumPy's warnings off under `check_nan`. They would repeat its error, or be false alarms."""
    return np.errstate(all="ignore") if flags & CHECK_NAN else np.errstate()
