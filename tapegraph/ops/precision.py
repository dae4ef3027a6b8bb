"""How the ops that `autocast` lowers take their operands."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.backend.devices import CPU
from tapegraph.backend.dtypes import DType
from tapegraph.engine import guards
from tapegraph.engine.arguments import PLAIN, shared_device
from tapegraph.engine.create import as_tensor, device_among
from tapegraph.engine.state import local, setting
from tapegraph.engine.tensor import Tensor, tensor_on
from tapegraph.kernels.matrices import casts
from tapegraph.ops.replaying import scripted

P = ParamSpec("P")
R = TypeVar("R")

TF32 = "tf32"
LOWER: dict[str | None, DType] = {dtype.name: dtype for dtype in dtypes.HALVES}  # by the precision's name
MIXABLE = dtypes.HALVES | {dtypes.float32}
_KEPT = dtypes.INEXACT - MIXABLE  # these are never lowered


def allows_tf32() -> bool:
    return local.state.precision is not None


def mixes(*kinds: DType) -> bool:
    """Whether autocast lets these dtypes meet in a layer."""
    return local.state.precision in LOWER and MIXABLE.issuperset(kinds)


def lowered(*operands: Any) -> list[Any]:
    """Return the operands, with float tensors and arrays in autocast's dtype, unless one is in `_KEPT`.

    No op is recorded. A converted tensor has the node of its original, so its gradient goes straight there.
    """
    state, given = local.state, list(operands)
    if (dtype := LOWER.get(state.precision)) is None:
        return given
    places, tensors = [], []
    for place, x in enumerate(operands):
        if not isinstance(x, Tensor):
            if type(x) in PLAIN or isinstance(x, list | tuple | np.generic):
                continue
            x = given[place] = as_tensor(x, device_among(operands))
        if (own := x._array.dtype) in _KEPT:
            return given
        if own != dtype and own in MIXABLE:
            places.append(place)
            tensors.append(x)
    if not tensors:
        return given
    if state.batch is not None:  # whose tensors have no node to share
        return [x.astype(dtype) if place in places else x for place, x in enumerate(given)]
    guards.before_reading(tensors, state)
    if state.watch is None and devices.is_current(shared_device(tensors) or CPU):
        arrays = casts.together(list(map(scripted, tensors)), dtype)
    else:  # by an op, which goes to its device, and in which a watch sees an overflow
        arrays = [x.detach().astype(dtype)._array for x in tensors]
    for place, x, array in zip(places, tensors, arrays, strict=True):
        given[place] = y = tensor_on(x._device, array)
        y._node = x._node
    return given


def gradient_dtype(x: Tensor) -> DType:
    """Return the dtype that the gradient of a `lowered` operand is to have in the end."""
    return x._array.dtype if x._node is None else x._node.dtype


def autocasts(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate an op so that its operands are `lowered` first. Its closure then keeps the 16-bit copies."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> R:
        if local.state.precision not in LOWER:
            return function(*args, **kwargs)
        if not kwargs:
            return function(*lowered(*args), **kwargs)
        given = lowered(*args, *kwargs.values())
        return function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))

    return call


def at_most_tf32() -> contextlib.AbstractContextManager[None]:
    """Return a context in which autocast allows TF32 only, for an op that must work in float32 inside."""
    return setting("precision", TF32) if local.state.precision in LOWER else contextlib.nullcontext()


def loss_dtype(dtype: DType) -> DType:
    return dtypes.float32 if mixes(dtype) else dtype
