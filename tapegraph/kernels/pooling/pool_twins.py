"""The NumPy twins of pool.cu. They pool one axis at a time, on as many planes as a CPU's cache holds."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.common import CACHED_ELEMENTS
from tapegraph.backend.devices import Array
from tapegraph.backend.elementwise import keep, widen
from tapegraph.compiler import lazy, loops, symbols
from tapegraph.compiler.splits import MAX_UNROLLED
from tapegraph.kernels.pooling.window import Layout, Sliding
from tapegraph.kernels.reductions.reduce import reduce

_FEW_STEPS = 4


def pool(
    x: Array, table: Array, divisors: Array, layout: Layout, divisor: float, skip: int, Max: bool, **_: int
) -> tuple[Array, Array]:
    if Max and _is_tiling(layout) and (found := loops.run((x,), _maxima_of_tiles, layout)):
        return found[0], found[1]
    planes = x.reshape(-1, *layout.input)
    y = np.empty((len(planes), *layout.output), x.dtype)
    winners = np.empty(y.shape if Max else 0, np.min_scalar_type(layout.taps - 1))
    for part, rows in _parts(len(planes), layout, table):
        if Max:
            y[part], winners[part] = _maxima(widen(planes[part]), layout, rows, winners.dtype)
        else:
            y[part] = _sums(widen(planes[part]), layout, rows) / (divisor if divisors is None else divisors)
    shape = (*x.shape[: -len(layout.axes)], *layout.output)
    return y.reshape(shape), winners.reshape(shape if Max else 0)


def unpool(
    y: Array,
    winners: Array,
    table: Array,
    divisors: Array,
    layout: Layout,
    reciprocal: float,
    skip: int,
    **_: int,
) -> Array:
    if winners is not None and _is_tiling(layout) and (found := loops.run((y, winners), _into_tiles, layout)):
        return found[0]
    planes = y.reshape(-1, *layout.output)
    x = np.empty((len(planes), *layout.input), dtypes.accumulator(y.dtype))
    taps = None if winners is None else winners.reshape(planes.shape)
    for part, rows in _parts(len(planes), layout, table):
        values = widen(planes[part])
        if taps is None:
            _spread(values * reciprocal if divisors is None else values / divisors, layout, rows, x[part])
        else:
            x[part] = 0
            places = _places(taps[part], layout, rows, math.prod(layout.input))
            np.add.at(x[part].reshape(-1), places.reshape(-1), values.reshape(-1))
    return x.reshape(*y.shape[: -len(layout.axes)], *layout.input)


def _is_tiling(layout: Layout) -> bool:
    """Return whether small windows cover the input, each element once. A compiled loop can do those."""
    tilings = [Sliding(n * k, n, k, k) for n, k in zip(layout.output, layout.kernel, strict=True)]
    return layout.taps <= MAX_UNROLLED and list(layout.axes) == tilings


def _maxima_of_tiles(layout: Layout, x: Array) -> list[Array]:
    starts = np.ndindex(layout.kernel)
    return lazy.apply(
        [x[(..., *map(slice, at, layout.input, layout.kernel))] for at in starts], _first_maximum
    )


def _first_maximum(best: Any, *others: Any) -> tuple[Any, Any]:
    winner = symbols.zeros((), np.uint8)
    for tap, x in enumerate(others, 1):
        is_number = symbols.call("equal", best, best)
        wins = symbols.call(
            "logical_and", is_number, symbols.call("logical_not", symbols.call("less_equal", x, best))
        )
        best, winner = (
            symbols.where(wins, x, best),
            symbols.where(wins, symbols.full((), tap, np.uint8), winner),
        )
    return best, winner


def _into_tiles(layout: Layout, y: Array, winners: Array) -> list[Array]:
    lead, trace = y.shape[: -len(layout.axes)], lazy.trace_among([y])
    apart = (*lead, *[n for length in layout.output for n in (length, 1)])
    taps = np.arange(layout.taps, dtype=np.uint8).reshape(
        [n for length in layout.kernel for n in (1, length)]
    )
    x = y.namespace.where(winners.reshape(apart) == lazy.viewing(trace, taps), y.reshape(apart), 0)
    return [x.reshape(*lead, *layout.input)]


def winner_places(winners: Array, layout: Layout, table: Array) -> Array:
    return _places(winners.reshape(-1, *layout.output), layout, table, 0).reshape(winners.shape)


def _parts(planes: int, layout: Layout, table: Array | None) -> Iterator[tuple[slice, Array]]:
    """Yield slices of the planes that fit in a CPU's cache, each with its rows of the table."""
    step = max(1, CACHED_ELEMENTS // math.prod(layout.input))
    for start in range(0, planes, step):
        part = slice(start, start + step)
        yield part, table if table is None or len(table) == 1 else table[part]


def _along(index: int, item: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * (index + 1), item)


def _column(values: Array, index: int, ndim: int) -> Array:
    """Reshape (planes or 1, length) to broadcast along a spatial axis."""
    return values.reshape(len(values), *[1] * index, -1, *[1] * (ndim - 1 - index))


def _take(x: Array, index: int, positions: Array) -> Array:
    """Return `x` at `positions`, (planes or 1, m), along a spatial axis."""
    if len(positions) == 1:
        return x.take(positions[0], index + 1)
    before, length, after = x.shape[: index + 1], x.shape[index + 1], x.shape[index + 2 :]
    lines = np.arange(0, math.prod(before) * length, length).reshape(len(x), -1, 1)
    return x.reshape(-1, *after).take(lines + positions[:, None], 0).reshape(*before, -1, *after)


def _maxima(x: Array, layout: Layout, table: Array, dtype: Any) -> tuple[Array, Array]:
    """Return the maxima and their winners. The last axis goes first, so that ties fall in row-major order."""
    taps, inner = None, 1
    for index, axis in reversed(list(enumerate(layout.axes))):
        shape = (*x.shape[: index + 1], axis.output, *x.shape[index + 2 :])
        best, winners = np.empty(shape, x.dtype), np.empty(shape, dtype)
        if _has_few_windows(layout, table, index):
            for o, (first_step, inputs) in enumerate(_windows(layout, table, index)):
                here, window = _along(index, slice(o, o + 1)), _along(index, inputs)
                step = x[window].argmax(index + 1, keepdims=True)
                best[here] = np.take_along_axis(x[window], step, index + 1)
                within = 0 if taps is None else np.take_along_axis(taps[window], step, index + 1)
                winners[here] = (step + first_step) * inner + within
        else:
            _maxima_by_steps(x, taps, layout, table, index, best, winners)
        x, taps, inner = best, winners, inner * axis.steps
    return x, taps


def _maxima_by_steps(
    x: Array, taps: Array | None, layout: Layout, table: Array, index: int, best: Array, winners: Array
) -> None:
    dtype, inner, has_nan = winners.dtype, math.prod(layout.kernel[index + 1 :]), np.isnan(x.max())
    begun = layout.output[index]  # the windows from this one on have been offered an element
    for k, outputs, values, inner_taps in _steps(x, taps, layout, table, index):
        offered = dtype.type(k * inner) if inner_taps is None else inner_taps + dtype.type(k * inner)
        new = min(begun, outputs.stop) - outputs.start
        if new > 0:
            first, rest = _along(index, slice(new)), _along(index, slice(new, None))
            starting = _along(index, slice(outputs.start, outputs.start + new))
            best[starting], winners[starting] = values[first], offered[first] if offered.ndim else offered
            values, offered, begun = (
                values[rest],
                offered[rest] if offered.ndim else offered,
                outputs.start,
            )
        here = _along(index, slice(outputs.start + max(new, 0), outputs.stop))
        values = np.ascontiguousarray(values) if index == len(layout.axes) - 1 else values
        wins = values > best[here]
        if has_nan:
            wins |= np.isnan(values) & ~np.isnan(best[here])
        np.maximum(best[here], values, out=best[here])
        np.maximum(winners[here], wins * offered, out=winners[here])  # later taps are larger: no branch


def _has_few_windows(layout: Layout, table: Array, index: int) -> bool:
    """Return whether a loop over an axis's windows is shorter than one over their steps."""
    axis = layout.axes[index]
    return axis.steps > max(axis.output, _FEW_STEPS) and (isinstance(axis, Sliding) or len(table) == 1)


def _windows(layout: Layout, table: Array, index: int) -> Iterator[tuple[int, slice]]:
    """Yield, for each window along an axis, its first step inside the input and the elements it reads."""
    axis = layout.axes[index]
    if not isinstance(axis, Sliding):
        starts, stops, _ = layout.columns(table, index)
        yield from ((0, slice(*ends)) for ends in zip(starts[0].tolist(), stops[0].tolist(), strict=True))
        return
    for o in range(axis.output):
        start = o * axis.stride - axis.padding
        first = max(0, -(start // axis.dilation))
        yield first, slice(start + first * axis.dilation, start + axis.span, axis.dilation)


def _steps(
    x: Array, taps: Array | None, layout: Layout, table: Array, index: int
) -> Iterator[tuple[int, slice, Array, Array]]:
    """Yield each step along an axis, the windows where it is not padding, and its part of `x` and `taps`."""
    axis = layout.axes[index]
    if isinstance(axis, Sliding):
        for k in range(axis.steps):
            outputs, inputs = axis.step_slices(k)
            if outputs.start < outputs.stop:
                yield (
                    k,
                    outputs,
                    x[_along(index, inputs)],
                    None if taps is None else taps[_along(index, inputs)],
                )
        return
    starts, stops, _ = layout.columns(table, index)
    for k in range((stops - starts).max()):
        # A short window repeats its last element, which cannot win.
        positions = np.minimum(starts + k, stops - 1)
        yield (
            k,
            slice(0, axis.output),
            _take(x, index, positions),
            None if taps is None else _take(taps, index, positions),
        )


def _sums(x: Array, layout: Layout, table: Array) -> Array:
    """Return each window's sum.

    The first axis goes first, which leaves the least for the strided passes along the last.
    """
    for index, axis in enumerate(layout.axes):
        if _has_few_windows(layout, table, index):
            windows = [x[_along(index, inputs)] for _, inputs in _windows(layout, table, index)]
            x = np.stack([reduce(window, "sum", (index + 1,)) for window in windows], index + 1)
            continue
        total = np.zeros((*x.shape[: index + 1], axis.output, *x.shape[index + 2 :]), x.dtype)
        for k, outputs, values, _ in _steps(x, None, layout, table, index):
            if not isinstance(axis, Sliding):
                starts, stops, _ = layout.columns(table, index)
                values = keep(values, _column(starts + k < stops, index, len(layout.axes)))
            total[_along(index, outputs)] += values
        x = total
    return x


def _spread(y: Array, layout: Layout, table: Array, out: Array) -> None:
    for index, axis in reversed(list(enumerate(layout.axes))):
        x = np.empty((*y.shape[: index + 1], axis.input, *y.shape[index + 2 :]), y.dtype) if index else out
        is_tiling = isinstance(axis, Sliding) and axis == Sliding(
            axis.output * axis.steps, axis.output, axis.steps, axis.steps
        )
        if not is_tiling or _has_few_windows(layout, table, index):
            x[...] = 0
        if _has_few_windows(layout, table, index):
            for o, (_, inputs) in enumerate(_windows(layout, table, index)):
                x[_along(index, inputs)] += y[_along(index, slice(o, o + 1))]
        elif isinstance(axis, Sliding):
            for outputs, inputs in map(axis.step_slices, range(axis.steps)):
                if is_tiling:
                    x[_along(index, inputs)] = y
                else:
                    x[_along(index, inputs)] += y[_along(index, outputs)]
        else:
            _, stops, lasts = layout.columns(table, index)
            for back in range(axis.reach(1)):
                windows = np.maximum(lasts - back, 0)
                holds = (lasts >= back) & (np.take_along_axis(stops, windows, 1) > np.arange(axis.input))
                x += keep(_take(y, index, windows), _column(holds, index, len(layout.axes)))
        y = x


def _places(winners: Array, layout: Layout, table: Array, plane_stride: int) -> Array:
    ndim = len(layout.axes)
    corners: Array = (np.arange(len(winners) if plane_stride else 1) * plane_stride).reshape(-1, *[1] * ndim)
    offsets = np.zeros(1, np.int64)
    for index, axis in enumerate(layout.axes):
        stride = math.prod(layout.input[index + 1 :])
        if isinstance(axis, Sliding):
            starts = np.arange(axis.output)[None] * axis.stride - axis.padding
        else:
            starts = layout.columns(table, index)[0].astype(np.int64)
        corners = corners + _column(starts * stride, index, ndim)
        offsets = np.add.outer(offsets, np.arange(axis.steps) * axis.dilation * stride).ravel()
    places = offsets.take(winners)
    places += corners
    return places
