"""Chooses the loops in which a CPU runs one kernel of a schedule.

The kernel's flat index is cut into *axes* wherever a read would otherwise divide it. A short innermost axis
may be written out, as *lanes*, and the axis before those is vectorised. That one is cut into *segments*, in
each of which a roll does not wrap and a slice's edge is not crossed, so that its reads are plain loads.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tapegraph.compiler import indices
from tapegraph.compiler.elements import Extent, in_order, is_read, reductions_of, tests_of
from tapegraph.compiler.indices import QUOTIENT, VARIABLE, Atom, Index
from tapegraph.compiler.schedule import Element, Kernel, element_at, instructions
from tapegraph.compiler.splits import MAX_UNROLLED, Split
from tapegraph.compiler.values import CONSTANT, REDUCE, UPDATE, VIEW, Value

VECTOR = "j"  # the variable of the vectorised axis, from its segment's start
MAX_SPREAD = 4  # a read with up to this stride loads all that lies between, and a wider one gathers
_ROW = 10  # the instructions that it takes to begin a loop
_MAX_SEGMENTS = 7


class Axis(NamedTuple):
    name: str
    length: int
    stride: int  # in the flat index
    is_reduced: bool


class Nest:
    """`axes` are the plain loops, outermost first. `has_row_lanes` is whether all lanes share one total."""

    def __init__(self, kernel: Kernel, width: int) -> None:
        self.kernel, self.reductions = kernel, reductions_of(kernel)
        self.split = split = kernel.split or Split(kernel.size, 1, 1, 1, 1)
        self.whole = [x for x in kernel.members if x in kernel.outputs or x.function == REDUCE]
        self.whole = [x for x in self.whole if math.prod(x.domain) == kernel.size]
        self.by_cell = [x for x in kernel.outputs if x.size < kernel.size]
        found, elements = self._indices(indices.variable("flat", kernel.size))
        self.cost = len(elements)
        self._tests = [(index, limit) for index, limit in found if limit is not None]
        cuts = [1, kernel.size]
        for cut in (
            split.inner,
            split.rows * split.inner,
            *sorted({x for each, _ in found for x in _cuts(each)}),
        ):
            if (
                cut not in cuts
                and all(cut % each == 0 or each % cut == 0 for each in cuts)
                and cut < kernel.size
            ):
                cuts.append(cut)
        self.lanes = self._lanes(cuts, elements, width)
        self.has_row_lanes = split.inner < self.lanes <= split.rows
        strides = sorted({cut for cut in cuts if cut >= self.lanes}, reverse=True)
        *self.axes, self.vector = [
            Axis(f"d{n}", outer // stride, stride, split.inner <= stride < split.rows * split.inner)
            for n, (outer, stride) in enumerate(itertools.pairwise(strides))
        ] or [Axis("d0", 1, self.lanes, False)]
        self.segments = self._segments(found, width)

    def _lanes(self, cuts: list[int], elements: list[Element], width: int) -> int:
        split = self.split
        if split.rows > 1 and not self.reductions:
            return split.rows
        most = split.inner if split.inner > 1 else split.rows if self.reductions else MAX_UNROLLED
        options = [(a, b // a) for a, b in itertools.pairwise(sorted(cuts)) if a <= min(most, MAX_UNROLLED)]
        if len(options) < 2:
            return 1
        return min(options, key=lambda each: self._cost_with(each[0], each[1], elements, width))[0]

    def _cost_with(self, lanes: int, length: int, elements: list[Element], width: int) -> float:
        """Return about the instructions for each element, with these lanes and a vectorised axis so long."""
        width, total = min(width, length), 0.0

        def moving(step: int) -> float:  # the cost of a load or a store with that stride
            return 1 if abs(step) <= 1 else 3 if abs(step) <= MAX_SPREAD else width

        for value, at in elements:
            here, beside, after = ([x.evaluate({"flat": n}) for x in at] for n in (0, 1, lanes))
            if is_read(value, self.kernel):
                strides = Extent.of(value).strides
                cost = moving(sum([(b - a) * n for a, b, n in zip(here, after, strides, strict=True)]))
            else:
                cost = 0 if value.function in (VIEW, CONSTANT) else instructions(value.function)
            total += cost * (1 if here == beside else lanes)
        total += lanes * moving(lanes) * sum([x.function != REDUCE for x in self.whole])
        return (total * -(-length // width) + _ROW) / (lanes * length)

    def flat(self, start: int, length: int, lane: int) -> Index:
        """Return the flat index of a lane, in the segment of that start and length."""
        parts = [(indices.variable(x.name, x.length), x.stride) for x in self.axes]
        along = indices.variable(VECTOR, length) + start
        return indices.combination([*parts, (along, self.vector.stride)]) + lane

    def has_masked_lanes(self, flat: Index) -> bool:
        """Return whether a vector at that index may lie partly inside a written part, and partly outside."""
        tests = [(indices.substituted(index, (("flat", flat),)), limit) for index, limit in self._tests]
        return any(
            VECTOR in x.variables and not x.is_below(n) and x.high >= 0 and x.low < n for x, n in tests
        )

    def cell(self, flat: Index) -> Index:
        """Return the number of the total that the element at a flat index goes into."""
        return flat // (self.split.rows * self.split.inner) * self.split.inner + flat % self.split.inner

    def root(self, value: Value, flat: Index) -> Element:
        """Return the element that one of `whole` stores at a flat index, or for a reduction its term."""
        return value.operands[0] if value.function == REDUCE else value, element_at(value, flat)

    def cell_root(self, value: Value, flat: Index) -> Element:
        return value, indices.unravelled(self.cell(flat), value.shape, value.order)

    def _indices(self, flat: Index) -> tuple[list[tuple[Index, int | None]], list[Element]]:
        """Return the offsets of the reads and the tests with their limits, and all the elements."""
        roots = [self.root(x, flat) for x in self.whole] + [self.cell_root(x, flat) for x in self.by_cell]
        found: dict[tuple[Index, int | None], None] = {}
        for value, at in (elements := in_order(roots, self.kernel)):
            if is_read(value, self.kernel):
                found[indices.offset(at, Extent.of(value).strides), None] = None
            elif value.function == UPDATE:
                found |= dict.fromkeys(tests_of(value, at))
        return list(found), elements

    def _segments(self, found: list[tuple[Index, int | None]], width: int) -> list[tuple[int, int]]:
        """Return the start and the length of each. Neighbours that are shorter than a vector are joined."""
        length, edges = self.vector.length, set[int]()
        for lane in range(self.lanes):
            at = (("flat", self.flat(0, length, lane)),)
            for index, limit in found:
                edges.update(_edges(indices.substituted(index, at), limit, length))
        points = [0, *sorted(edges), length]
        long = [(a, b) for a, b in itertools.pairwise(points) if b - a >= width]
        long = sorted(long, key=lambda ends: ends[0] - ends[1])[: _MAX_SEGMENTS // 2]
        points = sorted({0, length, *itertools.chain(*long)})
        return [(a, b - a) for a, b in itertools.pairwise(points)]


def _unit(atom: Atom) -> int:
    """Return how far the flat index moves while the atom grows by 1."""
    if atom.kind == VARIABLE:
        return 1
    return min([_unit(each) for each, _ in atom.of.terms]) * (atom.number if atom.kind == QUOTIENT else 1)


def _cuts(index: Index) -> Iterator[int]:
    for atom, _ in index.terms:
        if atom.kind != VARIABLE:
            yield from _cuts(atom.of)
            for each, factor in atom.of.terms:
                yield _unit(each) * atom.number // math.gcd(factor, atom.number)


def _edges(index: Index, limit: int | None, length: int) -> Iterator[int]:
    """Yield the places on the vectorised axis where a test changes, or a quotient or a remainder jumps."""
    steps = [(atom.of, atom.number) for atom, _ in index.terms if atom.kind != VARIABLE]
    for inner, _ in steps:
        yield from _edges(inner, None, length)
    for inner, number in steps if limit is None else [*steps, (index, limit)]:
        if inner.variables == {VECTOR} and (inner is index or inner.high // number <= _MAX_SEGMENTS):
            values = inner.evaluate({VECTOR: np.arange(length)}) // number
            changes = np.flatnonzero(np.diff(values == 0 if inner is index else values)) + 1
            yield from changes.tolist() if len(changes) <= _MAX_SEGMENTS else ()
