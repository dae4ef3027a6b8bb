"""A picture as one HTML file, which needs no network. The page itself is viewer.html."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tapegraph.engine.node import Node as Value
from tapegraph.engine.record import Record
from tapegraph.methods.records import abridged, describe
from tapegraph.utils.contexts import without_collection
from tapegraph.utils.settings import as_text
from tapegraph.viz import kept, text, totals
from tapegraph.viz.nodes import Node
from tapegraph.viz.picture import Picture

_MAX_LISTED, _MIN_LISTED_PER_NODE = 4000, 10  # ops that get their own details; a node's totals cover the rest
_MAX_KERNELS = 8  # whose source one node shows
_MAX_SEARCHED = 5000  # names in one node


@without_collection()
def to_html(picture: Picture, svg: str, title: str) -> str:
    kept.measure(picture.graph)
    limit = max(_MAX_LISTED // (len(picture.nodes) or 1), _MIN_LISTED_PER_NODE)
    data = {
        "title": text.printable(title),
        "nodes": {node.name: _describe(node, limit) for node in picture.nodes},
        "order": [node.name for node in picture.nodes],
    }
    page = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    before, between, after = page.split("<!-- filled in -->")
    # Inside a script, only "<" can end the data.
    return before + svg + between + json.dumps(data, ensure_ascii=False).replace("<", "\\u003c") + after


def _describe(node: Node, limit: int) -> dict[str, Any]:
    records = node.records
    shown = records if len(records) <= limit else [*records[: limit - 1], records[-1]]
    ops = [_describe_op(record) for record in shown]
    hidden = {name for scope in {record.scope for record in records} for name in scope}
    hidden |= {record.op for record in records}
    hidden |= {each.name or "" for record in records for each in record._outputs}
    if node.part and node.part.children:
        hidden |= {each.name or "" for record in records for each in record._inputs}
    words = [*node.lines, *node.names, *map(text.printable, sorted(hidden)[:_MAX_SEARCHED])]
    facts = [("kind", node.role), *(_figures(records) if len(records) > 1 else [])]
    described = {"lines": node.lines, "facts": facts, "count": len(records), "ops": ops, "words": words}
    return described | {"code": list(node.code.items())[:_MAX_KERNELS]}


def _describe_op(record: Record) -> dict[str, Any]:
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
        *_figures([record]),
        ("gradient norm", "" if norm is None else f"{norm:.3g}"),
        ("error", text.printable(record._facts.fault or "")),
        ("line", text.printable(record._place)),
    ]
    return {
        "op": text.printable(record.op),
        "facts": [fact for fact in facts if fact[1]],
        "source": text.printable(record.source),
    }


def _figures(records: list[Record]) -> list[tuple[str, str]]:
    figures = [
        ("kept for backward", totals.kept(records), text.size),
        ("forward", totals.forward(records), text.duration),
        ("backward", totals.backward(records), text.duration),
    ]
    return [(name, words(value)) for name, value, words in figures if value is not None]
