"""The lines of text in a picture's nodes."""

import itertools
import math

from tapegraph.engine.node import Node as Value
from tapegraph.engine.record import Record
from tapegraph.viz import calls, constants, text, totals
from tapegraph.viz.flow import Flow
from tapegraph.viz.folding import CALL, CHAIN, LAYER, LOOP, MIX, OP, SCOPE, Part
from tapegraph.viz.nodes import Node

_OP_WIDTH, _LAYER_WIDTH = 36, 46  # characters in a line
_MAX_WEIGHTS, _MAX_MEMBERS = 6, 10  # that a layer and a collapsed scope list
_MAX_LOOKED_AT = 500  # of a collapsed scope's members
_MAIN_OPS = {"MultiheadAttention": "scaled_dot_product_attention"}  # where the class's name does not say
_REARRANGING = {"astype", "broadcast_to", "copy", "getitem", "permute", "reshape", "split", "unstack", "view"}


def labelled(flow: Flow, node: Node) -> Node:
    """Return the node, with its lines."""
    if node.lines:
        return node
    if node.part is None:
        node.lines = _entering(node)
    elif node.beside:
        node.lines = [f"backward of {flow.outline.title(node.part)}"]
    else:
        node.lines = _chain(flow, node.part) if node.part.kind is CHAIN else _step(flow, node, node.part)
        node.has_fault = any(map(has_fault, node.records))
        node.lines += ["raised an error"] * node.has_fault
    return node


def has_fault(record: Record) -> bool:
    return hasattr(record, "_measured") and record._facts.fault is not None


def weights(flow: Flow, part: Part) -> dict[str, list[Value]]:
    """Return the parameters and buffers that a layer uses, by their names within it."""
    found: dict[str, list[Value]] = {}
    for record in part.records(flow.outline.tape):
        for x in record._inputs:
            if constants.is_weight(x):
                inner = [scope.partition(" (")[0] for scope in record.scope[part.level + 1 :]]
                name = ".".join([*inner, x.name or "parameter"]) if part.kind is CALL else x.name
                found.setdefault(text.printable(name or "parameter"), []).append(x)
    return found


def _entering(node: Node) -> list[str]:
    names = [x.name for x in node.tensors.values() if x.name]
    if node.title and all(x.name is None or constants.is_derived(x) for x in node.tensors.values()):
        names = [f"{node.title}, {name}" for name in dict.fromkeys(names)] or [node.title]
    lines = [text.varying(names) or node.role, text.shapes(node.tensors.values())]
    if len(node.tensors) > 1:
        lines.append(text.count_of(len(node.tensors), "tensor"))
    return lines + ["shared"] * node.is_shared


def _step(flow: Flow, node: Node, part: Part) -> list[str]:
    title, results = flow.outline.title(part), flow.outline.results(part)
    lines = [text.named(title, results)]
    if node.role is LAYER:
        lines += _wrapped(_layer(flow, node, part), _LAYER_WIDTH)
    elif node.role is OP:
        own = text.settings(node.records) if part.kind is OP else _main_settings(flow, part, title)
        lines += _wrapped(own, _OP_WIDTH)
    else:
        lines += _contents(flow, node, part)
    lines += text.results(results)
    if any(box.kind is MIX for box in node.around):
        lines.append(f"{len(part.spans):,} times")
    return lines


def _layer(flow: Flow, node: Node, part: Part) -> list[str]:
    """Describe a layer's op, its settings and its weights."""
    first = node.records[0]
    kind = calls.class_of(first.scope[part.level]) or ""
    if part.kind is LAYER:
        is_evident = calls.is_built_in(kind) and len(first.scope) == part.level + 1
        items = [text.printable(first.op)] * (not is_evident) + text.settings(node.records)
    else:
        items = _main_settings(flow, part, _MAIN_OPS.get(kind, kind.lower()))
    held = weights(flow, part)
    if "weight" in held and "Conv" in kind:  # the weight's shape gives the kernel's size
        items = [item for item in items if item != "stride=1" and not item.startswith("kernel_size=")]
    if len(held) > _MAX_WEIGHTS:
        return [*items, text.count_of(totals.parameters(node.records, flow.parameters), "parameter")]
    for name, tensors in held.items():
        shapes = text.shapes(tensors, with_dtype=False)
        items.append(f"{name}{shapes}")
    distinct = {x.key for tensors in held.values() for x in tensors}
    return items + ["shared"] * (len(part.spans) > 1 and 0 < len(distinct) <= len(held))


def _main_settings(flow: Flow, call: Part, op: str) -> list[str]:
    """Describe the settings of the first op of that name in a call. Its other ops only help that one."""
    tape = flow.outline.tape
    firsts = [next((tape[i] for i in span if tape[i].op == op), None) for span in call.spans]
    return text.settings(list(filter(None, firsts)))


def _contents(flow: Flow, node: Node, part: Part) -> list[str]:
    """Describe a collapsed scope: what it is made of, and how large it is."""
    held = totals.parameters(node.records, flow.parameters)
    is_one = len(node.records) == len(part.spans)
    ops = text.printable(node.records[0].op) if is_one else text.count_of(len(node.records), "op")
    size = f"{ops}, {text.count_of(held, 'parameter')}" if held else ops
    if len(part.spans) > 1 and (held or not is_one):
        size += " in all"
    while len(part.children) == 1 and part.children[0].kind is SCOPE:
        part = part.children[0]
    if is_one or not part.children:
        return [size]
    return [*_wrapped(_members(flow, part), _LAYER_WIDTH, is_list=True), size]


def _members(flow: Flow, part: Part) -> list[str]:
    """Name what a box holds: its layers by their classes, and its ops unless they only rearrange."""
    names = [_member(flow, child) for child in part.children[:_MAX_LOOKED_AT]]
    period = next(
        n for n in range(1, len(names) + 1) if not len(names) % n and names == names[:n] * (len(names) // n)
    )
    if period < len(names) == len(part.children):
        return [_times(str(len(names) // period), names[:period])]
    notable = [name for name in names if name not in _REARRANGING]
    runs = [(name, len(list(run))) for name, run in itertools.groupby(notable or names)]
    shown = [name if count == 1 else _times(str(count), [name]) for name, count in runs]
    return shown[:_MAX_MEMBERS] + ["…"] * (len(shown) > _MAX_MEMBERS or len(names) < len(part.children))


def _times(count: str, step: list[str]) -> str:
    inside = ", ".join(step[:4] + ["…"] * (len(step) > 4))
    return f"{count} \N{MULTIPLICATION SIGN} " + (inside if len(step) == 1 else f"({inside})")


def _member(flow: Flow, part: Part) -> str:
    if part.kind is LOOP:
        counts = "…".join(f"{n:,}" for n in sorted(set(part.counts)))
        return _times(counts, [_member(flow, child) for child in part.children[:5]])
    if part.level >= 0:
        scope = flow.outline.tape[part.spans[0].start].scope[part.level]
        return text.printable(calls.class_of(scope) or scope)
    return flow.outline.title(part)


def _chain(flow: Flow, chain: Part) -> list[str]:
    """Give each step of a chain one line, with its result's shape if that is new."""
    lines, before = [], None
    for part in chain.children:
        results = flow.outline.results(part)
        shape = ", ".join(text.results(results))
        lines.append(
            text.named(flow.outline.title(part), results) + ("" if shape == before else f" → {shape}")
        )
        before = shape
    held = totals.parameters(chain.records(flow.outline.tape), flow.parameters)
    return [*lines, text.count_of(held, "parameter")] if held else lines


def _wrapped(items: list[str], width: float, is_list: bool = False) -> list[str]:
    lines: list[str] = []
    if is_list:  # lines of about one length are narrower than full ones
        length = sum(len(item) + 2 for item in items)
        width = length / math.ceil(length / width) + max(map(len, items)) / 2
    for item in items:
        if lines and len(lines[-1]) + len(item) < width:
            lines[-1] += f", {item}"
        else:
            lines[-1:] = [f"{line}," if is_list else line for line in lines[-1:]]
            lines.append(item)
    return lines
