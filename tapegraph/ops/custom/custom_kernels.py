"""Your own CUDA kernels, with tensors, gradients, and errors at your own lines."""

import functools
import linecache
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tapegraph.backend import devices, element_functions, launcher, signature
from tapegraph.backend.devices import Shape
from tapegraph.backend.element_functions import ElementFunction
from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import declares
from tapegraph.engine.record import Backward, Closure
from tapegraph.engine.state import is_tracked, local, setting
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.arrays.creation import zeros
from tapegraph.ops.arrays.layout import broadcast_to
from tapegraph.ops.naming import recorded_as
from tapegraph.ops.operands import narrow
from tapegraph.transforms.derivatives import vjp
from tapegraph.utils import source as users_code

_Launcher = launcher.Kernel | ElementFunction
_Twin = Callable[..., Any]

_GRADIENT = "_grad_"
_LINE = re.compile(r'"?kernel\.cu"?(?:\((\d+)\)|, line (\d+))|line (\d+) of kernel\.cu')


class Kernel:
    """Your own CUDA, called on arrays or tensors, with an optional NumPy twin that stands in on the CPU.

    `source` is text or a `Path`. It holds a plain function that gives one element of the result, or a
    `__global__` function; `name` picks one of several. If it also holds `NAME_grad_x`, that gives the
    gradient for the parameter `x`. On the CPU the twin is differentiated instead, unless `twin` is a dict
    that has one for that function too. The manual's "Your own ops and kernels" has the rules.

    >>> import numpy as np, tapegraph as tg
    >>> cube = tg.Kernel('''
    ...     T cube(T x) { return x * x * x; }
    ...     T cube_grad_x(T g, T x) { return g * 3 * x * x; }''', twin=lambda x: x**3)
    >>> tg.grad(lambda x: cube(x).sum())(np.arange(3.0)).tolist()
    [0.0, 3.0, 12.0]
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        name: str | None = None,
        *,
        twin: _Twin | Mapping[str, _Twin] | None = None,
    ) -> None:
        text = launcher.text_of(source)
        is_global = bool(names := signature.names(text))
        names = names or [head["name"] for head in element_functions.heads(text)]
        self.name = self.__name__ = _chosen(name, [each for each in names if _GRADIENT not in each], text)
        self._origin = _find(source) if isinstance(source, str) else None
        self._twins = dict(twin) if isinstance(twin, Mapping) else {} if twin is None else {self.name: twin}
        if strays := [key for key, each in self._twins.items() if key not in names or not callable(each)]:
            raise ValueError(f"Kernel: expected twins to be functions for {names}, got one for {strays[0]!r}")

        def make(name: str) -> _Launcher:
            twin = self._twins.get(name)
            return launcher.Kernel(text, name, twin=twin) if is_global else ElementFunction(text, name, twin)

        self._forward, prefix = make(self.name), self.name + _GRADIENT
        self._inputs = [p.name for p in self._forward.inputs]
        self._results = (
            [p.name for p in signature.parse(text, self.name).outputs] if is_global else ["result"]
        )
        self._gradients = {each.removeprefix(prefix): make(each) for each in names if each.startswith(prefix)}
        for parameter, gradient in self._gradients.items():
            known = self._inputs + self._results
            unknown = [each for each in (parameter, *self._used_by(gradient)) if each not in known]
            if unknown := unknown + [
                p.name for p in gradient.inputs[: len(self._results)] if p.name in known
            ]:
                raise ValueError(
                    f"Kernel: expected {gradient.name} to take the incoming gradient first, under a new "
                    f"name, and then only {', '.join(known)}; got `{unknown[0]}`"
                )

    def __call__(self, *args: Any, **options: Any) -> Any:
        """The result, or a tuple of several. If an argument is a tensor, so are they, and it is recorded.

        `shape=` is the result's. A `__global__` function also takes `out=`, `size=`, `block=` and templates.
        """
        if not any(isinstance(x, Tensor) for x in args):
            return self._launch(self._forward, args, options)
        if "out" in options:
            raise TypeError(f"kernel {self.name}: `out` is for raw arrays; the tape cannot record a write")
        needed = [i for i, x in enumerate(args) if isinstance(x, Tensor) and is_tracked(x)]
        results = recorded_as(self.name, _record, higher_order=False)(_Call(self, options, needed), *args)
        return results[0] if len(results) == 1 else tuple(results)

    def _used_by(self, gradient: _Launcher) -> list[str]:
        return [p.name for p in gradient.inputs[len(self._results) :]]

    def _shape_of_gradient(self, name: str, values: dict[str, Any], result: Tensor) -> Shape:
        """Return the shape that an input's gradient function gives.

        For an input that is read an element at a time, that is the result's; the engine sums it afterwards.
        """
        declared = self._forward.inputs[self._inputs.index(name)]
        is_element = isinstance(declared, element_functions.Input) and not declared.axes
        return result.shape if is_element else values[name].shape

    def _launch(self, function: _Launcher, args: Sequence[Any], options: dict[str, Any]) -> Any:
        if isinstance(function, ElementFunction) and (unknown := options.keys() - {"shape"}):
            raise TypeError(f"kernel {self.name}: expected no keyword but `shape`, got `{unknown.pop()}`")
        try:
            if local.state.rebinding is None:
                return function(*args, **options)
            with setting("rebinding", None):  # a twin works on raw arrays
                return function(*args, **options)
        except launcher.CompileError as error:
            log = _LINE.sub(self._in_users_file, error.log) if self._origin else error.log
            raise launcher.CompileError(self.name, log) from None

    def _in_users_file(self, match: re.Match[str]) -> str:
        assert self._origin is not None
        filename, first = self._origin
        return users_code.place(filename, first + int(next(filter(None, match.groups()))) - 1)

    def _run_twin(
        self, function: _Launcher, args: Sequence[Any], options: dict[str, Any], shape: Shape
    ) -> list[Any]:
        """Call a twin on arrays or tensors, without the launcher's checks."""
        constants = {k: v for k, v in options.items() if k in function.template and isinstance(v, int)}
        twin = self._twins[function.name]
        results = twin(*args, **constants, **launcher.shape_for(twin, args, shape))
        return list(results) if isinstance(results, tuple) else [results]

    def _twins_gradient(
        self, name: str, values: dict[str, Any], options: dict[str, Any], incoming: list[Tensor]
    ) -> Tensor:
        """Return the gradient for the input `name` on the CPU, by its own twin or by the forward's."""
        if (gradient := self._gradients[name]).name in self._twins:
            given = raw([*incoming, *map(values.__getitem__, self._used_by(gradient))])
            shape = self._shape_of_gradient(name, values, incoming[0])
            return as_tensor(self._run_twin(gradient, given, options, shape)[0], devices.CPU)

        def twin(x: Tensor) -> list[Tensor]:
            given = [x if each == name else values[each] for each in self._inputs]
            return [
                narrow(broadcast_to(as_tensor(y, x.device), gy.shape), gy.dtype)
                for y, gy in zip(
                    self._run_twin(self._forward, given, options, incoming[0].shape), incoming, strict=True
                )
            ]

        try:
            return vjp(twin, values[name])[1](incoming)[0]  # type: ignore[no-any-return]
        except Exception as error:
            error.add_note(
                f"On a CPU, the twin of {self.name} is differentiated. If it cannot be, give a second one: "
                f"twin={{{self.name!r}: ..., {gradient.name!r}: ...}}"
            )
            raise

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(self._inputs)})>"


def _chosen(name: Any, names: list[str], source: str) -> str:
    if not names:
        raise ValueError(
            "Kernel: expected a function such as `T f(T x) { ... }`, or a `__global__ void` one, found none. "
            "A string is taken as source; give a file as a pathlib.Path"
        )
    *helpers, last = names  # C++ has them in this order
    words = re.findall(r"\w+", signature.without_comments(source))
    if name is None and all(words.count(each) > 1 and f"_{each}_" not in f"_{last}_" for each in helpers):
        return last
    if name not in names:
        cure = (
            "; give a function as twin="
            if callable(name)
            else f". A gradient is called {names[0]}{_GRADIENT}x"
        )
        raise ValueError(f"Kernel: expected `name` to be one of {names}, got {name!r}" + cure)
    return str(name)


def _find(source: str) -> tuple[str, int] | None:
    """The caller's file, and the line on which `source` starts there, if it is written out there."""
    frame = users_code.users_frame(sys._getframe())
    filename, wanted = frame.f_code.co_filename, [line.strip() for line in source.splitlines()]
    lines = linecache.getlines(filename, frame.f_globals)
    starts = [
        start
        for start in range(len(lines) - len(wanted) + 1)
        if all(text in lines[start + i] for i, text in enumerate(wanted))
    ]
    return (filename, 1 + min(starts, key=lambda start: abs(start + 1 - frame.f_lineno))) if starts else None


class _Call:
    """One call of a kernel, as an argument of its op. It is no tuple, since `op` would search that."""

    def __init__(self, kernel: Kernel, options: dict[str, Any], needed: list[int]) -> None:
        self.kernel, self.options, self.needed = kernel, options, needed

    def _held(self) -> list[Any]:
        return []


def raw(values: Sequence[Any]) -> list[Any]:
    return [x.data if isinstance(x, Tensor) else x for x in values]


@declares(calls_user_code=True)
def _record(_call: _Call, *_given: Any) -> tuple[list[Tensor], Backward]:
    kernel = _call.kernel
    made = kernel._launch(kernel._forward, raw(_given), _call.options)
    results = list(map(Tensor, made if isinstance(made, tuple) else [made]))
    values = dict(zip(kernel._results + kernel._inputs, [*results, *_given], strict=True))
    closures = {place: _backward(_call, place, values, results) for place in _call.needed}
    return results, (None, *map(closures.get, range(len(_given))))


def _backward(call: _Call, place: int, values: dict[str, Any], results: list[Tensor]) -> Closure:
    """Return the closure for the input at `place`. It keeps only the values that it needs."""
    kernel, name = call.kernel, call.kernel._inputs[place]
    if (function := kernel._gradients.get(name)) is None:
        return functools.partial(_refuse, kernel.name, name)
    shape, like = (
        kernel._shape_of_gradient(name, values, results[0]),
        [(y.shape, y.dtype, y.device) for y in results],
    )
    is_direct = launcher.launches(results[0].data) or function.name in kernel._twins
    kept = {each: values[each] for each in (kernel._used_by(function) if is_direct else kernel._inputs)}
    options = {k: v for k, v in call.options.items() if k in function.template or k == "block"}

    def backward(*gys: Tensor | None) -> Tensor:
        incoming = [zeros(*each) if gy is None else gy for gy, each in zip(gys, like, strict=True)]
        if not is_direct:
            return kernel._twins_gradient(name, kept, call.options, incoming)
        return Tensor(kernel._launch(function, raw([*incoming, *kept.values()]), options | {"shape": shape}))

    return backward


def _refuse(kernel: str, name: str, *_: Tensor | None) -> None:
    raise RuntimeError(
        f"kernel {kernel} has no gradient for `{name}`. Add {kernel}{_GRADIENT}{name} to its source, "
        "wrap it in tg.linear_op, or pass that argument's detach()"
    )
