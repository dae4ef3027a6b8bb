"""What to call a tensor that enters the tape without a name."""

import inspect

import tapegraph as tg
from tapegraph.engine.node import Node
from tapegraph.engine.record import Record, position_of
from tapegraph.utils.labels import Origin
from tapegraph.viz.sites import site_of

_OPERATORS = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "@": "matmul", "**": "power"}
_COMPARISONS = {"equal", "greater", "greater_equal", "isfinite", "isnan", "less", "less_equal", "not_equal"}
_INFORMATIVE = {
    "condition",
    "grid",
    "mask",
    "target",
}  # the ops' parameters whose names say what a constant is


def is_held(x: Node) -> bool:
    """Return whether it is a module's buffer or attribute, or was computed only from those."""
    return type(x.name) is Origin and x.name.is_held


def is_weight(x: Node) -> bool:
    """Return whether a layer that uses it has it inside. A leaf that the layer is given is not."""
    return x.is_parameter or is_held(x)


def is_derived(x: Node) -> bool:
    """Return whether it was computed from named inputs."""
    return type(x.name) is Origin and x.name.is_derived and not x.name.is_held


def is_comparison(x: Node) -> bool:
    """Return whether it is a mask from comparing tracked tensors, such as "from less_equal"."""
    return type(x.name) is Origin and is_derived(x) and _COMPARISONS.issuperset(x.name.sources)


def is_made_by_call(x: Node, records: list[Record]) -> bool:
    """Return whether a call seems to have made it: from nothing named, or from its other inputs."""
    if type(x.name) is not Origin or not is_derived(x):
        return x.name is None and x.leaf is None
    return {each.name for record in records for each in record._inputs}.issuperset(x.name.sources)


def name_in_code(record: Record, number: int) -> str:
    """Return the variable that one of an op's inputs was given as, or else its part in the op, or ""."""
    place = number if record._places is None else record._places[number]
    site, parameters = site_of(record), list(record._definition.signature.parameters)
    parameter = parameters[position] if (position := position_of(place)) < len(parameters) else ""
    name = None
    if site.operands and place == position:
        if _OPERATORS.get((site.operator or "").rstrip("=")) == record.op:
            name = site.operands[position]
        elif site.function == record.op:
            name = _arguments(record, site.operands).get(parameter)
    return name or parameter * (parameter in _INFORMATIVE)


def _arguments(record: Record, operands: tuple[str | None, ...]) -> dict[str, str | None]:
    """Match a call's operands to the public function's parameters, unless it may be a call of a method."""
    function = getattr(tg, record.op, None)
    has_all = not record._settings and len(operands) == len(record._inputs)
    if not inspect.isfunction(function) or (hasattr(tg.Tensor, record.op) and not has_all):
        return {}
    return dict(zip(inspect.signature(function).parameters, operands, strict=False))
