"""Small uploads that do not wait for the GPU."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tapegraph.backend import driver
from tapegraph.backend.binding import Binding, Struct
from tapegraph.backend.devices import Array
from tapegraph.backend.plans import Operands, planned

_MAX_WORDS = 256  # in one launch of `store_words`
_STORE = driver.Function(driver.read(Path(__file__).with_suffix(".cu")), "store_words")


def send(words: np.ndarray[Any, Any], to: Array) -> None:
    """Copy a few 64-bit words to a GPU, on the current stream. The caller may change them at once.

    They go as a kernel's parameters. A copy that does not wait would need pinned memory, and an event to
    tell when that is free again.
    """
    if to.size <= _MAX_WORDS:
        _store((Struct.of_bytes(words.tobytes().ljust(8 * _MAX_WORDS, b"\0")), to))
        return
    for start in range(0, len(words), _MAX_WORDS):
        send(words[start : start + _MAX_WORDS], to[start : start + _MAX_WORDS])


def sender(words: np.ndarray[Any, Any], to: Array) -> Callable[[], None]:
    """Return a quicker `send` for a caller that sends the same array again and again."""
    if to.size > _MAX_WORDS:
        return functools.partial(send, words, to)
    operands = Struct.of_bytes(bytes(8 * _MAX_WORDS)), to
    bound = _bind_store(operands)
    cell, bound.numbers = bound.cells[0].view(np.uint64)[: len(words)], []
    launch = _STORE.plan_bound(bound, operands, operands)

    def send_again() -> None:
        cell[:] = words
        launch(operands)

    return send_again


@planned
def _store(operands: Operands) -> driver.Launch:
    return _STORE.plan_bound(_bind_store(operands), operands, operands)


def _bind_store(operands: Operands) -> Binding:
    return Binding(_STORE.signature, _STORE.name, operands[:1], operands[1:], None, None, _MAX_WORDS, {})
