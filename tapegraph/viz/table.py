"""The tape as a text table."""

from pathlib import PurePath

from tapegraph.engine.record import Record
from tapegraph.viz.text import describe, printable

_MOST_ROWS = 400


def summary(tape: list[Record]) -> str:
    """One row for each record. A long tape shows its two ends."""
    count = len(tape)
    numbers = (
        [*range(count)]
        if count <= _MOST_ROWS
        else [*range(_MOST_ROWS // 2), *range(count - _MOST_ROWS // 2, count)]
    )
    rows = [["#", "op", "scope", "inputs", "outputs", "line"], *(_row(n, tape[n]) for n in numbers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if count > _MOST_ROWS:
        lines.insert(1 + _MOST_ROWS // 2, f"... {count - _MOST_ROWS:,} more ...")
    return "\n".join([*lines, f"{count:,} op{'s' * (count != 1)}"])


def _row(number: int, record: Record) -> list[str]:
    inputs = [
        f"{printable(name)}: " * bool(name) + describe(shape, dtype)
        for _, shape, dtype, _, name, *_ in record._inputs[:4]
    ]
    outputs = [describe(shape, dtype) for _, shape, dtype in record._outputs[:4]]
    return [
        str(number),
        printable(record.op),
        " / ".join(map(printable, record.scope)),
        ", ".join(inputs) + ", ..." * (len(record._inputs) > 4),
        ", ".join(outputs) + ", ..." * (len(record._outputs) > 4),
        f"{printable(PurePath(record.filename).name)}:{record.lineno}",
    ]
