"""Subclasses of `str` for the names of scopes and constants, with the extra facts that pictures need."""

import functools
from collections.abc import Iterable

_MAX_SOURCES = 3
_CACHED = 1024  # labels of each kind, since a training loop asks for the same ones in each step


class Visit(str):
    """A scope's name, made anew each time that it is entered, so that `is` tells two calls apart."""

    __slots__ = ()


class Pass(Visit):
    """The scope of a backward pass that is recorded."""

    __slots__ = ()


def shared_visits(a: tuple[str, ...], b: tuple[str, ...]) -> int:
    """Return how many of the outermost scopes are the same objects, and so the same visits."""
    count, most = 0, min(len(a), len(b))
    while count < most and a[count] is b[count]:
        count += 1
    return count


class Origin(str):
    """Stands in for the name of a constant that has none, such as "from images".

    `is_held` says that a module keeps the constant, as it does a buffer, or keeps all that it came from.
    """

    sources: tuple[str, ...] = ()
    is_held = False

    @property
    def is_derived(self) -> bool:
        """Whether it tells what the constant was computed from, and not what the code calls it."""
        return self.sources != (self,)


@functools.lru_cache(_CACHED)
def called(name: str, is_held: bool = False) -> Origin:
    """Return the label for a constant that the code calls `name`, as an argument or an attribute."""
    origin = Origin(name)
    origin.sources, origin.is_held = (name,), is_held
    return origin


def origin_of(names: Iterable[str | None]) -> Origin | None:
    """Return the label for an unrecorded result of tensors with these names or origins."""
    sources: list[str] = []
    is_held = True
    for name in names:
        if type(name) is Origin:
            sources += name.sources
            is_held = is_held and name.is_held
        else:
            is_held = False
            if name:
                sources.append(name)
    return _derived(tuple(dict.fromkeys(sources))[: _MAX_SOURCES + 1], is_held) if sources else None


@functools.lru_cache(_CACHED)
def _derived(sources: tuple[str, ...], is_held: bool) -> Origin:
    shown = sources if len(sources) <= _MAX_SOURCES else (*sources[:_MAX_SOURCES], "...")
    origin = Origin(f"from {', '.join(shown)}")
    origin.sources, origin.is_held = sources, is_held
    return origin
