"""A picture as DOT text."""

import itertools
from html import escape
from typing import Any

from tapegraph.viz.folding import LAYER, LOOP, MIX, OP, Part
from tapegraph.viz.nodes import BACKWARD, COLLAPSED, CONSTANT, INPUT, PARAMETER, Node
from tapegraph.viz.picture import Picture

_INK, _LOOP, _GRADIENT, _FAULT = "#555555", "#6a51a3", "#b0307f", "#d7191c"
# The shapes tell the roles apart where the fills show a figure instead.
_SHAPES = {INPUT: "ellipse", CONSTANT: "ellipse", PARAMETER: "note", COLLAPSED: "box3d"}
_SHAPES |= dict.fromkeys((OP, LAYER, BACKWARD), "box")


def to_dot(picture: Picture) -> str:
    import graphviz

    font = {"fontname": "Helvetica,Arial,sans-serif", "fontsize": "11"}
    spacing = {"newrank": "true", "ranksep": "0.2", "nodesep": "0.2", "pad": "0.15"}
    dot = graphviz.Digraph(
        "tape",
        graph_attr={**font, **spacing, "bgcolor": "white", "labelloc": "t", "label": _legend(picture)},
        node_attr={**font, "color": _INK, "height": "0.3", "margin": "0.09,0.05"},
        edge_attr={**font, "color": _INK, "arrowsize": "0.7", "fontsize": "9"},
    )
    _add_nodes(dot, picture, picture.nodes, 0)
    # A box with a row of parameters above its op needs an extra row, or it would stand beside the last box.
    fed = {
        target for source, target, *_ in picture.edges if not source.part and source.around == target.around
    }
    steps = [node for node in picture.nodes if node.part and not node.beside]
    following = dict(itertools.pairwise(steps))
    for source, target, is_carried, is_gradient, _ in picture.edges:
        style = {"color": _GRADIENT, "dir": "back"} if is_gradient else {}
        if is_carried:
            style = {"color": _LOOP, "style": "dashed", "constraint": "false", **style}
        elif following.get(source.beside or source) is (target.beside or target):
            style["weight"] = "8"  # keeps the main line straight
        if target in fed and target.around != source.around[: len(target.around)]:
            style["minlen"] = "2"
        dot.edge(source.name, target.name, **style)
    for before, first in following.items():  # a recorded backward pass goes below what came before it
        boxes = [box for box in first.around if box in picture.flow.passes and box not in before.around]
        inside = [node for node in picture.nodes if boxes[0] in node.around] if boxes else []
        later = {target for source, target, *_ in picture.edges if source in inside}
        for node in (node for node in inside if node not in later):
            dot.edge(before.name, node.name, style="invis")
    return str(dot.source)


def _add_nodes(dot: Any, picture: Picture, nodes: list[Node], depth: int) -> None:
    inner: dict[Part, list[Node]] = {}
    for node in nodes:
        if len(node.around) > depth:
            inner.setdefault(node.around[depth], []).append(node)
            continue
        shape = _SHAPES[node.role]
        style = {
            "shape": shape,
            "style": "filled,rounded" if node.role in (OP, BACKWARD) else "filled",
            "fillcolor": node.fill,
        }
        style |= {"margin": "0.02"} if shape == "ellipse" else {}
        style |= {"margin": "0.14,0.08"} if node.role is COLLAPSED else {}
        style |= {"color": _FAULT, "penwidth": "3"} if node.has_fault else {}
        dot.node(node.name, _label(node.text), id=node.name, **style)
        if node.beside:
            with dot.subgraph(graph_attr={"rank": "same"}) as row:
                row.edge(node.beside.name, node.name, style="dotted", dir="none", color=_GRADIENT)
    for box, members in inner.items():
        with dot.subgraph(name=f"cluster_{depth}_{members[0].name}") as cluster:
            if box.kind not in (LOOP, MIX):
                fill = ("#f6f6f6", "#ffffff")[box.level % 2]
                cluster.attr(style="rounded,filled", color="#aaaaaa", fontcolor="#333333", fillcolor=fill)
            else:
                cluster.attr(style="rounded,dashed", color=_LOOP, fontcolor=_LOOP)
            cluster.attr(label=_label([picture.outline.title(box)]), labeljust="l", margin="6")
            _add_nodes(cluster, picture, members, depth + 1)


def _label(lines: list[str]) -> Any:
    """Return lines as a label.

    Graphviz reads backslashes, entities and outer angle brackets, so the user's are escaped.
    """
    import graphviz

    return graphviz.nohtml("\\n".join(line.replace("\\", "\\\\").replace("&", "&amp;") for line in lines))


def _legend(picture: Picture) -> str:
    def table(rows: list[str], spacing: int) -> str:
        inside = "".join(f"<tr>{row}</tr>" for row in rows)
        return f'<table border="0" cellspacing="{spacing}" cellpadding="{spacing}">{inside}</table>'

    def cell(fill: str | None, words: str) -> str:
        return f'<td bgcolor="{fill or "white"}"><font point-size="9">{escape(words)}</font></td>'

    rows = [table(["".join(cell(*each) for each in row)], 2) for row in picture.legend if row]
    return f"<{table([f'<td>{row}</td>' for row in rows], 0)}>" if rows else ""
