"""Runs an elementwise program as one kernel, or reduces its results without storing them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import copying, devices, driver, dtypes, elementwise, launcher
from tapegraph.backend.common import WARP, WIDEST_ACCESS, power_of_two, threads_for
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.plans import WIDEST_PACK, Operands, planned, planned_for_any_size
from tapegraph.compiler import fused_source, layouts, lazy, loops, symbols
from tapegraph.compiler.layouts import Walk
from tapegraph.compiler.programs import Program
from tapegraph.compiler.symbols import Symbol

WORTH_COMPILING = 2**13  # elements; below this one op is left to CuPy, which needs fewer kernels
_LARGE = 2**16  # from here on, it pays to copy an operand that lies across the others
_BLOCK, _BLOCKS = 256, 1024  # enough of them to fill a large GPU
_SECTOR = 128  # bytes
_MAX_TOTALS = 4096
_MAX_TURNS, _MIN_TURNS = 40, 4  # rows per thread: more than the first are split, down to the second


Work = Callable[[Operands], Sequence[Array]]


def run(program: Program, operands: Operands, shape: Shape, like: Array) -> Sequence[Array]:
    """Return a program's results for arrays and numbers, with that shape and on the device of `like`."""
    if type(like) is lazy.LazyArray:
        return lazy.run(like.memory.trace, program, operands, shape)
    if not launcher.launches(like):
        if math.prod(shape) < loops.MIN_SIZE:
            return program.run_on_host(operands, shape)
        return _run_on_host(operands, program, shape)
    return _run(operands, program, shape, devices.device_of(like))


def _on_host(operands: Operands, program: Program, shape: Shape) -> Work:
    return loops.plan(program, operands, shape) or functools.partial(program.run_on_host, shape=shape)


_run_on_host = planned(_on_host)


def _plan_for_a_layout(operands: Operands, function: Callable[..., Any], *settings: Any) -> Work:
    program, shape, like = traced(operands, function, settings)
    if lazy.among(operands):
        work = functools.partial(lazy.run, lazy.trace_among(operands), program, shape=shape)
        return on_used(program, operands, lambda _: work)
    if not launcher.launches(like):
        return on_used(program, operands, lambda used: _on_host(used, program, shape))
    return on_used(program, operands, lambda used: _mapping(used, program, shape, devices.device_of(like)))


def _plan_for_any_size(
    operands: Operands, is_wide: bool, function: Callable[..., Any], *settings: Any
) -> Callable[[Operands, Shape, int], Sequence[Array]]:
    program, shape, _ = traced(operands, function, settings)
    used, length = [operands[i] for i in program.used], WIDEST_PACK if is_wide else WIDEST_PACK - 1
    if not (program.has_c_form and any(hasattr(x, "shape") for x in used)):
        return lambda given, *_: _apply_to_a_layout(given, function, *settings)
    lines: list[layouts.Layout] = [
        None if not hasattr(x, "shape") else ((length,), (x.itemsize,), 0) if x.ndim else ((), (), 0)
        for x in used
    ]
    walk = layouts.walk(lines, program.input_dtypes, program.dtypes, (length,), ())
    kernel, places = fused_source.mapping(program, walk), program.used
    launch = kernel.plan(used, (*used, walk.struct), shape=shape, block=_BLOCK, per_thread=walk.width)
    if len(used) == len(operands):
        return launch
    return lambda given, shape, size: launch([given[i] for i in places], shape, size)


_apply_to_a_layout = planned(_plan_for_a_layout)

# `apply(operands, function, *settings)` computes `function(*settings, *operands)`, which is traced on
# symbols, as one kernel. An operand is an array, a number or None.
apply = planned_for_any_size(_plan_for_any_size, _apply_to_a_layout)


def should_fuse(array: Array) -> bool:
    """Return whether a lone op on it should be fused. CuPy would widen a 16-bit float in an extra pass."""
    return type(array) is devices.gpu_array and (
        array.size >= WORTH_COMPILING or array.dtype in dtypes.HALVES
    )


def evaluate(name: str, dtype: DType, operands: Operands) -> Array:
    """Run `elementwise.evaluate` for an inexact dtype, or `cast` or `keep`, as one kernel."""
    return apply(operands, single, name, dtype)[0]


def copy(array: Array) -> Array:
    """Return a copy in any layout. A kernel costs the host less than asking the driver for a copy."""
    if (
        type(array) is devices.gpu_array
        and array.dtype in dtypes.INEXACT
        and (not array.ndim or should_fuse(array))
    ):
        return apply((array,), single, "cast", array.dtype)[0]
    return copying.copy(array)


def traced(
    operands: Operands, function: Callable[..., Any], settings: tuple[Any, ...]
) -> tuple[Program, Shape, Array]:
    """Return the program, the shape of its results, and an array on their device."""
    arrays = [x for x in operands if hasattr(x, "shape")]
    kinds = [x if x is None else x.dtype if hasattr(x, "dtype") else np.result_type(x, 0.0) for x in operands]
    return _traced(function, settings, *kinds), np.broadcast_shapes(*[x.shape for x in arrays]), arrays[0]


def on_used(program: Program, operands: Operands, plan: Callable[[Operands], Work]) -> Work:
    """Return a plan that takes all the operands, from a planner for those that the program reads."""
    used = program.used
    work = plan([operands[i] for i in used])
    return work if len(used) == len(operands) else lambda given: work([given[i] for i in used])


@functools.cache
def identity(dtype: DType, count: int = 1) -> Program:
    inputs = [Symbol("input", (), dtype, ()) for _ in range(count)]
    return Program(inputs, inputs)


@functools.lru_cache(maxsize=4096, typed=True)
def _traced(function: Callable[..., Any], settings: tuple[Any, ...], *given: DType | None) -> Program:
    inputs = [Symbol("input", (), dtypes.bool_ if each is None else each, ()) for each in given]
    results = function(
        *settings, *[None if each is None else x for x, each in zip(inputs, given, strict=True)]
    )
    return Program(inputs, results if isinstance(results, tuple) else [results])


def single(name: str, dtype: DType, *inputs: Symbol) -> Array:
    """Trace one array function, or `cast` or `keep`."""
    if name in ("cast", "keep"):
        return inputs[0].astype(dtype) if name == "cast" else elementwise.keep(*inputs)
    return elementwise.evaluate(name, symbols.DEVICE, dtype, list(inputs))


def _walk(operands: Operands, program: Program, shape: Shape, reduced: Shape) -> Walk:
    found = [
        (x.shape, x.strides, x.data.ptr % WIDEST_ACCESS) if hasattr(x, "shape") else None for x in operands
    ]
    return layouts.walk(found, program.input_dtypes, program.dtypes, shape, reduced)


def _after_aligning(operands: Operands, walk: Walk, shape: Shape, plan: Callable[[Operands], Work]) -> Work:
    """Plan to first copy the operands whose axes lie in another order, since strided reads are slow."""

    def aligned(given: Operands) -> Operands:
        return [
            copying.copy(x.reshape(shape).transpose(walk.order)).transpose(copying.inverse(walk.order))
            if i in walk.across
            else x
            for i, x in enumerate(given)
        ]

    work = plan(aligned(operands))
    return lambda given: work(aligned(given))


def _launching(
    operands: Operands,
    kernel: driver.Function,
    walk: Walk,
    settings: tuple[Any, ...],
    shape: Shape,
    size: int,
) -> Work:
    """Plan a launch whose results have that shape, and lie in the walk's order."""
    flat = [copying.memory_of(x, *span) if span else x for x, span in zip(operands, walk.spans, strict=True)]
    stored, back = shape if walk.back is None else tuple([shape[axis] for axis in walk.order]), walk.back
    work = kernel.plan(operands, (*flat, walk.struct, *settings), shape=stored, size=size, block=_BLOCK)
    return work if back is None else lambda given: [y.transpose(back) for y in work(given)]


def _mapping(operands: Operands, program: Program, shape: Shape, device: str) -> Work:
    if 0 in shape:
        return lambda _: [devices.to_device(np.empty(shape, each), device) for each in program.dtypes]
    if not any(hasattr(x, "shape") for x in operands):
        return lambda given: [devices.to_device(y, device) for y in program.run_on_host(given, shape)]
    if not program.has_c_form:
        return functools.partial(program.run_by_steps, shape=shape, device=device)
    walk = _walk(operands, program, shape, ())
    if walk.across and math.prod(shape) >= _LARGE:
        return _after_aligning(operands, walk, shape, lambda given: _mapping(given, program, shape, device))
    return _launching(
        operands, fused_source.mapping(program, walk), walk, (), shape, math.prod(shape) // walk.width
    )


_run = planned(_mapping)


class Reduction(NamedTuple):
    axes: Shape
    how: str  # "sum", "max" or "min"
    divisor: float
    dtypes: Sequence[DType]  # of the results
    keepdims: bool = True


def reducing(operands: Operands, program: Program, shape: Shape, reduction: Reduction) -> Work:
    """Plan a reduction on a GPU, of floats of one width and a shape that is not empty.

    Each pass is over the innermost reduced axes, and leaves `parts` partial results in their place.
    """
    axes, how = reduction.axes, reduction.how
    walk = _walk(operands, program, shape, axes)
    if walk.across and math.prod(shape) >= _LARGE:
        return _after_aligning(
            operands, walk, shape, lambda given: reducing(given, program, shape, reduction)
        )
    long = [axis for axis in reversed(walk.order) if shape[axis] > 1]
    kept = list(itertools.takewhile(lambda axis: axis not in axes, long))
    reduced = list(itertools.takewhile(axes.__contains__, long[len(kept) :]))
    inner, rows = (math.prod([shape[axis] for axis in each]) for each in (kept, reduced))
    outer = math.prod(shape) // (inner * rows)
    if reduced and not kept:
        rows //= walk.width
        team = min(WARP, power_of_two(rows))
        threads, form = outer * team, f"AlongRows<{how.upper()}, {team}>"
    else:
        inner //= walk.width
        least = _SECTOR // (walk.width * program.input_dtypes[0].itemsize)
        across = min(power_of_two(inner), max(least, _BLOCK // power_of_two(rows)))
        team = _BLOCK // across
        threads, form = outer * -(-inner // across) * _BLOCK, f"DownColumns<{how.upper()}, {across}>"
    parts = 1
    if rows > _MAX_TURNS * team:
        parts = max(1, min(_BLOCKS * _BLOCK // threads, rows // (_MIN_TURNS * team)))
        if threads == WARP:  # so that one more pass finishes a total
            parts = min(parts, _MAX_TOTALS)
    is_last = parts == 1 and not any(axis in axes for axis in long[len(kept) + len(reduced) :])
    left = tuple(
        [n if axis not in reduced else parts if axis == reduced[0] else 1 for axis, n in enumerate(shape)]
    )
    kinds = list(reduction.dtypes if is_last else map(dtypes.accumulator, program.dtypes))
    if is_last and not reduction.keepdims:
        left = tuple([n for axis, n in enumerate(left) if axis not in axes])
        walk = layouts.without(walk, axes)
    settings = outer, rows, inner, parts, float(reduction.divisor) if is_last else 1.0
    kernel, size = fused_source.reducing(program, walk, form, kinds), threads_for(threads * parts)
    work = _launching(operands, kernel, walk, settings, left, size)
    if is_last:
        return work
    like = next(x for x in operands if hasattr(x, "shape"))
    stored = [left[axis] for axis in walk.order]
    partial = [
        devices.xp_of(like).empty(stored, each).transpose(copying.inverse(walk.order)) for each in kinds
    ]
    rest = reducing(partial, identity(kinds[0], len(kinds)), left, reduction)
    return lambda given: rest(work(given))
