"""Finds out whether memory that a backward closure needs has been written since it was recorded.

Each write moves a clock and stamps the allocation with it. Ops only note the time, and closures are
searched only when the clock has moved.
"""

import itertools
import weakref

from tapegraph.engine.closures import held_by
from tapegraph.kernels import devices
from tapegraph.kernels.devices import Array

clock = 0
_ticks = itertools.count(1)
_stamps: dict[int, int] = {}  # by the id of the array that owns the memory


def stamp(array: Array) -> None:
    global clock
    owner = devices.owner_of(array)
    if id(owner) not in _stamps:
        weakref.finalize(owner, _stamps.pop, id(owner), None)
    _stamps[id(owner)] = clock = next(_ticks)


def find_written(root: object, since: int) -> Array | None:
    """An array that `root` holds, however deeply, and that was written after the time `since`."""
    for array, _ in held_by(root, {}):
        if _stamps.get(id(devices.owner_of(array)), 0) > since:
            return array
    return None
