"""Finds out whether memory that a backward closure needs has been written since it was recorded.

Each write moves a clock and stamps the allocation with it. Ops only note the time, and closures are
searched only when the clock has moved.
"""

import dis
import functools
import itertools
import types
import weakref
from collections.abc import Iterable
from typing import Any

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
    pending, seen = [root], {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if not devices.is_array(value):
            pending.extend(_held_by(value))
        elif _stamps.get(id(devices.owner_of(value)), 0) > since:
            return value
    return None


def _held_by(value: Any) -> Iterable[object]:
    if isinstance(value, types.FunctionType):
        cells = value.__closure__ or ()
        named = map(value.__globals__.get, _global_names(value.__code__))
        arrays = [each for each in named if hasattr(type(each), "_data")]  # tensors, as a notebook's are
        return [*map(_contents, cells), *arrays, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, tuple | list | set | frozenset):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, type | types.ModuleType):
        return []
    if hasattr(type(value), "_data"):  # a tensor
        return [value._data]
    slots = getattr(type(value), "__slots__", ())
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> set[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return names.union(*(_global_names(each) for each in code.co_consts if isinstance(each, types.CodeType)))


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never assigned
        return None
