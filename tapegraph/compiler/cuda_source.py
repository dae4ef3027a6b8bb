"""Writes the CUDA for one kernel of a schedule. See splits.py for its threads, and generated.cuh.

A *turn* is the code for one thread's lanes at one row: first all its loads, in packs where lanes or
neighbours allow; then what the lanes share; then a loop over the lanes; and last the stores.

Numbers that may differ between the steps of a loop, such as a time or a row's offset, are left as *holes* in
the text. See families.py.
"""

import functools
import math
from typing import NamedTuple

from tapegraph.backend import dtypes
from tapegraph.backend.common import WIDEST_ACCESS
from tapegraph.backend.signature import C_NAMES
from tapegraph.compiler import indices
from tapegraph.compiler.elements import Extent, in_order, inputs_of, is_read, reductions_of, tests_of
from tapegraph.compiler.families import Hole, Holes
from tapegraph.compiler.indices import LOOKUP, QUOTIENT, VARIABLE, Atom, Index, Position
from tapegraph.compiler.programs import expression_in_c
from tapegraph.compiler.schedule import Element, Kernel, element_at, lanes_of
from tapegraph.compiler.splits import BLOCK, Split
from tapegraph.compiler.values import BARRIER, CONSTANT, REDUCE, TABLES, UPDATE, VIEW, Origin, Value

_LANE = "k"
_MAX_INT = 2**31 - 2**10
_MIN_PACKED_SIZE = 2**15  # elements; a smaller kernel gains more from many threads than from wide loads
_MAX_LANES = 8
_UNROLLED_STATEMENTS = 160  # in a loop over rows


class Source(NamedTuple):
    """A kernel's text. Its parameters are `inputs`, the address in each slot, and the outputs."""

    parameters: tuple[str, ...]
    outputs: tuple[str, ...]
    body: str
    index_type: str
    holes: list[Hole]
    inputs: list[Value]
    threads: int
    origins: list[Origin]


def write(kernel: Kernel) -> Source:
    return _Writer(kernel).source()


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.split = kernel, kernel.split or Split.elementwise(kernel.size, _width(kernel))
        self.inputs: dict[Value, str] = {}
        self.outputs = {value: f"y{n}" for n, value in enumerate(kernel.outputs)}
        self.totals = {value: f"total{n}" for n, value in enumerate(reductions_of(kernel))}
        self.holes = Holes()
        self.origins: dict[Origin, None] = {}
        self.reach = max(kernel.size, self.split.threads)  # the largest index
        self._names = 0

    def source(self) -> Source:
        split, members = self.split, self.kernel.members
        cell, lane = indices.variable("cell", split.cells), indices.variable(_LANE, split.width)
        step = indices.variable("step", split.steps)
        if split.inner == 1:
            first, total = cell * split.rows + step * split.width, cell
        else:
            across = split.inner // split.width
            first = (cell // across * split.rows + step) * split.inner + cell % across * split.width
            total = cell * split.width + lane
        whole = [each for each in members if each in self.totals or each in self.outputs]
        whole = [each for each in whole if math.prod(each.domain) == self.kernel.size]
        by_cell = [each for each in self.outputs if each.size < self.kernel.size]
        lines = self._cell()
        if not self.totals:
            lines += _Turn(self).write([(x, first + lane) for x in whole] + [(x, total) for x in by_cell])
        else:
            for phase in sorted({members[each] for each in whole}):
                lines += self._loop([(each, first + lane) for each in whole if members[each] == phase])
            if stores := _Turn(self, are_totals_ready=True).write([(each, total) for each in by_cell]):
                lines += ["if (member == 0) {", *_indented(stores), "}"]

        named = self.inputs | self.outputs
        moving = [value for value in named if value.slot is not None]
        parameters = [
            *(f"OPTIONAL const {C_NAMES[x.dtype]}* __restrict__ {name}" for x, name in self.inputs.items()),
            *(f"OPTIONAL const unsigned long long* {named[x]}_at" for x in moving),
        ]
        moves = [f"if ({named[x]}_at) {named[x]} = ({C_NAMES[x.dtype]}*)*{named[x]}_at;" for x in moving]
        outputs = [f"{C_NAMES[x.dtype]}* __restrict__ {name}" for x, name in self.outputs.items()]
        body, kind = "\n".join(_indented(moves + lines)), "int" if self.reach < _MAX_INT else "long long"
        body, holes = self.holes.in_order(body)
        return Source(
            tuple(parameters),
            tuple(outputs),
            body,
            kind,
            holes,
            [*self.inputs],
            split.threads,
            [*self.origins],
        )

    def _cell(self) -> list[str]:
        split = self.split
        if not self.totals:
            return [
                f"const Index cell = Index(blockIdx.x) * {BLOCK} + threadIdx.x;",
                f"if (cell >= {split.cells}) return;",
            ]
        within = f"threadIdx.x / {split.team}" if split.apart == 1 else f"threadIdx.x % {split.apart}"
        member = f"threadIdx.x % {split.team}" if split.apart == 1 else f"threadIdx.x / {split.apart}"
        return [
            "// A team that is past the end repeats the last cell, since all must reach the barriers.",
            f"const Index first = Index(blockIdx.x) * {BLOCK // split.team};",
            f"const Index cell = clamped<{split.cells - 1}>(first + Index({within}));",
            f"const int member = {member};",
        ]

    def _loop(self, work: list[tuple[Value, Index]]) -> list[str]:
        """Return a pass down the rows, which stores some values and totals others."""
        split, before, after = self.split, list[str](), list[str]()
        count = 1 if split.inner == 1 else split.width
        for value in [each for each, _ in work if each in self.totals]:
            name, how, kind = self.totals[value], value.detail[0].upper(), C_NAMES[value.dtype]
            before += (
                f"{kind} {name}[{count}];",
                f"for ({kind}& each : {name}) each = neutral<{how}, {kind}>();",
            )
            after.append(
                f"for ({kind}& each : {name}) each = across_team<{how}, {split.team}, {split.apart}>(each);"
            )
        turn = _Turn(self).write(work)
        turns = -(-split.steps // split.team)
        return [
            *before,
            f"#pragma unroll {max(1, min(turns, 4, _UNROLLED_STATEMENTS * 4 // (len(turn) * split.width)))}",
            f"for (Index turn = 0; turn < {turns}; ++turn) {{",
            f"    const Index step = turn * {split.team} + member;",
            *[f"    if (step >= {split.steps}) break;"] * bool(split.steps % split.team),
            *_indented(turn),
            "}",
            *after,
        ]

    def name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def text(self, index: Index, has_hole: bool = False) -> str:
        """Return an index in C."""
        self.reach = max(
            self.reach, abs(index.constant) + sum([abs(n) * atom.high for atom, n in index.terms])
        )
        terms = []
        for atom, factor in sorted(index.terms, key=lambda term: -abs(term[1])):
            word = atom.of if atom.kind == VARIABLE else self._call(atom)
            scale = f"Index({abs(factor)})" if abs(factor) * atom.high >= _MAX_INT else abs(factor)
            terms.append((factor, word if abs(factor) == 1 else f"{scale} * {word}"))
        if index.constant or not terms:
            size = abs(index.constant)
            terms.append((index.constant, self.holes.add("Index", size) if has_hole else str(size)))
        text = " ".join([f"{'-' if factor < 0 else '+'} {word}" for factor, word in terms])
        return text.removeprefix("+ ")

    def _call(self, atom: Atom) -> str:
        inner = self.text(atom.of)
        if atom.kind != LOOKUP:
            return f"{'quotient' if atom.kind == QUOTIENT else 'modulo'}<{atom.number}>({inner})"
        name, length = self.input_name(table := TABLES[atom.number]), Extent.of(table).length
        return f"Index({name}[{inner if atom.of.is_below(length) else f'clamped<{length - 1}>({inner})'}])"

    def input_name(self, value: Value) -> str:
        return self.inputs.setdefault(value, f"x{len(self.inputs)}")


class _Turn:
    """Writes one turn. `_found` has the C for each element, and whether that differs from lane to lane."""

    def __init__(self, writer: _Writer, are_totals_ready: bool = False) -> None:
        self._writer, self._width, self._are_totals_ready = writer, writer.split.width, are_totals_ready
        self._found: dict[Element, tuple[str, bool]] = {}
        self._loads: list[str] = []
        self._shared: list[str] = []
        self._by_lane: list[str] = []

    def write(self, work: list[tuple[Value, Index]]) -> list[str]:
        """Return the lines that store or total each value's element at a flat index."""
        writer, stores = self._writer, []
        is_totalled = {value: value in writer.totals and not self._are_totals_ready for value, _ in work}
        roots = [
            (value.operands[0], element_at(value, flat))
            if is_totalled[value]
            else (value, indices.unravelled(flat, value.shape, value.order))
            for value, flat in work
        ]
        elements = in_order(roots, writer.kernel)
        self._load([each for each in elements if is_read(each[0], writer.kernel)])
        for element in elements:
            if element not in self._found:
                self._found[element] = self._compute(*element)
        for (value, flat), root in zip(work, roots, strict=True):
            text, name = self._found[root][0], writer.outputs.get(value)
            if is_totalled[value]:
                self._note(value)
                total, _ = self._total(value)
                self._by_lane.append(f"{total} = combine<{value.detail[0].upper()}>({total}, {text});")
            elif _LANE not in flat.variables:
                stores.append(f"{name}[{writer.text(flat)}] = {text};")
            else:
                self._shared.append(f"{C_NAMES[value.dtype]} {name}_lanes[{self._width}];")
                self._by_lane.append(f"{name}_lanes[k] = {text};")
                stores.append(f"store_lanes({name} + {writer.text(_at_lane(flat, 0))}, {name}_lanes);")
        if self._by_lane and self._width > 1:
            loop = f"for (int k = 0; k < {self._width}; ++k) {{"
            self._by_lane = ["#pragma unroll", loop, *_indented(self._by_lane), "}"]
        return [*self._loads, *self._shared, *self._by_lane, *stores]

    def _total(self, value: Value) -> tuple[str, bool]:
        varies = self._writer.split.inner > 1 and self._width > 1
        return f"{self._writer.totals[value]}[{_LANE if varies else 0}]", varies

    def _note(self, value: Value) -> None:
        if value.origin is not None:
            self._writer.origins[value.origin] = None

    def _compute(self, value: Value, at: Position) -> tuple[str, bool]:
        writer, kind = self._writer, C_NAMES[value.dtype]
        if value.function == REDUCE:
            return self._total(value)
        if value.function == CONSTANT:
            wide = dtypes.accumulator(value.dtype)
            text = writer.holes.add(C_NAMES[wide], value.detail.astype(wide)[()])
            return text if wide == value.dtype else f"{kind}({text})", False
        self._note(value)
        operands = [self._found[each] for each in inputs_of(value, at)]
        if value.function == VIEW or len(operands) < len(value.operands):
            return operands[0]
        texts, varies = [text for text, _ in operands], any(each for _, each in operands)
        if value.function == UPDATE:
            tests = tests_of(value, at)
            varies |= any(_LANE in index.variables for index, _ in tests)
            inside = " && ".join([f"below<{limit}>({writer.text(index, True)})" for index, limit in tests])
            expression = f"{inside} ? {texts[1]} : {texts[0]}"
        elif value.function in ("cast", BARRIER) and value.dtype == value.operands[0].dtype:
            return operands[0]
        else:
            expression = expression_in_c(
                value.function, texts, [x.dtype for x in value.operands], value.dtype
            )
        name = writer.name("v")
        (self._by_lane if varies else self._shared).append(f"const {kind} {name} = {expression};")
        return name, varies

    def _load(self, elements: list[Element]) -> None:
        """Read stored elements. Those that lie in one aligned pack are read together."""
        writer, extents = self._writer, {value: Extent.of(value) for value, _ in elements}
        offsets: dict[Element, list[Index]] = {}
        packs: dict[tuple[Value, Index, int], dict[Index, None]] = {}
        for value, at in elements:
            places = _places(at, extents[value], self._width)
            offsets[value, at] = [each for each, _, _ in places]
            for each, start, width in places:
                packs.setdefault((value, start, width), {})[each] = None
        texts: dict[tuple[Value, Index], str] = {}
        for (value, start, width), wanted in packs.items():
            array, name = writer.input_name(value), writer.name("in")
            start, width = (start, width) if len(wanted) > 1 else (next(iter(wanted)), 1)
            where, last = writer.text(start, True), extents[value].length - width
            where = where if start.is_below(last + 1) else f"clamped<{last}>({where})"
            writer.reach = max(writer.reach, extents[value].length)
            if width == 1:
                self._loads.append(f"const auto {name} = {array}[{where}];")
                texts[value, start] = name
            else:
                self._loads.append(f"const auto {name} = load<{width}>({array} + ({where}));")
                texts |= {(value, each): f"{name}.at[{each.constant - start.constant}]" for each in wanted}
        for (value, at), lanes in offsets.items():
            own = [texts[value, each] for each in lanes]
            pack = own[0].partition(".")[0]
            if len(own) == 1:
                self._found[value, at] = own[0], False
            elif own == [f"{pack}.at[{lane}]" for lane in range(self._width)]:
                self._found[value, at] = f"{pack}.at[k]", True
            else:
                name = writer.name("in")
                self._shared.append(f"const {C_NAMES[value.dtype]} {name}[] = {{{', '.join(own)}}};")
                self._found[value, at] = f"{name}[k]", True


@functools.lru_cache(maxsize=2**14)
def _places(at: Position, extent: Extent, lanes: int) -> list[tuple[Index, Index, int]]:
    """Return an element's offset in each lane, with the start and the width of the widest pack around it."""
    offset, places = indices.offset(at, extent.strides) + extent.origin, []
    for each in [_at_lane(offset, lane) for lane in range(lanes)] if _LANE in offset.variables else [offset]:
        width = math.gcd(extent.alignment, *[factor for _, factor in each.terms])
        if not _aligned(each, width).is_below(extent.length - width + 1):  # it will be clamped
            width = math.gcd(width, extent.length)
        places.append((each, _aligned(each, width), width))
    return places


def _at_lane(index: Index, lane: int) -> Index:
    return indices.substituted(index, ((_LANE, indices.constant(lane)),))


def _aligned(index: Index, width: int) -> Index:
    return index - index.constant % width if index.constant % width else index


def _width(kernel: Kernel) -> int:
    """Return the lanes for an elementwise kernel: a short innermost axis, or else the widest pack."""
    flat, first = indices.variable("flat", kernel.size), kernel.outputs[0]
    elements = in_order([(each, element_at(each, flat)) for each in kernel.outputs], kernel)
    reads = [(value, at) for value, at in elements if is_read(value, kernel)]
    sizes = [
        value.dtype.itemsize for value in (*kernel.outputs, *(each for each, _ in reads if each.size > 1))
    ]
    widest = min(_MAX_LANES, WIDEST_ACCESS // min(sizes)) if kernel.size >= _MIN_PACKED_SIZE else 1
    is_flat = all(indices.offset(at, Extent.of(value).strides).is_linear for value, at in reads)
    if is_flat and all(value.function != UPDATE for value, _ in elements):
        return math.gcd(widest, kernel.size)
    innermost = next((first.shape[axis] for axis in reversed(first.order) if first.shape[axis] > 1), 1)
    return lanes_of(first) if lanes_of(first) > 1 else math.gcd(widest, innermost)


def _indented(lines: list[str]) -> list[str]:
    return [line if line.startswith("#") else f"    {line}" for line in lines]
