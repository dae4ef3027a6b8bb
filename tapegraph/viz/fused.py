"""A compiled step's kernels, as a table and as boxes in the picture of its tape."""

import collections
import copy
import os
from collections.abc import Iterable

from tapegraph.compiler.trace import Launched
from tapegraph.compiler.values import Origin
from tapegraph.engine.graph import Graph
from tapegraph.engine.node import Node
from tapegraph.engine.record import Record
from tapegraph.methods.records import abridged
from tapegraph.transforms.tracer import Report
from tapegraph.utils.labels import Visit
from tapegraph.utils.source import place
from tapegraph.viz import text
from tapegraph.viz.picture import Picture, compose
from tapegraph.viz.table import Table, aligned

_MAX_LINES, _MAX_OPS = 8, 8  # that are listed for one kernel, and for one line


def summary(report: Report) -> Table:
    cells, total = [["kernel", "", "launches", "bytes", "time", "ops, by line"]], 0.0
    for name, launches in _by_kernel(report).items():
        seconds = launches[0].seconds()
        total += seconds * len(launches)
        first, *others = _lines(origin for each in launches for origin in each.origins) or ["a copy"]
        cells.append(
            [name, "", f"{len(launches):,}", text.size(launches[0].bytes), text.duration(seconds), first]
        )
        cells += [[""] * 5 + [line] for line in others]
    moved = sum([each.bytes for each in report.launched])
    cells.append(["total", "", f"{len(report.launched):,}", text.size(moved), text.duration(total), ""])
    notes = ["A kernel's bytes, read and written, and its time are for one launch."]
    if report.opaque:
        notes += ["Not fused, and not counted above:", *(f"  {line}" for line in _lines(report.opaque, None))]
    if report.problem:
        notes.append(f"Each call is traced again, because {report.problem}.")
    return Table("\n".join(aligned(cells) + notes))


def picture(report: Report, fold: bool, depth: int | None = None) -> Picture:
    """Return the tape's picture. An op is in the box of the first kernel that computes it."""
    records = sorted(set(report.records.values()), key=lambda record: record._outputs[0].key)
    if not records:
        raise ValueError(
            "the function recorded no ops, so it has no tape to draw; summary() lists its kernels"
        )
    names = {id(each): name for name, launches in _by_kernel(report).items() for each in launches}
    homes: dict[Record, tuple[int, Visit]] = {}  # with the number of the launch
    code: dict[Record, dict[str, str]] = collections.defaultdict(dict)
    opaque = {report.records.get(origin.key) for origin in report.opaque if not origin.is_backward}
    for number, launch in enumerate(report.launched):
        box = Visit(names[id(launch)])
        for origin in launch.origins:
            if (record := report.records.get(origin.key)) is not None:
                if not origin.is_backward and record not in opaque:
                    homes.setdefault(record, (number, box))
                if launch.source is not None:
                    code[record][f"{box}{', backward' * origin.is_backward}"] = launch.source
    users: dict[Node, Record] = {}
    for record in reversed(records):  # a view makes no value, so it goes with the op that reads it
        readers = [users[node] for node in record._outputs if users.get(node) in homes]
        if record not in homes and record not in opaque and readers:
            homes[record], code[record] = homes[readers[0]], code[readers[0]]
        users |= dict.fromkeys(record._inputs, record)
    graph, copies = Graph(), {}
    for record in _by_launch(records, {record: number for record, (number, _) in homes.items()}):
        graph.tape.append(boxed := copy.copy(record))
        boxed.scope, copies[boxed] = (homes[record][1],) if record in homes else (), code[record]
    drawn = compose(graph, depth, fold=fold)
    drawn.code = copies
    return drawn


def _by_launch(records: list[Record], launches: dict[Record, int]) -> list[Record]:
    """Return the records with those of each launch together, and each still after those that it reads."""
    ranks: dict[Node, float] = {}
    for record in records:
        earliest = max([ranks.get(node, -1) for node in record._inputs], default=-1)
        rank = max(launches[record], earliest) if record in launches else earliest // 1 + 0.5
        ranks |= dict.fromkeys(record._outputs, rank)
    return sorted(records, key=lambda record: ranks[record._outputs[0]])


def _by_kernel(report: Report) -> dict[str, list[Launched]]:
    """Group the launches of each kernel, under its name. On a CPU, those are the ones with the same ops."""
    groups: dict[object, list[Launched]] = {}
    for each in report.launched:
        key = each.source or (each.bytes, *dict.fromkeys([origin[:-1] for origin in each.origins]))
        groups.setdefault((key, each.bytes), []).append(each)
    return {f"kernel {number}": launches for number, launches in enumerate(groups.values(), 1)}


def _lines(origins: Iterable[Origin], most: int | None = _MAX_LINES) -> list[str]:
    ops: dict[tuple[bool, str, int], dict[str, None]] = {}
    for origin in origins:
        ops.setdefault((origin.is_backward, origin.filename, origin.lineno), {})[origin.op] = None
    lines = [
        text.printable(
            f"{os.path.basename(place(filename, lineno))}{', backward' if is_backward else ''}: "
            + ", ".join(abridged(list(names), _MAX_OPS))
        )
        for (is_backward, filename, lineno), names in sorted(ops.items(), key=lambda item: item[0])
    ]
    return lines if most is None else abridged(lines, most)
