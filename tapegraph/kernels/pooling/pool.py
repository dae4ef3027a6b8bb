"""Max and average pooling over the last axes of an array. A window's *winner* is its largest tap."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tapegraph.backend import copying, devices, dtypes, launcher
from tapegraph.backend.common import WARP, pack_width
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.launcher import Kernel
from tapegraph.backend.plans import Operands, planned
from tapegraph.compiler import fused
from tapegraph.compiler.fused import Work
from tapegraph.kernels import ordering
from tapegraph.kernels.indexing import places
from tapegraph.kernels.pooling import bands, pool_twins
from tapegraph.kernels.pooling.window import Layout, Sliding, Windows
from tapegraph.kernels.reductions.reduce import reduce

Divisor = float | Array  # of every window, or an array with one for each in a plane

# A thread takes as many planes as keep about this many loads in flight.
_POOL_LOADS, _UNPOOL_LOADS, _MAX_PLANES = 18, 16, 4
_BLOCK = 128
_LARGE_PLANE = 1024  # too much for one warp to average
# A warp shares a window that is at least this large, if the next one starts at least this far away.
_TEAM_TAPS, _TEAM_STRIDE = 33, 7


def max_pool(x: Array, windows: Windows) -> tuple[Array, Array]:
    """Return each window's maximum, and the winners, which are only for this module's functions to read."""
    y, winners = _pool((x, windows.table, None), windows.layout, None)
    return y, winners


def average(x: Array, windows: Windows, divisor: Divisor) -> Array:
    table, number = (None, divisor) if type(divisor) is float else (divisor, 1.0)
    return _pool((x, windows.table, table), windows.layout, number)[0]


def to_winners(y: Array, winners: Array, windows: Windows) -> Array:
    """Return zeros of the input's shape, with each window's value added at its winner."""
    return _unpool((y, winners, windows.table, None), windows.layout, 1.0)[0]


def from_winners(x: Array, winners: Array, windows: Windows) -> Array:
    """Return the element of `x` at each window's winner. This is the adjoint of `to_winners`."""
    planes, layout = winners.shape[: -len(windows.layout.axes)], windows.layout
    flat = winner_places(winners, windows).reshape(*planes, math.prod(layout.output))
    rows = copying.reshape(x, (*planes, math.prod(layout.input)))
    return places.take(rows, flat).reshape(*planes, *layout.output)


def spread(y: Array, windows: Windows, divisor: Divisor) -> Array:
    """Share each value out over its window. This is the adjoint of `average`."""
    table, number = (None, divisor) if type(divisor) is float else (divisor, 1.0)
    return _unpool((y, None, windows.table, table), windows.layout, number)[0]


def winner_places(winners: Array, windows: Windows) -> Array:
    """Return each winner's row-major position in its input plane."""
    layout = windows.layout
    if bands.are_packed(winners, layout):
        winners = bands.unpack(winners, layout)
    # No array here shows the input's size.
    wide: dict[str, Any] = {"Index": np.int64} if math.prod(layout.input) >= 2**30 else {}
    return _WINNER_PLACES(winners, layout, windows.table, G=layout.c_type(), **wide)


@functools.lru_cache(maxsize=128)
def divisor_of(windows: Windows, counts_padding: bool, dtype: DType, device: str) -> Divisor:
    """Return how many elements each window averages over."""
    layout, counts = windows.layout, []
    for index, axis in enumerate(layout.axes):
        if isinstance(axis, Sliding):
            margin = axis.padding if counts_padding else 0
            is_even = axis.padding <= margin and axis.overhang <= margin
            starts = np.arange(1 if is_even else axis.output) * axis.stride - axis.padding
            counts.append(np.minimum(starts + axis.steps, axis.input + margin) - np.maximum(starts, -margin))
        else:
            starts, stops, _ = layout.columns(devices.to_host(windows.table), index)
            counts.append((stops - starts)[0])
    if all(each.min() == each.max() for each in counts):
        return float(math.prod(int(each[0]) for each in counts))
    product = np.broadcast_to(functools.reduce(np.multiply.outer, counts), layout.output)
    return devices.to_device(product.astype(dtypes.accumulator(dtype), order="C"), device)


@planned
def _pool(operands: Operands, layout: Layout, divisor: float | None) -> Work:
    """Plan (x, table of windows, table of divisors) -> (y, winners). For maxima, `divisor` is None."""
    x, table, divisors = operands
    is_max, is_last = divisor is None, _is_channels_last(x, layout)
    if layout.is_global and divisor == math.prod(layout.input) and (is_last or layout.taps > _LARGE_PLANE):
        axes = tuple(range(x.ndim - len(layout.axes), x.ndim))
        return lambda given: [reduce(given[0], "mean", axes, keepdims=True)]
    if is_max and table is not None and launcher.launches(x) and x.size and bands.can_take(layout, x.dtype):
        return ordering.in_order(
            operands, 1, tuple(range(x.ndim)), functools.partial(bands.plan_pool, layout)
        )
    is_across = is_last and layout.taps < _TEAM_TAPS and table is None and divisors is None
    order, layout = _arranged(x, layout, is_across)
    planes = x.transpose(order).shape[: -len(layout.axes)]
    shape = (*planes, *layout.output)
    is_sparse = layout.input[-1] >= _TEAM_STRIDE * layout.output[-1] or layout.output[-1] == 1
    team = WARP if layout.taps >= _TEAM_TAPS and is_sparse else 1
    many = 1 if team > 1 else _planes_per_thread(planes, layout.taps, _POOL_LOADS)
    template = {
        "G": layout.c_type(),
        "Team": team,
        **_common_options(layout, is_max, divisors is not None, many),
    }
    constants = layout, divisor or 1.0, math.prod(planes) // many
    shapes, size = [shape, shape if is_max else (0,)], math.prod(shape) // many * team
    plan = functools.partial(_launching, _POOL, constants, shapes, size, template)
    return ordering.in_order(operands, 1, order, plan, results=1 + is_max)


@planned
def _unpool(operands: Operands, layout: Layout, divisor: float) -> Work:
    """Plan (y, winners, table of windows, table of divisors) -> (x,). A mean has no winners."""
    y, winners, table, divisors = operands
    is_max = winners is not None
    if layout.is_global and not is_max:  # a view, so that what comes next keeps its own order in memory
        whole, xp = (*y.shape[: -len(layout.axes)], *layout.input), devices.xp_of(y)
        return lambda given: [
            xp.broadcast_to(fused.evaluate("multiply", given[0].dtype, (given[0], 1 / divisor)), whole)
        ]
    if is_max and bands.are_packed(winners, layout):
        return ordering.in_order(
            operands, 1, tuple(range(y.ndim)), functools.partial(bands.plan_unpool, layout)
        )
    assert layout.has_lasts or not (launcher.launches(y) and y.size)
    is_across = _is_channels_last(winners if is_max else y, layout) and table is None and divisors is None
    order, layout = _arranged(y, layout, is_across)
    planes, width = y.transpose(order).shape[: -len(layout.axes)], pack_width(y.itemsize, layout.input[-1])
    shape, many = (*planes, *layout.input), _planes_per_thread(planes, layout.reach(width), _UNPOOL_LOADS)
    template = {
        "G": layout.c_type(width),
        "Width": width,
        **_common_options(layout, is_max, divisors is not None, many),
    }
    constants, size = (layout, 1 / divisor, math.prod(planes) // many), math.prod(shape) // (many * width)
    plan = functools.partial(_launching, _UNPOOL, constants, [shape], size, template)
    return ordering.in_order(operands, 1 + is_max, order, plan)


def _is_channels_last(x: Array, layout: Layout) -> bool:
    return x.ndim == len(layout.axes) + 2 and launcher.launches(x) and copying.is_channels_last(x)


def _arranged(x: Array, layout: Layout, is_across: bool) -> tuple[Shape, Layout]:
    """Return the order in which a kernel takes the axes, and the windows in that order.

    Channels-last images need no copy if the windows get one more axis, along which nothing is pooled.
    """
    if not is_across or len(layout.axes) > 2:
        return tuple(range(x.ndim)), layout
    return (0, *range(2, x.ndim), 1), Layout([*layout.axes, Sliding(x.shape[1], x.shape[1], 1, 1)])


def _launching(
    kernel: Kernel,
    constants: Operands,
    shapes: list[Shape],
    size: int,
    template: dict[str, Any],
    operands: Operands,
) -> Work:
    """Plan a call of the kernel or its twin."""
    if not (size and launcher.launches(operands[0])):

        def run_twin(given: Operands) -> Sequence[Array]:
            results = kernel(*given, *constants, shape=shapes, size=size, **template)
            return results if len(shapes) > 1 else [results]

        return run_twin
    args = (*operands, *constants)
    return kernel.function.plan(operands, args, shape=shapes, size=size, block=_BLOCK, template=template)


def _common_options(layout: Layout, is_max: bool, is_uneven: bool, many: int) -> dict[str, Any]:
    return {
        "Tap": np.min_scalar_type(layout.taps - 1 if is_max else 0),
        "Max": is_max,
        "Uneven": is_uneven,
        "Many": many,
    }


def _planes_per_thread(planes: Shape, loads: int, max_loads: int) -> int:
    many = math.gcd(math.prod(planes), _MAX_PLANES)
    while many > 1 and many * loads > max_loads:
        many //= 2
    return many


_SOURCE = Path(__file__).with_suffix(".cu")
_POOL = Kernel(_SOURCE, "pool", twin=pool_twins.pool)
_UNPOOL = Kernel(_SOURCE, "unpool", twin=pool_twins.unpool)
_WINNER_PLACES = Kernel(_SOURCE, "winner_places", twin=pool_twins.winner_places)
