"""How a write reaches the other tensors in the same memory.

A write cannot visit them, since there may be any number. It leaves a *notice* on their storage instead, and
an op reads the notices of its inputs. A view of the written tensor then takes a new node, as a view of the
new values. Any other tensor that would now get a wrong gradient, or surprise its reader, raises or warns.
"""

from typing import NamedTuple

from tapegraph.backend.devices import owner_of
from tapegraph.backend.regions import Footprint, Region
from tapegraph.compiler.lazy import footprint_of
from tapegraph.engine import storage
from tapegraph.engine.node import SNAPSHOT, Node, new_key
from tapegraph.engine.state import is_tracked, local
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.arrays import parts
from tapegraph.utils import source

_MAX_NOTICES = 8  # on one storage, of the `+=` that did not write

_AUGMENTED = (
    "a tracked `x += v`, which makes a new tensor. Write x = x + v if that is meant, or x[...] += v to "
    "change it for all its names"
)


class _Written(NamedTuple):
    """The notice of a recorded write on a base, which now has this node. Its key is the base's."""

    footprint: Footprint
    node: Node


class _LeftBehind(NamedTuple):
    """The notice that `x += v` made a new tensor, and left this memory alone. Its key is the new one's."""

    footprint: Footprint
    key: int
    cause: str


def _notices(x: Tensor) -> dict[int, _Written | _LeftBehind]:
    found = storage.noticed.get(id(owner_of(x._array))) if storage.noticed else None
    return {} if found is None else found.notices


def _post(x: Tensor, key: int, notice: _Written | _LeftBehind) -> None:
    found = storage.noticed[id(owner_of(x._array))] = storage.storage_of(x._array)
    found.notices[key] = notice


def note_write(root: Tensor) -> None:
    """Note a recorded write into a tensor that is no view."""
    root._synced, notices = new_key(), _notices(root)
    if root._key in notices:
        footprint = notices[root._key].footprint
    else:  # it replaces the notices of other tensors on the same elements, or those would pile up
        footprint = footprint_of(root._array)
        for key, notice in list(notices.items()):
            if type(notice) is _Written and notice.footprint == footprint:
                del notices[key]
    _post(root, root._key, _Written(footprint, root._own_node()))


def note_left_behind(x: Tensor, result: Tensor, cause: str = _AUGMENTED) -> None:
    """Note that `x += v`, or another `cause`, gave `result` instead of writing into `x`."""
    notices = _notices(x)
    earlier = [key for key, notice in notices.items() if type(notice) is _LeftBehind]
    if len(earlier) >= _MAX_NOTICES:
        del notices[earlier[0]]
    _post(x, result._key, _LeftBehind(footprint_of(x._array), new_key(), cause))


def note_stored(x: Tensor, values: Tensor) -> None:
    """Withdraw that notice if the result is stored after all, as the last step of `x[i] += v` does."""
    if type(_notices(x).get(values._key)) is _LeftBehind:
        del _notices(x)[values._key]


def read_notices(x: Tensor) -> None:
    """Bring `x` up to date before an op reads it."""
    if x._is_stale() and is_tracked(x):
        root, array, name = x._root, x._array, x._label
        x._node, x._synced = parts.view(root, Region.of(array, root._array), lambda: array)._node, new_key()
        x._own_node().name = name
    notices = _notices(x)
    if len(notices) == 1 and (x if x._base is None else x._base)._key in notices:
        return  # only its own base has been written
    warn_if_left_behind(x)
    for key, notice in list(notices.items()) if is_tracked(x) else ():
        if (
            type(notice) is _Written
            and key != x._root._key
            and x._own_node().key < notice.node.key
            and any(graph._tracks(notice.node) for graph in local.state.graphs)
            and notice.footprint.overlaps(footprint_of(x._array))
        ):
            raise RuntimeError(
                f"a tracked tensor of shape {x.shape} has been written in place through one that shares its "
                "memory but not its gradient, such as its detach() or the result of your own op. "
                "Write into the tensor itself, or into a copy"
            )


def warn_if_left_behind(x: Tensor) -> None:
    notices = _notices(x)
    for key, notice in list(notices.items()) if x._synced != SNAPSHOT and not local.state.in_backward else ():
        if (
            type(notice) is _LeftBehind
            and x._key < notice.key
            and notice.footprint.overlaps(footprint_of(x._array))
        ):
            notices.pop(key, None)
            source.warn(f"this tensor of shape {x.shape} still holds the values from before {notice.cause}")
            return
