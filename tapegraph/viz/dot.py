"""The tape as DOT text: ops are boxes, the tensors that enter are ellipses, and scopes are frames."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tapegraph.viz.text import describe, printable

if TYPE_CHECKING:
    from tapegraph.engine.graph import Graph
    from tapegraph.engine.record import Record

# Graphviz takes minutes on thousands of nodes, and nobody could read them. A tape that gives more nodes
# than this is folded: records that agree on one of these keys share a box, and the first to fit is used.
_MOST_NODES = 400
_FOLDS: list[Callable[[Record], Hashable]] = [
    id,
    lambda record: (record.op, record.scope, record._code, record._offset),
    lambda record: (record.op, record.scope),
    lambda record: record.op,
]
_OP, _TRACKED, _CONSTANT = "#dbe9f6", "#fde9c8", "#eeeeee"


@dataclass
class _Node:
    name: str
    scope: tuple[str, ...]
    colour: str
    lines: list[str] = field(default_factory=list)  # of the first that it stands for
    count: int = 0


@dataclass
class _Picture:
    nodes: dict[Hashable, _Node] = field(default_factory=dict)
    edges: dict[tuple[str, str], None] = field(default_factory=dict)

    def add(self, key: Hashable, scope: tuple[str, ...], colour: str) -> _Node:
        if key not in self.nodes:
            self.nodes[key] = _Node(f"n{len(self.nodes)}", scope, colour)
        node = self.nodes[key]
        node.count += 1
        while node.scope != scope[: len(node.scope)]:
            node.scope = node.scope[:-1]
        return node


def to_dot(graph: Graph) -> str:
    import graphviz

    for fold in _FOLDS:
        if picture := _picture(graph.tape, fold, give_up=fold is not _FOLDS[-1]):
            break
    assert picture is not None
    font = {"fontname": "Helvetica", "fontsize": "11"}
    dot = graphviz.Digraph(
        "tape",
        graph_attr={**font, "labeljust": "l", "color": "#999999", "style": "rounded", "ranksep": "0.3"},
        node_attr={**font, "color": "#666666"},
        edge_attr={"color": "#666666", "arrowsize": "0.7"},
    )
    _add_nodes(dot, list(picture.nodes.values()), 0)
    dot.edges(picture.edges)
    return str(dot.source)


def _picture(tape: list[Record], fold: Callable[[Record], Hashable], give_up: bool) -> _Picture | None:
    picture = _Picture()
    sources: dict[int, _Node] = {}  # by tensor key
    for record in tape:
        group = fold(record)
        box = picture.add(("op", group), record.scope, _OP)
        box.lines = box.lines or _op_lines(record)
        for position, (key, shape, dtype, _, name, _, is_tracked) in enumerate(record._inputs):
            if key not in sources:
                place = ("input", group, position if fold is id else min(position, 3))
                node = sources[key] = picture.add(place, record.scope, _TRACKED if is_tracked else _CONSTANT)
                node.lines = node.lines or [printable(name)] * bool(name) + [describe(shape, dtype)]
            elif name and fold is id and printable(name) not in sources[key].lines:
                sources[key].lines.append(printable(name))  # a result that was named afterwards
            picture.edges[sources[key].name, box.name] = None
        for key, _, _ in record._outputs:
            sources[key] = box
        if give_up and len(picture.nodes) > _MOST_NODES:
            return None
    return picture


def _op_lines(record: Record) -> list[str]:
    outputs = [describe(shape, dtype) for _, shape, dtype in record._outputs[:3]]
    return [printable(record.op), *outputs, *["..."] * (len(record._outputs) > 3)]


def _add_nodes(dot: Any, nodes: list[_Node], depth: int) -> None:
    inner: dict[str, list[_Node]] = {}
    for node in nodes:
        if len(node.scope) > depth:
            inner.setdefault(node.scope[depth], []).append(node)
            continue
        lines = node.lines + [f"{node.count:,} times"] * (node.count > 1)
        shape, style = ("box", "filled,rounded") if node.colour == _OP else ("ellipse", "filled")
        dot.node(node.name, _label(lines), shape=shape, style=style, fillcolor=node.colour)
    for name, members in inner.items():
        with dot.subgraph(name=f"cluster_{depth}_{members[0].name}") as cluster:
            cluster.attr(label=_label([printable(name)]))
            _add_nodes(cluster, members, depth + 1)


def _label(lines: list[str]) -> Any:
    """Graphviz reads backslashes, entities and outer angle brackets in a label; none may be the user's."""
    import graphviz

    return graphviz.nohtml("\\n".join(line.replace("\\", "\\\\").replace("&", "&amp;") for line in lines))
