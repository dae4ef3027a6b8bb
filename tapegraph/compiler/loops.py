"""Runs an elementwise program on large host arrays as a CPU's compiled loops, outside any compiled step.

The program is traced as a tiny step of its own, on zeros. Its script is played for the real operands.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapegraph.backend.common import address
from tapegraph.backend.devices import CPU, Array, Shape
from tapegraph.backend.plans import Operands
from tapegraph.backend.regions import Layout, restrided
from tapegraph.compiler import lazy, lazy_sums
from tapegraph.compiler.cpu import jit
from tapegraph.compiler.cpu.player import Player
from tapegraph.compiler.programs import Program
from tapegraph.compiler.trace import Trace

Work = Callable[[Operands], Sequence[Array]]

MIN_SIZE = 2**16  # elements; NumPy is done with fewer before a new loop could be written
_MAX_FLAT = 1024

_flat: dict[Any, Callable[..., Any] | None] = {}


def plan(
    program: Program, operands: Operands, shape: Shape, axes: Shape | None = None, divisor: float = 1
) -> Work | None:
    """Return what runs the program, and sums its results along any `axes`; or None if NumPy should."""
    size, arrays = math.prod(shape), [x for x in operands if hasattr(x, "shape")]
    if size < MIN_SIZE or not all(map(_is_row_major, arrays)) or jit.problem():
        return None
    are_whole = tuple([bool(np.ndim(x)) for x in operands])
    if axes is None and all(not x.ndim or (x.shape == shape and x.flags.c_contiguous) for x in arrays):
        if len(_flat) >= _MAX_FLAT:
            _flat.clear()
        key = repr(program.steps), *program.results, are_whole  # `fuse` has a program for each shape
        if flat := _flat[key] if key in _flat else _flat.setdefault(key, _for_any_size(program, are_whole)):
            return lambda given: flat(_as_arrays(program, given), shape)
    player = _traced(program, [Layout.of(x) for x in _as_arrays(program, operands)], shape, axes, divisor)
    return player and (lambda given: player(_as_arrays(program, given)))


def _is_row_major(x: Array) -> bool:
    """Return whether its axes lie in order, with no large gaps. They may be broadcast."""
    layout = Layout.of(np.asarray(x))
    strides = [n for n in layout.strides if n]
    is_whole = x.flags.aligned and all(n > 0 and not n % x.itemsize for n in strides)
    return bool(is_whole and strides == sorted(strides, reverse=True) and layout.span <= 2 * x.nbytes)


def _as_arrays(program: Program, operands: Operands) -> list[Array]:
    return [np.asarray(x, dtype) for x, dtype in zip(operands, program.input_dtypes, strict=True)]


def _traced(
    program: Program, layouts: list[Layout], shape: Shape, axes: Shape | None, divisor: float
) -> Player | None:
    trace, plain = Trace(CPU), tuple(range(len(shape)))
    zeros = [
        restrided(np.zeros(each.span, np.uint8), 0, each, dtype)
        for each, dtype in zip(layouts, program.input_dtypes, strict=True)
    ]
    trace.script.arguments = list(map(trace.script.new, zeros))
    results = lazy.run(trace, program, [lazy.viewing(trace, x) for x in zeros], shape)
    if axes is not None:
        results = [lazy_sums.reduce(y, "sum", axes, True) / divisor for y in results]
    values = [trace.builder.copy(y.read(), y.shape, plain) for y in results]
    del results
    trace.flush(values)
    if not all(each.source for each in trace.launched):
        return None
    return Player(trace.script, [trace.script.view(each.array) for each in values])


def _for_any_size(program: Program, are_whole: tuple[bool, ...]) -> Callable[..., Any] | None:
    """Return a function of row-major and 0-d operands and of their shape, so that new shapes cost nothing."""
    layouts = [
        Layout.of(np.empty((MIN_SIZE,) * whole, x))
        for x, whole in zip(program.input_dtypes, are_whole, strict=True)
    ]
    player = _traced(program, layouts, (MIN_SIZE,), None, 1)
    if player is None or (found := player.as_one_launch()) is None:
        return None
    launch, places = found

    def run(operands: list[Array], shape: Shape) -> list[Array]:
        results = [np.empty(shape, dtype) for dtype in program.dtypes]
        arrays = operands + results
        launch.resized(results[0].size).run([address(arrays[place]) for place in places])
        return results

    return run
