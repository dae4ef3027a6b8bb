"""Runs an elementwise program as one kernel, on any strides, and 16 bytes at a time if they allow."""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapegraph.kernels import copying, devices, dtypes, elementwise, launcher, symbols
from tapegraph.kernels.binding import Struct
from tapegraph.kernels.common import DIVIDER, WIDEST_ACCESS, address, divider
from tapegraph.kernels.devices import Array, Shape
from tapegraph.kernels.dtypes import DType
from tapegraph.kernels.launcher import Kernel
from tapegraph.kernels.programs import Program
from tapegraph.kernels.signature import C_NAMES
from tapegraph.kernels.symbols import Symbol

_LARGE = 2**16  # from here on, one op is faster in our kernel than in CuPy's
# How a thread reads an operand: by value; as the results lie; a run, from elsewhere; or one element for all.
_NUMBER, _ALIKE, _RUN, _ONE = "number", "alike", "run", "one"


class _Plan(NamedTuple):
    kernel: Kernel
    walk: Struct
    spans: list[tuple[int, int] | None]  # for `copying.memory_of`, if the operand is not row-major
    options: dict[str, Any]
    order: Shape | None  # that takes the results from their order in memory to their axes


def run(program: Program, operands: list[Any], shape: Shape, like: Array) -> list[Array]:
    """The results, of that shape and on the device of `like`. `operands` is arrays and numbers."""
    if not launcher.launches(like):
        return program.run_on_host(operands, shape)
    layouts = [
        (x.shape, x.strides, address(x) % WIDEST_ACCESS) if hasattr(x, "shape") else None for x in operands
    ]
    if 0 in shape or not any(layouts):
        return [
            devices.to_device(y, devices.device_of(like)) for y in _without_arrays(program, operands, shape)
        ]
    plan = _plan(program, tuple(layouts), shape)
    given = [
        x if span is None else copying.memory_of(x, *span)
        for x, span in zip(operands, plan.spans, strict=True)
    ]
    results = plan.kernel(*given, plan.walk, **plan.options)
    results = results if type(results) is tuple else (results,)
    return [y.transpose(plan.order) for y in results] if plan.order else list(results)


def suits(array: Array) -> bool:
    """Whether even one op on it should be ours. CuPy's would widen a 16-bit float in a pass of its own."""
    return devices.is_gpu_array(array) and (array.size >= _LARGE or array.dtype in dtypes.HALVES)


def evaluate(name: str, dtype: DType, operands: list[Any]) -> Array:
    """`elementwise.evaluate`, for a float dtype; or with the name "cast" or "keep", that function."""
    arrays = [x for x in operands if hasattr(x, "shape")]
    shape = (
        arrays[0].shape
        if arrays[0].shape == arrays[-1].shape
        else np.broadcast_shapes(*(x.shape for x in arrays))
    )
    program = _single(name, dtype, *[getattr(x, "dtype", dtypes.float64) for x in operands])
    return run(program, operands, shape, arrays[0])[0]


@functools.cache
def _single(name: str, dtype: DType, *given: DType) -> Program:
    inputs = [Symbol("input", (), each, ()) for each in given]
    if name in ("cast", "keep"):
        return Program(inputs, [inputs[0].astype(dtype) if name == "cast" else elementwise.keep(*inputs)])
    return Program(inputs, [elementwise.evaluate(name, symbols.DEVICE, dtype, list(inputs))])


def _without_arrays(program: Program, operands: list[Any], shape: Shape) -> list[Array]:
    return (
        [np.empty(shape, dtype) for dtype in program.dtypes]
        if 0 in shape
        else program.run_on_host(operands, shape)
    )


@functools.lru_cache(maxsize=2048)
def _plan(program: Program, layouts: tuple[tuple[Shape, Shape, int] | None, ...], shape: Shape) -> _Plan:
    arrays = [
        (*each, dtype.itemsize) for each, dtype in zip(layouts, program.input_dtypes, strict=True) if each
    ]
    strides = np.array(
        [
            [0] * (len(shape) - len(own))
            + [0 if n == 1 else step // size for n, step in zip(own, steps, strict=True)]
            for own, steps, _, size in arrays
        ],
        np.int64,
    ).reshape(len(arrays), len(shape))
    order, lengths, merged = _axes(strides, shape)
    width = _width(program, lengths[0], merged, [misalignment // size for *_, misalignment, size in arrays])
    in_results = np.cumprod([1, *lengths[:-1]])
    origins = -(np.minimum(merged, 0) * (np.array(lengths) - 1)).sum(1)
    extents = 1 + (abs(merged) * (np.array(lengths) - 1)).sum(1)

    spans: list[tuple[int, int] | None] = []
    modes, numbers = [], iter(range(len(arrays)))
    for layout in layouts:
        if layout is None:
            modes.append(_NUMBER)
            spans.append(None)
            continue
        own, steps, _, size = arrays[i := next(numbers)]
        modes.append(_ALIKE if (merged[i] == in_results).all() else _RUN if merged[i, 0] == 1 else _ONE)
        is_packed = all(
            n == 1 or step == size * math.prod(own[axis + 1 :])
            for axis, (n, step) in enumerate(zip(own, steps, strict=True))
        )
        spans.append(None if is_packed else (int(origins[i]), int(extents[i])))
    axes = len(lengths) if {_RUN, _ONE} & set(modes) else 1
    merged[:, 0] *= width
    fields = [
        ("lengths", DIVIDER, (axes,)),
        ("strides", "i8", (len(arrays), axes)),
        ("origins", "i8", (len(arrays),)),
    ]
    walk = Struct(
        np.dtype(fields),
        list(map(divider, [lengths[0] // width, *lengths[1:axes]])),
        merged[:, :axes],
        origins,
    )
    options = {"shape": tuple(shape[axis] for axis in order), "size": math.prod(shape) // width}
    back = None if order == sorted(order) else tuple(np.argsort(order).tolist())
    return _Plan(_kernel(_source(program, modes, axes, width)), walk, spans, options, back)


def _axes(strides: Array, shape: Shape) -> tuple[list[int], list[int], Array]:
    """The results' axes in memory, outermost first, as the first whole operand has them.

    Then the lengths and the operands' strides, innermost first, of what is left when neighbours merge.
    """
    long = [axis for axis, n in enumerate(shape) if n > 1]
    leader = next((row for row in strides if row[long].all()), None)
    moved = iter(long if leader is None else sorted(long, key=lambda axis: -abs(leader[axis])))
    order = [next(moved) if n > 1 else axis for axis, n in enumerate(shape)]
    lengths: list[int] = []
    columns: list[Array] = []
    for axis in reversed([axis for axis in order if shape[axis] > 1]):
        if lengths and (strides[:, axis] == columns[-1] * lengths[-1]).all():
            lengths[-1] *= shape[axis]
        else:
            lengths.append(shape[axis])
            columns.append(strides[:, axis])
    return order, lengths or [1], np.stack(columns or [np.ones(len(strides), np.int64)], 1)


def _width(program: Program, length: int, strides: Array, misalignments: list[int]) -> int:
    if not np.isin(strides[:, 0], [0, 1]).all():
        return 1
    runs = strides[:, 0] == 1
    narrowest = min(
        max(dtype.itemsize, 2 if dtype in dtypes.FLOATS else 4)
        for dtype in program.input_dtypes + program.dtypes
    )
    return math.gcd(
        WIDEST_ACCESS // narrowest, length, *strides[runs, 1:].flat, *np.array(misalignments)[runs]
    )


def _source(program: Program, modes: list[str], axes: int, width: int) -> str:
    loads: list[str] = []
    parameters, inputs = [], []
    for i, (mode, dtype) in enumerate(zip(modes, program.input_dtypes, strict=True)):
        if mode == _NUMBER:
            parameters.append(f"{C_NAMES[dtype]} x{i}")
            inputs.append(f"x{i}")
            continue
        offset = "thread * WIDTH" if mode == _ALIKE else f"walk.offset({len(loads)}, thread)"
        parameters.append(f"const {C_NAMES[dtype]}* __restrict__ x{i}")
        loads.append(f"const auto in{i} = load<{1 if mode == _ONE else 'WIDTH'}>(x{i} + {offset});")
        inputs.append(f"in{i}.at[{0 if mode == _ONE else 'k'}]")
    results = list(enumerate(map(C_NAMES.get, program.dtypes)))
    parameters += ["Steps walk", *(f"{kind}* __restrict__ y{i}" for i, kind in results), "Index size"]
    return "\n".join(
        [
            f"constexpr int WIDTH = {width};",
            f"using Steps = Walk<{len(loads)}, {axes}>;",
            f"template <typename Index> __global__ void fused({', '.join(parameters)}) {{",
            "for (Index thread : tg::each(size)) {",
            *loads,
            *(f"Pack<{kind}, WIDTH> out{i};" for i, kind in results),
            "#pragma unroll",
            "for (int k = 0; k < WIDTH; ++k) {",
            *program.in_c(inputs),
            *(f"out{i}.at[k] = v{number};" for i, number in enumerate(program.results)),
            "}",
            *(f"store(y{i} + thread * WIDTH, out{i});" for i, _ in results),
            "}}",
        ]
    )


@functools.lru_cache(maxsize=2048)
def _kernel(source: str) -> Kernel:
    return Kernel(f"{_header()}\n{source}")


@functools.cache
def _header() -> str:
    return launcher.read(Path(__file__).with_suffix(".cuh"))
