"""`Node`: one value of a tensor, as tapes know it."""

from __future__ import annotations

import itertools
import sys
import weakref
from typing import TYPE_CHECKING, Any

from tapegraph.backend.devices import Array, Shape, owner_of
from tapegraph.backend.dtypes import DType

if TYPE_CHECKING:
    from tapegraph.engine.tensor import Tensor

# Where a value's gradient goes: nowhere, to a tensor's `.grad`, or on through the record that made it.
CONSTANT, LEAF, RESULT = range(3)

# Tensors, nodes and writes take their serial numbers from here, so a larger key means a later event.
new_key = itertools.count(1).__next__

# A view takes a new node when its base's `_synced` is later than its own (`Tensor._is_stale`). These two
# values of `_synced` are later than any write, so a tensor that has one keeps its node. DETACHED marks a view
# that was made under `no_grad`, and SNAPSHOT a snapshot or a view of one.
DETACHED, SNAPSHOT = sys.maxsize - 1, sys.maxsize


class Node:
    """The identity of a value. Records link nodes, and a backward pass keeps a gradient for each.

    A recorded write gives its tensor a new node. A node holds no array and no graph, so the tape keeps
    memory alive only through its closures, and there are no reference cycles.
    """

    __slots__ = (
        *("__weakref__", "device", "dtype", "edited", "graphs", "hooks", "is_parameter", "key"),
        *("kind", "leaf", "memory", "name", "shape", "within"),
    )

    key: int  # from `new_key`
    shape: Shape
    dtype: DType
    device: str
    memory: int  # the id of the array that owns the allocation in which it lies
    kind: int  # CONSTANT, which is false, LEAF or RESULT
    graphs: tuple[int, ...]  # the keys of the graphs that recorded it
    name: str | None
    leaf: weakref.ref[Tensor] | None  # the tensor whose `.grad` it feeds
    is_parameter: bool
    edited: int  # the key of the last write to it that was not recorded
    within: tuple[Node, Any] | None  # for a view that is indexed: its base's node, and its region
    hooks: Any  # set only if the node is in `hooks.hooked`


def new_node(array: Array, device: str, kind: int = CONSTANT, graphs: tuple[int, ...] = ()) -> Node:
    """Return a node for an array's values. Python calls a function faster than it does an `__init__`."""
    node = Node()
    node.key = new_key()
    node.shape = array.shape
    node.dtype = array.dtype
    node.device = device
    node.memory = id(array if array.base is None else owner_of(array))
    node.kind = kind
    node.graphs = graphs
    node.name = node.leaf = node.within = None
    node.is_parameter, node.edited = False, 0
    return node
