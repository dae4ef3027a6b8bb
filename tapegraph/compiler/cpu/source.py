"""Writes LLVM's text for one kernel of a schedule, in the loops that nests.py has chosen.

The function is `kernel(words, first, last)`. `words` has the addresses of the inputs and the outputs, and
then the holes that are parameters (see families.py). It does the *tasks* from `first` up to `last`, which
threads share out. A task makes whole totals, so their order does not depend on the number of threads.

A segment that is no whole number of vectors ends with one that overlaps the one before it.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tapegraph.backend.dtypes import DType, float32, float64, int64
from tapegraph.compiler import indices
from tapegraph.compiler.cpu import functions
from tapegraph.compiler.cpu.functions import Parts, part_of
from tapegraph.compiler.cpu.ir import Code, Lanes, Unsupported, Variable, type_of, where
from tapegraph.compiler.cpu.nests import MAX_SPREAD, VECTOR, Nest
from tapegraph.compiler.elements import Extent, in_order, inputs_of, is_read, tests_of
from tapegraph.compiler.families import Hole, Holes
from tapegraph.compiler.indices import LOOKUP, QUOTIENT, VARIABLE, Index, Position
from tapegraph.compiler.schedule import Element, Kernel
from tapegraph.compiler.values import BARRIER, CONSTANT, REDUCE, UPDATE, VIEW, Origin, Value

LENGTH = "length"  # the type of the hole for the length of a kernel that has only one loop
_TASK = 64  # vectors, where an axis that is not reduced is longer
_COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}
_NEUTRAL = {"sum": 0, "max": -math.inf, "min": math.inf}


class Source(NamedTuple):
    body: str
    declared: tuple[str, ...]
    holes: list[Hole]  # whose `type` is a dtype's name, or `LENGTH`
    inputs: list[Value]
    output_count: int
    tasks: int
    task_size: int  # along the vectorised axis
    cost: int  # about the instructions of a scalar loop
    origins: list[Origin]


class _Place(NamedTuple):
    """One vector of a segment. `repeats` has any lanes that the vector before it has done."""

    start: int
    length: int
    width: int = 1
    repeats: Lanes | None = None


def write(kernel: Kernel, vector_bytes: int) -> Source:
    """Return a kernel's text, or raise `Unsupported`."""
    return _Writer(kernel, vector_bytes).source()


class _Writer:
    def __init__(self, kernel: Kernel, vector_bytes: int) -> None:
        self.kernel, self.code, self.holes = kernel, Code(), Holes()
        self.width = vector_bytes // max([4, *[part_of(x.dtype).itemsize for x in kernel.members]])
        self.nest = Nest(kernel, self.width)
        self.inputs: dict[Value, str] = {}
        self.origins: dict[Origin, None] = {}
        self.variables: dict[str, Lanes] = {}
        self.totals: dict[tuple[Value, int], Lanes] = {}  # those that are finished, by lane
        self.zero = self.code.constant(0, int64)
        self._is_flat = not (self.nest.axes or self.nest.reductions or self.nest.segments[1:])

    def source(self) -> Source:
        nest, code = self.nest, self.code
        outer = [axis for axis in nest.axes if not axis.is_reduced]
        steps = 1 if nest.vector.is_reduced else max([-(-n // self.width) for _, n in nest.segments])
        per_task = 1 if nest.reductions else _TASK
        blocks = -(-steps // per_task)
        with code.loop(Lanes(code, "%first", int64), Lanes(code, "%last", int64)) as task:
            if outer:
                block, task = task % self.number(blocks), task / self.number(blocks)
            else:
                block = task
            for axis in reversed(outer):
                self.variables[axis.name] = task if axis is outer[0] else task % axis.length
                task = task if axis is outer[0] else task / axis.length
            places = iter([_Place(0, 1)]) if nest.vector.is_reduced else self._vectors(block, per_task)
            for place in places:
                self._cell(place)
        body, holes = self.holes.in_order("\n".join(code.head + code.lines))
        tasks = blocks * math.prod([axis.length for axis in outer])
        return Source(
            *(body, tuple(code.declared), holes, [*self.inputs], len(self.kernel.outputs)),
            *(tasks, per_task * self.width, nest.cost * self.kernel.size, [*self.origins]),
        )

    def number(self, value: Any, dtype: DType = int64) -> Lanes:
        """Return a number that may differ within the kernel's family."""
        type_of(dtype, 1)
        return Lanes(self.code, self.holes.add(dtype.name, value), dtype)

    def _vectors(self, block: Lanes | None = None, per_task: int = 0) -> Iterator[_Place]:
        """Yield once inside the loop over each segment, of which a task takes one block, or all."""
        for start, length in self.nest.segments:
            width = min(self.width, length)
            hole = self.holes.add(LENGTH if self._is_flat else int64.name, length)
            count = Lanes(self.code, hole, int64) + 0  # so that the text has the hole only once
            first, last = self.zero, (count + (width - 1)) / width
            if block is not None:
                first = block * per_task
                last = last.call("smin", first + per_task)
            with self.code.loop(first, last) as step:
                at, repeats = step * width, None
                if length % width or self._is_flat:
                    at, wanted = at.call("smin", count - width), at
                    repeats = at + self.code.counting(width) < wanted
                self.variables[VECTOR] = at
                yield _Place(start, length, width, repeats)

    def _cell(self, place: _Place) -> None:
        """Write all that is done for one total, or for one in each lane."""
        nest, members = self.nest, self.kernel.members
        if nest.reductions:
            for phase in sorted({members[x] for x in nest.whole}):
                self._reduce([x for x in nest.whole if members[x] == phase], place)
        turn = _Turn(self, place)
        for value in [] if nest.reductions else nest.whole:
            turn.store_whole(value)
        for value in nest.by_cell:
            flats = turn.flats[:1] if nest.has_row_lanes else turn.flats
            turn.store(value, nest.cell(flats[0]), [nest.cell_root(value, flat) for flat in flats])

    def _reduce(self, values: list[Value], place: _Place) -> None:
        """Write a pass down the rows, which stores some values and totals others."""
        nest, is_along = self.nest, self.nest.vector.is_reduced
        width, count = self.width if is_along else place.width, 1 if nest.has_row_lanes else nest.lanes
        running = {
            (x, lane): Variable(self._neutral(x).spread(width))
            for x in values
            if x.function == REDUCE
            for lane in range(count)
        }
        with contextlib.ExitStack() as loops:
            for axis in nest.axes:
                if axis.is_reduced:
                    self.variables[axis.name] = loops.enter_context(
                        self.code.loop(self.zero, self.number(axis.length))
                    )
            for at in self._vectors() if is_along else [place]:
                turn = _Turn(self, at)
                for x in values:
                    if x.function != REDUCE:
                        turn.store_whole(x)
                for (x, lane), total in running.items():
                    for flat in turn.flats if nest.has_row_lanes else [turn.flats[lane]]:
                        (term,) = turn.element(nest.root(x, flat))
                        term = term.astype(self._neutral(x).dtype)
                        total.set(
                            _combined(x, total.get(), self._as_terms(x, term, at) if is_along else term)
                        )
        for (x, lane), total in running.items():
            self.origins |= {x.origin: None} if x.origin else {}
            found = total.get()
            while is_along and found.width > 1:
                half = found.width // 2
                found = _combined(x, found.picked(range(half)), found.picked(range(half, 2 * half)))
            self.totals[x, lane] = found.astype(x.dtype)

    def _neutral(self, value: Value) -> Lanes:
        """Return what a total starts from. A sum of float32 is kept in float64."""
        is_widened = value.detail[0] == "sum" and value.dtype == float32
        return self.code.constant(_NEUTRAL[value.detail[0]], float64 if is_widened else value.dtype)

    def _as_terms(self, value: Value, x: Lanes, place: _Place) -> Lanes:
        """Return a whole vector, which is neutral in the lanes that are repeats or beyond the segment."""
        neutral, x = self._neutral(value), x.spread(place.width)
        if place.repeats is not None:
            return where(place.repeats, neutral, x)
        if x.width == self.width:
            return x
        x = x if x.width == 1 else x.picked([min(lane, x.width - 1) for lane in range(self.width)])
        return where(self.code.counting(self.width) < place.width, x, neutral)


def _combined(value: Value, a: Lanes, b: Lanes) -> Lanes:
    return functions.apply(_COMBINE[value.detail[0]], [(a,), (b,)], a.dtype)[0]


class _Turn:
    """Writes the code for one vector, with all its lanes. `flats` has each lane's flat index."""

    def __init__(self, writer: _Writer, place: _Place) -> None:
        self._writer, self._code, self._width = writer, writer.code, place.width
        self.flats = [writer.nest.flat(place.start, place.length, lane) for lane in range(writer.nest.lanes)]
        self._found: dict[Element, Parts] = {}
        self._indices: dict[tuple[Index, bool], Lanes] = {}
        self._has_masked_lanes = any(map(writer.nest.has_masked_lanes, self.flats))

    def store_whole(self, value: Value) -> None:
        self.store(value, self.flats[0], [self._writer.nest.root(value, flat) for flat in self.flats])

    def store(self, value: Value, first: Index, roots: Sequence[Element]) -> None:
        """Store one element for each lane. They are neighbours, from the place `first` on."""
        parts = [x for root in roots for x in self.element(root)]
        pointer, place = f"%y{self._writer.kernel.outputs.index(value)}", self._index(first, False)
        place = place * 2 if value.dtype.kind == "c" else place
        if self._width > 1:
            self._code.store(pointer, place, self._code.interleaved(parts, self._width))
        for number, x in enumerate(parts if self._width == 1 else ()):
            self._code.store(pointer, place + number, x)

    def element(self, root: Element) -> Parts:
        kernel = self._writer.kernel
        elements = in_order([root], kernel, self._found)
        for each in elements:
            self._found[each] = self._load(*each) if is_read(each[0], kernel) else self._compute(*each)
        return self._found[root]

    def _compute(self, value: Value, at: Position) -> Parts:
        writer = self._writer
        if value.function == REDUCE:
            place = indices.offset(at, indices.dense_strides(value.shape, value.order))
            lane = 0 if writer.nest.has_row_lanes else place.constant % writer.nest.lanes
            return (writer.totals[value, lane],)
        if value.function == CONSTANT:
            parts = (value.detail.real, value.detail.imag) if value.dtype.kind == "c" else (value.detail,)
            return tuple([writer.number(x[()], part_of(value.dtype)) for x in parts])
        if value.origin is not None:
            writer.origins[value.origin] = None
        operands = [self._found[each] for each in inputs_of(value, at)]
        if value.function in (VIEW, BARRIER) or len(operands) < len(value.operands):
            return operands[0]
        if value.function != UPDATE:
            return functions.apply(value.function, operands, value.dtype)
        tests = [self._index(test, True, True).is_below(limit) for test, limit in tests_of(value, at)]
        return functions.chosen(functools.reduce(Lanes.__and__, tests), operands[1], operands[0])

    def _index(self, index: Index, is_by_lane: bool, has_hole: bool = False) -> Lanes:
        """Return an index for the vector's first element or, if `is_by_lane`, for each."""
        if has_hole and index.constant:
            return self._index(index - index.constant, is_by_lane) + self._writer.number(index.constant)
        if (key := (index, is_by_lane and VECTOR in index.variables)) not in self._indices:
            total = self._code.constant(index.constant, int64)
            for atom, factor in index.terms:
                if atom.kind == LOOKUP:
                    raise Unsupported(LOOKUP)
                if atom.kind != VARIABLE:
                    inner = self._index(atom.of, is_by_lane)
                    x = inner / atom.number if atom.kind == QUOTIENT else inner % atom.number
                elif atom.of == VECTOR and is_by_lane:
                    x = self._writer.variables[VECTOR] + self._code.counting(self._width)
                else:
                    x = self._writer.variables[atom.of]
                total += x * factor
            self._indices[key] = total
        return self._indices[key]

    def _load(self, value: Value, at: Position) -> Parts:
        """Read a stored element. One outside the array is not used, so any other will do for it."""
        writer, extent, dtype = self._writer, Extent.of(value), part_of(value.dtype)
        pointer, count = (
            writer.inputs.setdefault(value, f"%x{len(writer.inputs)}"),
            1 + (dtype != value.dtype),
        )
        offset = indices.offset(at, extent.strides) + extent.origin
        moving = [
            (atom, n)
            for atom, n in offset.terms
            if VECTOR in ({atom.of} if atom.kind == VARIABLE else atom.of.variables)
        ]
        step = sum([n for _, n in moving])
        span, is_inside = abs(step) * (self._width - 1) + 1, offset.is_below(extent.length)
        is_one_piece = all(atom.kind == VARIABLE for atom, _ in moving) and abs(step) <= MAX_SPREAD
        if moving and not (
            is_one_piece and (is_inside or (not self._has_masked_lanes and span <= extent.length))
        ):
            places = self._index(offset, True, True)
            places = places if is_inside else places.call("umin", writer.number(extent.length - 1))
            return tuple([self._code.load(pointer, places * count + part, dtype) for part in range(count)])
        first = self._index(offset - (span - 1) * (step < 0), False, True)
        first = first if is_inside else first.call("umin", writer.number(extent.length - span))
        x = self._code.load(pointer, first * count, dtype, span * count)
        if count == 1 and step in (0, 1):
            return (x,)
        lanes = range(span)[::step] if step else [0]
        return tuple([x.picked([lane * count + part for lane in lanes]) for part in range(count)])
