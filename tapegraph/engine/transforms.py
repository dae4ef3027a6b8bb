"""Gradients of functions, called as in JAX."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tapegraph as tg
from tapegraph.engine.backward import backpropagate
from tapegraph.engine.closures import held_by
from tapegraph.engine.create import as_tensor, device_among
from tapegraph.engine.graph import Graph, seed_for
from tapegraph.engine.op import Result, identity, op
from tapegraph.engine.ownership import is_unshared
from tapegraph.engine.state import is_tracked, local
from tapegraph.engine.tensor import Tensor
from tapegraph.engine.trees import leaves_of, map_leaves
from tapegraph.engine.watch import backward_watch
from tapegraph.kernels import devices, dtypes


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of the scalar `f` for the arguments at `argnums`.

    An argument may be a tensor, an array, a float, or lists, tuples and dicts of them. With `has_aux`,
    `f` returns `(value, aux)` and the result is `(gradient, aux)`.

    >>> import tapegraph as tg
    >>> float(tg.grad(tg.grad(lambda x: x**3))(2.0))
    12.0
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but the function gives `(what f returns, gradient)`."""

    @functools.wraps(f)
    def both(*args: Any, **kwargs: Any) -> Any:
        positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]
        if not all(-len(args) <= i < len(args) for i in positions):
            raise TypeError(f"grad: argnums is {argnums}, but the call has {len(args)} positional arguments")
        trace = _Trace("grad", f, args, kwargs, [i % len(args) for i in positions], has_aux)
        y = trace.output
        if not isinstance(y, Tensor) or y.size != 1:
            got = f"shape {y.shape}" if isinstance(y, Tensor) else type(y).__name__
            cure = "pass has_aux=True for (value, aux)" if isinstance(y, tuple) else "sum it"
            raise TypeError(f"grad: expected the function to return a scalar, got {got}; {cure}, or use vjp")
        if y.dtype not in dtypes.FLOATS:
            raise TypeError(f"grad: expected the function to return a float, got {y.dtype}")
        gradients = trace.pull([None], retain=False)
        value = (trace.value, trace.aux) if has_aux else trace.value
        return trace.export((value, gradients if isinstance(argnums, Sequence) else gradients[0]))

    return both


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(f(*primals), pull)`, where `pull(cotangent)` gives a tuple with the gradient of each primal.

    `pull` can be called many times. With `has_aux`, `f` returns `(value, aux)`, and `aux` comes third.
    """
    trace = _Trace("vjp", f, primals, {}, list(range(len(primals))), has_aux)

    def pull(cotangent: Any) -> Any:
        return trace.export(trace.pull(_matching(trace.output, cotangent), retain=True))

    value, aux = trace.export((trace.value, trace.aux))
    return (value, pull, aux) if has_aux else (value, pull)


class _Trace:
    """One call of a function, recorded on a graph that tracks only the chosen arguments."""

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
        self._graph = Graph()
        self._graph._tracks_leaves = False
        self._around = [weakref.ref(graph) for graph in local.state.graphs]
        self._is_raw = not any(isinstance(x, Tensor) for i in positions for x in leaves_of(args[i]))
        device = device_among(leaves_of([*args, kwargs]))
        args = [
            map_leaves(lambda x: self._track(x, device), arg) if i in positions else arg
            for i, arg in enumerate(args)
        ]
        self._inputs = tuple(args[i] for i in positions)
        # `f` gets containers of its own, in case it changes them.
        args = [map_leaves(lambda x: x, arg) if i in positions else arg for i, arg in enumerate(args)]
        with self._graph:
            output = f(*args, **kwargs)
        if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError(f"{name}: with has_aux, expected the function to return a pair (value, aux)")
        self.aux: Any = output[1] if has_aux else None
        output = output[0] if has_aux else output
        self.output = map_leaves(lambda y: y if isinstance(y, Tensor) else as_tensor(y, device), output)
        self.value = map_leaves(identity, self.output)

    def _track(self, value: Any, device: str | None) -> Tensor:
        """A new tensor for an argument, so that other uses of the same one stay out of this gradient."""
        if devices.is_array(value):
            value = value.copy()
        x = identity(value if isinstance(value, Tensor) else as_tensor(value, device))
        if x.dtype not in dtypes.FLOATS:
            raise TypeError(f"{self._name}: expected float arguments to differentiate, got {x.dtype}")
        self._graph._keys.add(x._key)
        return x

    def pull(self, cotangents: list[Any], retain: bool) -> Any:
        seeds: dict[int, Tensor] = {}
        for y, cotangent in zip(leaves_of(self.output), cotangents, strict=True):
            seed = seed_for(y, cotangent, self._name)
            seeds[y._key] = seeds[y._key] + seed if y._key in seeds else seed
        missed = self._missed()
        gradients = backpropagate(self._graph.tape, seeds, retain, backward_watch(self._graph))

        def gradient_of(x: Tensor) -> Tensor:
            if x._key not in gradients:
                return tg.zeros_like(x)
            return gradients[x._key] if is_unshared(gradients, x._key) else gradients[x._key].copy()

        return map_leaves(
            lambda x: _incomplete(gradient_of(x), missed) if missed else gradient_of(x), self._inputs
        )

    def _missed(self) -> list[Tensor]:
        """What the closures hold that a graph tracks now, though it did not record the function."""
        late = [graph for graph in local.state.graphs if all(graph is not each() for each in self._around)]
        held = held_by([record.backward for record in self._graph.tape], {}) if late else ()
        return [x for _, x in held if x is not None and any(graph._tracks(x) for graph in late)]

    def export(self, tree: Any) -> Any:
        """Raw arrays, if the arguments were and no gradient would be dropped."""
        if not self._is_raw or any(isinstance(x, Tensor) and is_tracked(x) for x in leaves_of(tree)):
            return tree
        return map_leaves(lambda x: x.copy().data if isinstance(x, Tensor) else x, tree)


@op(higher_order=True)
def _incomplete(gradient: Tensor, missed: list[Tensor]) -> Result:
    """`gradient`, which raises if, and only if, it is differentiated for one of `missed`."""

    def refuse(_: Tensor) -> None:
        raise RuntimeError(
            "vjp: the function ran before this graph opened, so what it closes over would get only part "
            "of its gradient. Call tg.vjp inside the graph, or use detach() of those tensors"
        )

    return gradient.detach(), (lambda gy: gy, refuse)


def _matching(tree: Any, other: Any) -> list[Any]:
    """What `other` has in the place of each leaf of `tree`."""
    if isinstance(tree, dict) and isinstance(other, dict) and tree.keys() == other.keys():
        return [leaf for key in tree for leaf in _matching(tree[key], other[key])]
    if isinstance(tree, list | tuple) and isinstance(other, list | tuple) and len(tree) == len(other):
        return [leaf for pair in zip(tree, other, strict=True) for leaf in _matching(*pair)]
    if isinstance(tree, dict | list | tuple) or (tree is None) != (other is None):
        raise ValueError("vjp: expected a cotangent with the same lists, tuples and dicts as the output")
    return [] if tree is None else [other]
