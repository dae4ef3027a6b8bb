"""Keeps a transformed function from changing the arguments that are not differentiated.

Such an array usually holds data, and the function may need it to be a real array. But it may be a buffer
that gets tracked values, and then it must be a tensor. Nothing tells which beforehand. So the function first
gets arrays that it cannot harm, and runs again on tensor copies only if it fails to write into one. If it
also changes other state, that may then have happened twice, and there is a warning.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes, recording
from tapegraph.backend.devices import Array, owner_of
from tapegraph.engine.create import asarray
from tapegraph.engine.node import new_key
from tapegraph.engine.state import listening, local
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels.training import random
from tapegraph.transforms.outside_state import fingerprint
from tapegraph.transforms.undo_log import TensorState, UndoLog, put_back
from tapegraph.utils import source
from tapegraph.utils.contexts import Body, restoring
from tapegraph.utils.errors import BAD_INPUT
from tapegraph.utils.trees import leaves_of, map_leaves

# How NumPy, CuPy and we say that an array cannot take a write or a tracked tensor.
_NEEDS_A_TENSOR = "read-only", "drop the gradient", "is not honoured", "Tensor", "output array", "writable"

# A larger NumPy array is made read-only instead, which is free. But `ufunc.at` can ignore that.
_MAX_COPIED_BYTES = 2**22


class _Local(threading.local):
    """The tensors that are raw arrays in a plain call of the step that `capture` is running."""

    stand_ins: frozenset[int] = frozenset()  # by key
    since = sys.maxsize  # and those made after this key


_local = _Local()


@restoring
def standing_for_arrays(tensors: list[Tensor], are_all: bool) -> Body:
    """Let transforms treat these tensors as the raw arrays that their caller gave.

    If those `are_all` the step's array arguments, the same goes for what it computes.
    """
    before = _local.stand_ins, _local.since
    try:
        _local.stand_ins |= {x._key for x in tensors}
        _local.since = min(_local.since, new_key()) if tensors and are_all else _local.since
        yield
    finally:
        _local.stand_ins, _local.since = before


def is_tensor(value: Any) -> bool:
    """Return whether the caller gave a tensor, and not an array or a number."""
    return isinstance(value, Tensor) and value._key < _local.since and value._key not in _local.stand_ins


def _is_lent(value: Any) -> bool:
    """Return whether the function gets this very tensor. Inside `vmap` it gets a copy, as no undo works."""
    return is_tensor(value) and local.state.batch is None


def call(
    run: Callable[..., Any],
    f: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    spared: list[int],
    others: list[Any],
    device: str | None,
    is_numpy_code: bool,
) -> Any:
    """Return `run(*args, **kwargs)`, which calls the user's `f`.

    It protects `others`: all that the arguments hold, but for the positions `spared`.
    """

    def attempt(protect: Callable[[Any], Any]) -> Any:
        made: dict[int, Any] = {}
        given = [x if i in spared else _mapped(protect, x, made) for i, x in enumerate(args)]
        named = {key: _mapped(protect, x, made) for key, x in kwargs.items()}
        return _call_and_undo(lambda: run(*given, **named), list(filter(_is_lent, others)), is_numpy_code)

    if getattr(f, "_is_differentiable", False):  # to which a tensor is as good as an array
        return attempt(functools.partial(_as_buffer, device))
    draws = random.get_rng_state()
    try:
        return attempt(_harmless)
    except BAD_INPUT as error:
        if not (any(map(devices.is_array, others)) and _needs_tensors(error)):
            raise
    if recording.local.step is None and random.get_rng_state() != draws:
        random.set_rng_state(draws)
    if recording.capturing():  # which has no values to compare; the step's first call had
        return attempt(functools.partial(_as_buffer, device))
    # The first run was a part of the second. So if the second changes nothing, nor did the first.
    roots = [f, *[x for x in others if not devices.is_array(x)]]
    before, result = fingerprint(roots), attempt(functools.partial(_as_buffer, device))
    if not before.agrees_with(fingerprint(roots)):
        source.warn(
            "the function ran twice, because it writes tracked values into an array argument that is not "
            "differentiated. It also changes an object, an iterator or a random generator, so the result may "
            "be that of a changed state. Pass tg.asarray(array) for that argument, and it runs once"
        )
    return result


def _harmless(value: Any) -> Any:
    """Return an argument for a first run: a copy of an array, or a read-only view of a large NumPy array."""
    if isinstance(value, np.ndarray) and value.nbytes > _MAX_COPIED_BYTES:
        view = value.view()
        view.flags.writeable = False
        return view
    if devices.is_array(value):
        with devices.use(devices.device_of(value)):
            return value.copy(order="K")
    return value.copy() if isinstance(value, Tensor) and not _is_lent(value) else value


def _as_buffer(device: str | None, value: Any) -> Any:
    """Return an argument for a second run: a copy of an array, which for floats is a tensor."""
    if not devices.is_array(value) or type(value) is np.matrix:
        return _harmless(value)
    if value.dtype not in dtypes.INEXACT:
        return value.copy(order="K")
    return asarray(value.copy(order="K")).to(device or devices.CPU)


def _needs_tensors(error: BaseException | None) -> bool:
    while error is not None and not any(words in str(error) for words in _NEEDS_A_TENSOR):
        error = error.__cause__ or error.__context__
    return error is not None


def _mapped(function: Callable[[Any], Any], tree: Any, made: dict[int, Any]) -> Any:
    """Apply `function` to each array, once for each array. Containers without one stay the caller's."""

    def once(value: Any) -> Any:
        if id(value) not in made:
            made[id(value)] = function(value)
        return made[id(value)]

    changes = any(devices.is_array(x) or (isinstance(x, Tensor) and not _is_lent(x)) for x in leaves_of(tree))
    return map_leaves(once, tree) if changes else tree


class _ArgumentLog(UndoLog):
    """Hears only of writes into the memory that it is told of."""

    def on_use(self, x: Tensor) -> None:
        pass

    def on_array(self, array: Array) -> None:
        pass


def _call_and_undo(call: Callable[[], Any], tensors: list[Tensor], is_numpy_code: bool) -> Any:
    """Return `call()`, and put back any of these tensors into which it recorded a write.

    Other writes stay, since they are how a function updates state such as running statistics. But NumPy
    code cannot know which of its writes are recorded, so there one that is brings all the tensors back.
    """
    if not tensors:
        return call()
    log = _ArgumentLog()
    log.old_memory.update({id(owner_of(x._array)): owner_of(x._array) for x in tensors})
    before = [TensorState.of(each) for x in tensors for each in (x, x._root)]
    result = None
    try:
        with listening(log):
            result = call()
    finally:
        # A recorded write moves `_synced` on. What lies in that memory and is returned must keep its values.
        changed = {id(owner_of(each.array)) for each in before if each.tensor._synced != each.synced}
        written = {id(array) for array, _ in log.values()}
        changed = written if changed and is_numpy_code else changed & written
        result = map_leaves(functools.partial(_moved_out_of, changed), result) if changed else result
        for array, values in log.values():
            if id(array) in changed:
                put_back(array, values)
        for each in before:
            if id(owner_of(each.array)) in changed:
                each.restore()
    return result


def _moved_out_of(memory: set[int], y: Any) -> Any:
    """Return a result with the same node, in memory of its own if it lies in one of those allocations."""
    if not isinstance(y, Tensor) or id(owner_of(y._array)) not in memory:
        return y
    with devices.use(y.device):
        moved = Tensor(y._array.copy())
    moved._node = y._node
    return moved
