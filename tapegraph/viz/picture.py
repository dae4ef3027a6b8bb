"""What a picture of a tape shows: a node for each op and for each tensor that enters, and their edges."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from tapegraph.engine.record import Record
from tapegraph.viz.text import describe, printable

# Graphviz takes minutes on thousands of nodes, and nobody could read them. A tape that gives more nodes
# than this is folded: records that agree on one of these keys share a node, and the first to fit is used.
_MOST_NODES = 400
_FOLDS: list[Callable[[Record], Hashable]] = [
    id,
    lambda record: (record.op, record.scope, record._code, record._offset),
    lambda record: (record.op, record.scope),
    lambda record: record.op,
]
_OP, _TRACKED, _CONSTANT = "#dbe9f6", "#fde9c8", "#eeeeee"


@dataclass(eq=False)
class Node:
    name: str
    scope: tuple[str, ...]
    colour: str
    about: list[str] = field(default_factory=list)  # the first op or tensor that it stands for
    count: int = 0

    @property
    def is_op(self) -> bool:
        return self.colour == _OP

    @property
    def lines(self) -> list[str]:
        return self.about + [f"{self.count:,} times"] * (self.count > 1)


class Picture:
    """`nodes` are in the tape's order, each op followed by the tensors that enter at it."""

    def __init__(self, tape: list[Record]) -> None:
        for fold in _FOLDS:
            self._nodes: dict[Hashable, Node] = {}
            self._edges: dict[tuple[Node, Node], None] = {}
            sources: dict[int, Node] = {}  # by tensor key
            for record in tape:
                self._add_record(record, fold, sources)
                if len(self._nodes) > _MOST_NODES and fold is not _FOLDS[-1]:
                    break
            else:
                break
        self.nodes, self.edges = list(self._nodes.values()), list(self._edges)

    def _add_record(
        self, record: Record, fold: Callable[[Record], Hashable], sources: dict[int, Node]
    ) -> None:
        group = fold(record)
        box = self._node(("op", group), record.scope, _OP)
        if not box.about:
            outputs = [describe(shape, dtype) for _, shape, dtype in record._outputs[:3]]
            box.about = [printable(record.op), *outputs, *["..."] * (len(record._outputs) > 3)]
        for position, (key, shape, dtype, _, name, _, is_tracked) in enumerate(record._inputs):
            if key not in sources:
                place = ("input", group, position if fold is id else min(position, 3))
                node = sources[key] = self._node(place, record.scope, _TRACKED if is_tracked else _CONSTANT)
                node.about = node.about or [printable(name)] * bool(name) + [describe(shape, dtype)]
            elif name and fold is id and printable(name) not in sources[key].about:
                sources[key].about.append(printable(name))  # a result that was named afterwards
            self._edges[sources[key], box] = None
        for key, _, _ in record._outputs:
            sources[key] = box

    def _node(self, key: Hashable, scope: tuple[str, ...], colour: str) -> Node:
        if key not in self._nodes:
            self._nodes[key] = Node(f"n{len(self._nodes)}", scope, colour)
        node = self._nodes[key]
        node.count += 1
        while node.scope != scope[: len(node.scope)]:
            node.scope = node.scope[:-1]
        return node
