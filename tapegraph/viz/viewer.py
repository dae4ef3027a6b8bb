"""A picture as one HTML file, which needs no network. The folder `page` has its markup and scripts.

The page gets every node and box, whether or not it shows at first, as the JSON that `_data` makes.
"""

import json
import re
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from tapegraph.engine.node import Node as Value
from tapegraph.engine.record import Record
from tapegraph.methods.records import abridged, describe
from tapegraph.utils.contexts import without_collection
from tapegraph.utils.settings import as_text
from tapegraph.utils.source import place
from tapegraph.viz import colour, fitting, kept, text, totals
from tapegraph.viz.folding import CALL, LOOP, MIX, Part
from tapegraph.viz.nodes import Node
from tapegraph.viz.picture import Picture, key_of, notes_on
from tapegraph.viz.watch import is_profiled
from tapegraph.viz.wording import has_fault, labelled

_MAX_LISTED, _MIN_LISTED_PER_NODE = 4000, 10  # ops that get their own details; a node's totals cover the rest
_MAX_KERNELS = 8  # whose source one node shows
_MAX_SEARCHED = 5000  # names in one node
_FRAME_HEIGHTS = 420, 720  # the least and the most, in pixels
_FRAME_MARGIN = 160  # pixels, for the toolbar and the legend


@without_collection()
def to_html(picture: Picture, title: str) -> str:
    folder = Path(__file__).with_name("page")
    # Inside a script, only "<" can end the data.
    data = json.dumps(_data(picture, title), ensure_ascii=False).replace("<", "\\u003c")

    def filling(match: re.Match[str]) -> str:
        return data if match[1] == "data" else (folder / match[1]).read_text(encoding="utf-8")

    return re.sub(r"\{\{([\w.]+)\}\}", filling, (folder / "page.html").read_text(encoding="utf-8"))


def to_frame(picture: Picture) -> str:
    """Return the page in a frame for a notebook's cell. Its scripts cannot reach the notebook."""
    least, most = _FRAME_HEIGHTS
    height = min(max(fitting.measured(picture.flow, picture.closed).height + _FRAME_MARGIN, least), most)
    style = f"box-sizing: border-box; width: 100%; height: {height:.0f}px; border: 1px solid #8886"
    page = escape(to_html(picture, "tapegraph"))
    return f'<iframe title="The graph" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _data(picture: Picture, title: str) -> dict[str, Any]:
    flow = picture.flow
    kept.measure(flow.graph)
    closed = {box: flow.closed_node(box) for box in flow.boxes if box.kind not in (LOOP, MIX)}
    nodes = [*flow.nodes, *closed.values()]
    twins = [twin for node in nodes if (twin := flow.twin_of(node))]
    for node in (*nodes, *twins):
        labelled(flow, node)
    legend = key_of([*nodes, *twins])
    if picture.color is not None:
        legend = colour.paint(flow, [*nodes, *twins], picture.color)
    ids = {box: closed[box].name if box in closed else f"loop{i}" for i, box in enumerate(flow.boxes)}
    limit = max(_MAX_LISTED // (len(flow.nodes) or 1), _MIN_LISTED_PER_NODE)

    def item(node: Node, listed: int) -> dict[str, Any]:
        twin = flow.twin_of(node)
        return {
            **_look(node),
            **_details(picture, node, listed),
            "parent": ids[node.around[-1]] if node.around else None,
            "twin": twin and _look(twin),
        }

    def box_item(box: Part) -> dict[str, Any]:
        around = flow.boxes[box]
        own: dict[str, Any] = {"id": ids[box], "parent": ids[around[-1]] if around else None}
        if box in closed:
            own = item(closed[box], 0) | {"isCall": box.kind is CALL}
        return own | {"title": flow.outline.title(box), "isOpen": box not in picture.closed}

    notes = notes_on(flow.edges)
    if flow.outline.note:
        notes.append(flow.outline.note)
    return {
        "title": text.printable(title),
        "legend": legend,
        "notes": notes,
        "boxes": list(map(box_item, flow.boxes)),
        "nodes": [item(node, limit) for node in flow.nodes],
        "edges": [(a.name, b.name, *traits) for a, b, *traits in flow.edges],
    }


def _look(node: Node) -> dict[str, Any]:
    return {
        "id": node.name,
        "role": node.role,
        "lines": node.text,
        "fill": node.fill,
        "hasFault": node.has_fault,
    }


def _details(picture: Picture, node: Node, listed: int) -> dict[str, Any]:
    """Return what a click shows and a search looks at. A box lists no ops, since its own nodes do."""
    records, is_timed = node.records, is_profiled(picture.flow.graph)
    facts = [("kind", node.role), *(_figures(records, is_timed) if len(records) > 1 or not listed else [])]
    faults = list(filter(has_fault, records)) if node.has_fault else []
    facts += [("error", text.printable(record._facts.fault)) for record in faults[:1] if len(records) > 1]
    described = {"facts": facts, "count": len(records), "ops": [], "words": [], "places": [], "code": []}
    if not listed:
        return described
    shown = records if len(records) <= listed else [*records[: listed - 1], records[-1]]
    hidden = {name for scope in {record.scope for record in records} for name in scope}
    hidden |= {record._definition.name for record in records}
    hidden |= {each.name or "" for record in records for each in record._outputs}
    hidden |= {each.name or "" for each in node.tensors.values()}
    if node.part and node.part.children:
        hidden |= {each.name or "" for record in records for each in record._inputs}
    sites = {(id(record._code), record._offset): record for record in records}.values()
    words = [*sorted(hidden)[:_MAX_SEARCHED], *{each.source for each in sites}]
    words += [each._facts.fault or "" for each in faults]
    words += ["check_nan"] * (bool(faults) and getattr(picture.flow.graph._watch, "check_nan", False))
    code = (
        dict(item for each in records for item in picture.code.get(each, {}).items()) if picture.code else {}
    )
    return described | {
        "ops": [_describe_op(record, is_timed) for record in shown],
        "words": list(map(text.printable, words)),
        "places": sorted({place(text.printable(each.filename), each.lineno) for each in sites}),
        "code": list(code.items())[:_MAX_KERNELS],
    }


def _describe_op(record: Record, is_timed: bool) -> dict[str, Any]:
    def tensors(named: Sequence[Value]) -> str:
        lines = [
            (f"{text.printable(x.name)}: " if x.name else "") + describe(x.shape, x.dtype) for x in named[:12]
        ]
        return "\n".join(abridged(lines + [""] * (len(named) - 12), 12))

    norm = record.gradient_norm
    facts = [
        ("scope", " / ".join(map(text.printable, record.scope))),
        ("inputs", tensors(record._inputs)),
        ("results", tensors(record._outputs)),
        ("settings", "\n".join(map(text.printable, as_text(record.settings)))),
        ("device", record._inputs[0].device),
        ("gradient", "" if record._needed else "none is needed"),
        *_figures([record], is_timed),
        ("gradient norm", "" if norm is None else f"{norm:.3g}"),
        ("error", text.printable(record._facts.fault or "")),
        ("line", text.printable(record._place)),
    ]
    return {
        "op": text.printable(record.op),
        "facts": [fact for fact in facts if fact[1]],
        "source": text.printable(record.source),
    }


def _figures(records: list[Record], is_timed: bool) -> list[tuple[str, str]]:
    figures: list[Any] = [("kept for backward", totals.kept(records), text.size)]
    if is_timed:
        figures += [("forward", totals.forward(records), text.duration)]
        figures += [("backward", totals.backward(records), text.duration)]
    return [(name, words(value)) for name, value, words in figures if value is not None]
