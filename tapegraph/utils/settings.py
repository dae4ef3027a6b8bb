"""An op's arguments other than tensors, kept so that pictures can show them. They keep no array alive.

An internal object among them, such as a pooling geometry, stands for the dict that its `_as_settings` gives.
"""

from collections.abc import Callable, Sequence
from inspect import Signature
from typing import Any, TypeAlias

import numpy as np

Kept: TypeAlias = tuple[list[Any], dict[str, Any]]  # by position and by name, with None for what is not shown

_LITERALS = frozenset({int, float, complex, bool, str, type(None), type(...)})
_NO_KEYWORDS: dict[str, Any] = {}
_MAX_LIST_LENGTH = 16
_GEOMETRY_DEFAULTS = {"padding": 0, "dilation": 1}  # the defaults of what a geometry stands for


def keep(args: Any, kwargs: dict[str, Any]) -> Kept:
    return list(map(_literal, args)), {name: _literal(value) for name, value in kwargs.items()}


def keeper(kinds: Sequence[type], hidden: Sequence[int]) -> Callable[[Any], Kept]:
    """Return a quicker `keep` for positional arguments of these types, with tensors at `hidden`."""
    others = [place for place, kind in enumerate(kinds) if kind not in _LITERALS and place not in hidden]

    def keep_these(args: Any) -> Kept:
        kept = [*args]
        for place in hidden:
            kept[place] = None
        for place in others:
            kept[place] = _literal(args[place])
        return kept, _NO_KEYWORDS

    return keep_these


def by_name(kept: Kept, signature: Signature, with_defaults: bool = False) -> dict[str, Any]:
    """Return the kept settings by parameter name. Names that begin with an underscore are left out."""
    try:
        bound = signature.bind_partial(*kept[0], **kept[1])
    except TypeError:  # a wrapper that takes other arguments than the function it presents
        return {}
    parameters = signature.parameters
    defaults = {name: None if p.default is p.empty else _literal(p.default) for name, p in parameters.items()}
    settings: dict[str, Any] = {}
    for name, parameter in parameters.items():
        value = bound.arguments.get(name, defaults[name])
        if parameter.kind is parameter.VAR_POSITIONAL and value is not None:
            value = _literal(value[0] if len(value) == 1 else value)
        settings.update(value if type(value) is dict else {name: value})
    usual = {} if with_defaults else _GEOMETRY_DEFAULTS | defaults
    return {
        name: value
        for name, value in settings.items()
        if value is not None and not name.startswith("_") and repr(value) != repr(usual.get(name))
    }


def as_text(settings: dict[str, Any]) -> list[str]:
    return [
        f"[{', '.join(map(_text, value))}]"
        if name == "index" and type(value) is tuple
        else f"{name}={_text(value)}"
        for name, value in settings.items()
    ]


def _text(value: Any) -> str:
    if type(value) is tuple:
        return f"({', '.join(map(_text, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, slice):
        ends = (value.start, value.stop) if value.step is None else (value.start, value.stop, value.step)
        return ":".join("" if n is None else str(n) for n in ends)
    if isinstance(value, float | complex):
        return f"{value:.6g}"
    return "..." if value is ... else value.__name__ if isinstance(value, type) else str(value)


def _literal(value: Any) -> Any:
    """Return a copy made of numbers and strings, or None if there can be none."""
    kind = type(value)
    if kind in _LITERALS:
        return value
    if kind is tuple or kind is list:
        members = tuple(value[:_MAX_LIST_LENGTH])
        members = members if _LITERALS.issuperset(map(type, members)) else tuple(map(_literal, members))
        if members.count(None) == len(members):
            return None
        return members if len(value) <= _MAX_LIST_LENGTH else (*members, ...)
    if hasattr(kind, "_as_settings"):
        return value._as_settings()
    if isinstance(value, np.number | np.bool_):
        return value.item()
    return value if isinstance(value, np.dtype | type) else None
