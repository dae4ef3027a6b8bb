"""What a picture of a graph shows: its nodes, the boxes around them, and its edges."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tapegraph.engine.graph import Graph
from tapegraph.engine.record import Record
from tapegraph.utils.contexts import without_collection
from tapegraph.viz import calls, colour, fitting
from tapegraph.viz.flow import Flow
from tapegraph.viz.folding import CHAIN, MAX_DEPTH, SCOPE, Folder, Part
from tapegraph.viz.nodes import FILLS, Edge, Node
from tapegraph.viz.outline import Outline, in_stretches, unfolded
from tapegraph.viz.shown import records_of

# Graphviz's time grows quickly with the nodes, and with the rows that edges have to cross.
MAX_NODES, MAX_CROSSED = 1000, 4000
_MAX_OPENED = 4000  # nodes, with every box open; scopes further in stay closed even in HTML
_READABLE, _MAX_READABLE = 80, 320  # ops and collapsed scopes
_SLACK = 1.15  # how much too long a picture may be before it loses detail
_REMEDY = "Leave out fold=False and depth=, or pass a smaller depth=, or collapse=[names of scopes]"
_TOO_MANY_NODES = f"the picture would have more than {MAX_NODES:,} nodes. {_REMEDY}"

Legend = list[list[tuple[str | None, str]]]  # rows of (fill, words), where the fill may be None


@dataclass(eq=False)
class Picture:
    """The nodes, edges and legend to draw while the boxes in `closed` are closed."""

    flow: Flow
    closed: set[Part]
    color: str | None
    nodes: list[Node]
    edges: list[Edge]
    legend: Legend
    # For a compiled step: the generated kernels that each op is in, by name.
    code: dict[Record, dict[str, str]] = field(default_factory=dict)

    @property
    def outline(self) -> Outline:
        return self.flow.outline


class _Choice(NamedTuple):
    flow: Flow
    closed: set[Part]


@without_collection()
def compose(
    graph: Graph,
    depth: int | None = None,
    collapse: str | Iterable[str] = (),
    fold: bool = True,
    backward: bool = False,
    color: str | None = None,
) -> Picture:
    """Return the fullest picture that is readable."""
    colour.require_measured(graph, color)
    whole = unfolded(records_of(graph), depth, collapse)
    if fold:
        calls.group(whole.tape, whole.root)
    is_chosen = fold and depth is None
    flow, closed = _fitted(graph, whole, backward) if is_chosen else _as_asked(graph, whole, fold, backward)
    nodes, edges = flow.view(closed)
    if len(nodes) > MAX_NODES:
        raise ValueError(_TOO_MANY_NODES)
    if fitting.measured(flow, closed).crossed > MAX_CROSSED:
        raise ValueError(f"the picture's edges would cross more than {MAX_CROSSED:,} rows. {_REMEDY}")
    legend: Legend = [key_of(nodes) if color is None else colour.paint(flow, nodes, color)]
    notes = notes_on(edges)
    notes += _notes(flow, nodes) if is_chosen else []
    return Picture(flow, closed, color, nodes, edges, legend + [[(None, note)] for note in notes])


def notes_on(edges: Iterable[Edge]) -> list[str]:
    return ["A dashed arrow leads to a later step."] if any(edge.is_carried for edge in edges) else []


def key_of(nodes: Iterable[Node]) -> list[tuple[str | None, str]]:
    roles = {node.role for node in nodes}
    return [(fill, role) for role, fill in FILLS.items() if role in roles]


def _as_asked(graph: Graph, whole: Outline, fold: bool, backward: bool) -> _Choice:
    """Return the picture for a `depth` or for `fold=False`, which may be long."""
    choice = None
    for outline in _foldings(whole) if fold else [whole]:
        count = outline.size(MAX_NODES + _MAX_OPENED)
        if count <= MAX_NODES + _MAX_OPENED:
            opened = _openable(outline, whole.depth)
            closed = fitting.closed_at(opened, whole.depth)
            count = fitting.count_shown(opened, closed)
        if count > MAX_NODES or (fold and count > _READABLE and outline.is_exact):
            continue
        choice = _Choice(Flow(graph, opened, backward), closed)
        if not _is_tangled(choice):
            break
    if choice is None:
        raise ValueError(_TOO_MANY_NODES)
    return choice


def _fitted(graph: Graph, whole: Outline, backward: bool) -> _Choice:
    """Return the first picture that fits, or else the shortest. A long one tells more than stretches do."""
    heights: list[tuple[float, _Choice]] = []
    for choice in _choices(graph, whole, backward):
        if not _is_tangled(choice):
            heights.append((fitting.measured(*choice).height, choice))
            if heights[-1][0] <= _SLACK * fitting.MAX_HEIGHT:
                return choice
    if heights:
        return min(heights, key=lambda pair: pair[0])[1]
    return _Choice(Flow(graph, in_stretches(whole), backward), set())


def _choices(graph: Graph, whole: Outline, backward: bool) -> Iterator[_Choice]:
    """Yield ways to show the tape, the most faithful first."""
    for outline in _foldings(whole):
        opened = _openable(outline, 0)
        if opened.size(_MAX_OPENED) > _MAX_OPENED:
            continue
        closed = fitting.fewest_open(opened)
        if fitting.count_shown(opened, closed) > _MAX_READABLE:
            continue
        flow = Flow(graph, opened, backward)
        closed = fitting.opened_to_fit(flow, closed)
        yield _Choice(flow, closed)
        if chains := fitting.add_chains(opened, flow.view(closed)):
            yield _Choice(Flow(graph, opened, backward), closed | chains)


def _foldings(whole: Outline) -> Iterator[Outline]:
    for is_exact in True, False:
        yield whole._replace(root=Folder(whole.tape, is_exact).fold(whole.root), is_exact=is_exact)


def _openable(outline: Outline, least: float) -> Outline:
    """Return the outline with as many levels as a page can hold, and at least that many."""
    outline = outline._replace(depth=math.inf, opens_collapsed=True)
    if outline.size(_MAX_OPENED) <= _MAX_OPENED:
        return outline
    outline = outline._replace(depth=least, opens_collapsed=False)
    while outline.depth < MAX_DEPTH and (
        (deeper := outline._replace(depth=outline.depth + 1)).size(_MAX_OPENED) <= _MAX_OPENED
    ):
        outline = deeper
    return outline


def _is_tangled(choice: _Choice) -> bool:
    nodes = choice.flow.view(choice.closed).nodes
    if len(nodes) > MAX_NODES:
        return True
    steps = sum(1 for node in nodes if node.part and not node.beside)
    return fitting.measured(*choice).crossed > max(6 * steps, 300)


def _notes(flow: Flow, nodes: list[Node]) -> list[str]:
    """Tell the reader what was hidden unasked."""
    parts = [node.part for node in nodes]
    levels = [part.level for part in parts if part and part.kind is SCOPE and not part.is_closed]
    notes = [flow.outline.note] if flow.outline.note else []
    if levels:
        notes.append(f"Scopes are collapsed to fit. depth={min(levels) + 1} opens the outermost of them.")
    if any(part and part.kind is CHAIN for part in parts):
        notes.append("Steps in a row share a node, to fit. fold=False draws every op.")
    return notes
