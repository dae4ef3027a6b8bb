"""The words that pictures and tables share."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from tapegraph.backend.devices import Shape
from tapegraph.backend.dtypes import DType
from tapegraph.engine.node import Node
from tapegraph.engine.record import Record
from tapegraph.methods.records import describe
from tapegraph.utils.labels import Origin
from tapegraph.utils.settings import as_text, by_name

Made: TypeAlias = tuple[Record, Node]

_MAX_LENGTH, _MAX_SAMPLED = 200, 200


def printable(text: object) -> str:
    """Return a user's name on one line, with unprintable characters escaped as in Python."""
    whole = str(text)
    shown = whole[:_MAX_LENGTH]
    if not shown.isprintable():  # joiners are kept, since Persian, Indic scripts and emoji need them
        kept = "\u200c\u200d\u00a0\u3000"
        shown = "".join(
            c if c.isprintable() or c in kept else c.encode("unicode_escape").decode() for c in shown
        )
    return f"{shown}..." if len(whole) > _MAX_LENGTH else shown


def varying(values: Iterable[object]) -> str:
    """Describe a value that may vary over a loop's steps: list a few, or else the first and the last."""
    distinct = list(dict.fromkeys(map(str, values)))
    if len(distinct) > 3:
        return f"{printable(distinct[0])} … {printable(distinct[-1])}"
    return " | ".join(map(printable, distinct))


def shapes(nodes: Iterable[Node], with_dtype: bool = True) -> str:
    """Describe the nodes' shapes and dtypes. An axis whose length varies shows its range."""
    groups: dict[tuple[int, DType | str], list[Shape]] = {}
    for shape, dtype in dict.fromkeys((node.shape, node.dtype) for node in nodes):
        groups.setdefault((len(shape), dtype if with_dtype else ""), []).append(shape)
    return varying(
        describe([f"{min(n)}…{max(n)}" if min(n) < max(n) else n[0] for n in zip(*each, strict=True)], dtype)
        for (_, dtype), each in groups.items()
    )


def results(occurrences: list[list[Made]]) -> list[str]:
    """Describe the results' shapes one by one, or all together if there are many."""
    count = max(map(len, occurrences))
    if count > 3:
        return [shapes(y for made in occurrences for _, y in made), count_of(count, "tensor")]
    return [shapes(made[i][1] for made in occurrences if i < len(made)) for i in range(count)]


def named(title: str, occurrences: list[list[Made]]) -> str:
    """Return `title`, after the user's names for the results."""
    given = [y.name for made in occurrences for _, y in made if y.name and type(y.name) is not Origin]
    return f"{varying(given)} = {title}" if given else title


def settings(records: list[Record]) -> list[str]:
    """Describe the settings that any of the records sets. A number that varies shows its range."""
    distinct = list({repr(record._settings): record for record in records}.values())
    sample = (
        distinct
        if len(distinct) <= _MAX_SAMPLED
        else [*distinct[:_MAX_SAMPLED], *_extremes(distinct), distinct[-1]]
    )
    complete = [by_name(r._settings or ([], {}), r._definition.signature, with_defaults=True) for r in sample]
    texts = []
    for name in dict.fromkeys(name for record in sample for name in record.settings):
        values: list[Any] = [each.get(name) for each in complete]
        if all(type(value) in (int, float) for value in values):
            values.sort()
        shown = [as_text({name: value})[0] for value in values]
        prefix = f"{name}=" * shown[0].startswith(f"{name}=")
        texts.append(printable(prefix) + varying(each.removeprefix(prefix) for each in shown))
    return texts


def _extremes(records: list[Record]) -> list[Record]:
    """Return the records with the least and the greatest number in each argument."""
    numbers: dict[object, list[tuple[float, int]]] = {}
    for i, record in enumerate(records):
        by_position, keywords = record._settings or ([], {})
        for place, value in (*enumerate(by_position), *keywords.items()):
            if type(value) in (int, float):
                numbers.setdefault(place, []).append((value, i))
    return [records[pick(each)[1]] for each in numbers.values() for pick in (min, max)]


def count_of(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def size(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    return f"{value:.{3 if value < 999.5 else 6}g} {units[power]}"
