"""Nested lists, tuples and dicts. None is an empty one."""

from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """New containers of the same kinds, with `function` of each leaf."""
    if isinstance(tree, dict):
        mapped = tree.copy()
        mapped.update((key, map_leaves(function, value)) for key, value in tree.items())
        return mapped
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([map_leaves(function, value) for value in tree])
    return None if tree is None else function(tree)


def leaves_of(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found
