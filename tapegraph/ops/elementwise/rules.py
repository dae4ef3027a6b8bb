"""`Rule`: the backward closure of every elementwise op.

A rule is a formula, written in ops, and the values that it needs:

    Rule(lambda gy, x: gy * cos(x), x)

A backward pass that is recorded simply calls the formula. Any other pass runs a program that was traced
from it once, which on a GPU is one kernel; and there, runs.py lets neighbouring rules share a kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.dtypes import DType
from tapegraph.compiler import pointwise
from tapegraph.compiler.symbols import Symbol
from tapegraph.engine.state import local, setting
from tapegraph.engine.tensor import Operand, Tensor, tensor_on
from tapegraph.ops.arrays.creation import zeros_like
from tapegraph.ops.operands import NUMPY_SCALARS, narrow, wide

Formula = Callable[..., Tensor]  # of the incoming gradient and the values; it closes over nothing

_NUMBERS = {int, float, complex, type(None)}
_TRACEABLE = {Tensor, *_NUMBERS}

# These caches are keyed by a formula's code, since each run of a lambda makes a new function.
_steps: dict[tuple[Any, ...], "Step"] = {}
_programs: dict[tuple[Any, ...], Callable[..., Any]] = {}


def same(gy: Tensor) -> Tensor:
    """The rule for a slope of 1."""
    return gy


def flat(gy: Tensor) -> Tensor:
    """The rule for a slope of 0."""
    return zeros_like(gy)


class Rule:
    """`formula(gy, *values)`. It gets the values' conjugates, as a complex-differentiable op needs."""

    __slots__ = ("formula", "values")
    conjugates = True

    def __init__(self, formula: Formula, *values: Operand | None) -> None:
        self.formula, self.values = formula, values

    def __call__(self, gy: Tensor) -> Tensor:
        if local.state.graphs:
            return self._in_ops(gy)
        if len(self.values) == 1 and type(x := self.values[0]) is Tensor:  # most rules
            operands: Any = x._array, gy._array
            key: Any = (
                id(self.formula.__code__),
                type(self),
                gy._device,
                type(gy._array),
                x._array.dtype,
                gy._array.dtype,
            )
        elif _TRACEABLE.issuperset(map(type, self.values)) or self._take_scalars_as_numbers():
            operands = *[x._array if type(x) is Tensor else x for x in self.values], gy._array
            given = [getattr(x, "dtype", type(x)) for x in operands]
            key = id(self.formula.__code__), type(self), gy._device, type(gy._array), *given
        else:  # such as a list
            return self._in_ops(gy)
        if (run := _programs.get(key)) is None:
            kinds = [x if x is None else getattr(x, "dtype", type(x)) for x in operands]
            run = _programs[key] = pointwise.bind(traced, self.step(None), gy._array, kinds)
        return tensor_on(gy._device, run(*operands))

    def _in_ops(self, gy: Tensor) -> Tensor:
        return self.formula(gy, *(map(conjugated, self.values) if self.conjugates else self.values))

    def _take_scalars_as_numbers(self) -> bool:
        """Make Python numbers of NumPy's scalars, and return whether a program can then take the values."""
        self.values = tuple([x.item() if type(x) in NUMPY_SCALARS else x for x in self.values])  # type: ignore[union-attr]
        return _TRACEABLE.issuperset(map(type, self.values))

    def step(self, dtype: DType | None) -> "Step | None":
        """Return its `Step`, or None if it cannot be traced because a list is among its values."""
        key = id(self.formula.__code__), type(self), dtype, *map(type, self.values)
        if (step := _steps.get(key)) is None:
            if not _TRACEABLE.issuperset(map(type, self.values)):
                return self.step(dtype) if self._take_scalars_as_numbers() else None
            assert self.formula.__closure__ is None, "a formula must get all that it needs as its values"
            are_tensors = tuple([type(x) is Tensor for x in self.values])
            step = _steps[key] = Step(type(self), self.formula, are_tensors, dtype)
        return step


class RealRule(Rule):
    """A rule that gets its values as they are, for an op that has no complex derivative."""

    __slots__ = ()
    conjugates = False


class WideRule(Rule):
    """A rule of real values that works in float32 for 16 bits even when it is recorded."""

    __slots__ = ()

    def _in_ops(self, gy: Tensor) -> Tensor:
        return self.formula(gy, *[wide(x) if isinstance(x, Tensor) else x for x in self.values])


class UnfusedRule(RealRule):
    """A rule whose formula calls a library, and so cannot be traced."""

    __slots__ = ()

    def __call__(self, gy: Tensor) -> Tensor:
        return self._in_ops(gy)

    def step(self, dtype: DType | None) -> None:
        return None


def at_once(formula: Formula, x: Tensor, *values: Any) -> Tensor:
    """Return `formula(x, *values)`, which has the shape of `x`, as one program unless it is recorded."""
    return formula(x, *values) if type(x._array) is Symbol else RealRule(formula, *values)(x)


def evaluated(formula: Formula, x: Tensor, *numbers: Any) -> Tensor:
    """Return `formula(x, *numbers)` for an op's forward, as one program. A 16-bit result is rounded once."""
    if not _NUMBERS.issuperset(map(type, numbers)):
        numbers = tuple([each.item() if isinstance(each, np.generic) else each for each in numbers])
    if type(x._array) is Symbol or not _NUMBERS.issuperset(map(type, numbers)):
        return narrow(formula(wide(x), *numbers), x.dtype)
    return RealRule(formula, *numbers)(x)


@overload
def conjugated(x: Tensor) -> Tensor: ...
@overload
def conjugated(x: object) -> Any: ...
def conjugated(x: Any) -> Any:
    """Return `conj` of any operand. A real one comes back as it is."""
    if isinstance(x, Tensor):
        return x.conj() if x._array.dtype.kind == "c" else x
    if isinstance(x, list | tuple):
        return [conjugated(each) for each in x]
    return x.conjugate() if hasattr(x, "imag") and x.imag else x


@dataclass(frozen=True, eq=False)  # so that a plan's key hashes it by identity
class Step:
    """A rule without its values: all that a traced program depends on."""

    kind: type[Rule]
    formula: Formula
    are_tensors: tuple[bool, ...]  # one for each value
    dtype: DType | None  # of its result, if that is to be converted


def traced(step: Step, *symbols: Symbol | None) -> Any:
    """Trace a rule on the symbols of its values, and then the gradient's. In 16 bits it rounds only once."""
    with setting("listeners", ()):
        *values, gy = map(_as_value, symbols, (*step.are_tensors, True))
        gx, incoming = step.kind(step.formula, *values)._in_ops(gy), Tensor(symbols[-1]).dtype
        dtype = incoming if step.dtype is None and incoming in dtypes.HALVES else step.dtype
        return (
            gx if dtype is None else (gx if dtype.kind == "c" else gx.real).astype(dtype, copy=False)
        )._array


def _as_value(symbol: Symbol | None, is_tensor: bool) -> Any:
    if symbol is None:
        return None
    symbol.is_weak = not is_tensor
    return Tensor(symbol.astype(dtypes.accumulator(symbol.dtype)))
