"""Backward closures for elementwise ops, from a rule in ops. On large arrays a rule runs as one kernel."""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from tapegraph.engine.record import Closure
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels import fused
from tapegraph.kernels.dtypes import complex_of
from tapegraph.kernels.symbols import Symbol
from tapegraph.ops.complex_numbers import conjugated

Rule = Callable[[Tensor, Any], Tensor]  # of the incoming gradient and one value; it closes over nothing

_first_made: dict[CodeType, Rule] = {}  # a lambda is a new function each time, which would be a new plan


def by_rule(rule: Rule, value: Operand) -> Closure:
    return functools.partial(_follow, rule, value, False)


def holomorphic(rule: Rule, value: Operand) -> Closure:
    """For a rule that holds for real numbers, and for complex ones when given the conjugate of `value`."""
    return functools.partial(_follow, rule, value, True)


def _follow(rule: Rule, value: Any, conjugates: bool, gy: Tensor) -> Tensor:
    is_tensor = isinstance(value, Tensor)
    if local.state.graphs or not (fused.suits(gy._array) and (is_tensor or type(value) is complex)):
        return rule(gy, conjugated(value) if conjugates else value)
    rule = _first_made.setdefault(rule.__code__, rule)
    given = value._array if is_tensor else value, gy._array
    return Tensor(fused.apply(given, _on_symbols, rule, conjugates, is_tensor)[0])


def _on_symbols(rule: Rule, conjugates: bool, is_tensor: bool, value: Symbol, gy: Symbol) -> Any:
    return _follow(
        rule, Tensor(value if is_tensor else value.astype(complex_of(gy.dtype))), conjugates, Tensor(gy)
    )._array
