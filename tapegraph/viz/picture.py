"""What a picture of a graph shows: its nodes, the boxes around them, and its edges."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from tapegraph.engine.backward import leading_to
from tapegraph.engine.graph import Graph
from tapegraph.engine.node import Node as Value
from tapegraph.engine.record import Record
from tapegraph.utils.contexts import without_collection
from tapegraph.utils.labels import Pass
from tapegraph.viz import colour, text, totals
from tapegraph.viz.folding import LOOP, MIX, OP, SCOPE, Part
from tapegraph.viz.kept import parameters_of
from tapegraph.viz.nodes import BACKWARD, COLLAPSED, FILLS, INPUT, PARAMETER, Edge, Node
from tapegraph.viz.outline import Outline, outlines

# Graphviz's time grows quickly with the nodes, and with the rows that edges have to cross.
MAX_NODES, MAX_CROSSED = 1000, 4000
_READABLE = 80  # ops and collapsed scopes
_MAX_SIDE_BY_SIDE = 10  # of one node's inputs; the rest share a node
_LINE_WIDTH = 36  # characters of settings
_REMEDY = "Leave out fold=False and depth=, or pass a smaller depth=, or collapse=[names of scopes]"
_TOO_MANY_NODES = f"the picture would have more than {MAX_NODES:,} nodes. {_REMEDY}"


@without_collection()
def compose(
    graph: Graph,
    depth: int | None = None,
    collapse: str | Iterable[str] = (),
    fold: bool = True,
    backward: bool = False,
    color: str | None = None,
) -> "Picture":
    """Return the fullest picture that is readable."""
    colour.require_measured(graph, color)
    for outline in outlines(graph.tape, depth, collapse, fold, _READABLE):
        size = outline.size(MAX_NODES)
        if size > MAX_NODES:
            raise ValueError(_TOO_MANY_NODES)
        picture = Picture(graph, outline, backward)
        if len(picture.nodes) <= MAX_NODES and picture.crossed() <= max(6 * size, 300):
            break
    if len(picture.nodes) > MAX_NODES:
        raise ValueError(_TOO_MANY_NODES)
    if picture.crossed() > MAX_CROSSED:
        raise ValueError(f"the picture's edges would cross more than {MAX_CROSSED:,} rows. {_REMEDY}")
    picture.label()
    if color is not None:
        picture.legend[0] = colour.paint(graph, outline, picture.nodes, color)
    return picture


@dataclass(slots=True)
class _Entering:
    """The tensors that one node stands for, and the node that uses them first."""

    user: Node
    tensors: dict[int, Value] = field(default_factory=dict)  # by key


class Picture:
    """The nodes, edges and legend to draw.

    `nodes` are in forward order. `legend` has rows of (fill, words), where the fill may be None.
    """

    def __init__(self, graph: Graph, outline: Outline, shows_backward: bool) -> None:
        self.graph, self.outline = graph, outline
        self.nodes: list[Node] = []
        self.edges: list[Edge] = []
        self.legend: list[list[tuple[str | None, str]]] = []
        self._parameters = parameters_of(graph)
        self._entering: dict[Node, _Entering] = {}
        steps: dict[int, tuple[Node, int]] = {}  # for each record, its node and where that occurrence began
        self._passes: set[int] = set()  # where each recorded backward pass begins
        self.passes: dict[Part, Node] = {}  # each one's box, and the node before it
        for part, around in outline.walk():
            if (
                part.kind is SCOPE
                and self.nodes
                and type(graph.tape[part.spans[0][0]].scope[part.level]) is Pass
            ):
                self._passes.update(span.start for span in part.spans)
                self.passes[part] = self.nodes[-1]
            if outline.is_node(part):
                node = self._add(OP if part.kind is OP else COLLAPSED, around)
                node.part, node.records = part, part.records(graph.tape)
                steps.update({i: (node, span.start) for span in part.spans for i in span})
        roots = graph._roots if shows_backward else ()
        reached = {id(record) for record in leading_to(graph.tape, roots)} if roots else None
        flows = self._connect(steps, reached)
        self.edges = [Edge(a, b, is_carried=a.part is not None and a.number >= b.number) for a, b in flows]
        if shows_backward:
            self._mirror([edge for edge in self.edges if flows[edge.source, edge.target]], reached)

    def _add(self, role: str, around: tuple[Part, ...]) -> Node:
        self.nodes.append(Node(len(self.nodes), role, around, FILLS[role]))
        return self.nodes[-1]

    def _connect(
        self, steps: dict[int, tuple[Node, int]], reached: set[int] | None
    ) -> dict[tuple[Node, Node], bool]:
        """Add the tensors that enter, and give the edges, each with whether a gradient comes back."""
        flows: dict[tuple[Node, Node], bool] = {}
        sources: dict[int, tuple[Node, int]] = {}  # by key: the node, and the record that made it
        entered: list[int] = []
        groups: dict[Hashable, Node] = {}
        met: dict[Node, dict[str | None, int]] = {}
        for i, record in enumerate(self.graph.tape):
            node, began = steps[i]
            if i in self._passes:  # a recorded backward pass draws them anew, rather than by long edges
                while entered:
                    del sources[entered.pop()]
            is_reached = reached is None or id(record) in reached
            needed = {each for _, each in record._edges}
            for position, each in enumerate(record._inputs):
                key = each.key
                if key not in sources:
                    role = PARAMETER if key in self._parameters else INPUT
                    if role is PARAMETER and node.role is COLLAPSED:
                        continue
                    # A collapsed scope has a node for each of its first few names, and one for the rest.
                    if node.role is not OP:
                        names = met.setdefault(node, {None: 0})
                        position = names.setdefault(each.name, len(names))
                    group = (node, role, min(position, _MAX_SIDE_BY_SIDE))
                    if group not in groups:
                        groups[group] = self._add(role, node.around)
                        self._entering[groups[group]] = _Entering(node)
                    self._entering[groups[group]].tensors[key] = each
                    sources[key] = groups[group], -1
                    entered.append(key)
                source, made = sources[key]
                if made < began and not flows.get((source, node)):
                    flows[source, node] = is_reached and each in needed
            for output in record._outputs:
                sources[output.key] = node, i
        return flows

    def _mirror(self, edges: list[Edge], reached: set[int] | None) -> None:
        """Put a node for its backward beside each op that a gradient reaches."""
        twins = {}
        for node in [node for node in self.nodes if node.part]:
            if reached is None or any(id(record) in reached for record in node.records):
                twin = twins[node] = self._add(BACKWARD, node.around)
                twin.part, twin.records, twin.beside = node.part, node.records, node
        self.edges += [Edge(twins.get(a, a), twins[b], is_carried, True) for a, b, is_carried, _ in edges]

    def crossed(self) -> int:
        """Estimate how many rows the edges pass on their way."""
        rows: dict[Node, int] = {}
        forward = sorted((e for e in self.edges if not e.is_gradient), key=lambda edge: edge.target.number)
        for source, target, is_carried, _ in forward:
            if source.part is None:
                continue
            rows[target] = max(rows.get(target, 0), 0 if is_carried else rows.get(source, 0) + 1)
        rows |= {node: rows.get(each.user, 0) - 1 for node, each in self._entering.items()}
        return sum(
            max(abs(rows.get(b.beside or b, 0) - rows.get(a.beside or a, 0)) - 1, 0)
            for a, b, *_ in self.edges
        )

    def label(self) -> None:
        for node in self.nodes:
            if node.part is None:
                self._label_entering(node, self._entering[node])
            elif node.beside:
                node.lines = [f"backward of {self.outline.title(node.part)}"]
            else:
                self._label_step(node, node.part)
        roles = {node.role for node in self.nodes}
        self.legend = [[(fill, role) for role, fill in FILLS.items() if role in roles]]
        if any(edge.is_carried for edge in self.edges):
            self.legend.append([(None, "A dashed arrow leads to a later step.")])
        self.legend += [[(None, self.outline.note)]] * bool(self.outline.note)

    def _label_step(self, node: Node, part: Part) -> None:
        title = self.outline.title(part)
        results = self.outline.results(part)
        node.lines = [text.named(title, results)]
        if part.kind is OP:
            node.lines += _wrapped(text.settings(node.records))
        else:
            held = totals.parameters(node.records, self._parameters)
            is_one = len(node.records) == len(part.spans)
            ops = text.printable(node.records[0].op) if is_one else text.count_of(len(node.records), "op")
            node.lines.append(f"{ops}, {text.count_of(held, 'parameter')}" if held else ops)
            if [each.kind for each in part.children] == [LOOP]:
                node.lines.append(self.outline.title(part.children[0]))
        node.lines += text.results(results)
        if any(box.kind is MIX for box in node.around):
            node.lines.append(f"{len(part.spans):,} times")
        node.has_fault = any(_has_fault(record) for record in node.records)
        node.lines += ["raised an error"] * node.has_fault

    def _label_entering(self, node: Node, entering: _Entering) -> None:
        tensors = entering.tensors
        names = [each.name for each in tensors.values() if each.name]
        node.keys, node.names = list(tensors), list(map(text.printable, set(names)))
        node.lines = [text.varying(names) or node.role]
        node.lines.append(text.shapes(tensors.values()))
        loops = [i for i, box in enumerate(node.around) if box.kind in (LOOP, MIX)]
        if len(tensors) > 1:
            node.lines.append(text.count_of(len(tensors), "tensor"))
        elif node.role is PARAMETER and loops:
            if any(each.key in tensors for record in entering.user.records[1:] for each in record._inputs):
                node.lines.append("shared")
            else:  # a starting value
                node.around = node.around[: loops[0]]
        elif node.role is INPUT and not any(box in self.passes for box in node.around):
            # The model's inputs stand outside it, and any other outside its loop.
            is_the_models = names or entering.user.number == 0
            node.around = () if is_the_models else node.around[: loops[0] if loops else None]


def _has_fault(record: Record) -> bool:
    return hasattr(record, "_measured") and record._facts.fault is not None


def _wrapped(items: list[str]) -> list[str]:
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) < _LINE_WIDTH:
            lines[-1] += f", {item}"
        else:
            lines.append(item)
    return lines
