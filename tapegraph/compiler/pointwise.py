"""Chooses how elementwise work runs: as one kernel of ours, or as calls to NumPy or CuPy.

The ops ask here, so that none of them looks at the device.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes, elementwise, recording
from tapegraph.backend.common import CACHED_ELEMENTS
from tapegraph.backend.devices import CPU, Array
from tapegraph.backend.dtypes import DType
from tapegraph.compiler import fused, lazy

Kind = DType | type | None  # of an operand: an array's dtype, a Python number's type, or None for none

_ones: dict[tuple[DType, str], Array] = {}
_FULL = dtypes.float32, dtypes.float64
_ALWAYS_OURS = {"remainder", "floor_divide"}  # CuPy's go through the rounded quotient, and lose digits
_PASSES = {"input": 0, "constant": 0, "cast": 0, "keep": 2, "where": 2}  # over memory; any other step takes 1


def evaluate(name: str, device: str, dtype: DType, operands: Sequence[Any]) -> Array:
    """Return the array function `name` of arrays and Python numbers, all taken as `dtype`."""
    if lazy.among(operands):
        return lazy.apply(operands, fused.single, name, dtype)[0]
    should_fuse = devices.is_gpu_array if name in _ALWAYS_OURS else fused.should_fuse
    if dtype in dtypes.INEXACT and any(map(should_fuse, operands)):
        return fused.evaluate(name, dtype, operands)
    return elementwise.evaluate(name, device, dtype, list(operands))


def specialise(name: str, device: str, dtype: DType, kinds: Sequence[Kind]) -> Callable[..., Array]:
    """Return `evaluate` as a function of the operands alone, for an inexact dtype and these kinds."""
    is_direct = dtype in _FULL and all(kind is float or kind is int or kind == dtype for kind in kinds)
    if is_direct and device == CPU:
        return elementwise.function(name, device)
    has_integer, arrays = any(kind is int for kind in kinds), [isinstance(kind, np.dtype) for kind in kinds]
    first, last = 0 if arrays[0] else -1, -1 if arrays[-1] else 0
    # `evaluate` chooses by the same sizes.
    is_always_ours = name in _ALWAYS_OURS or any(kinds[i] in dtypes.HALVES for i in (first, last))
    least = np.inf if device == CPU else 0 if is_always_ours else fused.WORTH_COMPILING

    def run(*operands: Any) -> Array:
        if has_integer:  # CuPy refuses a huge one
            operands = tuple([float(x) if type(x) is int else x for x in operands])
        if operands[first].size >= least or operands[last].size >= least:
            return fused.apply(operands, fused.single, name, dtype)[0]
        if is_direct:
            return elementwise.function(name, device)(*operands)
        return elementwise.evaluate(name, device, dtype, list(operands))

    return run


def add(a: Array, b: Array, may_overwrite: bool) -> Array:
    """Return the sum of two inexact arrays of one shape. If `may_overwrite`, that may be `a` itself."""
    if type(a) is not np.ndarray and fused.should_fuse(a):
        return fused.evaluate("add", dtypes.promote(a.dtype, b.dtype), (a, b))
    if a.dtype != b.dtype:
        return elementwise.widen(a) + elementwise.widen(b)
    if may_overwrite:
        a += b
        return a
    return a + b


def copy(array: Array, keeps_order: bool = False) -> Array:
    """Return a copy. With `keeps_order`, its axes lie in memory in the same order."""
    return array.copy(order="K") if keeps_order and not array.flags.c_contiguous else fused.copy(array)


def cast(array: Array, dtype: DType, copy: bool) -> Array:
    if array.dtype != dtype and dtype in dtypes.INEXACT and fused.should_fuse(array):
        return fused.evaluate("cast", dtype, [array])
    return array.astype(dtype, copy=copy)


def keep(x: Array, mask: Array) -> Array:
    """Return `x` where `mask` holds, and 0 elsewhere."""
    return fused.evaluate("keep", x.dtype, [x, mask]) if fused.should_fuse(x) else elementwise.keep(x, mask)


def is_seen_nonzero(array: Array) -> bool:
    """Return whether some element is not 0. While a CUDA graph is captured it has no values, so False."""
    return not recording.capturing() and bool(devices.to_host(array).any())


def one(dtype: DType, device: str) -> Array:
    """Return a 0-d array of 1, which is shared so that a backward pass starts without a launch."""
    if (dtype, device) not in _ones:
        with devices.use(device):
            made = devices.xp_on(device).ones((), dtype)
        if recording.capturing():
            return made
        if device != CPU:
            made.get()  # which waits, so that it is ready for any stream
        _ones[dtype, device] = made
    return _ones[dtype, device]


def is_shared(array: Array) -> bool:
    """Return whether `array` is what `one` gives, or a view of that."""
    return devices.owner_of(array) is _ones.get((array.dtype, devices.device_of(array)))


def bind(
    function: Callable[..., Any], setting: Any, like: Array, kinds: Sequence[Kind]
) -> Callable[..., Array]:
    """Return the function that gives the one result of `fused.apply(operands, function, setting)`.

    The last operand has the result's shape, and is an array `like` this one. Unless that is large, the
    program's steps run as plain calls.
    """
    if type(like) is lazy.LazyArray:
        return lambda *operands: fused.apply(operands, function, setting)[0]
    device = devices.device_of(like)
    samples = [None if k is None else k(0) if isinstance(k, type) else np.zeros((), k) for k in kinds]
    program = fused.traced(samples, function, (setting,))[0]
    by_steps, used = program.in_python(device), program.used
    scalars = [
        dtype.type if isinstance(kinds[place], type) else None
        for place, dtype in zip(used, program.input_dtypes, strict=True)
    ]
    is_as_given = len(used) == len(kinds) and not any(scalars)
    passes = sum(_PASSES.get(step.function, 1) for step in program.steps)
    # NumPy gains from working on a cache's worth at a time only if a temporary is read again. On a GPU, a
    # kernel of ours is worth compiling for a small array only if it saves several launches.
    limit = (CACHED_ELEMENTS if passes > 1 else np.inf) if device == CPU else -1 if passes > 2 else np.inf

    def run(*operands: Any) -> Array:
        if operands[-1].size > limit or (device is not CPU and fused.should_fuse(operands[-1])):
            return fused.apply(operands, function, setting)[0]
        if is_as_given:
            return by_steps(*operands)
        given = [operands[i] if to is None else to(operands[i]) for i, to in zip(used, scalars, strict=True)]
        return by_steps(*given)

    return by_steps if device == CPU and is_as_given and limit == np.inf else run
