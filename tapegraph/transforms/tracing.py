"""One recorded call of a function, from which the transforms take its derivatives."""

import functools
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
from tapegraph.engine.state import is_tracked, local
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.arrays.arranging import tile
from tapegraph.ops.arrays.creation import zeros_like
from tapegraph.ops.arrays.indexing import zero_d_arrays
from tapegraph.transforms import own_copies
from tapegraph.utils.trees import leaves_of, map_leaves

Pairs = Iterable[tuple[Tensor, Any]]

_PERIOD = 61


class Trace:
    """A call of `f` on a graph that tracks only the arguments at `positions`. `inputs` stands for those."""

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
        self._fresh: set[int] = set()  # the keys of the last gradients, which share no memory
        differentiated = leaves_of([args[i] for i in positions])
        others = leaves_of([x for i, x in enumerate(args) if i not in positions] + [*kwargs.values()])
        device = device_among(leaves_of([*args, *kwargs.values()]) if others else differentiated)
        self._is_raw = not any(isinstance(x, Tensor) for x in differentiated)
        self._differentiated = (
            [x for x in differentiated if isinstance(x, Tensor)] if local.state.tracer else []
        )
        is_numpy_code = local.state.is_numpy_code or _are_numpys(differentiated, others)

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
        """Call `f` on a new graph, and on copies of the arguments at `positions`."""
        self._graph = Graph()
        self._graph._tracks_leaves = False
        given, state = list(args), local.state
        for i in set(positions):
            given[i] = map_leaves(functools.partial(self._track, device), args[i])
        # A write gives a tensor a new node, and the gradient is for the first.
        self.inputs = tuple([map_leaves(_snapshot, given[i]) for i in positions])
        outside = state.is_numpy_code, state.array_device
        try:
            state.is_numpy_code = is_numpy_code
            state.array_device = device or device_among(leaves_of(self.inputs))
            with self._graph:
                output = f(*given, **kwargs)
                if storage.noticed:  # views among the results must follow the last writes
                    guards.before_reading([y for y in leaves_of(output) if isinstance(y, Tensor)], state)
        finally:
            state.is_numpy_code, state.array_device = outside
        return output

    def value(self) -> Any:
        return map_leaves(_identity, self.output)

    def _track(self, device: str | None, value: Any) -> Tensor:
        """Return a copy of an argument, so that its other uses neither join this gradient nor change."""
        if isinstance(value, Tensor):
            x = _own_copy(value)
        elif type(value) is devices.gpu_array or (device == devices.CPU and type(value) is np.ndarray):
            x = as_tensor(Tensor(pointwise.copy(from_array(value, False)._array, keeps_order=True)), device)
        elif devices.is_array(value):
            x = tensor(value, device=device)
        else:
            x = as_tensor(value, device)
        if x.dtype not in dtypes.INEXACT:
            raise TypeError(f"{self._name}: expected float arguments to differentiate, got {x.dtype}")
        if not x._array.shape and devices.is_array(value):
            zero_d_arrays[x._key] = x
        x._own_node().graphs += (self._graph._key,)
        return x

    def pull(self, cotangents: Pairs, retain: bool) -> Any:
        """Return the gradients of `inputs`, given outputs with their incoming gradients, or None for 1."""
        seeds: dict[Node, Tensor] = {}
        for y, cotangent in cotangents:
            node, seed = y._own_node(), seed_for(y, cotangent, self._name)
            seeds[node] = seeds[node] + seed if node in seeds else seed
        missed = self._missed() if local.state.graphs else []
        gradients = backpropagate(self._graph, seeds, retain, self._graph._backward_watch())
        self._fresh = set()

        def gradient_of(x: Tensor) -> Tensor:
            if (node := x._own_node()) not in gradients:
                found = zeros_like(x)
            else:
                found = gradients[node] if is_unshared(gradients, node) else gradients[node].copy()
            self._fresh.add(found._key)
            return _incomplete(found, missed) if missed else found

        return tuple([map_leaves(gradient_of, tree) for tree in self.inputs])

    @property
    def can_push(self) -> bool:
        return all(record._definition.is_higher_order for record in self._graph.tape)

    def pusher(self) -> Callable[[Pairs], Any]:
        """Return the map from some inputs, each with its tangent, to those of `output`: a pull of `pull`."""
        outputs, inputs = leaves_of(self.output), leaves_of(self.inputs)
        moving = [y for y in outputs if y.dtype in dtypes.INEXACT]

        def pull(cotangents: list[Tensor]) -> list[Tensor]:
            return leaves_of(self.pull(zip(moving, cotangents, strict=True), retain=True))

        back = Trace(self._name, pull, [list(map(_arbitrary, moving))], {}, [0], False)
        gradients = {x._key: gradient for x, gradient in zip(inputs, back.output, strict=True)}

        def push(tangents: Pairs) -> Any:
            found = iter(back.pull([(gradients[x._key], tangent) for x, tangent in tangents], retain=True)[0])
            return map_leaves(
                lambda y: next(found) if y.dtype in dtypes.INEXACT else zeros_like(y), self.output
            )

        return push

    def _missed(self) -> list[Tensor]:
        """Return what the closures hold that a graph tracks now, though it did not record the function."""
        late = [graph for graph in local.state.graphs if graph._key not in self._around]
        held = held_by([record.backward for record in self._graph.tape], {}) if late else ()
        return [x for _, x in held if x is not None and any(graph._tracks(x._own_node()) for graph in late)]

    def export(self, tree: Any) -> Any:
        """Return raw arrays, if the arguments were raw and no gradient would be dropped."""
        may_be_tracked = leaves_of(tree) if local.state.graphs else []
        if any(isinstance(x, Tensor) and is_tracked(x) for x in may_be_tracked):
            return tree
        if not self._is_raw:
            if self._differentiated and (tracer := local.state.tracer):  # which may stand for raw arrays
                tracer.note_raw([tree], self._differentiated)
            return tree
        return map_leaves(
            lambda x: (x if x._key in self._fresh else x.copy()).data if isinstance(x, Tensor) else x, tree
        )


def _as_output(device: str | None, y: Any) -> Tensor:
    y = y._as_array() if hasattr(y, "_as_array") else y  # as what stands for an `np.matrix` has
    return y if isinstance(y, Tensor) else as_tensor(y, device)


def _as_double(x: Any) -> Any:
    if type(x) is np.matrix:
        raise TypeError(
            "an np.matrix to differentiate would arrive as an array; call np.asmatrix in the function"
        )
    return np.asarray(x)[()] if type(x) in (float, complex) else x


def _snapshot(x: Tensor) -> Tensor:
    return x._alias(SNAPSHOT)


def _are_numpys(differentiated: list[Any], others: list[Any]) -> bool:
    """Return whether these are the arguments of NumPy code. Floats beside nothing but tensors are not."""
    if any(map(own_copies.is_tensor, differentiated)):
        return False
    kinds = {own_copies.is_tensor(x) for x in differentiated + others if hasattr(x, "dtype")}
    return kinds != {True}


def _arbitrary(y: Tensor) -> Tensor:
    """Return a cotangent for `y`. Any gives a pull's derivative, but zeros would pass every check in it."""
    turn = 1 + 0.7j if y.dtype.kind == "c" else 1
    line = tensor(turn * np.sin(np.arange(1, _PERIOD + 1)), y.dtype, y.device)
    return tile(line, -(-y.size // _PERIOD))[: y.size].reshape(y.shape)


@op(higher_order=True)
@declares(keeps_nothing=True)
def _incomplete(gradient: Tensor, missed: list[Tensor]) -> Result:
    """Return `gradient`, which raises if, and only if, it is differentiated for one of `missed`."""

    def refuse(_: Tensor) -> None:
        raise RuntimeError(
            "vjp: the function ran before this graph opened, so what it closes over would get only part "
            "of its gradient. Call tg.vjp inside the graph, or use detach() of those tensors"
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
