"""Sums, means and extremes. CuPy's are slow along leading axes, as in the gradient of a bias."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes, launcher
from tapegraph.backend.common import CACHED_ELEMENTS
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.elementwise import cast, joined, parts, widen
from tapegraph.backend.plans import Operands, planned
from tapegraph.compiler import fused, lazy, lazy_sums, loops, symbols
from tapegraph.compiler.programs import Program, chunks, part_of

_HOW = {"sum": "sum", "mean": "sum", "max": "max", "min": "min"}
_MIN_KERNEL_SIZE = 2**10  # below this, a kernel of our own is not worth compiling
_MAX_SERIAL_ADDS = 1024  # of float32 additions one after another; NumPy sums a longer one in float64


def reduce(x: Array, method: str, axes: Shape, keepdims: bool = False) -> Array:
    """Reduce as the array method of that name does.

    A float keeps its dtype, though 16-bit ones are reduced in float32.
    """
    if type(x) is lazy.LazyArray:
        return lazy_sums.reduce(x, method, axes, keepdims)
    if x.dtype not in dtypes.INEXACT or type(x) is symbols.Symbol:
        return getattr(x, method)(axis=axes, keepdims=keepdims)
    options = {}
    if not launcher.launches(x):
        if (
            method in ("sum", "mean")
            and x.size > _MAX_SERIAL_ADDS
            and _serial_adds(x, axes) > _MAX_SERIAL_ADDS
        ):
            options["dtype"] = dtypes.promote(x.dtype, dtypes.float64)
    elif method in _HOW and x.size >= _MIN_KERNEL_SIZE:
        if x.dtype.kind == "c":
            return joined(reduce(parts(x), method, axes, keepdims))
        return _reduce((x,), method, axes, keepdims)[0]
    return cast(getattr(widen(x), method)(axis=axes, keepdims=keepdims, **options), x.dtype)


@planned
def _reduce(operands: Operands, method: str, axes: Shape, keepdims: bool) -> fused.Work:
    (x,) = operands
    divisor = math.prod([x.shape[axis] for axis in axes]) if method == "mean" else 1
    reduction = fused.Reduction(axes, _HOW[method], divisor, [x.dtype], keepdims)
    return fused.reducing(operands, fused.identity(x.dtype), x.shape, reduction)


@planned
def sums(
    operands: Operands, axes: Shape, divisor: float, function: Callable[..., Any], *settings: Any
) -> fused.Work:
    """Sum the results of `fused.apply` along `axes`, which are kept, and divide by `divisor`."""
    program, shape, like = fused.traced(operands, function, settings)
    if lazy.among(operands):
        return lambda given: [
            cast(reduce(widen(y), "sum", axes, True) / divisor, y.dtype)
            for y in fused.apply(given, function, *settings)
        ]
    if 0 in shape:
        kept, device = lazy_sums.kept_shape(shape, axes), devices.device_of(like)
        return lambda _: [devices.xp_on(device).zeros(kept, dtype) for dtype in program.dtypes]
    if not launcher.launches(like):
        work = functools.partial(_sums_on_host, program, shape, axes, divisor)
        return fused.on_used(
            program, operands, lambda used: loops.plan(program, used, shape, axes, divisor) or work
        )
    reduction = fused.Reduction(axes, "sum", divisor, program.dtypes)
    return fused.on_used(program, operands, lambda used: fused.reducing(used, program, shape, reduction))


@planned
def sum_to(
    operands: Operands, shape: Shape, dtype: DType, function: Callable[..., Any], *settings: Any
) -> Callable[[Operands], Array]:
    """Sum the real result of `fused.apply` on a GPU back to a shape that broadcasts to it, in that dtype."""
    program, whole, like = fused.traced(operands, function, settings)
    device, extra = devices.device_of(like), len(whole) - len(shape)
    if 0 in whole:
        return lambda _: devices.xp_on(device).zeros(shape, dtype)
    axes = tuple([axis for axis, n in enumerate(whole) if axis < extra or n != shape[axis - extra]])
    reduction = fused.Reduction(axes, "sum", 1, [dtype], keepdims=len(axes) != extra)
    work = fused.on_used(program, operands, lambda used: fused.reducing(used, program, whole, reduction))
    if extra and reduction.keepdims:
        return lambda given: work(given)[0].reshape(shape)
    return lambda given: work(given)[0]


def _sums_on_host(
    program: Program, shape: Shape, axes: Shape, divisor: float, operands: Operands
) -> Sequence[Array]:
    """Sum each chunk of the results while it is in the cache, so that they are never stored whole."""
    given = [np.asarray(x, dtype) for x, dtype in zip(operands, program.input_dtypes, strict=True)]
    if math.prod(shape) <= CACHED_ELEMENTS:
        return [np.asarray(total / divisor) for total in _sums_of_chunk(program, given, shape, axes)]
    given = [x[(None,) * (len(shape) - x.ndim)] for x in given]
    whole, totals = (
        np.broadcast_to(0, shape),
        [np.zeros(lazy_sums.kept_shape(shape, axes)) for _ in program.dtypes],
    )
    for part in chunks(shape):
        found = _sums_of_chunk(program, [part_of(x, part) for x in given], part_of(whole, part).shape, axes)
        for total, more in zip(totals, found, strict=True):
            part_of(total, part)[...] += more
    return [cast(total / divisor, dtype) for total, dtype in zip(totals, program.dtypes, strict=True)]


def _sums_of_chunk(program: Program, given: list[Array], shape: Shape, axes: Shape) -> list[Array]:
    values = program.in_python(devices.CPU)(*given)
    return [
        reduce(np.asarray(y if y.shape == shape else np.broadcast_to(y, shape), order="C"), "sum", axes, True)
        for y in (values if len(program.dtypes) > 1 else [values])
    ]


def _serial_adds(x: Array, axes: Shape) -> int:
    """Return how many terms NumPy would add one after another.

    It adds pairwise only along the innermost axes of a packed array.
    """
    kept = [axis for axis in range(x.ndim) if axis not in axes and x.shape[axis] > 1]
    stop = max(kept, default=0) if x.flags.c_contiguous else x.ndim
    return math.prod([x.shape[axis] for axis in axes if axis < stop])
