"""`Graph`: records ops, and differentiates what it recorded."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self

from tapegraph.backend import dtypes
from tapegraph.compiler import pointwise
from tapegraph.engine import guards
from tapegraph.engine.backward import backpropagate, dependents, index_after, leading_to
from tapegraph.engine.create import as_tensor, tensor
from tapegraph.engine.gradients import is_unshared
from tapegraph.engine.node import DETACHED, LEAF, Node, new_key
from tapegraph.engine.op import Result, declares, op
from tapegraph.engine.record import Record
from tapegraph.engine.state import library_on, local, open_graphs, recording_on
from tapegraph.engine.storage import ReaderIndex
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.methods.graphs import GraphMethods
from tapegraph.utils import source
from tapegraph.utils.contexts import Guarded
from tapegraph.utils.labels import called

_grad_lock = threading.RLock()  # threads may add into one `.grad`
_entered: set[weakref.ref[Graph]] = set()  # those that are still alive


class Graph(Guarded, GraphMethods):
    """Inside `with`, records the ops that depend on a tensor requiring a gradient.

    `tape` is the list of those ops, each a `Record`.
    `check_nan` raises at the op that first makes a NaN or an unexpected infinity, in either pass.
    `profile` notes each op's times, the bytes that it keeps, and the norm of its gradient.
    `record_frozen` also notes the ops that need no gradient, such as those of frozen layers, for pictures
    and tables. They are not in `tape`, and no gradient changes.

    >>> import tapegraph as tg
    >>> x = tg.tensor([1.0, 2.0], requires_grad=True)
    >>> with tg.Graph() as g:
    ...     y = (x * x).sum()
    >>> g.backward(y)
    >>> x.grad.tolist(), [record.op for record in g.tape]
    ([2.0, 4.0], ['multiply', 'sum'])
    """

    # The hook by which a graph takes each record in its own way, with the op's arguments and keywords.
    _on_record: Any = None
    _keeps_tape = True  # False for forward mode, which runs each closure as it is recorded

    def __init__(self, check_nan: bool = False, profile: bool = False, record_frozen: bool = False) -> None:
        self.tape: list[Record] = []
        self._frozen: list[Record] = []  # the ops without a backward that pictures and tables are to show
        self._records_frozen = record_frozen
        self._key = new_key()
        self._keys = (self._key,)  # what its nodes carry, when no other graph records them
        self._follows = {self._key}  # the graphs whose nodes it tracks: itself, and the transforms around it
        self._tracks_leaves = True  # a function transform's graph tracks only that function's arguments
        self._readers: ReaderIndex | None = None  # made on entry
        self._watch: Any = self._make_watch(check_nan, profile)
        self._roots: set[Node] = set()  # the nodes that backward passes have started from
        self._passes: set[str] = set()  # the names of the backward passes that it has recorded

    def __enter__(self) -> Self:
        if self._readers is not None:
            raise RuntimeError("a Graph can be entered only once; make a new one for each step")
        self._is_open, self._readers = True, ReaderIndex(self.tape)
        _entered.add(weakref.ref(self, _entered.discard))
        state = local.state
        if self._tracks_leaves:
            self._follows.update([graph._key for graph in state.graphs if not graph._tracks_leaves])
        state.graphs += (self,)
        state.entered += (self,)
        open_graphs.add(self._key)
        state.watch = self._watch or state.watch
        return self

    def _leave(self) -> None:
        state = local.state
        open_graphs.discard(self._key)
        state.graphs = tuple([graph for graph in state.graphs if graph is not self])
        state.entered = tuple([graph for graph in state.entered if graph is not self])
        if self._watch is not None:
            state.watch = next(filter(None, [graph._watch for graph in state.entered]), None)
        self._is_open = False

    def backward(self, y: Tensor, grad: Operand | None = None, retain_graph: bool = False) -> None:
        """Add the gradient of `y` into `.grad` of the leaves. `grad` weights a `y` that is not a scalar.

        Each closure is released once it has run, unless `retain_graph`. If this raises, no `.grad` changes.
        """
        watch = self._backward_watch()
        self._update_views([y])
        with recording_on(()):
            gradients = backpropagate(self, self._seed("backward", y, grad), retain_graph, watch)
            with _grad_lock:
                totals: dict[Tensor, Tensor] = {}
                for node in list(gradients):
                    is_ours = is_unshared(gradients, node)
                    gradient = gradients.pop(node)
                    if node.leaf is None:
                        self._refuse_foreign(node, gradient)
                    elif (leaf := node.leaf()) is not None and leaf._kind == LEAF:
                        if leaf._node is not node:  # it has been moved or converted since
                            gradient = gradient.to(leaf.device).astype(leaf.dtype, copy=False)
                        if (earlier := totals.get(leaf, leaf.grad)) is None:
                            totals[leaf] = Tensor(gradient._array) if is_ours else gradient.copy()
                        else:
                            totals[leaf] = earlier + gradient
                            if watch is not None:
                                watch.check_total(leaf, totals[leaf])
                for leaf, total in totals.items():
                    leaf._grad = total

    def grad(
        self,
        y: Tensor,
        inputs: Tensor | Iterable[Tensor],
        grad: Operand | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
    ) -> tuple[Tensor, ...]:
        """The gradient of `y` for each of `inputs`, through the ops that this graph recorded.

        `.grad` is left alone. `create_graph` records the backward pass, on this graph and on the open
        ones, so that the results can be differentiated again; `retain_graph` defaults to it.
        """
        inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
        self._update_views([y, *inputs])
        for position, x in enumerate(inputs):
            if not isinstance(x, Tensor):
                raise TypeError(f"grad: expected tensors as inputs, got {type(x).__name__}")
            if not self._tracks(x._own_node()):
                raise RuntimeError(
                    f"grad: input {position}, of shape {x.shape}, needs no gradient, so nothing was recorded "
                    "for it. Set requires_grad=True before the `with`"
                )
        graphs, watch = local.state.graphs, self._backward_watch()
        with recording_on(self._with_open_graphs() if create_graph else ()):
            seed = self._seed("grad", y, grad)
            self._check_paths(seed, {x._own_node() for x in inputs}, graphs)
            retain = create_graph if retain_graph is None else retain_graph
            gradients = backpropagate(self, seed, retain, watch, inputs)
            results = []
            for x in inputs:
                is_ours = (node := x._own_node()) in gradients and is_unshared(gradients, node)
                results.append(_gradient(gradients.get(node), x, is_ours))
                if node not in gradients and x._key < x._synced < DETACHED:
                    source.warn(
                        f"grad: an input of shape {x.shape} has not been used since a write into its memory, "
                        "so its gradient is 0. For that of its earlier values, use and pass a copy()"
                    )
            return tuple(results)

    def _tracks(self, node: Node) -> bool:
        return bool(node.kind and self._tracks_leaves) or not self._follows.isdisjoint(node.graphs)

    def _with_open_graphs(self) -> tuple[Graph, ...]:
        graphs = local.state.graphs
        return graphs if self in graphs else (*graphs, self)

    def _update_views(self, values: Sequence[Any]) -> None:
        """Bring views up to date with the writes to their bases, even if the `with` has ended."""
        if stale := [x for x in values if isinstance(x, Tensor) and x._is_stale()]:
            with recording_on(self._with_open_graphs()):
                guards.before_reading(stale, local.state)

    def _backward_watch(self) -> Any:
        """Return what is to watch a pass, if anything. Call this before pausing the open graphs."""
        watch = self._watch or local.state.watch
        return None if watch is None else watch.for_backward(self)

    def _refuse_foreign(self, node: Node, gradient: Tensor) -> None:
        """Raise for a gradient that reached another graph's result, unless writes have replaced all of it."""
        user = next((record for record in self.tape if node in record._inputs), None)
        if user is None or not user._definition.edits_gradient or pointwise.is_seen_nonzero(gradient._array):
            raise RuntimeError(
                f"backward reached another graph's result, of shape {node.shape}, used by "
                f"{user or 'a view'}. Use its detach() to treat it as a constant, or compute it in this graph"
            )

    def _check_paths(self, roots: Iterable[Node], wanted: set[Node], around: Sequence[Graph]) -> None:
        """Raise or warn if a root depends on a wanted node in a way that this graph did not record."""
        oldest = min([node.key for node in wanted], default=0)
        foreign: dict[Node, Record] = {}
        for record in leading_to(self.tape, list(roots), oldest) if wanted else ():
            needed = {node for _, node in record._edges}
            for node in wanted.intersection(record._inputs) - needed:
                raise RuntimeError(
                    f"grad: an input of shape {node.shape} needed no gradient when {record} used it. "
                    "Set requires_grad=True before the `with`"
                )
            for node in needed - wanted:
                if node.key > oldest and node.leaf is None and self._key not in node.graphs:
                    foreign[node] = record
        if not foreign:
            return
        # An open graph knows what its results came from. Any other's may come from whatever is older.
        derived = set().union(*(dependents(g.tape[index_after(g.tape, oldest) :], wanted) for g in around))
        for node, record in foreign.items():
            if node in derived or not any(graph._key in node.graphs for graph in around):
                source.warn(
                    f"grad: {record} uses another graph's result, and the gradient through that is left out. "
                    "Compute it in this graph, or use its detach() if it is meant to be a constant"
                )
                return

    def _seed(self, method: str, y: Tensor, grad: Operand | None) -> dict[Node, Tensor]:
        if not isinstance(y, Tensor):
            raise TypeError(f"{method}: expected a tensor to differentiate, got {type(y).__name__}")
        if local.state.batch is not None:
            raise RuntimeError(
                f"{method}: a Graph has no backward pass inside vmap; use tg.grad or tg.vjp there"
            )
        if self._key not in (node := y._own_node()).graphs:
            raise RuntimeError(
                f"{method}: this graph did not record that tensor. It must be a float computed inside the "
                "`with`, outside no_grad, from a tensor with requires_grad=True"
            )
        if y._root._own_node().edited > node.key:
            raise RuntimeError(
                f"{method}: that tensor was written in place while nothing recorded, so the gradient would "
                "be that of its old value. Move the update inside the `with`"
            )
        if grad is None and y.size != 1:
            raise RuntimeError(
                f"{method}: expected a scalar, got shape {y.shape}. Reduce it, say with sum(), or pass grad="
            )
        self._roots.add(node)
        return {node: seed_for(y, grad, method)}


def recorders_of(y: Tensor) -> tuple[Graph, ...]:
    """Return the graphs that recorded `y`, open or not."""
    alive, keys = [each() for each in _entered.copy()], y._own_node().graphs
    return tuple([graph for graph in alive if graph is not None and graph._key in keys])


def seed_for(y: Tensor, grad: Operand | None, method: str) -> Tensor:
    """Return the gradient that a backward pass from `y` starts with."""
    if grad is None:
        if y.dtype.kind == "c":
            raise RuntimeError(
                f"{method}: expected a real loss, got {y.dtype}. Take abs or real, or pass grad="
            )
        dtype, device = y._array.dtype, y._device
        one = library_on(device).ones((), dtype) if local.state.tracer else pointwise.one(dtype, device)
        ones = Tensor(one.reshape(y.shape) if y._array.shape else one)
        if local.state.graphs:
            ones._own_node().name = called("gradient seed")
        return ones
    seed = as_tensor(grad if hasattr(grad, "dtype") else tensor(grad, y.dtype, y._device), y._device)
    if seed.shape != y.shape:
        raise ValueError(f"{method}: expected an incoming gradient of shape {y.shape}, got {seed.shape}")
    dtypes.require_same_field(seed.dtype, y.dtype)
    return seed if seed.dtype == y.dtype else seed.astype(y.dtype)


@op(higher_order=True)
@declares(keeps_nothing=True)
def _gradient(value: Tensor | None, x: Tensor, _is_ours: bool) -> Result:
    """Return the gradient for `x` in memory of its own. It is recorded even if it is constant."""
    if value is None:
        gradient = Tensor(library_on(x.device).zeros(x.shape, x.dtype))
    else:
        gradient = Tensor(value._array) if _is_ours else value.copy()
    return gradient, (lambda gy: gy, None)
