"""The tape as DOT text: ops are boxes, the tensors that enter are ellipses, and scopes are frames."""

from typing import Any

from tapegraph.engine.record import Record
from tapegraph.viz.picture import Node, Picture
from tapegraph.viz.text import printable


def to_dot(tape: list[Record]) -> str:
    import graphviz

    picture = Picture(tape)
    font = {"fontname": "Helvetica", "fontsize": "11"}
    dot = graphviz.Digraph(
        "tape",
        graph_attr={**font, "labeljust": "l", "color": "#999999", "style": "rounded", "ranksep": "0.3"},
        node_attr={**font, "color": "#666666"},
        edge_attr={"color": "#666666", "arrowsize": "0.7"},
    )
    _add_nodes(dot, picture.nodes, 0)
    dot.edges((source.name, target.name) for source, target in picture.edges)
    return str(dot.source)


def _add_nodes(dot: Any, nodes: list[Node], depth: int) -> None:
    inner: dict[str, list[Node]] = {}
    for node in nodes:
        if len(node.scope) > depth:
            inner.setdefault(node.scope[depth], []).append(node)
            continue
        shape, style = ("box", "filled,rounded") if node.is_op else ("ellipse", "filled")
        dot.node(node.name, _label(node.lines), shape=shape, style=style, fillcolor=node.colour)
    for name, members in inner.items():
        with dot.subgraph(name=f"cluster_{depth}_{members[0].name}") as cluster:
            cluster.attr(label=_label([printable(name)]))
            _add_nodes(cluster, members, depth + 1)


def _label(lines: list[str]) -> Any:
    """Graphviz reads backslashes, entities and outer angle brackets in a label; none may be the user's."""
    import graphviz

    return graphviz.nohtml("\\n".join(line.replace("\\", "\\\\").replace("&", "&amp;") for line in lines))
