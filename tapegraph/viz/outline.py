"""Chooses how much of a tape to show."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tapegraph.engine.record import Record
from tapegraph.methods.records import abridged
from tapegraph.viz.folding import LOOP, MIX, OP, SCOPE, STRETCH, Folder, Part, nest
from tapegraph.viz.text import Made, count_of, printable, varying

_MIN_NODES, _STRETCHES = 6, 16


class Outline(NamedTuple):
    """A tree, with `depth` levels of its scopes open. `note` tells the reader what was hidden unasked."""

    tape: list[Record]
    root: Part
    depth: float
    last_uses: dict[int, int]  # by key, the number of the last record to take that tensor
    note: str = ""

    def is_node(self, part: Part) -> bool:
        return part.kind is OP or part.is_closed or part.level >= self.depth

    def walk(self, around: tuple[Part, ...] = ()) -> Iterator[tuple[Part, tuple[Part, ...]]]:
        """Yield each part that shows, in order, with the boxes around it."""
        for part in (around[-1] if around else self.root).children:
            yield part, around
            if not self.is_node(part):
                yield from self.walk((*around, part))

    def size(self, limit: int) -> int:
        """Return the number of nodes, counted no further than one beyond `limit`."""
        return len(list(itertools.islice((part for part, _ in self.walk() if self.is_node(part)), limit + 1)))

    def results(self, part: Part) -> list[list[Made]]:
        """Return, for each occurrence of a part, the tensors that are used after it or by no op at all."""
        tape, last_uses = self.tape, self.last_uses
        return [
            [
                (tape[i], y)
                for i in span
                for y in tape[i]._outputs
                if last_uses.get(y.key, span.stop) >= span.stop
            ]
            for span in part.spans
        ]

    def title(self, part: Part) -> str:
        firsts = [self.tape[span.start] for span in part.spans]
        if part.kind is SCOPE:
            return varying(record.scope[part.level] for record in firsts)
        if part.kind is LOOP:
            return f"repeated {' to '.join(f'{n:,}' for n in sorted(set(part.counts)))} times"
        if part.kind is MIX:
            return f"{count_of(sum(map(len, part.spans)), 'op')} in no regular order"
        if part.kind is STRETCH:
            return f"ops {part.spans[0][0]:,} to {part.spans[0][-1]:,}"
        return printable(firsts[0].op)


def outlines(
    tape: list[Record], depth: int | None, collapse: str | Iterable[str], fold: bool, readable: int
) -> Iterator[Outline]:
    """Yield ways to show the tape in about `readable` nodes, the fullest first. The last may have more."""
    if depth is not None and (not hasattr(depth, "__index__") or operator.index(depth) < 0):
        raise (ValueError if hasattr(depth, "__index__") else TypeError)(
            f"expected depth to be None or a whole number from 0, got {depth!r}; collapse= takes names"
        )
    tree, levels = nest(tape, _scopes_named(tape, collapse)), math.inf if depth is None else depth
    whole = Outline(tape, tree, levels, {each.key: i for i, r in enumerate(tape) for each in r._inputs})
    if not fold:
        yield whole
        return
    outline = whole._replace(root=Folder(tape, is_exact=True).fold(tree))
    if outline.size(readable) <= readable:
        yield outline
    outline = whole._replace(root=Folder(tape, is_exact=False).fold(tree))
    if depth is not None:
        yield outline
        return
    deepest = max((part.level for part, _ in outline.walk()), default=-1)
    note = "Scopes are collapsed to depth={}. A larger depth opens them."
    closed = [outline._replace(depth=n, note=note.format(n)) for n in range(deepest, -1, -1)]
    sized = [(each, each.size(4 * readable)) for each in [outline, *closed]]
    yield from (each for each, size in sized if size <= readable and (size >= _MIN_NODES or each is outline))
    # Better a long picture than one that shows next to nothing.
    yield from (each for each, size in sized[::-1] if readable < size <= 4 * readable)
    yield from (each for each, size in sized if size < _MIN_NODES)
    edges = sorted({len(tape) * i // _STRETCHES for i in range(_STRETCHES + 1)})
    pieces = [Part(STRETCH, [range(*pair)], is_closed=True) for pair in itertools.pairwise(edges)]
    note = "Too little repeats for this tape to be folded. tg.scope would give it structure."
    yield whole._replace(root=Part(SCOPE, tree.spans, pieces), note=note)


def _scopes_named(tape: list[Record], names: str | Iterable[str]) -> set[tuple[str, ...]]:
    """Return the paths of the scopes with these names.

    A module's scope, "encoder (Block)", also answers to each half, and to the name of its list.
    """
    wanted = [names] if isinstance(names, str) else list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(name, str) for name in wanted):
        raise TypeError(f"expected collapse to be a scope's name or a list of them, got {names!r:.80}")
    if not wanted:
        return set()
    paths = dict.fromkeys(s[: n + 1] for s in dict.fromkeys(r.scope for r in tape) for n in range(len(s)))
    found = set()
    for name in wanted:
        steps = [step.strip() for step in name.split("/")]
        matching = {
            path
            for path in paths
            if name in _aliases(path[-1])
            or (
                len(path) >= len(steps)
                and all(map(operator.contains, map(_aliases, path[::-1]), steps[::-1]))
            )
        }
        if not matching:
            known = abridged([repr(name) for name in dict.fromkeys(path[-1] for path in paths)], 20)
            raise ValueError(f"no scope is named {name!r}; the tape has {', '.join(known) or 'none'}")
        found |= matching
    return found


def _aliases(scope: str) -> tuple[str, ...]:
    attribute, _, kind = scope.rpartition(" (")
    if not (attribute and kind.endswith(")")):
        return (scope,)
    return (scope, kind[:-1], *itertools.accumulate(attribute.split("."), "{}.{}".format))
