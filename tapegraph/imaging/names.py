"""What files' names say: their order, their volumes, their channels and their partners in another folder."""

import itertools
import re
import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Name = tuple[tuple[str, int], ...]  # words as (word, 0) and numbers as ("", number), so that it sorts

# How ImageJ, Micro-Manager, MetaMorph and microscopes mark a channel: C1, ch00, channel001, w1DAPI.
_CHANNEL = re.compile(r"(?<![a-z])(?:(?:channel|ch|c)[-_]?\d+|w\d(?!\d)[a-z]*)", re.IGNORECASE)
_MAX_CHANNELS = 8  # more such marks are taken to count something else


def in_order(paths: list[Path]) -> list[Path]:
    """Return the paths in the order of their words and numbers."""
    return sorted(paths, key=_name)


def volumes(paths: list[Path]) -> list[dict[Path, int]]:
    """Group files of one slice each into volumes. Return each volume's files, with their slices' numbers.

    The files of a volume have the same words and channel. A new volume starts where the slice's number falls:

        a_t1_z1_c1, a_t1_z2_c1  |  a_t1_z1_c2, a_t1_z2_c2  |  a_t2_z1_c1, a_t2_z2_c1  |  b_1_8bit, b_2_8bit
    """
    has_channels, alike = bool(channels_in(paths)), defaultdict(list)
    for path in paths:
        channel = _split(path, _CHANNEL).mark if has_channels else ""
        alike[channel, *_words(_name(path))].append(path)
    found: list[dict[Path, int]] = []
    for group in alike.values():
        latest: dict[tuple[int, ...], dict[Path, int]] = {}
        for path, (number, *later) in zip(group, _slice_numbers(group), strict=True):
            volume = latest.get(tuple(later))
            if volume is None or number < next(reversed(volume.values())):
                found.append(volume := {})
                latest[tuple(later)] = volume
            volume[path] = number
    return found


def _slice_numbers(paths: list[Path]) -> Iterator[list[int]]:
    """Yield each file's slice number: of the numbers that differ between files, that after "z", or the last.

    Numbers that come later and have a word before them, as the time has in z3_t7, follow it in the list.
    """
    backwards = [
        [(word, n) for (word, _), (own, n) in itertools.pairwise([("", 0), *_name(path)]) if not own][::-1]
        for path in paths
    ]
    differs = [len(set(column)) > 1 for column in itertools.zip_longest(*backwards)]
    for numbers in backwards:
        varying = list(itertools.compress(numbers, differs)) or [("", 0)]
        place = next((i for i, (word, _) in enumerate(varying) if word == "z"), 0)
        yield [varying[place][1], *(n for word, n in varying[:place] if word)]


def irregularities(paths: list[Path]) -> list[str]:
    """Say where files do not look like the evenly spaced slices of one volume."""
    groups = volumes(paths)
    steps = {b: each[b] - each[a] for each in groups for a, b in itertools.pairwise(each)}
    usual = statistics.mode(steps.values() or [1])
    found = {
        "a new volume is taken to start at": [next(iter(each)) for each in groups[1:]],
        "the numbers are uneven before": [path for path, step in steps.items() if step != usual],
    }
    return [f"{what} {some(files)}" for what, files in found.items() if files]


def channels_in(paths: list[Path]) -> list[str]:
    """Return the marks, such as c1 and c2, of files whose names differ only in what looks like a channel."""
    marks = defaultdict(list)
    for path in paths:
        if (parts := _split(path, _CHANNEL)).mark:
            marks[parts.before, parts.after].append(parts.mark)
    found = max(marks.values(), key=len, default=[])
    return found if 1 < len(found) <= _MAX_CHANNELS else []


def channel_files(path: Path, marks: Sequence[str]) -> list[Path]:
    """Return the path with each of the marks in place of its own, or nothing if its name has none of them."""
    # A mark neither begins within a word nor ends within a number: ch1 is not in batch1 or in ch12.
    pattern = rf"(?:(?<![a-zA-Z])|(?![a-zA-Z]))(?:{'|'.join(map(re.escape, marks))})(?:(?<!\d)|(?!\d))"
    parts = _split(path, re.compile(pattern))
    return [path.with_name(parts.before + mark + parts.after) for mark in marks] if parts.mark else []


class _Parts(NamedTuple):
    before: str
    mark: str
    after: str


def _split(path: Path, pattern: re.Pattern[str]) -> _Parts:
    """Cut a file's name around the last match. Without one, the mark is empty."""
    start, end = max((each.span() for each in pattern.finditer(path.stem)), default=(0, 0))
    return _Parts(path.name[:start], path.name[start:end], path.name[end:])


def match(inputs: list[Path], targets: list[Path], sparse: bool) -> dict[Path, Path]:
    """Return each input's target. If `sparse`, some inputs may have none."""
    best: dict[Path, Path] = {}
    for candidate in _pairings(inputs, targets):
        best = max(best, candidate, key=len)
        if len(best) == min(len(inputs), len(targets)):
            break
    taken = set(best.values())
    problems = {
        "inputs with no target": [path for path in inputs if path not in best and not sparse],
        "targets with no input": [path for path in targets if path not in taken],
    }
    if not any(problems.values()):
        return best
    for paths in inputs, targets:
        counts = Counter(map(_name, paths))
        if twins := [path for path in paths if counts[_name(path)] > 1]:
            raise ValueError(
                f"in {paths[0].parent}, these files have the same name and number: {some(twins)}"
            )
    lines = [f"\n  {what}, in {paths[0].parent}: {some(paths)}" for what, paths in problems.items() if paths]
    hint = "\n  (if only some inputs have targets, pass --sparse)" if len(taken) == len(targets) else ""
    raise ValueError("the inputs and targets do not pair up:" + "".join(lines) + hint)


def some(paths: list[Path], most: int = 8) -> str:
    rest = f" and {len(paths) - most} more" if len(paths) > most else ""
    return ", ".join(path.name for path in paths[:most]) + rest


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _pairings(inputs: list[Path], targets: list[Path]) -> Iterator[dict[Path, Path]]:
    """Yield pairings by name, then without what each folder's names share, and last by their numbers."""

    def by(own: list[Any], theirs: list[Any]) -> dict[Path, Path]:
        partners = dict(zip(theirs, targets, strict=True))
        if len(set(own)) < len(own) or len(partners) < len(theirs):
            return {}
        return {path: partners[key] for key, path in zip(own, inputs, strict=True) if key in partners}

    yield by(*([path.stem.casefold() for path in paths] for paths in (inputs, targets)))
    names = [list(map(_name, paths)) for paths in (inputs, targets)]
    for own, theirs in itertools.product(*map(_trimmed, names)):
        if set(map(len, own)) & set(map(len, theirs)):
            yield by(own, theirs)
    # Words that tell files apart in both folders must agree: a_1 is not the partner of b_1.
    spoken = [{word for name in each for word in _words(name)} for each in names]
    paired = by(*([_numbers(name) or name for name in each] for each in names))
    yield {
        a: b
        for a, b in paired.items()
        if not (set(_words(_name(a))) ^ set(_words(_name(b)))) & spoken[0] & spoken[1]
    }


def _trimmed(names: list[Name]) -> list[list[Name]]:
    """Return the names with any amount of their common beginning and ending cut off, the least first."""
    starts, ends = (
        sum(1 for _ in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*each, strict=False)))
        for each in (names, [name[::-1] for name in names])
    )
    cuts = sorted(itertools.product(range(starts + 1), range(ends + 1)), key=sum)
    return [[name[start : len(name) - end] for name in names] for start, end in cuts]


def _name(path: Path) -> Name:
    parts = re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFC", path.stem).casefold())
    return tuple(("", int(part)) if part.isdecimal() else (part, 0) for part in parts)


def _words(name: Name) -> list[str]:
    return [word for word, _ in name if word]


def _numbers(name: Name) -> tuple[int, ...]:
    return tuple(number for word, number in name if not word)
