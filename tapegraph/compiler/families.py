"""Lets the steps of a loop share one compiled kernel.

Numbers that may differ between them are left as *holes* in a kernel's text. Kernels whose text differs only
there are one *family*. A hole is a literal while all of a family agree on it, and becomes a parameter once
two differ.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

HOLE = "\0"
MAX_FAMILIES = 4096

Literals: TypeAlias = tuple[str | None, ...]  # for each hole, its text, or None for a parameter

_families: dict[Hashable, Literals] = {}


class Hole(NamedTuple):
    type: str  # in the kernel's language
    value: Any


class Holes(list[Hole]):
    def add(self, kind: str, value: Any) -> str:
        """Return the text that stands for a new hole."""
        self.append(Hole(kind, value))
        return f"{HOLE}{len(self) - 1}{HOLE}"

    def in_order(self, text: str) -> tuple[str, list[Hole]]:
        """Return the text with a bare `HOLE` for each, and the holes in that order."""
        parts = text.split(HOLE)
        return HOLE.join(parts[::2]), [self[int(number)] for number in parts[1::2]]


def shared(families: Sequence[Hashable], own: Sequence[Literals]) -> list[Literals]:
    """Return, for each of some kernels, the literals on which its whole family agrees."""
    known: dict[Hashable, Literals] = {}
    for family, literals in zip(families, own, strict=True):
        before = known.get(family) or _families.get(family, literals)
        known[family] = tuple([a if a == b else None for a, b in zip(before, literals, strict=True)])
    if len(_families) >= MAX_FAMILIES:
        _families.clear()
    _families.update(known)
    return [known[family] for family in families]
