"""The words that pictures and tables share."""

from collections.abc import Iterable
from typing import Any

from tapegraph.engine.record import Record, abridged, describe
from tapegraph.engine.settings import as_text, by_name
from tapegraph.kernels.devices import Shape
from tapegraph.kernels.dtypes import DType

_LONGEST, _SAMPLED = 200, 200


def printable(text: object) -> str:
    """A user's name on one line, with what cannot be shown written as in Python."""
    whole = str(text)
    shown = whole[:_LONGEST]
    if not shown.isprintable():  # the joiners are letters' work in Persian, in Indic scripts and in emoji
        kept = "\u200c\u200d\u00a0\u3000"
        shown = "".join(
            c if c.isprintable() or c in kept else c.encode("unicode_escape").decode() for c in shown
        )
    return shown + "..." * (len(whole) > _LONGEST)


def varying(values: Iterable[object]) -> str:
    """What several steps have in one place: the value, or the few, or the first and the last."""
    distinct = list(dict.fromkeys(map(str, values)))
    if len(distinct) > 3:
        return f"{printable(distinct[0])} … {printable(distinct[-1])}"
    return " | ".join(map(printable, distinct))


def shapes(tensors: Iterable[tuple[Shape, DType]]) -> str:
    """An axis whose length varies shows its range."""
    groups: dict[tuple[int, DType], list[Shape]] = {}
    for shape, dtype in dict.fromkeys(tensors):
        groups.setdefault((len(shape), dtype), []).append(shape)
    return varying(
        describe([f"{min(n)}…{max(n)}" if min(n) < max(n) else n[0] for n in zip(*each, strict=True)], dtype)
        for (_, dtype), each in groups.items()
    )


def results(records: list[Record]) -> list[str]:
    """The shapes of what they give, output by output."""
    count = max(len(record._outputs) for record in records)
    first = [shapes(r._outputs[i][1:] for r in records if i < len(r._outputs)) for i in range(min(count, 3))]
    return abridged(first + [""] * (count - 3), 3)


def named(title: str, records: list[Record], names: dict[int, str | None]) -> str:
    """`title`, after the user's names for what the records give."""
    given = [name for record in records for key, _, _ in record._outputs if (name := names.get(key))]
    return f"{varying(given)} = {title}" if given else title


def settings(records: list[Record]) -> list[str]:
    """Those that any of them sets. A number that varies shows its range."""
    distinct = list({repr(record._settings): record for record in records}.values())
    sample = distinct[:_SAMPLED] + distinct[_SAMPLED:][-1:]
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


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, ("us", "ms", "s"))


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    return f"{value:.{3 if value < 999.5 else 6}g} {units[power]}"
