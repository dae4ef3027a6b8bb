"""The rules of `check_nan`: which NaN and infinities are faults, and what the error says."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.backend.elementwise import parts, widen
from tapegraph.compiler.lazy import concrete
from tapegraph.engine.create import tensor
from tapegraph.engine.node import LEAF, Node
from tapegraph.engine.record import Place, Record, position_of
from tapegraph.engine.tensor import Tensor
from tapegraph.utils.trees import members

_NAN, _INF, _MINUS_INF = "NaN", "inf", "-inf"
# Where these give an infinity, one of either sign must have come in at the same place.
_ELEMENTWISE = (
    "add",
    "subtract",
    "multiply",
    "divide",
    "power",
    "negative",
    "abs",
    "square",
    "exp",
    "astype",
)


class NotFiniteError(FloatingPointError, RuntimeError):
    pass


def forward_fault(op: str | None, arguments: list[Any], result: Any, is_recorded: bool) -> str | None:
    """Return what is wrong with an op's result, or None.

    An infinity that came in may go on, so that a mask is no fault; a leaf's inf is no mask. An op on
    constants may also make -inf, as `log(mask)` does, and pass on NaN, so that data can be cleaned.
    """
    made = [(y, bad) for y in members([result]) if (bad := _count_non_finite(y))]
    if not made:
        return None
    given = [(x, bad) for x in members(arguments) if (bad := _count_non_finite(x))]
    expected = {kind for _, bad in given for kind in bad}
    if any(_INF in bad and getattr(x, "_kind", None) == LEAF for x, bad in given):
        expected.discard(_INF)
    elif op in _ELEMENTWISE and expected - {_NAN}:
        made = [(result, _count_non_finite(_without_masked(result, arguments)))]
        expected &= {_NAN}
    expected = expected - {_NAN} if is_recorded else expected | {_MINUS_INF}
    for y, bad in made:
        if faults := {kind: count for kind, count in bad.items() if kind not in expected}:
            causes = [f" {_subject(x)} held {_describe_counts(x, each)}." for x, each in given[:3]]
            return f"its result has {_describe_counts(y, faults)}." + (
                "".join(causes) or " Its inputs were finite."
            )
    return None


def _without_masked(y: Tensor, operands: list[Any]) -> Tensor:
    """Return `y` with 0 for each infinity at a place where an operand had one."""
    with devices.use(y.device):
        xp, array = devices.xp_on(y.device), widen(concrete(y._array))
        for x in operands:
            if any(map(_count_non_finite, members([x]))):
                held = widen(
                    concrete((x if isinstance(x, Tensor) else tensor(x, np.float64, y.device))._array)
                )
                array = xp.where(xp.isinf(held) & xp.isinf(array), 0, array)
        return Tensor(array)


def total_fault(leaf: Tensor, total: Tensor) -> str | None:
    bad, name = _count_non_finite(total), repr(leaf.name) if leaf.name else f"a leaf of shape {leaf.shape}"
    return f"adding to the earlier .grad of {name} gives {_describe_counts(total, bad)}." if bad else None


def backward_fault(
    record: Record, incoming: Sequence[Tensor | None], place: Place, node: Node, gradient: Tensor | None
) -> str | None:
    """Return what is wrong with the gradient of one of a record's inputs, or None."""
    if not (bad := _count_non_finite(gradient)):
        return None
    where = f"its argument {position_of(place)}" if len(record._inputs) > 1 else "its input"
    name = repr(node.name) if node.name else where
    cause = "not finite either" if any(map(_count_non_finite, incoming)) else "finite"
    return (
        f"after the backward of {record.op}, the gradient of {name} has {_describe_counts(gradient, bad)}. "
        f"The gradient that came in was {cause}."
    )


def _count_non_finite(value: Any) -> dict[str, int]:
    """Count the elements that are NaN, inf and -inf. The dict is empty if all are finite."""
    if isinstance(value, float | np.floating):
        return {} if math.isfinite(value) else {_NAN if math.isnan(value) else str(float(value)): 1}
    if not isinstance(value, Tensor) or value.dtype not in dtypes.INEXACT:
        return {}
    with devices.use(value.device):
        array, xp = parts(widen(concrete(value._array))), devices.xp_on(value.device)
        if xp.isfinite(array).all():
            return {}
        masks = {_NAN: xp.isnan(array), _INF: array == math.inf, _MINUS_INF: array == -math.inf}
        return {kind: count for kind, mask in masks.items() if (count := int(mask.sum()))}


def _subject(x: Any) -> str:
    if not isinstance(x, Tensor):
        return "A number"
    return f"The input {x.name!r}" if x.name else "An input"


def _describe_counts(x: Any, bad: dict[str, int]) -> str:
    if not isinstance(x, Tensor) or x.size == 1:
        return " and ".join(bad)
    counts = " and ".join(f"{count:,} {kind}" for kind, count in bad.items())
    return f"{counts} among {x.size:,} {x.dtype} elements"
