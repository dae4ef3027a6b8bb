"""Elementwise backward closures, written in ops. On large arrays, a run of them is one kernel."""

from collections.abc import Callable
from types import CodeType
from typing import Any, overload

from tapegraph.engine import writes
from tapegraph.engine.record import Record
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels import fused
from tapegraph.kernels.symbols import Symbol

Formula = Callable[[Tensor, Any], Tensor]  # of the incoming gradient and one value; it closes over nothing

_LONGEST_RUN = 8
_NUMBERS = int, float, complex
_first_made: dict[CodeType, Formula] = {}  # a lambda is a new function each time, which would be a new plan


def same(gy: Tensor) -> Tensor:
    return gy


class Rule:
    """`formula(gy, value)`. By default it gets the conjugate of `value`, as a holomorphic op needs."""

    __slots__ = ("conjugates", "formula", "value")

    def __init__(self, formula: Formula, value: Operand, conjugates: bool = True) -> None:
        self.formula, self.value, self.conjugates = formula, value, conjugates

    def __call__(self, gy: Tensor) -> Tensor:
        if local.state.graphs or not fused.suits(gy._array) or not self._fits_a_kernel():
            return self.formula(gy, conjugated(self.value) if self.conjugates else self.value)
        return _in_one_kernel([(self, None)], gy)

    def _fits_a_kernel(self) -> bool:
        return isinstance(self.value, Tensor) or type(self.value) in _NUMBERS


@overload
def conjugated(x: Tensor) -> Tensor: ...
@overload
def conjugated(x: object) -> Any: ...
def conjugated(x: Any) -> Any:
    """`conj` of any operand, but a real one comes back as it is."""
    if isinstance(x, Tensor):
        return x.conj() if x._array.dtype.kind == "c" else x
    if isinstance(x, list | tuple):
        return [conjugated(each) for each in x]
    return x.conjugate() if hasattr(x, "imag") and x.imag else x


def follow_run(tape: list[Record], end: int, gy: Tensor, gradients: dict[int, Tensor], retain: bool) -> bool:
    """Run the records from `end` back at once, as far as each has one rule and alone feeds the next.

    `gy` is the gradient of that record's result. False if there are too few rules to gain anything.
    """
    records: list[Record] = []
    links: list[Any] = []
    key, shape, rules = tape[end]._outputs[0][0], gy._array.shape, 0
    for index in range(end, max(end - _LONGEST_RUN, -1), -1):
        record = tape[index]
        if record._outputs[0][0] != key or key in gradients or record._clock != writes.clock:
            break
        first, last = record._inputs[0], record._inputs[-1]  # an op with a rule has at most two
        source, own_shape, dtype, device, _, _, place, _ = first if first[-1] else last
        closure: Any = record.backward
        if type(closure) is tuple and type(place) is int and place < len(closure):
            closure = closure[place]
        if not ((is_rule := type(closure) is Rule and closure._fits_a_kernel()) or closure is same):
            break
        if (first is not last and first[-1] and last[-1]) or own_shape != shape or device != gy._device:
            break
        records.append(record)
        links.append((closure if is_rule else None, dtype))
        key, rules = source, rules + is_rule
    if rules < 2:
        return False
    gx = _in_one_kernel(links, gy)
    gradients[key] = gradients[key] + gx if key in gradients else gx
    for record in () if retain else records:
        record.backward = None
    return True


def _in_one_kernel(links: list[Any], gy: Tensor) -> Tensor:
    """A link is a rule or None, and the dtype to convert its result to or None."""
    operands: list[Any] = []
    steps: list[Any] = []
    for rule, dtype in links:
        if rule is None:
            steps.append((None, False, False, dtype))
            continue
        is_tensor = isinstance(value := rule.value, Tensor)
        operands.append(value._array if is_tensor else value)
        steps.append(
            (_first_made.setdefault(rule.formula.__code__, rule.formula), rule.conjugates, is_tensor, dtype)
        )
    return Tensor(fused.apply([*operands, gy._array], _on_symbols, tuple(steps))[0])


def _on_symbols(steps: Any, *symbols: Symbol) -> Any:
    values, gy = iter(symbols), Tensor(symbols[-1])
    for formula, conjugates, is_tensor, dtype in steps:
        if formula is not None:
            (value := next(values)).is_weak = not is_tensor
            gy = Rule(formula, Tensor(value), conjugates)(gy)
        if dtype is not None:
            gy = (gy if dtype.kind == "c" else gy.real).astype(dtype, copy=False)
    return gy._array
