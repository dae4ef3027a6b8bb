"""The tape as a text table."""

import math
import unicodedata
from collections.abc import Iterable

from tapegraph.engine.graph import Graph
from tapegraph.engine.record import Record
from tapegraph.utils.contexts import without_collection
from tapegraph.viz import kept, text, totals
from tapegraph.viz.folding import OP, SCOPE, Folder
from tapegraph.viz.outline import MIN_NODES, Outline, in_stretches, unfolded
from tapegraph.viz.shown import records_of
from tapegraph.viz.watch import is_profiled

_READABLE = 150  # rows of ops
_Row = tuple[str, list[Record], list[list[text.Made]], str]  # its title, records, results and line


class Table(str):
    """Text that a notebook or a prompt shows as it is."""

    def __repr__(self) -> str:
        return str(self)


@without_collection()
def summary(graph: Graph, by: str, depth: int | None, collapse: str | Iterable[str], fold: bool) -> Table:
    if by not in ("scope", "op"):
        raise ValueError(f"expected by to be 'scope' or 'op', got {by!r}")
    if by == "op" and (depth is not None or collapse or not fold):
        raise ValueError("depth, collapse and fold arrange scopes, so they need by='scope'")
    kept.measure(graph)
    tape = records_of(graph)
    parameters, has_times = kept.parameters_of(tape), is_profiled(graph)
    notes = []
    if by == "scope":
        whole = unfolded(tape, depth, collapse)
        outline = _readable(whole) if fold else whole
        rows, notes = _by_scope(outline), [outline.note] if outline.note else []
    else:
        rows = _by_op(tape)
    seconds = _seconds(tape)
    cells = [[by, "result", "ops", "parameters", "kept", *["forward", "backward", "share"] * has_times]]
    cells[0].append("line" if by == "scope" else "")
    for title, records, results, line in [*rows, ("total", tape, [], "")]:
        held, count = totals.kept(records), totals.parameters(records, parameters)
        row = [title, ", ".join(text.results(results) if results else []), f"{len(records):,}"]
        row += [f"{count:,}" if count else "", "-" if held is None else text.size(held)]
        if has_times:
            times = totals.forward(records), totals.backward(records)
            row += ["" if each is None else text.duration(each) for each in times]
            row.append(f"{_seconds(records) / seconds:.0%}" if seconds else "")
        cells.append([*row, line])
    if totals.kept(tape) is None:
        notes.append("For the bytes kept, call this before backward, or use tg.Graph(profile=True).")
    return Table("\n".join(aligned(cells) + notes))


def _readable(whole: Outline) -> Outline:
    """Return the fullest outline that has about `_READABLE` rows."""
    outline = whole._replace(root=Folder(whole.tape, is_exact=True).fold(whole.root))
    if outline.size(_READABLE) <= _READABLE:
        return outline
    outline = whole._replace(root=Folder(whole.tape, is_exact=False).fold(whole.root))
    if whole.depth < math.inf or outline.size(_READABLE) <= _READABLE:
        return outline
    deepest = max((part.level for part, _ in outline.walk()), default=-1)
    note = "Scopes are collapsed to depth={}. A larger depth opens them."
    closed = [outline._replace(depth=n, note=note.format(n)) for n in range(deepest, -1, -1)]
    sized = [(each, each.size(4 * _READABLE)) for each in [outline, *closed]]
    choices = [each for each, size in sized if MIN_NODES <= size <= _READABLE]
    # Better a long table than one that shows next to nothing.
    choices += [each for each, size in sized[::-1] if _READABLE < size <= 4 * _READABLE]
    choices += [each for each, size in sized if size < MIN_NODES]
    return choices[0] if choices else in_stretches(whole)


def _by_scope(outline: Outline) -> list[_Row]:
    rows: list[_Row] = []
    for part, around in outline.walk():
        records = part.records(outline.tape)
        title, line = outline.title(part), ""
        results = outline.results(part) if part.kind in (OP, SCOPE) else []
        if part.kind is OP:
            title = text.named(title, results)
            line = text.printable(records[0]._place)
            if around and around[-1].kind is SCOPE and len(around[-1].children) == 1:
                rows[-1] = (f"{rows[-1][0]}: {title}", records, results, line)  # a scope and its only op
                continue
        rows.append(("  " * len(around) + title, records, results, line))
    return rows


def _by_op(tape: list[Record]) -> list[_Row]:
    """Return a row for each kind of op, the slowest first if times are known."""
    groups: dict[str, list[Record]] = {}
    for record in tape:
        groups.setdefault(record.op, []).append(record)
    ranked = sorted(groups.items(), key=lambda group: -_seconds(group[1]))
    return [
        (text.printable(op), records, [[(r, y) for y in r._outputs] for r in records], "")
        for op, records in ranked
    ]


def _seconds(records: list[Record]) -> float:
    return (totals.forward(records) or 0) + (totals.backward(records) or 0)


def aligned(cells: list[list[str]]) -> list[str]:
    """Return the table's lines, with words aligned to the left and figures to the right."""
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [gaps[i] + cell if 2 <= i < len(row) - 1 else cell + gaps[i] for i, cell in enumerate(row)]
        lines.append("  ".join(padded).rstrip())
    return lines


def _width(cell: str) -> int:
    if cell.isascii():
        return len(cell)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in cell if not unicodedata.combining(c))
