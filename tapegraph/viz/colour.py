"""Colours a picture's nodes by time, by bytes kept or by gradient norm."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from tapegraph.engine.graph import Graph
from tapegraph.engine.record import Record
from tapegraph.viz import kept, text, totals, wording
from tapegraph.viz.flow import Flow
from tapegraph.viz.folding import LAYER
from tapegraph.viz.nodes import Node
from tapegraph.viz.watch import is_profiled

_TITLES = {"time": "time", "memory": "kept for backward", "gradient": "gradient norm"}
_RAMP = np.array([(255, 252, 214), (254, 217, 118), (253, 160, 72), (244, 104, 82)])  # black reads on all
_UNMEASURED, _SWATCHES = "#ffffff", 5


def require_measured(graph: Graph, color: str | None) -> None:
    if color is not None and color not in list(_TITLES):
        raise ValueError(f"expected color to be None, 'time', 'memory' or 'gradient', got {color!r}")
    if color in ("time", "gradient") and not is_profiled(graph):
        raise RuntimeError(f"color={color!r} needs a graph made with tg.Graph(profile=True)")
    if color == "gradient" and not graph._roots:
        raise RuntimeError("color='gradient' needs a backward pass; run g.backward first")
    if color == "memory":
        kept.measure(graph)
        if totals.kept(graph.tape) is None:
            raise RuntimeError(
                "color='memory' measures the closures, which backward has released. "
                "Draw before backward, or use tg.Graph(profile=True)"
            )


def paint(flow: Flow, nodes: list[Node], color: str) -> list[tuple[str | None, str]]:
    """Give each node its fill and a line with its figure, and return the legend.

    Times and bytes are on a linear scale from 0, and norms on a logarithmic one.
    """
    mirrored = {node.beside for node in nodes}
    values = {node: _figures(flow, node, color, node in mirrored) for node in nodes}
    known = [max(each) for each in values.values() if each and 0 < max(each) < math.inf]
    is_log = color == "gradient"
    formats: dict[str, Callable[[float], str]] = {"time": text.duration, "memory": text.size}
    words = formats.get(color, "{:.2g}".format)
    low, high = min(known, default=1) if is_log else 0, max(known, default=is_log)
    stops = (np.geomspace if is_log else np.linspace)(low, high, _SWATCHES if high > low else 1)
    for node, each in values.items():
        node.fill = _UNMEASURED
        if each:
            scale = np.log if is_log else np.asarray
            share = np.interp(scale(max(*each, low)), scale(stops), np.linspace(0, 1, len(stops)))
            is_finite = all(map(math.isfinite, each))
            node.fill = _fill(share if is_finite else 1)
            node.figures = [("gradient " if is_log else "") + _range(each, words)]
        if is_log and node.role is LAYER:
            node.figures = [*node.figures[: bool(each)], *_of_weights(flow, node, words)]
    swatches = [(_fill(i / (_SWATCHES - 1)), words(stop)) for i, stop in enumerate(stops)]
    return [(None, f"{_TITLES[color]}:"), *swatches]


def _range(values: list[float], words: Callable[[float], str]) -> str:
    ends = (min(values), max(values)) if all(map(math.isfinite, values)) else [sum(values)]
    return " … ".join(dict.fromkeys(map(words, ends)))


def _of_weights(flow: Flow, layer: Node, words: Callable[[float], str]) -> list[str]:
    """Describe the gradients of the weights that a layer has inside."""
    assert layer.part is not None
    weights = wording.weights(flow, layer.part).items()
    norms = {name: _leaf_norms(flow, {x.key for x in tensors}) for name, tensors in weights}
    return [f"gradient of {name} {_range(each, words)}" for name, each in norms.items() if each]


def _leaf_norms(flow: Flow, keys: Iterable[int]) -> list[float]:
    norms = flow.graph._watch.norms
    return [float(norms[key]) for key in keys if key in norms]


def _figures(flow: Flow, node: Node, color: str, is_mirrored: bool) -> list[float]:
    """Return the figures that colour a node: a total, or the norm at each step that it stands for."""
    figures: list[float | None]
    if node.part is None:
        return _leaf_norms(flow, node.tensors) if color == "gradient" else []
    if color == "gradient":
        figures = (
            []
            if is_mirrored
            else [_norm({record for record, _ in made}) for made in flow.outline.results(node.part)]
        )
    elif color == "memory":
        figures = [None if node.beside else totals.kept(node.records)]
    else:
        passes = [totals.forward] * (not node.beside) + [totals.backward] * (not is_mirrored)
        figures = [totals.add(total(node.records) for total in passes)]
    return [figure for figure in figures if figure is not None]


def _norm(records: set[Record]) -> float | None:
    norms = [norm for record in records if (norm := record.gradient_norm) is not None]
    return math.hypot(*norms) if norms else None


def _fill(share: float) -> str:
    places = np.linspace(0, 1, len(_RAMP))
    return "#" + "".join(f"{round(np.interp(share, places, channel)):02x}" for channel in _RAMP.T)
