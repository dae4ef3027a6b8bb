"""Runs an elementwise program as one kernel, or reduces its results without storing them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapegraph.kernels import copying, devices, dtypes, elementwise, fused_source, launcher, layouts, symbols
from tapegraph.kernels.common import WARP, WIDEST_ACCESS, address
from tapegraph.kernels.devices import Array, Shape
from tapegraph.kernels.dtypes import DType
from tapegraph.kernels.launcher import Kernel
from tapegraph.kernels.layouts import Layout, Walk
from tapegraph.kernels.programs import Program
from tapegraph.kernels.symbols import Symbol

_LARGE = 2**16  # from here on, one op is faster in our kernel than in CuPy's
_BLOCK, _BLOCKS = 256, 1024  # enough of them to fill a large GPU
_SECTOR = 128  # bytes
_MOST_TURNS, _FEWEST_TURNS = 40, 4  # of a thread that reduces: before the work is shared out, and after


class _Plan(NamedTuple):
    walk: Walk
    kernel: Kernel
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    launches: dict[object, Callable[..., Any]]  # by device
    is_last: bool = True


def run(program: Program, operands: list[Any], shape: Shape, like: Array) -> Sequence[Array]:
    """The results, of that shape and on the device of `like`. `operands` is arrays and numbers."""
    if not launcher.launches(like):
        return program.run_on_host(operands, shape)
    if 0 in shape or not any(found := _layouts(operands)):
        made = (
            [np.empty(shape, each) for each in program.dtypes]
            if 0 in shape
            else program.run_on_host(operands, shape)
        )
        return [devices.to_device(y, devices.device_of(like)) for y in made]
    plan = _mapping(program, found, shape)
    if plan.walk.across and math.prod(shape) >= _LARGE:
        return run(program, _aligned(operands, plan.walk, shape), shape, like)
    return _launch(plan, operands, like)


def reduce(
    program: Program,
    operands: list[Any],
    shape: Shape,
    axes: Shape,
    how: str,
    divisor: float,
    kinds: Sequence[DType],
) -> Sequence[Array]:
    """The "sum", "max" or "min" along `axes` of each result, over `divisor`, with the axes kept.

    The results are floats of one width, and `shape` is not empty. It only launches, and has no twin.
    """
    plan = _reducing(program, _layouts(operands), shape, axes, how, float(divisor), tuple(kinds))
    if plan.walk.across and math.prod(shape) >= _LARGE:
        return reduce(program, _aligned(operands, plan.walk, shape), shape, axes, how, divisor, kinds)
    parts = _launch(plan, operands, next(x for x in operands if hasattr(x, "shape")))
    if plan.is_last:
        return parts
    return reduce(
        identity(parts[0].dtype, len(parts)), list(parts), parts[0].shape, axes, how, divisor, kinds
    )


def suits(array: Array) -> bool:
    """Whether even one op on it should be ours. CuPy's would widen a 16-bit float in a pass of its own."""
    return devices.is_gpu_array(array) and (array.size >= _LARGE or array.dtype in dtypes.HALVES)


def evaluate(name: str, dtype: DType, operands: list[Any]) -> Array:
    """`elementwise.evaluate`, for a float dtype; or with the name "cast" or "keep", that function."""
    return apply(_single, (name, dtype), *operands)[0]


def apply(function: Callable[..., Any], settings: tuple[Any, ...], *operands: Any) -> Sequence[Array]:
    """The results of `function(*settings, *operands)`, which is traced on symbols, as one kernel."""
    return run(*bound(function, settings, operands))


def bound(
    function: Callable[..., Any], settings: tuple[Any, ...], operands: Sequence[Any]
) -> tuple[Program, list[Any], Shape, Array]:
    """The arguments of `run`. An operand is an array, a float or None."""
    arrays = [x for x in operands if hasattr(x, "shape")]
    program = _traced(
        function, settings, *[x if x is None else getattr(x, "dtype", dtypes.float64) for x in operands]
    )
    return program, [operands[i] for i in program.used], _broadcast(*[x.shape for x in arrays]), arrays[0]


@functools.cache
def identity(dtype: DType, count: int = 1) -> Program:
    inputs = [Symbol("input", (), dtype, ()) for _ in range(count)]
    return Program(inputs, inputs)


_broadcast = functools.lru_cache(maxsize=1024)(np.broadcast_shapes)


@functools.lru_cache(maxsize=4096, typed=True)
def _traced(function: Callable[..., Any], settings: tuple[Any, ...], *given: DType | None) -> Program:
    inputs = [Symbol("input", (), dtypes.bool_ if each is None else each, ()) for each in given]
    results = function(
        *settings, *[None if each is None else x for x, each in zip(inputs, given, strict=True)]
    )
    return Program(inputs, results if isinstance(results, tuple) else [results])


def _single(name: str, dtype: DType, *inputs: Symbol) -> Array:
    if name in ("cast", "keep"):
        return inputs[0].astype(dtype) if name == "cast" else elementwise.keep(*inputs)
    return elementwise.evaluate(name, symbols.DEVICE, dtype, list(inputs))


def _layouts(operands: list[Any]) -> tuple[Layout, ...]:
    return tuple(
        [(x.shape, x.strides, address(x) % WIDEST_ACCESS) if hasattr(x, "shape") else None for x in operands]
    )


def _aligned(operands: list[Any], walk: Walk, shape: Shape) -> list[Any]:
    """A tiled copy is far faster than reading an operand across its rows."""
    return [
        copying.copy(x.reshape(shape).transpose(walk.order)).transpose(copying.inverse(walk.order))
        if i in walk.across
        else x
        for i, x in enumerate(operands)
    ]


def _launch(plan: _Plan, operands: list[Any], like: Array) -> Sequence[Array]:
    walk = plan.walk
    if any(walk.spans):
        operands = [
            copying.memory_of(x, *span) if span else x for x, span in zip(operands, walk.spans, strict=True)
        ]
    device = devices.device_of(like)
    if device not in plan.launches:
        plan.launches[device] = plan.kernel._prepared(*operands, walk.struct, *plan.arguments, **plan.options)
    with devices.use(device):
        results = plan.launches[device](*operands, walk.struct, *plan.arguments)
    results = results if type(results) is tuple else (results,)
    return results if walk.back is None else [y.transpose(walk.back) for y in results]


@functools.lru_cache(maxsize=2048)
def _mapping(program: Program, found: tuple[Layout, ...], shape: Shape) -> _Plan:
    walk = layouts.walk(found, program.input_dtypes, program.dtypes, shape, ())
    options = {"shape": tuple([shape[axis] for axis in walk.order]), "size": math.prod(shape) // walk.width}
    return _Plan(walk, fused_source.mapping(program, walk), (), options, {})


@functools.lru_cache(maxsize=2048)
def _reducing(
    program: Program,
    found: tuple[Layout, ...],
    shape: Shape,
    axes: Shape,
    how: str,
    divisor: float,
    kinds: tuple[DType, ...],
) -> _Plan:
    """One pass, over the innermost reduced axes. It leaves `parts` partial results in their place."""
    walk = layouts.walk(found, program.input_dtypes, program.dtypes, shape, axes)
    long = [axis for axis in reversed(walk.order) if shape[axis] > 1]
    kept = list(itertools.takewhile(lambda axis: axis not in axes, long))
    reduced = list(itertools.takewhile(axes.__contains__, long[len(kept) :]))
    inner, rows = (math.prod([shape[axis] for axis in each]) for each in (kept, reduced))
    outer = math.prod(shape) // (inner * rows)
    if reduced and not kept:
        rows //= walk.width
        team = min(WARP, _power_of_two(rows))
        threads, form = outer * team, f"AlongRows<{how.upper()}, {team}>"
    else:
        inner //= walk.width
        least = _SECTOR // (walk.width * program.input_dtypes[0].itemsize)
        across = min(_power_of_two(inner), max(least, _BLOCK // _power_of_two(rows)))
        team = _BLOCK // across
        threads, form = outer * -(-inner // across) * _BLOCK, f"DownColumns<{how.upper()}, {across}>"
    parts = (
        1
        if rows <= _MOST_TURNS * team
        else max(1, min(_BLOCKS * _BLOCK // threads, rows // (_FEWEST_TURNS * team)))
    )
    is_last = parts == 1 and not any(axis in axes for axis in long[len(kept) + len(reduced) :])
    left = {axis: parts if axis == reduced[0] else 1 for axis in reduced}
    options = {
        "shape": tuple([left.get(axis, shape[axis]) for axis in walk.order]),
        "size": -(-threads * parts // WARP) * WARP,
        "block": _BLOCK,
    }
    kernel = fused_source.reducing(
        program, walk, form, list(kinds if is_last else map(dtypes.accumulator, program.dtypes))
    )
    return _Plan(walk, kernel, (outer, rows, inner, parts, divisor if is_last else 1.0), options, {}, is_last)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
