"""The rules of `check_nan`: which NaN and infinities are faults, and what the error says."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tapegraph.engine.arguments import leaves, position_of
from tapegraph.engine.record import Input, Record
from tapegraph.engine.tensor import Tensor
from tapegraph.kernels import devices, dtypes
from tapegraph.kernels.elementwise import widen

_NAN, _INF, _MINUS_INF = "NaN", "inf", "-inf"
_CHANGE_SIGNS = ("negative", "subtract", "multiply", "divide")


class NotFiniteError(FloatingPointError, RuntimeError):
    pass


def forward_fault(op: str, arguments: Iterable[Any], result: Any, is_recorded: bool) -> str | None:
    """What is wrong with an op's result, if anything.

    An infinity that came in may go on, so that a mask is no fault. An op on constants may also make
    -inf, as `log(mask)` does, and pass on NaN, so that data can be cleaned inside the graph.
    """
    made = [(y, flaws) for y in leaves([result]) if (flaws := _flaws(y))]
    if not made:
        return None
    given = [(x, flaws) for x in leaves(arguments) if (flaws := _flaws(x))]
    expected = {kind for _, flaws in given for kind in flaws}
    if op in _CHANGE_SIGNS and expected & {_INF, _MINUS_INF}:
        expected |= {_INF, _MINUS_INF}
    expected = expected - {_NAN} if is_recorded else expected | {_MINUS_INF}
    for y, flaws in made:
        if faults := {kind: count for kind, count in flaws.items() if kind not in expected}:
            causes = [f" {_subject(x)} held {_amounts(x, each)}." for x, each in given[:3]]
            return f"its result has {_amounts(y, faults)}." + ("".join(causes) or " Its inputs were finite.")
    return None


def backward_fault(
    record: Record, incoming: Sequence[Tensor | None], each: Input, gradient: Tensor
) -> str | None:
    """What is wrong with the gradient of one of a record's inputs, if anything."""
    if not (flaws := _flaws(gradient)):
        return None
    place = f"its argument {position_of(each[6])}" if len(record._inputs) > 1 else "its input"
    name = repr(each[4]) if each[4] else place
    cause = "not finite either" if any(map(_flaws, incoming)) else "finite"
    return (
        f"after the backward of {record.op}, the gradient of {name} has {_amounts(gradient, flaws)}. "
        f"The gradient that came in was {cause}."
    )


def _flaws(value: Any) -> dict[str, int]:
    """How many of its elements are NaN, and how many are each infinity. Empty if all are finite."""
    if isinstance(value, float | np.floating):
        return {} if math.isfinite(value) else {_NAN if math.isnan(value) else str(float(value)): 1}
    if not isinstance(value, Tensor) or value.dtype not in dtypes.FLOATS:
        return {}
    with devices.use(value.device):
        array, xp = widen(value._data), devices.xp_on(value.device)
        if xp.isfinite(array).all():
            return {}
        masks = {_NAN: xp.isnan(array), _INF: array == math.inf, _MINUS_INF: array == -math.inf}
        return {kind: count for kind, mask in masks.items() if (count := int(mask.sum()))}


def _subject(x: Any) -> str:
    if not isinstance(x, Tensor):
        return "A number"
    return f"The input {x.name!r}" if x.name else "An input"


def _amounts(x: Any, flaws: dict[str, int]) -> str:
    if not isinstance(x, Tensor) or x.size == 1:
        return " and ".join(flaws)
    counts = " and ".join(f"{count:,} {kind}" for kind, count in flaws.items())
    return f"{counts} among {x.size:,} {x.dtype} elements"
