"""What the built-in layers share."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar

from tapegraph.backend.dtypes import DTypeLike
from tapegraph.engine.state import local, whole_of
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.nn import init
from tapegraph.nn.module import Module, Parameter
from tapegraph.ops.arrays import aliases, creation
from tapegraph.utils.errors import BAD_INPUT, name_error

_NOT_IN_PLACE = (
    "a layer with inplace=True, which here makes a new tensor. Use the layer's result to get what PyTorch "
    "would, or else leave inplace out"
)


class Layer(Module):
    """A built-in layer. Its `repr` shows its arguments, and its constructor's errors name it.

    Layers that differ only in an op or in a number of spatial axes give those as class keywords.
    """

    _op: ClassVar[Any]
    _ndim: ClassVar[int]

    def __init_subclass__(cls, op: Callable[..., Any] | None = None, ndim: int | None = None) -> None:
        if op is not None:
            cls._op = staticmethod(op)
        if ndim is not None:
            cls._ndim = ndim
        if "__init__" in vars(cls) and cls.__module__.startswith("tapegraph."):
            cls.__init__ = _naming_errors(cls.__init__)  # type: ignore[method-assign]

    def extra_repr(self) -> str:
        settings = []
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("tapegraph."))
        for name, parameter in inspect.signature(ours).parameters.items():
            value = vars(self).get(name, parameter.default)
            value = value not in (None, False) if name == "bias" and not isinstance(value, Tensor) else value
            is_plain = value is not parameter.empty and not isinstance(value, Tensor | Module)
            if is_plain and repr(value) != repr(parameter.default):
                settings.append(f"{name}={value!r}")
        return ", ".join(settings)


class WithInplace(Layer):
    """A layer that takes PyTorch's `inplace`. It never writes, so a later use of its input warns."""

    inplace: bool

    def _replacing(self, x: Operand, y: Tensor) -> Tensor:
        if self.inplace and isinstance(x, Tensor) and not local.state.in_backward:
            aliases.note_left_behind(whole_of(x), whole_of(y), _NOT_IN_PLACE)
        return y


class Weighted(Layer):
    """A weight and perhaps a bias."""

    def _create(
        self, shape: tuple[int, ...], outputs: int | None, device: str | None, dtype: DTypeLike
    ) -> None:
        self.weight = blank(shape, device, dtype)
        self.bias = None if outputs is None else blank((outputs,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias again, uniformly within 1 / sqrt(fan in) of 0."""
        fan_in = math.prod(self.weight.shape[1:])
        bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
        for x in self.weight, self.bias:
            if x is not None:
                init.uniform_(x, -bound, bound)


def blank(shape: tuple[int, ...], device: str | None, dtype: DTypeLike) -> Parameter:
    """A parameter that is still to be filled."""
    if not all(hasattr(n, "__index__") and n >= 0 for n in shape):
        raise ValueError(f"expected whole sizes of at least 0, got a weight {shape}")
    return Parameter(creation.empty(shape, dtype, device))


def _naming_errors(constructor: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(constructor)
    def construct(self: Layer, *args: Any, **kwargs: Any) -> None:
        try:
            constructor(self, *args, **kwargs)
        except BAD_INPUT as error:
            name_error(error, type(self).__name__, replace=True)
            raise

    return construct
