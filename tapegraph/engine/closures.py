"""Finds the tensors and raw arrays that an object holds, such as a user's backward closure."""

import dis
import functools
import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any

from tapegraph.backend import devices
from tapegraph.backend.devices import Array

_HOLD_NOTHING = frozenset({int, float, complex, bool, str, type(None)})


def held_by(root: object, seen: dict[int, object]) -> Iterator[tuple[Array, Any]]:
    """Yield each array that `root` holds, however deeply, with its tensor or None. It skips `seen`.

    An object can answer for itself with a method `_held`.
    """
    pending: list[Any] = [root]
    while pending:
        value = pending.pop()
        if (kind := type(value)) in _HOLD_NOTHING or id(value) in seen:
            continue
        seen[id(value)] = value
        if hasattr(kind, "_node"):
            if hasattr(type(value._array), "_held"):  # it stands for another tensor
                pending += value._array._held()
            else:
                yield value._array, value
        elif devices.is_array(value):
            yield value, None
        else:
            pending.extend(_members(value))


def _members(value: Any) -> Iterable[object]:
    if isinstance(value, types.FunctionType):
        named = map(value.__globals__.get, global_names(value.__code__))  # as a notebook's arrays are
        arrays = [each for each in named if hasattr(type(each), "_node") or devices.is_array(each)]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *arrays]
    if isinstance(value, type | types.ModuleType | types.FrameType):
        return []
    return value._held() if hasattr(type(value), "_held") else gc.get_referents(value)


@functools.lru_cache(maxsize=1024)
def global_names(code: types.CodeType) -> set[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return names.union(*(global_names(each) for each in code.co_consts if isinstance(each, types.CodeType)))
