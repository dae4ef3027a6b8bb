"""Noticing that another thread wrote into tensors while they were being copied or saved."""

import contextlib
from collections.abc import Iterable, Iterator

from tapegraph.engine.node import new_key
from tapegraph.engine.storage import version_of
from tapegraph.engine.tensor import Tensor
from tapegraph.utils.source import warn

REMEDY = "Call state_dict() in the thread that trains, between steps, and hand its result to other threads"


def is_written_since(key: int, x: Tensor) -> bool:
    """Return whether a write into `x` has ended since `new_key` gave `key`, or is under way."""
    return version_of(x._array) > key


@contextlib.contextmanager
def warning_of_writes(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Warn if a tensor is written during the context, in which a `state_dict` copies them."""
    start = new_key()
    yield
    if any(is_written_since(start, x) for x in tensors):
        warn(f"state_dict: the tensors changed while they were copied, so it may mix two steps. {REMEDY}")
