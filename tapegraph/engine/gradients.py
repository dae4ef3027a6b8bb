"""The gradients that a backward pass has summed so far."""

import math
import sys
from collections.abc import Container
from typing import Any, Self

import numpy as np

from tapegraph.backend import devices
from tapegraph.backend.dtypes import HALVES, accumulator
from tapegraph.compiler import pointwise
from tapegraph.engine.node import Node
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Tensor

_MAX_TILES = 8


class Patch:
    """A sparse gradient, such as a slice's, that adds itself into a buffer at the cost of its own size."""

    def add_to(self, buffer: Tensor | None, node: Node) -> Tensor:
        """Add it into a buffer that the pass owns, or into zeros for `node`, and return the buffer."""
        raise NotImplementedError

    def place(self) -> tuple[Any, int] | None:
        """Return its selection and its size, or None. The selection's `misses` tests for overlap."""
        return None

    def moved_to(self, region: Any) -> Self | None:
        """For a view that lies at `region` of its base, return this as a patch of the base, or None."""
        return None


class Gradients:
    """The running total for each node.

    A gradient that a closure returns may be shared, and is never written. Once the pass has made a sum or
    a copy it *owns* that buffer, and patches and the backward of writes then work in it. So a loop of small
    reads and writes hands one buffer down the tape.
    """

    def __init__(self, seeds: dict[Node, Tensor], skips_views: bool, hooked: Container[Node]) -> None:
        self.totals = seeds
        self.hooked = hooked  # the nodes whose whole gradients must be among the totals at some time
        self.owned: set[Node] = set()
        self._skips_views = skips_views  # whether a view's patch may go straight to its base
        # For each 16-bit total that consists of disjoint patches, its *tiles*: its key, and their places.
        self._tiles: dict[Node, tuple[int, list[Any]]] = {}

    def add(self, node: Node, gradient: Tensor | Patch, is_owned: bool = False) -> None:
        if isinstance(gradient, Patch):
            within = node.within if self._skips_views and node not in self.hooked else None
            if within is not None and (moved := gradient.moved_to(within[1])):
                node, gradient = within[0], moved
            if node.dtype in HALVES and self._add_tile(node, gradient):
                return
            buffer = None
            if node in self.totals:
                buffer = self._total(node) if node in self.owned else self.totals[node].copy()
            self.totals[node] = gradient.add_to(buffer, node)
        elif node in self.totals:
            self._tiles.pop(node, None)
            total = self._total(node) if node.dtype in HALVES else self.totals[node]
            if (state := local.state).graphs or state.tracer:
                self.totals[node] = total + gradient
            elif (array := pointwise.add(total._array, gradient._array, node in self.owned)) is total._array:
                self.totals[node] = total
            else:
                self.totals[node] = Tensor(array)
        else:
            self.totals[node] = gradient
            if not is_owned:
                return
        self.owned.add(node)

    def _add_tile(self, node: Node, patch: Patch) -> bool:
        """Add a patch if it overlaps no earlier term, or return False. Such a sum is exact in 16 bits."""
        total, (key, tiles), place = self.totals.get(node), self._tiles.pop(node, (0, [])), patch.place()
        if total is None:
            tiles = []
        elif total._key == key:
            self.owned.add(node)
        else:
            return False
        if place is None or len(tiles) == _MAX_TILES or not all(place[0].misses(each) for each, _ in tiles):
            return False
        self.totals[node], tiles = (total := patch.add_to(total, node)), [*tiles, place]
        self._tiles[node] = total._key, tiles
        if sum([size for _, size in tiles]) == math.prod(node.shape):
            self.owned.discard(node)  # to a dense gradient that follows, they count as one term
        else:
            self.owned.add(node)
        return True

    def _total(self, node: Node) -> Tensor:
        """Return the total to add to. From its third term on, a 16-bit sum is kept in float32."""
        total = self.totals[node]
        if node in self.owned and total._array.dtype in HALVES:
            return total.astype(accumulator(total.dtype))
        return total

    def take(self, node: Node, keeps: bool = False, to_edit: bool = False) -> Tensor | None:
        """Return a node's finished gradient, and remove it unless `keeps`. With `to_edit` it is writable."""
        total = self.totals.get(node) if keeps else self.totals.pop(node, None)
        if total is None:
            return None
        if node not in self.owned:
            return total.copy() if to_edit else total
        if to_edit and not keeps:
            self.owned.remove(node)
            return total
        if total._array.dtype != node.dtype:
            total = total.astype(node.dtype)
            if keeps:
                self.totals[node] = total
        self.owned.remove(node)
        return total.copy() if to_edit else total

    def finish(self) -> dict[Node, Tensor]:
        """Return the totals that are left, each in its node's dtype."""
        for node in [node for node in self.totals if node in self.owned]:
            self.take(node, keeps=True)
        return self.totals


def is_unshared(totals: dict[Node, Tensor], node: Node) -> bool:
    """Return whether only the dict leads to that gradient's memory, so that it can be handed over as it is.

    It must also fill that memory in row-major order.
    """
    if _references(totals, node) != _WHEN_ALONE:
        return False
    array = totals[node]._array
    if (base := array.base) is None:
        return devices.is_packed(array) and devices.owns_memory(array)
    return devices.is_packed(array) and devices.owns_memory(base) and base.nbytes == array.nbytes


def _references(totals: dict[Any, Tensor], node: Any) -> tuple[int, ...]:
    """Return the reference counts of the gradient's tensor, its array, and that array's base."""
    x = totals[node]
    if sys.getrefcount(x) == _TO_A_LONE_TENSOR:
        x._base = None  # nothing will write into it, and its base would count as a holder of the memory
    viewed = sys.getrefcount(x._array if x._array.base is None else x._array.base)
    return sys.getrefcount(x), sys.getrefcount(x._array), viewed


# The counts for a gradient that nothing else refers to. They are measured, because interpreters differ in how
# many references a call itself holds.
_TO_A_LONE_TENSOR = 0
_WHEN_ALONE = _references({0: Tensor(np.empty(1))}, 0)
_TO_A_LONE_TENSOR = _WHEN_ALONE[0]
