"""Elementwise programs: made from symbols, and run by NumPy or written out as CUDA."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import devices, dtypes, elementwise
from tapegraph.backend.common import CACHED_ELEMENTS
from tapegraph.backend.devices import CPU, Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.signature import C_NAMES
from tapegraph.compiler.symbols import Symbol

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "true_divide": "/"}
_OPERATORS |= {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
_OPERATORS |= {
    "logical_and": "&&",
    "logical_or": "||",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}
# The C for some functions. Any other is CUDA's of the same name, or one in fused.cuh.
_IN_C = {name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()} | {
    "cast": "{0}",
    "complex": "{0}, {1}",
    "where": "{0} ? {1} : {2}",
    "keep": "{0} ? {1} : 0",
    "negative": "-{0}",
    "square": "{0} * {0}",
    "absolute": "{0} <= 0 ? 0 - {0} : {0}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "maximum": "{0} >= {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} <= {1} || {0} != {0} ? {0} : {1}",
    "logical_not": "!{0}",
    "logical_xor": "!{0} != !{1}",
    "isnan": "{0} != {0}",
    "isinf": "{0} == tg::infinity() || {0} == -tg::infinity()",
    "isfinite": "{0} < tg::infinity() && {0} > -tg::infinity()",
    "expit": "1 / (1 + exp(-{0}))",
    "arctan2": "atan2({0}, {1})",
    **{f"arc{name}": f"a{name}({{0}})" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{
        name: f"as_numpy::{name}({{0}}, {{1}})"
        for name in ("power", "floor_divide", "fmod", "remainder", "logaddexp")
    },
    **{name: f"as_numpy::{name}({{0}})" for name in ("invert", "floor", "ceil", "trunc")},
}
# All that prelude.cuh can do with complex numbers.
_COMPLEX_IN_C = {
    **{name: _IN_C[name] for name in ("add", "subtract", "multiply", "true_divide", "negative", "square")},
    **{name: _IN_C[name] for name in ("equal", "not_equal", "cast", "where", "keep")},
    **{name: f"{name}({{0}})" for name in ("real", "imag", "exp")},
    "absolute": "abs({0})",
    "conjugate": "conj({0})",
}


class Step(NamedTuple):
    function: str
    operands: tuple[int, ...]  # earlier steps
    dtype: DType
    value: Any  # for a constant its number, and for an input its place among those that are used


class Program:
    """The steps that lead from `inputs` to `outputs`, with common subexpressions merged.

    `used` lists the positions of the inputs that are read.
    """

    def __init__(self, inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> None:
        found: dict[int, Symbol] = {}
        pending = list(outputs)
        while pending:
            if (symbol := pending.pop()).serial not in found:
                found[symbol.serial] = symbol
                pending += symbol.operands
        self.used = [place for place, each in enumerate(inputs) if each.serial in found]
        slots = {inputs[place].serial: slot for slot, place in enumerate(self.used)}
        self.steps: list[Step] = []
        known: dict[str, int] = {}  # by text, which tells 0.0 from -0.0
        numbers: dict[int, int] = {}
        for serial, symbol in sorted(found.items()):
            value = slots[serial] if symbol.function == "input" else symbol.value
            step = Step(
                symbol.function, tuple(numbers[each.serial] for each in symbol.operands), symbol.dtype, value
            )
            numbers[serial] = known.setdefault(repr(step), len(self.steps))
            if numbers[serial] == len(self.steps):
                self.steps.append(step)
        self.results = [numbers[each.serial] for each in outputs]
        self.dtypes = [each.dtype for each in outputs]
        self.input_dtypes = [inputs[place].dtype for place in self.used]
        self._functions: dict[str, Callable[..., Any]] = {}  # by device

    def _operand_dtypes(self, step: Step) -> list[DType]:
        return [self.steps[each].dtype for each in step.operands]

    @functools.cached_property
    def has_c_form(self) -> bool:
        return all(has_c_form(step.function, self._operand_dtypes(step), step.dtype) for step in self.steps)

    def run_by_steps(self, operands: Sequence[Any], shape: Shape, device: str) -> list[Array]:
        """Run the program with one call to NumPy or CuPy for each step."""
        xp = devices.xp_on(device)
        given = [
            x if hasattr(x, "shape") else dtype.type(x)
            for x, dtype in zip(operands, self.input_dtypes, strict=True)
        ]
        results = [xp.empty(shape, dtype) for dtype in self.dtypes]
        self._evaluate(given, results, device)
        return results

    def run_on_host(self, operands: Sequence[Any], shape: Shape) -> list[Array]:
        """Run the program with NumPy, in chunks that fit in a CPU's cache."""
        given = [np.asarray(x, dtype) for x, dtype in zip(operands, self.input_dtypes, strict=True)]
        results, size = [np.empty(shape, dtype) for dtype in self.dtypes], math.prod(shape)
        if size <= CACHED_ELEMENTS:
            self._evaluate(given, results)
            return results
        sides = [[x[(None,) * (len(shape) - x.ndim)] for x in given], results]
        if all(x.size == 1 or (x.size == size and x.flags.c_contiguous) for x in given):
            sides = [[x.reshape(-1) for x in side] for side in sides]
        for part in chunks(sides[1][0].shape):
            sources, targets = ([part_of(x, part) for x in side] for side in sides)
            self._evaluate(sources, targets)
        return results

    def _evaluate(self, given: list[Array], results: list[Array], device: str = CPU) -> None:
        values = self.in_python(device)(*given)
        for result, value in zip(results, values if len(results) > 1 else [values], strict=True):
            result[...] = value

    def in_python(self, device: str) -> Callable[..., Any]:
        """Return a function of the used inputs that calls NumPy or CuPy once for each step.

        An input may be a NumPy scalar, and steps on such numbers alone stay on the host. It gives the
        result, or a tuple of several. They are not broadcast to one shape, and may be inputs.
        """
        if device not in self._functions:
            names: dict[str, Any] = {}
            lines = [f"def run({', '.join(f'x{i}' for i in range(len(self.used)))}):"]
            for number, (name, operands, dtype, value) in enumerate(self.steps):
                if name == "constant":  # NumPy takes an array twice as fast as a scalar
                    constant = np.asarray(value, dtype)
                    names[f"v{number}"] = constant if device == CPU else constant[()]
                elif name == "input":
                    lines.append(f"v{number} = x{value}")
                else:
                    names[f"f{number}"] = step_function(name, dtype, device)
                    lines.append(f"v{number} = f{number}({', '.join(f'v{each}' for each in operands)})")
            lines.append(f"return {', '.join(f'v{each}' for each in self.results)}")
            exec("\n    ".join(lines), names)
            self._functions[device] = names.pop("run")
        return self._functions[device]

    def in_c(self, inputs: Sequence[str]) -> list[str]:
        """Return a C statement for each step, given an expression for each input. Step 3 defines `v3`."""
        lines = []
        for number, step in enumerate(self.steps):
            name, operands, dtype, value = step
            if operands:
                given = [f"v{each}" for each in operands]
                expression = expression_in_c(name, given, self._operand_dtypes(step), dtype)
            else:
                expression = inputs[value] if name == "input" else _literal(value)
                expression = f"{C_NAMES[dtype]}({expression})" if dtype.kind == "c" else expression
            lines.append(f"const {C_NAMES[dtype]} v{number} = {expression};")
        return lines


def has_c_form(name: str, operands: Sequence[DType], dtype: DType) -> bool:
    if all(each.kind != "c" for each in operands):
        return True
    return name in _COMPLEX_IN_C and (name != "cast" or dtype.kind == "c")


def expression_in_c(name: str, operands: Sequence[str], kinds: Sequence[DType], dtype: DType) -> str:
    """Return an elementwise function of C expressions, which have those dtypes."""
    forms = _COMPLEX_IN_C if any(kind.kind == "c" for kind in kinds) else _IN_C
    given = [f"float({x})" if kind in dtypes.HALVES else x for x, kind in zip(operands, kinds, strict=True)]
    expression = forms[name].format(*given) if name in forms else f"{name}({', '.join(given)})"
    return f"{C_NAMES[dtype]}({expression})" if dtype.kind == "c" else expression


def step_function(name: str, dtype: DType, device: str) -> Callable[..., Array]:
    """Return the function of arrays that does one step of a program."""
    if name == "cast":
        return operator.methodcaller("astype", dtype)
    if name == "complex":
        return lambda *pair: elementwise.joined(np.stack(np.broadcast_arrays(*pair), -1))
    if name == "fma":
        return lambda a, b, c: a * b + c
    if device == CPU:
        name = "true_divide" if name == "divide_quickly" else name
        return _keep_on_host if name == "keep" else elementwise.function(name, CPU)

    def run(*given: Any) -> Array:
        if not any(map(devices.is_gpu_array, given)):
            return np.asarray(step_function(name, dtype, CPU)(*given))[()]
        if name not in ("keep", "where"):
            return elementwise.function(name, device)(*given)
        xp = devices.xp_on(device)
        mask, *choices = (x if devices.is_gpu_array(x) else xp.full((), x.item(), x.dtype) for x in given)
        return elementwise.keep(choices[0], mask) if name == "keep" else xp.where(mask, *choices)

    return run


def _keep_on_host(mask: Array, x: Array) -> Array:
    return elementwise.keep(np.asarray(x), mask)


def chunks(shape: Shape) -> Iterator[list[slice]]:
    """Yield slices of the leading axes that cut an array into parts that fit in a CPU's cache."""
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= CACHED_ELEMENTS)
    many = CACHED_ELEMENTS // math.prod(shape[axis + 1 :])
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], many)):
        yield [*(slice(i, i + 1) for i in outer), slice(start, start + many)]


def part_of(x: Array, part: list[slice]) -> Array:
    """Return one of `chunks` of an array that has all the axes, but may broadcast along some."""
    return x[tuple([each if n > 1 else slice(None) for each, n in zip(part, x.shape, strict=False)])]


def _literal(value: complex) -> str:
    if not isinstance(value, int | float):
        return f"{_literal(value.real)}, {_literal(value.imag)}"
    if isinstance(value, int):
        return f"{value % 2**64}ull"
    if not math.isfinite(value):
        if math.isnan(value):
            return "0 * tg::infinity()"
        return "-tg::infinity()" if value < 0 else "tg::infinity()"
    return value.hex()
