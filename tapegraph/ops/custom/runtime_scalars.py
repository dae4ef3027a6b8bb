"""What a fused function sees for a number among its arguments.

Arithmetic between numbers stays Python's: it is noted, done again on the host at each call, and its result
goes to the kernel by value. So `2**-n` and `1 - beta` are exactly what they are without `fuse`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tapegraph.backend import dtypes
from tapegraph.backend.dtypes import DType
from tapegraph.compiler.symbols import Symbol
from tapegraph.engine.tensor import Tensor

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"


class RuntimeScalar(Tensor):
    """A number in a trace. `compute` gives its value from a call's arguments, and `made` lists it."""

    __slots__ = ("arguments", "compute", "made")

    def __init__(
        self, compute: Callable[[Sequence[Any]], Any], arguments: Sequence[Any], made: list[Any]
    ) -> None:
        super().__init__(Symbol("input", (), dtype_of(compute(arguments)), ()))
        self._array.is_weak = True
        self.compute, self.arguments, self.made = compute, arguments, made
        made.append(self)


def dtype_of(value: Any) -> DType:
    if isinstance(value, complex):
        raise TypeError(f"expected real numbers, got {value}")
    is_whole = isinstance(value, int) and abs(value) < 2**63
    return dtypes.bool_ if isinstance(value, bool) else dtypes.int64 if is_whole else dtypes.float64


def _method(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: RuntimeScalar, *others: Any) -> Any:
        if not all(isinstance(each, RuntimeScalar | int | float) for each in others):
            return getattr(Tensor, name)(self, *others)
        parts = [x.compute if isinstance(x, RuntimeScalar) else lambda _, x=x: x for x in (self, *others)]
        return RuntimeScalar(
            lambda given: function(*[part(given) for part in parts]), self.arguments, self.made
        )

    return method


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: function(b, a)


for _name in *_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs":
    setattr(RuntimeScalar, f"__{_name}__", _method(f"__{_name}__", getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(RuntimeScalar, f"__r{_name}__", _method(f"__r{_name}__", _reflected(getattr(operator, _name))))
    setattr(RuntimeScalar, f"__i{_name}__", getattr(RuntimeScalar, f"__{_name}__"))
