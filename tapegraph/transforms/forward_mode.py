"""Forward mode: pushes tangents through records, first to last.

An op is recorded as usual, so tracking, views, writes and `no_grad` mean what they do in reverse mode. Then:

- An elementwise op of real numbers has a diagonal Jacobian, so its closure serves both ways.
- A linear op runs again on the tangents, and a product once for each factor.
- Any other closure is *transposed*. It is linear in its gradient, so its own backward pass is the op's
  forward derivative.

`jvp` pushes each record as it is made, and drops it. A tangent lives as long as its node. `jacobian` keeps
the tape, and pushes many tangents at once, along a leading axis.

A few records cannot be pushed alone. Whether an eigenvector's arbitrary phase matters, for one, depends on
what is done with it. Such a record *waits* on a tape, as do all that depend on it, and those that lead to a
result are transposed together at the end.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.devices import owner_of
from tapegraph.engine.arguments import substitute
from tapegraph.engine.backward import backpropagate
from tapegraph.engine.create import tensor
from tapegraph.engine.graph import Graph, seed_for
from tapegraph.engine.node import Node
from tapegraph.engine.record import Deferred, Record, position_of
from tapegraph.engine.state import local, setting
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.arrays import arranging, joining, layout, parts
from tapegraph.ops.arrays.creation import zeros
from tapegraph.ops.elementwise import complex_numbers
from tapegraph.ops.elementwise.rules import Rule, flat, same
from tapegraph.ops.matrices import linalg
from tapegraph.ops.stats import reductions
from tapegraph.transforms import recorded_calls
from tapegraph.transforms.batch_rules import Batch, key_of
from tapegraph.transforms.batching import whole_of
from tapegraph.transforms.recorded_calls import IdleGraph, Pairs, Seeds, VjpCall, gradients_of, private_graph
from tapegraph.utils.errors import BAD_INPUT
from tapegraph.utils.trees import leaves_of, map_leaves

_PERIOD = 61  # of an arbitrary cotangent's values; a prime, so that no axis lines up with it


class Rerun(NamedTuple):
    """The function that gives a linear op's or a product's tangent, and the op's own arguments."""

    rule: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Tangents:
    """The tangent of each node. With a `count`, each has that many along a leading axis."""

    def __init__(self, count: int | None, waiting: Graph) -> None:
        self.known: weakref.WeakKeyDictionary[Node, Tensor | None] = weakref.WeakKeyDictionary()
        # The results of writes, whose tangents the next write may change in place; see `_target`.
        self.owned: weakref.WeakKeyDictionary[Node, int] = weakref.WeakKeyDictionary()
        self._count, self._lead = count, () if count is None else (count,)
        self._batch = None if count is None else Batch(count)
        self._waiting = waiting
        self._awaited: set[Node] = set()  # the results of the records that wait
        self._inputs: dict[Node, Tensor] = {}  # and the tangents that they will need

    def push(self, record: Record, call: Rerun | None, must_wait: bool, scope: int = 0) -> None:
        """Give the record's results their tangents, now or in `finish`."""
        given: dict[int, Tensor] = {}
        for number in record._needed:
            node = record._inputs[number]
            if node in self._awaited:
                must_wait = True
            elif (tangent := self._of(node)) is not None:
                given[number] = tangent
        if not must_wait:
            try:
                return self._push_now(record, call, given, scope) if given else None
            except BAD_INPUT:  # it will raise again, but only if a result depends on it
                pass
        self._waiting.tape.append(record)
        self._awaited.update(record._outputs)
        for number, tangent in given.items():
            self._inputs[record._inputs[number]] = tangent
            self.owned.pop(record._inputs[number], None)

    def finish(self, nodes: list[Node]) -> list[Tensor]:
        """Return the tangents of these nodes, each in memory of its own."""
        late = list(dict.fromkeys([node for node in nodes if node in self._awaited and _is_float(node)]))
        found = dict(zip(late, self._transposed(self._waiting, late, self._inputs), strict=True))
        tangents = [found[node] if node in found else self._of(node) for node in nodes]
        return [self._zeros(node) if t is None else t.copy() for node, t in zip(nodes, tangents, strict=True)]

    def _of(self, node: Node) -> Tensor | None:
        """Return a tangent, or None for zero."""
        if (tangent := self.known.get(node, node)) is None:
            raise RuntimeError(
                f"jvp: a tensor of shape {node.shape} needs its tangent from before a write into its memory. "
                "Write into a copy"
            )
        return None if tangent is node else tangent  # type: ignore[return-value]

    def _zeros(self, node: Node) -> Tensor:
        return zeros(self._lead + node.shape, node.dtype, node.device)

    def _push_now(self, record: Record, call: Rerun | None, given: dict[int, Tensor], scope: int) -> None:
        outputs, definition = record._outputs, record._definition
        if definition.edits_gradient and call is not None:
            return self._write(record, call, given, scope)
        if (tangent := self._elementwise(record, given)) is not None:
            tangents = [tangent]
        elif call is not None:
            tangents = self._by_rule(record, call, given)
        else:
            alone, outputs = Graph(), tuple(filter(_is_float, outputs))
            alone.tape.append(record)
            tangents = self._transposed(alone, outputs, {record._inputs[i]: t for i, t in given.items()})
        for number, buffer in given.items() if self.owned else ():
            if not definition.keeps_nothing:  # another graph's closure may use this node after a write
                self.owned.pop(record._inputs[number], None)
            elif record._inputs[number] in self.owned:
                owner = owner_of(buffer._array)
                tangents = [t.copy() if owner_of(t._array) is owner else t for t in tangents]
        for node, tangent in zip(outputs, tangents, strict=True):
            if node.dtype in dtypes.INEXACT:
                self.known[node] = tangent if tangent.dtype == node.dtype else tangent.astype(node.dtype)

    def _elementwise(self, record: Record, given: dict[int, Tensor]) -> Tensor | None:
        """Return the tangent of a real elementwise op's result, and None for any other op."""
        y, total = record._outputs[0], None
        closures: Any = record.backward if type(record.backward) is tuple else (record.backward,)
        if y.dtype not in dtypes.FLOATS or not record._definition.is_built_in:
            return None
        for number, tangent in given.items():
            node = record._inputs[number]
            position = number if record._places is None else position_of(record._places[number])
            closure = closures[position] if position < len(closures) else None
            if node.dtype.kind == "c" or not (isinstance(closure, Rule) or closure in (same, flat)):
                return None
            if node.shape != y.shape:
                spaced = self._lead + (1,) * (len(y.shape) - len(node.shape)) + node.shape
                tangent = layout.broadcast_to(layout.reshape(tangent, spaced), self._lead + y.shape)
            term = closure(tangent if node.dtype == y.dtype else tangent.astype(y.dtype))
            total = term if total is None else total + term
        return total

    def _each(self, function: Callable[..., Sequence[Tensor]], tangents: list[Tensor]) -> list[Tensor]:
        """Apply a function that takes one tangent of each node."""
        return list(function(*tangents)) if self._batch is None else self._batch.map(function, tangents)

    def _by_rule(self, record: Record, call: Rerun, given: dict[int, Tensor]) -> list[Tensor]:
        places = record._places or range(len(record._inputs))
        if call.rule in _PRODUCTS:
            with setting("precision", record._precision):
                terms = [places[number] for number in given]
                return self._each(
                    lambda *ts: [_product(call, terms, ts, record._outputs[0])], [*given.values()]
                )

        def run(*tangents: Tensor) -> Any:
            args, kwargs = substitute(call.args, call.kwargs, places, list(tangents))
            y = call.rule(*args, **kwargs)
            return [y] if isinstance(y, Tensor) else y

        return self._each(
            run, [given[i] if i in given else self._zeros(x) for i, x in enumerate(record._inputs)]
        )

    def _write(self, record: Record, call: Rerun, given: dict[int, Tensor], scope: int) -> None:
        part, adds, last = call.args[2], call.rule is parts._add_at, len(record._inputs) - 1

        def run(target: Tensor, values: Tensor | None = None) -> list[Tensor]:
            if adds and values is None:
                return [target]
            return [parts.change(part.ready(target), part, values, adds)]

        target = self._target(record._inputs[last], given.get(last), scope)
        operands = [target, given[0]] if last and 0 in given else [target]
        (self.known[record._outputs[0]],) = self._each(run, operands)
        self.owned[record._outputs[0]] = scope

    def _target(self, node: Node, tangent: Tensor | None, scope: int) -> Tensor:
        """Return a tangent that a write may change. Only the first of a run of writes pays for a copy.

        An inner transform may put a tensor's old node back, so a run stays within one `scope`.
        """
        if tangent is None:
            return self._zeros(node)
        if self.owned.get(node) != scope:
            return tangent.copy()
        self.known[node] = None
        return tangent

    def _transposed(self, graph: Graph, outputs: Sequence[Node], given: dict[Node, Tensor]) -> list[Tensor]:
        """Return the tangents of a tape's outputs, by the backward pass of its backward pass."""
        if not outputs:
            return []
        back, cotangents = private_graph(), list(map(_arbitrary, outputs))
        for cotangent in cotangents:
            cotangent._own_node().graphs += back._keys
        nodes = [cotangent._own_node() for cotangent in cotangents]
        with back:
            incoming = dict(zip(outputs, cotangents, strict=True))
            gradients = backpropagate(graph, incoming, retain=True, skips_views=False)
        seeds = [(gradients[node]._own_node(), t) for node, t in given.items() if node in gradients]
        return gradients_of(back, seeds, nodes, self._count)


def _is_float(node: Node) -> bool:
    return node.dtype in dtypes.INEXACT


def _arbitrary(node: Node) -> Tensor:
    """Return a cotangent for `_transposed`.

    A closure is linear, so any will do. But zeros would slip past its checks, such as that of `eigh`.
    """
    turn, size = 1 + 0.7j if node.dtype.kind == "c" else 1, math.prod(node.shape)
    line = tensor(turn * np.sin(np.arange(1, min(size, _PERIOD) + 1)), node.dtype, node.device)
    if size > _PERIOD:
        line = arranging.tile(line, -(-size // _PERIOD))[:size]
    return line.reshape(node.shape).detach()


def _product(call: Rerun, places: list[Any], tangents: Sequence[Tensor], y: Node) -> Tensor:
    """Return the tangent of `matmul` or `linear`, whose third argument is a bias."""
    a, b = call.args[:2]
    terms = [
        layout.broadcast_to(t, y.shape) if place == 2 else call.rule(a, t) if place else call.rule(t, b)
        for place, t in zip(places, tangents, strict=True)
    ]
    return sum(terms[1:], terms[0])


def _view(x: Tensor, region: Any, *_: Any) -> Tensor:
    return parts.view(x if region.base.fits(x._array) else parts.arrange(x, region.base), region)


_PRODUCTS: list[Any] = [linalg.matmul, linalg.linear]
_LINEAR: list[Any] = [
    *(arranging.diagonal_view, arranging.roll, arranging.tril, arranging.triu),
    *(complex_numbers.conj, complex_numbers.imag, complex_numbers.real),
    *(joining._concatenate, joining._split, joining._stack, joining.unstack),
    *(layout.as_contiguous, layout.astype, layout.broadcast_to, layout.copy, layout.flip, layout.permute),
    *(layout.reshape, layout.to, parts._add_at, parts._setitem, parts.arrange, parts.getitem, parts.scatter),
    *(reductions.cumsum, reductions.mean, reductions.sum, recorded_calls._identity, recorded_calls._own_copy),
]
_RULES = {key_of(op._definition): op for op in (*_LINEAR, *_PRODUCTS)} | {("parts", "view"): _view}

# Their closures look at which parts of the gradient are 0, to see whether an arbitrary choice matters.
_WITH_ARBITRARY_PHASES = {("factors", name) for name in ("eig", "eigh", "svd")}


def _prepared(record: Record, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Rerun | None, bool]:
    """Return what `Tangents.push` takes besides a record that has just been made."""
    definition, state = record._definition, local.state
    key = key_of(definition) if definition.is_built_in else None
    # Under `strong_zero`, what an op passes on depends on the gradient that comes from later ones.
    must_wait = (
        not definition.is_higher_order or key in _WITH_ARBITRARY_PHASES or state.closure_filter is not None
    )
    if (rule := _RULES.get(key)) is None:  # type: ignore[arg-type]
        return None, must_wait
    if rule not in _PRODUCTS:  # so the operands need not stay alive
        places = record._places or range(len(record._inputs))
        args, kwargs = substitute(args, kwargs, places, [None] * len(places))  # type: ignore[list-item]
    elif kwargs or state.tracer is not None:  # whose closures keep other snapshots than these
        return None, must_wait
    return Rerun(rule, args, kwargs), must_wait


def _graphs_for_tangents(graphs: tuple[Graph, ...]) -> tuple[Graph, ...]:
    """Return those of the graphs that are to record tangents. A tracer must see closures as plain ops."""
    graphs = tuple([graph for graph in graphs if type(graph) is not IdleGraph])
    return graphs if graphs or local.state.tracer is None else (IdleGraph(is_for_tangents=True),)


class _JvpGraph(Graph):
    """Pushes each record as it comes. Its tape holds only those that wait."""

    _keeps_tape = False

    def __init__(self) -> None:
        super().__init__()
        self._tracks_leaves, self.around = False, _graphs_for_tangents(local.state.graphs)
        waiting = Graph()
        waiting.tape = self.tape
        self.tangents = Tangents(None, waiting)

    def _on_record(self, record: Record, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        state = local.state
        graphs = state.graphs
        try:
            state.graphs = self.around
            self.tangents.push(record, *_prepared(record, args, kwargs), graphs[-1]._key)
        finally:
            state.graphs = graphs


class JvpCall(VjpCall):
    """A call that carries tangents. `pair` takes the inputs, and gives each with its tangent."""

    graph: _JvpGraph

    def __init__(
        self, f: Callable[..., Any], primals: Sequence[Any], pair: Callable[[Any], Pairs], has_aux: bool
    ) -> None:
        self._pair = pair
        super().__init__("jvp", f, primals, {}, list(range(len(primals))), has_aux)

    def _new_graph(self) -> Graph:
        return _JvpGraph()

    def _begin(self, given: list[Any], positions: list[int]) -> Graph:
        graph: Any = super()._begin(given, positions)
        for x, tangent in self._pair(self.inputs):
            if np.shape(tangent) != x.shape:
                raise ValueError(f"jvp: expected a tangent of shape {x.shape}, got {np.shape(tangent)}")
            own = seed_for(x, tangent, "jvp").copy()  # the function may write into the caller's
            graph.tangents.known[whole_of(x)._node] = own if self._batch is None else self._batch.lowered(own)
        return graph  # type: ignore[no-any-return]

    def tangents(self) -> Any:
        """Return the tangents of `output`, in the same containers."""
        found = self.linear_map(
            lambda _, nodes, __: self.graph.tangents.finish(nodes), [], leaves_of(self.output)
        )
        self.fresh, each = {tangent._key for tangent in found}, iter(found)
        return map_leaves(lambda _: next(each), self.output)


class _JacobianGraph(Graph):
    """Keeps a tape, and what it takes to push each record later."""

    def __init__(self) -> None:
        super().__init__()
        self._tracks_leaves = False
        self.notes: list[tuple[Rerun | None, bool]] = []

    def _on_record(self, record: Record, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.tape.append(record)
        self.notes.append(_prepared(record, args, kwargs))


class JacobianCall(VjpCall):
    """A call whose tape can be run in both directions, any number of times."""

    graph: _JacobianGraph

    def _new_graph(self) -> Graph:
        return _JacobianGraph()

    @property
    def can_push(self) -> bool:
        return all(record._definition.is_higher_order for record in self.graph.tape)

    @functools.cached_property
    def _last_uses(self) -> dict[Node, Record | None]:
        """The last record that takes or makes each node, or None for an output."""
        last: dict[Node, Record | None] = {
            node: record for record in self.graph.tape for node in (*record._inputs, *record._outputs)
        }
        return last | {whole_of(y)._own_node(): None for y in leaves_of(self.output)}

    @functools.cached_property
    def peak_bytes(self) -> int:
        """The most that the tangents or the gradients of one pass take at a time, without temporaries."""
        live = {x._own_node(): x.nbytes for x in map(whole_of, leaves_of([self.inputs, self.output]))}
        peak = total = sum(live.values())
        for record in self.graph.tape:
            for node in record._outputs:
                total += (size := math.prod(node.shape) * node.dtype.itemsize) - live.get(node, 0)
                live[node] = size
            peak = max(peak, total)
            for node in (*record._inputs, *record._outputs):
                total -= live.pop(node, 0) if self._last_uses[node] is record else 0
        return peak

    def jvp(self, x: Tensor, tangent: Tensor) -> list[Tensor]:
        """Return the tangent of each leaf of `output`, given that of one leaf of `inputs`."""
        return self.linear_map(self._tangents_of, [(x, tangent)], leaves_of(self.output))

    def _tangents_of(self, seeds: Seeds, nodes: list[Node], count: int | None) -> list[Tensor]:
        tangents, last = Tangents(count, Graph()), self._last_uses
        tangents.known.update(seeds)
        with setting("graphs", _graphs_for_tangents(local.state.graphs)):
            for record, (call, must_wait) in zip(self.graph.tape, self.graph.notes, strict=True):
                if record._definition.edits_gradient and last[record._inputs[-1]] is not record:
                    tangents.owned.pop(record._inputs[-1], None)
                # A checkpoint makes its closures last to first. One that is no tuple has been overwritten.
                is_lost = call is not None and call.rule in _PRODUCTS and type(record.backward) is not tuple
                tangents.push(record, call, must_wait or is_lost or isinstance(record.backward, Deferred))
                for node in (*record._inputs, *record._outputs):
                    if last[node] is record:
                        tangents.known.pop(node, None)
                        tangents.owned.pop(node, None)
            return tangents.finish(nodes)
