"""A picture as SVG without Graphviz: ops down one column, and the tensors that enter to their left."""

from html import escape

from tapegraph.viz.picture import Node, Picture
from tapegraph.viz.text import printable

_CHARACTER, _LINE, _GAP, _SWING = 7, 15, 24, 90  # pixels
_ARROW = (
    '<marker id="tip" refX="7" refY="3" markerWidth="7" markerHeight="6" orient="auto">'
    '<path d="M0 0L7 3L0 6z"/></marker>'
)


def to_svg(picture: Picture) -> str:
    width = _CHARACTER * max((len(line) for node in picture.nodes for line in node.lines), default=0) + _GAP
    scopes = {node: " / ".join(map(printable, node.scope)) for node in picture.nodes if node.is_op}
    ops_left = width + _GAP + _SWING
    places: dict[Node, tuple[int, int, int]] = {}  # left, top, height
    shapes, next_input, bottom = [], 0, 0
    for node in picture.nodes:
        left, top = (ops_left, bottom + _GAP) if node.is_op else (_GAP, next_input)
        height = _LINE * len(node.lines) + 8
        places[node], bottom = (left, top, height), max(bottom, top + height)
        next_input = top if node.is_op else top + height + 4
        shapes.append(
            f'<rect x="{left}" y="{top}" width="{width}" height="{height}" rx="{6 if node.is_op else 18}" '
            f'fill="{node.colour}" stroke="#666"/>'
        )
        shapes += [_text(left + _GAP // 2, top + _LINE * (i + 1), line) for i, line in enumerate(node.lines)]
        if scopes.get(node):
            shapes.append(_text(left + width + _SWING, top + _LINE, scopes[node]))
    following = dict(zip(scopes, list(scopes)[1:], strict=False))
    paths = [_edge(places[a], places[b], width, following.get(a) is b) for a, b in picture.edges]
    right = ops_left + width + _SWING + _CHARACTER * max(map(len, scopes.values()), default=0) + _GAP
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{right}" height="{bottom + _GAP}" '
        f'font-family="monospace" font-size="11">{_ARROW}<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join([*paths, *shapes, "</svg>\n"])
    )


def _text(x: int, y: int, text: str) -> str:
    return f'<text x="{x}" y="{y}">{escape(text)}</text>'


def _edge(source: tuple[int, int, int], target: tuple[int, int, int], width: int, is_next: bool) -> str:
    (x0, top0, height0), (x1, top1, height1) = source, target
    start, y0, y1 = x0 + width, top0 + height0 // 2, top1 + height1 // 2
    if is_next:
        path = f"M{x0 + width // 2} {top0 + height0}V{top1}"
    elif x0 < x1:
        path = f"M{start} {y0}C{x1} {y0} {start} {y1} {x1} {y1}"
    else:  # between ops that are not neighbours, round the right-hand side
        path = f"M{start} {y0 + 5}C{start + _SWING} {y0 + 5} {start + _SWING} {y1 - 5} {start} {y1 - 5}"
    return f'<path d="{path}" fill="none" stroke="#666" marker-end="url(#tip)"/>'
