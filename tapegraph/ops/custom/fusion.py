"""Fusing an elementwise function into one kernel forward and one backward.

`fuse` runs the function's ordinary ops and their closures on symbols.
"""

import functools
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.devices import Array, Shape
from tapegraph.compiler import fused, symbols
from tapegraph.compiler.programs import Program
from tapegraph.compiler.symbols import Symbol
from tapegraph.engine.backward import backpropagate
from tapegraph.engine.create import as_tensor, device_among
from tapegraph.engine.graph import Graph
from tapegraph.engine.node import Node
from tapegraph.engine.record import Backward
from tapegraph.engine.state import Listener, State, is_tracked, local
from tapegraph.engine.tensor import Tensor
from tapegraph.ops import operands
from tapegraph.ops.custom.runtime_scalars import RuntimeScalar, dtype_of
from tapegraph.ops.naming import recorded_as
from tapegraph.utils.contexts import Body, restoring
from tapegraph.utils.errors import BAD_INPUT, name_error

P = ParamSpec("P")
R = TypeVar("R")

_MAX_TRACES = 256
_lock = threading.RLock()


def fuse(f: Callable[P, R]) -> Callable[P, R]:
    """An elementwise function as one op, with one kernel forward and one backward. Also a decorator.

    `f` takes tensors, which it sees broadcast to one shape, and returns a tensor or a tuple of them. Numbers
    among its arguments may change from call to call, but those that it closes over are frozen. It may not
    close over a tensor, branch on a value, or use an op that is not elementwise.

    >>> import tapegraph as tg
    >>> @tg.fuse
    ... def ramp(x, slope):
    ...     return tg.where(x > 0, x, slope * x)
    >>> ramp(tg.tensor([-2.0, 3.0]), 0.25).tolist()
    [-0.5, 3.0]
    """
    if not callable(f):
        raise TypeError(f"fuse: expected a function, got {type(f).__name__}")
    return fusing(f, getattr(f, "__name__", "fused").strip("_<>"), sees_shape=True)


def fusing(f: Callable[P, R], name: str, sees_shape: bool = False) -> Callable[P, R]:
    """Return `f` fused, as the op `name`. Unless it `sees_shape`, one trace serves all shapes."""
    traces: dict[object, _Trace] = {}

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            given = [*args, *kwargs.values()]
            if (device := device_among(given)) == symbols.DEVICE:
                return f(*args, **kwargs)
            given = [x if type(x) is Tensor or type(x) is float else _prepared(x, device) for x in given]
            tensors = [x for x in given if isinstance(x, Tensor)]
            shape, kinds = _common_shape(tensors), _kinds(given, tensors)
            key = *kinds, *kwargs, shape if sees_shape else None, local.state.closure_filter
            if (trace := traces.get(key)) is None or (numbers := trace.numbers_for(given)) is None:
                if len(traces) >= _MAX_TRACES:
                    traces.clear()
                trace = traces[key] = _Trace(f, name, given, kinds, list(kwargs), shape if sees_shape else ())
                numbers = trace.numbers_for(given) or []
        except BAD_INPUT as error:
            name_error(error, name)
            raise
        results = trace.formula(shape, tensors + numbers)
        return results[0] if trace.pack is None else trace.pack(results)

    return call


def _kinds(given: list[Any], tensors: list[Tensor]) -> list[Any]:
    """Return each argument's part of a trace's key: a dtype, a runtime scalar's type, or a frozen value.

    Beside integer tensors an integer is frozen, since whether it fits their dtype depends on its value.
    """
    varying = (float,) if any(x._array.dtype.kind in "iu" for x in tensors) else (float, int)
    return [
        x._array.dtype.type
        if isinstance(x, Tensor)
        else type(x)
        if type(x) in varying
        else (x, repr(x) if isinstance(x, tuple) else type(x))
        for x in given
    ]


def _prepared(value: Any, device: str | None) -> Any:
    """A tensor, a Python number, or a setting that the trace may depend on."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list) or hasattr(value, "shape"):
        return as_tensor(value, device)
    if not isinstance(value, Hashable) or (
        isinstance(value, tuple) and any(isinstance(each, Tensor) for each in value)
    ):
        raise TypeError(f"expected each tensor as an argument of its own, got a {type(value).__name__}")
    return value


def _common_shape(tensors: list[Tensor]) -> Shape:
    if not tensors:
        raise TypeError("expected at least one tensor or array among the arguments")
    shape: Shape = tensors[0]._array.shape
    return shape if all(x._array.shape == shape for x in tensors) else operands.broadcast_shape(tensors)


class _Tracing(Listener):
    """Refuses what a fused function may not do, and notes the modes of the modules that it asks."""

    def __init__(self) -> None:
        self.modes: dict[int, tuple[Any, bool]] = {}

    def on_array(self, array: Array) -> None:
        if type(array) is not Symbol:
            raise TypeError(symbols.MIXING_ERROR)

    def on_host_read(self, x: Tensor) -> None:
        raise TypeError(symbols.BRANCHES if type(x._array) is Symbol else symbols.MIXING_ERROR)

    def on_mode(self, module: Any, training: bool) -> None:
        self.modes.setdefault(id(module), (module, training))


@restoring
def _apart(graph: Graph, *listeners: Listener) -> Body:
    """Put ops on this graph alone, whatever is going on around."""
    outside, local.state = local.state, State()
    local.state.graphs, local.state.listeners = (graph,), listeners
    local.state.closure_filter = outside.closure_filter
    try:
        with _lock:
            yield
    finally:
        local.state = outside


def _symbolic(dtype: dtypes.DType, shape: Shape) -> Tensor:
    x = Tensor(Symbol("input", (), dtype, shape))
    x.requires_grad = dtype in dtypes.INEXACT
    return x


class _Trace:
    """One run of the function on stand-ins. The formula takes the tensors, and then `numbers_for` a call."""

    def __init__(
        self,
        f: Callable[..., Any],
        name: str,
        given: list[Any],
        kinds: list[Any],
        keywords: list[str],
        shape: Shape,
    ) -> None:
        numbers: list[RuntimeScalar] = []
        plain, stand_ins = [None if isinstance(x, Tensor) else x for x in given], given[:]
        for place, (x, kind) in enumerate(zip(given, kinds, strict=True)):
            if isinstance(x, Tensor):
                stand_ins[place] = _symbolic(x.dtype, shape)
            elif kind is type(x):
                stand_ins[place] = RuntimeScalar(operator.itemgetter(place), plain, numbers)
        count, graph, run = len(given) - len(keywords), Graph(), _Tracing()
        with _apart(graph, run):
            result = f(*stand_ins[:count], **dict(zip(keywords, stand_ins[count:], strict=True)))
        is_many = isinstance(result, tuple | list)
        outputs = list(map(_checked, result if is_many and result else [result]))
        inputs = [x for x, own in zip(stand_ins, given, strict=True) if isinstance(own, Tensor)]
        self.formula = _Formula(name, graph, [*inputs, *numbers], outputs, shape)
        self.pack = getattr(result, "_make", type(result)) if is_many else None
        self._numbers, self._modes = [(x.compute, x.dtype) for x in numbers], list(run.modes.values())
        numbers.clear()  # each refers to the list

    def numbers_for(self, given: list[Any]) -> list[Any] | None:
        """Return a call's runtime scalars, or None if one's type or a module's mode is not as traced."""
        if self._modes and any(module.training != mode for module, mode in self._modes):
            return None
        values = []
        for compute, dtype in self._numbers:
            if dtype_of(value := compute(given)) is not dtype:
                return None
            values.append(float(value) if dtype is dtypes.float64 else value)
        return values


def _checked(y: Any) -> Tensor:
    if not isinstance(y, Tensor):
        raise TypeError(f"expected the function to return tensors, got {type(y).__name__}")
    if y.device != symbols.DEVICE:
        raise TypeError(symbols.MIXING_ERROR)
    return y.astype(dtypes.float32) if y._array.is_weak and y.dtype == dtypes.float64 else y


class _Formula:
    """Symbolic outputs of symbolic inputs. Its derivatives are formulas too, from the same graph."""

    def __init__(
        self, name: str, graph: Graph, inputs: list[Tensor], outputs: list[Tensor], shape: Shape
    ) -> None:
        self._name, self._graph, self._inputs, self._outputs, self._shape = (
            name,
            graph,
            inputs,
            outputs,
            shape,
        )
        self.program = Program([x._array for x in inputs], [y._array for y in outputs])
        self._derivatives: dict[object, tuple[_Formula | None, list[int]]] = {}

    def _held(self) -> list[Any]:
        """Tell `held_by` that it keeps no memory, since its tensors are symbols."""
        return []

    def __call__(self, shape: Shape, given: list[Any]) -> Any:
        needed = tuple([i for i, x in enumerate(given) if isinstance(x, Tensor) and is_tracked(x)])
        return recorded_as(self._name, _evaluate)(self, shape, needed, *given)

    def derivative(
        self, needed: tuple[int, ...], reached: tuple[int, ...], summed: tuple[int, ...]
    ) -> tuple["_Formula | None", list[int]]:
        """Return the formula for the `needed` inputs' gradients, and the inputs that get one.

        It takes the inputs, and then the gradients of the `reached` outputs.

        Those that will be `summed` are not first rounded to 16 bits.
        """
        if (needed, reached, summed) not in self._derivatives:
            with _apart(self._graph):
                incoming = [_symbolic(self._outputs[i].dtype, self._shape) for i in reached]
                seeds: dict[Node, Tensor] = {}
                for node, gy in zip([self._outputs[i]._own_node() for i in reached], incoming, strict=True):
                    seeds[node] = seeds[node] + gy if node in seeds else gy
                gradients = backpropagate(self._graph, seeds, True, None, [self._inputs[i] for i in needed])
            places = [i for i in needed if self._inputs[i]._node in gradients]
            outputs = [gradients[self._inputs[i]._own_node()] for i in places]
            outputs = [_unrounded(y) if i in summed else y for i, y in zip(places, outputs, strict=True)]
            name = self._name.removesuffix("_backward") + "_backward"
            formula = (
                _Formula(name, self._graph, self._inputs + incoming, outputs, self._shape) if places else None
            )
            self._derivatives[needed, reached, summed] = formula, places
        return self._derivatives[needed, reached, summed]


def _unrounded(y: Tensor) -> Tensor:
    if y._array.function != "cast" or y.dtype not in dtypes.HALVES:
        return y
    wide = Tensor(y._array.operands[0])
    wide._node = y._node
    return wide


def _evaluate(
    _formula: _Formula, _shape: Shape, _needed: tuple[int, ...], *_given: Any
) -> tuple[list[Tensor], Backward]:
    program, like = _formula.program, next(x for x in _given if isinstance(x, Tensor))
    used = [x._array if isinstance(x, Tensor) else x for x in map(_given.__getitem__, program.used)]
    results = list(map(Tensor, fused.run(program, used, _shape, like._array)))
    if not _needed:
        return results, None
    summed = tuple([i for i in _needed if _given[i].shape != _shape])
    # It keeps only what the gradients are made from.
    whole, _ = _formula.derivative(
        _needed, tuple([i for i, y in enumerate(results) if y.dtype in dtypes.INEXACT]), summed
    )
    kept = [x if whole and i in whole.program.used else None for i, x in enumerate(_given)]

    def backward(*gys: Tensor | None) -> tuple[Tensor | None, ...]:
        formula, places = _formula.derivative(
            _needed, tuple([i for i, gy in enumerate(gys) if gy is not None]), summed
        )
        gradients = formula(_shape, [*kept, *(gy for gy in gys if gy is not None)]) if formula else []
        found = dict(zip(places, gradients, strict=True))
        return None, None, None, *map(found.get, range(len(kept)))

    return results, backward
