"""One recorded call of a function, from which the transforms take its derivatives.

`RecordedCall` copies the arguments and runs the function, which is all that `vmap` needs. `VjpCall` adds a
private graph and its backward pass. forward_mode.py extends that for `jvp` and `jacobian`.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.compiler import pointwise
from tapegraph.engine import guards, storage
from tapegraph.engine.backward import backpropagate
from tapegraph.engine.closures import held_by
from tapegraph.engine.create import as_tensor, device_among, from_array, tensor
from tapegraph.engine.gradients import is_unshared
from tapegraph.engine.graph import Graph, seed_for
from tapegraph.engine.node import SNAPSHOT, Node
from tapegraph.engine.op import Result, declares, op
from tapegraph.engine.state import is_tracked, local, setting
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.arrays.creation import zeros
from tapegraph.ops.arrays.indexing import zero_d_arrays
from tapegraph.ops.arrays.joining import stack
from tapegraph.ops.arrays.layout import moveaxis
from tapegraph.transforms import batching, own_copies
from tapegraph.transforms.batch_rules import Batch
from tapegraph.transforms.batching import whole_of
from tapegraph.utils.errors import BAD_INPUT
from tapegraph.utils.trees import leaves_of, map_leaves

Pairs = Iterable[tuple[Tensor, Any]]
Seeds = list[tuple[Node, Tensor]]
LinearMap = Callable[
    [Seeds, list[Node], int | None], list[Tensor]
]  # the arguments are those of `gradients_of`


class RecordedCall:
    """A call of `f` on copies of its arguments, inside a graph that tracks nothing from outside."""

    def __init__(
        self,
        name: str,
        f: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        positions: list[int],
        has_aux: bool,
    ) -> None:
        self._name = name
        if getattr(f, "_is_differentiable", False):  # as in NumPy, Python's numbers have double precision
            args = [map_leaves(_as_double, x) if i in positions else x for i, x in enumerate(args)]
        self._around = {graph._key for graph in local.state.graphs}
        self.fresh: set[int] = set()  # the keys of the last results that lie in new memory
        differentiated = leaves_of([args[i] for i in positions])
        others = leaves_of([x for i, x in enumerate(args) if i not in positions] + [*kwargs.values()])
        device = device_among(leaves_of([*args, *kwargs.values()]) if others else differentiated)
        self._is_raw = not any(isinstance(x, Tensor) for x in differentiated)
        self._differentiated = (
            [x for x in differentiated if isinstance(x, Tensor)] if local.state.tracer else []
        )
        is_numpy_code = local.state.is_numpy_code or _is_numpy_call(differentiated, others)

        def record(*args: Any, **kwargs: Any) -> Any:
            return self._record(f, args, kwargs, positions, device, is_numpy_code)

        output = (
            own_copies.call(record, f, args, kwargs, positions, others, device, is_numpy_code)
            if others
            else record(*args, **kwargs)
        )
        if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError(f"{name}: with has_aux, expected the function to return a pair (value, aux)")
        self.aux: Any = output[1] if has_aux else None
        output = output[0] if has_aux else output
        self.output = map_leaves(functools.partial(_as_output, device), output)

    def _record(
        self,
        f: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        positions: list[int],
        device: str | None,
        is_numpy_code: bool,
    ) -> Any:
        """RecordedCall `f` on a new graph, and on copies of the arguments at `positions`."""
        given, state = list(args), local.state
        for i in set(positions):
            given[i] = map_leaves(functools.partial(_copied, device), args[i])
        self.graph = self._begin(given, positions)
        outside = state.is_numpy_code, state.array_device
        try:
            state.is_numpy_code = is_numpy_code
            state.array_device = device or device_among(leaves_of([given[i] for i in positions]))
            with self.graph:
                output = f(*given, **kwargs)
                if storage.noticed:  # views among the results must follow the last writes
                    results = [whole_of(y) for y in leaves_of(output) if isinstance(y, Tensor)]
                    guards.before_reading(results, state)
        finally:
            state.is_numpy_code, state.array_device = outside
        return output

    def _begin(self, given: list[Any], positions: list[int]) -> Graph:
        """Return the graph for the call. This may exchange some of the `given` arguments."""
        return IdleGraph()

    def export(self, tree: Any) -> Any:
        """Return raw arrays, if the arguments were raw and no gradient would be dropped."""
        may_be_tracked = leaves_of(tree) if local.state.graphs else []
        if local.state.batch or any(isinstance(x, Tensor) and is_tracked(x) for x in may_be_tracked):
            return tree
        if not self._is_raw:
            if self._differentiated and (tracer := local.state.tracer):  # which may stand for raw arrays
                tracer.note_raw([tree], self._differentiated)
            return tree
        return map_leaves(
            lambda x: (x if x._key in self.fresh else x.copy()).data if isinstance(x, Tensor) else x, tree
        )


class VjpCall(RecordedCall):
    """A call whose graph tracks only the arguments at `positions`. `inputs` stands for those.

    Inside `vmap`, each member gets those arguments as its own. The graph then records the plain tensors
    behind the batch, so that one ordinary pass gives the gradients of all the members.
    """

    def _new_graph(self) -> Graph:
        return private_graph()

    def _begin(self, given: list[Any], positions: list[int]) -> Graph:
        self._batch, graph = batching.innermost(), self._new_graph()
        for i in set(positions):
            given[i] = map_leaves(functools.partial(self._track, graph), given[i])
        # A write gives a tensor a new node, and the gradient is for the first.
        self.inputs = tuple([map_leaves(self._snapshot, given[i]) for i in positions])
        return graph

    def _track(self, graph: Graph, x: Tensor) -> Tensor:
        if x.dtype not in dtypes.INEXACT:
            raise TypeError(f"{self._name}: expected float arguments to differentiate, got {x.dtype}")
        plain = x
        if self._batch is not None:
            plain = self._batch.lowered(x)
            plain._base, x = None, self._batch.raised(plain)
        plain._own_node().graphs += graph._keys
        return x

    def _snapshot(self, x: Tensor) -> Tensor:
        return x._alias(SNAPSHOT) if self._batch is None else self._batch.raised(whole_of(x)._alias(SNAPSHOT))

    def value(self) -> Any:
        return map_leaves(_identity, self.output)

    def vjp(self, cotangents: Pairs, retain: bool) -> Any:
        """Return the gradients of `inputs`, given outputs with their incoming gradients, or None for 1."""
        seeds = [(y, seed_for(y, cotangent, self._name)) for y, cotangent in cotangents]
        missed = self._missed() if local.state.graphs else []
        gradients = self.linear_map(
            functools.partial(gradients_of, self.graph, retain=retain), seeds, leaves_of(self.inputs)
        )
        self.fresh = {gradient._key for gradient in gradients}
        found = iter([_incomplete(each, missed) for each in gradients] if missed else gradients)
        return tuple([map_leaves(lambda _: next(found), tree) for tree in self.inputs])

    def linear_map(self, run: LinearMap, seeds: Pairs, targets: list[Tensor]) -> list[Tensor]:
        """Return what a pass gives for each target, from the seeds of some other tensors of this call.

        The pass runs on plain tensors. If a `vmap` that began after the call has batched the seeds, those
        get one more leading axis, and `run` is told its length.
        """
        own, batch = self._batch, batching.innermost()
        if own is None and batch is None:
            return run([(x._own_node(), seed) for x, seed in seeds], [x._own_node() for x in targets], None)
        if own is not None and (batch is None or own not in batch.levels):
            raise RuntimeError(
                f"{self._name}: the function ran inside a vmap that has ended; call this there"
            )
        assert batch is not None
        seeds, depth = list(seeds), len(own.levels) if own else 0
        if not any(level.batches(seed) for level in batch.levels[depth:] for _, seed in seeds):
            batch = own
        sizes = [level.size for level in batch.levels[depth:]] if batch else []
        axes, front = range(depth, depth + len(sizes)), range(len(sizes))
        graphs = tuple([graph for graph in local.state.graphs if type(graph) is not IdleGraph])
        with setting("batch", None), setting("graphs", graphs):
            given = [(_plain(own, x)._own_node(), _plain(batch, seed)) for x, seed in seeds]
            nodes, count = [_plain(own, x)._own_node() for x in targets], math.prod(sizes)
            if sizes:
                given = [(node, moveaxis(x, axes, front).reshape(count, *node.shape)) for node, x in given]
            found = run(given, nodes, count if sizes else None)
            if sizes:
                found = [moveaxis(x.reshape(*sizes, *x.shape[1:]), front, axes) for x in found]
        return found if batch is None else list(map(batch.raised, found))

    def _missed(self) -> list[Tensor]:
        """Return the tensors that the closures hold, and that a graph tracks which opened after the call."""
        late = [g for g in local.state.graphs if g._key not in self._around and type(g) is not IdleGraph]
        held = held_by([record.backward for record in self.graph.tape], {}) if late else ()
        return [x for _, x in held if x is not None and any(graph._tracks(x._own_node()) for graph in late)]


class IdleGraph(Graph):
    """A graph that tracks nothing. While it is open, closures and compiled functions run as plain ops."""

    def __init__(self, is_for_tangents: bool = False) -> None:
        super().__init__()
        self._tracks_leaves, self.is_for_tangents = False, is_for_tangents


def private_graph() -> Graph:
    """Return a graph that tracks only the nodes that are given its key."""
    graph = Graph()
    graph._tracks_leaves = False
    return graph


def gradients_of(
    graph: Graph, seeds: Seeds, nodes: list[Node], count: int | None, retain: bool = True
) -> list[Tensor]:
    """Return the gradients of `nodes`, in memory of their own. With a `count`, do that many passes."""
    if count is not None:
        return _batched_gradients_of(graph, seeds, nodes, count)
    totals: dict[Node, Tensor] = {}
    for node, seed in seeds:
        totals[node] = totals[node] + seed if node in totals else seed
    totals = backpropagate(graph, totals, retain, graph._backward_watch())
    return [_taken(totals, node) for node in nodes]


def _taken(totals: dict[Node, Tensor], node: Node) -> Tensor:
    if node not in totals:
        return zeros(node.shape, node.dtype, node.device)
    return totals[node] if local.state.batch is None and is_unshared(totals, node) else totals[node].copy()


def _batched_gradients_of(graph: Graph, seeds: Seeds, nodes: list[Node], count: int) -> list[Tensor]:
    """Do one pass on batched gradients, or one for each if a closure needs real arrays."""

    def one_pass(*given: Tensor) -> list[Tensor]:
        return gradients_of(
            graph, [(node, x) for (node, _), x in zip(seeds, given, strict=True)], nodes, None
        )

    if count > 1 and all(record._definition.is_higher_order for record in graph.tape):
        # Whatever is wrong apart from the batch raises again below.
        with contextlib.suppress(*BAD_INPUT), IdleGraph():
            return Batch(count).map(one_pass, [seed for _, seed in seeds])
    passes = [one_pass(*[seed[i] for _, seed in seeds]) for i in range(count)]
    return [stack(each) for each in zip(*passes, strict=True)]


def _plain(batch: batching.Level | None, x: Tensor) -> Tensor:
    return x if batch is None else batch.lowered(x)


def _copied(device: str | None, value: Any) -> Tensor:
    """Return a copy of an argument, so that its other uses neither join this gradient nor change."""
    if isinstance(value, Tensor):
        return _own_copy(value)
    if type(value) is devices.gpu_array or (device == devices.CPU and type(value) is np.ndarray):
        x = as_tensor(Tensor(pointwise.copy(from_array(value, False)._array, keeps_order=True)), device)
    elif devices.is_array(value):
        x = tensor(value, device=device)
    else:
        return as_tensor(value, device)
    if not x._array.shape:
        zero_d_arrays[x._key] = x
    return x


def _as_output(device: str | None, y: Any) -> Tensor:
    y = y._as_array() if hasattr(y, "_as_array") else y  # as what stands for an `np.matrix` has
    return y if isinstance(y, Tensor) else as_tensor(y, device)


def _as_double(x: Any) -> Any:
    if type(x) is np.matrix:
        raise TypeError(
            "an np.matrix to differentiate would arrive as an array; call np.asmatrix in the function"
        )
    return np.asarray(x)[()] if type(x) in (float, complex) else x


def _is_numpy_call(differentiated: list[Any], others: list[Any]) -> bool:
    """Return whether the function counts as NumPy code, in which `x += v` writes in place.

    It does unless a differentiated argument is a tensor, or all the array arguments are tensors.
    """
    if any(map(own_copies.is_tensor, differentiated)):
        return False
    kinds = {own_copies.is_tensor(x) for x in differentiated + others if hasattr(x, "dtype")}
    return kinds != {True}


@op(higher_order=True)
@declares(keeps_nothing=True)
def _incomplete(gradient: Tensor, missed: list[Tensor]) -> Result:
    """Return `gradient`, which raises if, and only if, it is differentiated for one of `missed`."""

    def refuse(_: Tensor) -> None:
        raise RuntimeError(
            "vjp: the function ran before this graph opened, so what it closes over would get only part "
            "of its gradient. RecordedCall tg.vjp inside the graph, or use detach() of those tensors"
        )

    return Tensor(gradient._array), (lambda gy: gy, refuse)


@op(higher_order=True)
@declares(keeps_nothing=True)
def _identity(x: Tensor) -> Result:
    """Return a new tensor with the same memory and the same gradient."""
    return x._view(x._array), lambda gy: gy


@op(higher_order=True)
@declares(keeps_nothing=True)
def _own_copy(x: Tensor) -> Result:
    """Return a copy that lies in memory as `x` does, so that the same reshapes of it are views."""
    array = x._array
    return Tensor(pointwise.copy(array, keeps_order=True)), lambda gy: gy
