"""How an elementwise kernel walks operands that broadcast, and that may have any strides."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.binding import Struct
from tapegraph.backend.common import DIVIDER, WIDEST_ACCESS, divider
from tapegraph.backend.copying import inverse
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType

# How a thread reads an operand. NUMBER: passed by value. ALIKE: at the offset of the thread's results.
# RUN: neighbouring elements at another offset. ONE: a single element for all of the thread's results.
NUMBER, ALIKE, RUN, ONE = "number", "alike", "run", "one"

Layout = tuple[Shape, Shape, int] | None  # an array's shape, strides and misalignment; None for a number


class Walk(NamedTuple):
    order: Shape  # the axes from outermost to innermost, as the first whole operand has them in memory
    back: Shape | None  # its inverse, unless that changes nothing
    width: int  # how many neighbours a thread owns
    modes: tuple[str, ...]
    spans: list[tuple[int, int] | None]  # for `copying.memory_of`, of each operand that is not row-major
    across: list[int]  # the whole operands that lie in another order
    axes: int
    struct: Struct  # fused.cuh's `Walk`


def walk(
    layouts: Sequence[Layout], kinds: Sequence[DType], results: Sequence[DType], shape: Shape, reduced: Shape
) -> Walk:
    """Plan a walk of operands of those `kinds`. A thread's elements are all along `reduced` axes, or none."""
    places = [place for place, each in enumerate(layouts) if each]
    arrays = [(*each, dtype.itemsize) for each, dtype in zip(layouts, kinds, strict=True) if each]
    strides = np.zeros((len(arrays), len(shape)), np.int64)
    for row, (own, steps, _, size) in zip(strides, arrays, strict=True):
        row[len(shape) - len(own) :] = [step // size * (n > 1) for n, step in zip(own, steps, strict=True)]
    order, lengths, merged = _merged(strides, shape, reduced)
    width, is_run = 1, merged[:, 0] == 1
    if np.isin(merged[:, 0], [0, 1]).all():
        sizes = [max(dtype.itemsize, 2 if dtype in dtypes.FLOATS else 4) for dtype in (*kinds, *results)]
        offsets = np.array([misalignment // size for *_, misalignment, size in arrays])
        width = math.gcd(WIDEST_ACCESS // min(sizes), lengths[0], *merged[is_run, 1:].flat, *offsets[is_run])
    reaches = merged * (np.array(lengths) - 1)
    origins, extents = -np.minimum(reaches, 0).sum(1), 1 + abs(reaches).sum(1)
    is_alike = (merged == np.cumprod([1, *lengths[:-1]])).all(1)

    modes: list[str] = [NUMBER] * len(layouts)
    spans: list[tuple[int, int] | None] = [None] * len(layouts)
    for i, (place, (own, steps, _, size)) in enumerate(zip(places, arrays, strict=True)):
        modes[place] = ALIKE if is_alike[i] else RUN if is_run[i] else ONE
        if any(n > 1 and steps[axis] != size * math.prod(own[axis + 1 :]) for axis, n in enumerate(own)):
            spans[place] = int(origins[i]), int(extents[i])
    across = [place for place, row in zip(places, merged, strict=True) if row.all() and 1 in row[1:]]
    axes = 1 if is_alike.all() else len(lengths)
    merged[:, 0] *= width
    fields = [
        ("lengths", DIVIDER, (axes,)),
        ("strides", "i8", (len(arrays), axes)),
        ("origins", "i8", (len(arrays),)),
    ]
    dividers = list(map(divider, [lengths[0] // width, *lengths[1:axes]]))
    struct = Struct(np.dtype(fields), dividers, merged[:, :axes], origins)
    return Walk(
        order,
        None if list(order) == sorted(order) else inverse(order),
        width,
        tuple(modes),
        spans,
        across,
        axes,
        struct,
    )


def without(walk: Walk, axes: Shape) -> Walk:
    """Return the same walk, for results that lack these axes."""
    order = [axis for axis in walk.order if axis not in axes]
    ranks = tuple(map(sorted(order).index, order))
    return walk._replace(order=ranks, back=None if order == sorted(order) else inverse(ranks))


def _merged(strides: Array, shape: Shape, reduced: Shape) -> tuple[Shape, list[int], Array]:
    """Return the order; then, innermost first, the lengths and strides left when neighbouring axes merge."""
    long = [axis for axis, n in enumerate(shape) if n > 1]
    leader = next((row for row in strides if row[long].all()), None)
    inward = long if leader is None else sorted(long, key=lambda axis: -abs(leader[axis]))
    lengths: list[int] = []
    columns: list[Array] = []
    for _, run in itertools.groupby(reversed(inward), reduced.__contains__):
        for number, axis in enumerate(run):
            if number and (strides[:, axis] == columns[-1] * lengths[-1]).all():
                lengths[-1] *= shape[axis]
            else:
                lengths.append(shape[axis])
                columns.append(strides[:, axis])
    moved = iter(inward)
    order = tuple([next(moved) if n > 1 else axis for axis, n in enumerate(shape)])
    return order, lengths or [1], np.stack(columns or [np.ones(len(strides), np.int64)], 1)
