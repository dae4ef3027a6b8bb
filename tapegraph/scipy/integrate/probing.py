"""Calls of a user's function, whose closure may hold tracked tensors that no argument shows.

An adaptive solver picks its points to make the *value* accurate. They can be far too few for the derivative:
at `a = 0`, `a * sin(50 * t)` looks constant. So SciPy is given the values, by `Sampler`, and our own points
are chosen by watching the derivative too, by `Probe`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tapegraph.backend import devices
from tapegraph.engine.backward import backpropagate
from tapegraph.engine.create import tensor
from tapegraph.engine.graph import Graph
from tapegraph.engine.node import Node, new_key
from tapegraph.engine.state import is_tracked, local, no_grad
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import device_for, tensors_in
from tapegraph.utils.trees import map_leaves

Host: TypeAlias = np.ndarray[Any, Any]

DIRECTIONS = 3  # along a single one, a feature of the derivative can vanish by chance


def values_of(tree: Any) -> Any:
    """Return the same lists and tuples, with NumPy's arrays and scalars in place of tensors."""

    def convert(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.numpy()[()]
        return devices.to_host(x) if devices.is_gpu_array(x) else x

    return map_leaves(convert, tree)


class Sampler:
    """Stands between SciPy and a user's function, and notes whether an argument or a result is tracked.

    The calls are recorded, though their results are not used, since the function may keep what it computes.
    """

    def __init__(self, given: Any) -> None:
        self.device, self._takes_tensors = device_for(given), bool(tensors_in(given))
        self.is_tracked = any(map(is_tracked, tensors_in(given)))

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._takes_tensors:
            args = tuple([tensor(x, device=self.device) if isinstance(x, np.ndarray) else x for x in args])
        result = function(*args)
        for x in filter(is_tracked, tensors_in(result)):
            self.is_tracked, self.device = True, x.device
        return values_of(result)


class Probe:
    """Takes a function's derivatives for the tracked tensors that it uses, in a few random directions."""

    def __init__(self) -> None:
        self._random, self._start = np.random.default_rng(0), new_key()
        self._directions: dict[Any, Host] = {}

    def record(self, function: Callable[[], Tensor], state: Tensor | None = None) -> Tensor:
        """Return `function()`, recorded as usual and on a graph of our own, which also tracks `state`."""
        self._graph = Graph()
        self._graph._tracks_leaves = any(graph._tracks_leaves for graph in local.state.graphs)
        self._graph._follows.update(*[graph._follows for graph in local.state.graphs])
        self._state = None if state is None else state._own_node()
        if self._state is not None:
            self._state.graphs += (self._graph._key,)
        with self._graph:
            self._result = function()
        return self._result

    def _pull(self, weights: Any) -> dict[Node, Tensor]:
        y = self._result
        seeds = {y._own_node(): tensor(weights, y.dtype, y.device)}
        with no_grad(), np.errstate(all="ignore"):
            return backpropagate(self._graph, seeds, retain=True)

    def for_state(self, weights: Host) -> Host:
        """Return the gradient of the last result, weighted, for its `state`."""
        found = self._pull(weights)
        return found[self._state].numpy() if self._state in found else np.zeros_like(weights)

    def for_others(self, weights: Any) -> Host:
        """Return the derivative of the last result, weighted, along each direction."""
        total = np.zeros(DIRECTIONS, complex)
        for node, gradient in self._pull(weights).items():
            if node is not self._state and node is not self._result._node:
                # A buffer that the function writes into has a new node in each call.
                key = node if node.key < self._start else (node.memory, node.shape)
                if key not in self._directions:
                    self._directions[key] = self._random.standard_normal((DIRECTIONS, gradient.size))
                total += self._directions[key] @ gradient.numpy().ravel()
        return np.asarray(total.real + total.imag)
