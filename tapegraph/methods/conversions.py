"""The methods that take a tensor's values out: to the host, to Python and to other libraries."""

# Only `Tensor` inherits these methods, so they may take `self` to be one.
# mypy: disable-error-code="misc"

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import tapegraph as tg
from tapegraph.backend import devices, dlpack, dtypes
from tapegraph.backend.devices import CPU, Array
from tapegraph.backend.elementwise import cast
from tapegraph.engine.state import is_tracked, known_values, local, noted_refusal

if TYPE_CHECKING:
    from tapegraph.engine.tensor import Operand, Tensor

_FOR_A_NUMBER = (
    "Under tg.differentiable(f), math. takes tensors, and so does an array from np.zeros. Or use np. for "
    "math., and np.zeros_like(x) for an array to fill. x.item() gives the value alone"
)
_FOR_AN_ARRAY = (
    "Under tg.differentiable(f), np.array, np.asarray, CuPy and much of SciPy take tensors, and so does an "
    "array from np.zeros. Or leave out np.asarray, use np.stack for np.array of a list, and make an array "
    "with np.zeros_like(x) or like=x. x.numpy() gives the values alone"
)


class Conversions:
    __slots__ = ()

    def _set_class(self, kind: type) -> None:
        vars(object)["__class__"].__set__(self, kind)

    if not TYPE_CHECKING:
        __class__ = property(type, _set_class)

    @staticmethod
    def _claim_class(getter: Callable[[Any], type]) -> None:
        """Let a function give `__class__`. Setting the class's attribute instead would slow its lookups."""
        vars(Conversions)["__class__"].__init__(getter, Conversions._set_class)

    def numpy(self: Tensor) -> np.ndarray[Any, Any]:
        """A copy on the host."""
        host = self._on_host()
        return host.copy() if self._device == CPU else host

    def get(self: Tensor) -> Any:
        """CuPy's name for `numpy`. A tracked tensor gives a copy instead, where NumPy's names make arrays."""
        if is_tracked(self):
            return self.to(local.state.array_device or CPU).copy()
        return self.numpy()

    def item(self: Tensor) -> Any:
        """The only element, as a Python number. Under `differentiable`, a tracked one stays a tensor."""
        if self.size == 1 and (rebinding := local.state.rebinding) and rebinding.keeps_gradient(self):
            return self[(0,) * self.ndim]
        if self.size != 1:
            self._before_host_read()  # which may have a better reason to refuse
            raise ValueError(f"item: expected one element, got shape {self.shape}")
        return self._on_host().item()

    def tolist(self: Tensor) -> Any:
        """The values as nested lists of what `item` gives, or as one such number if it has no axes."""
        if (rebinding := local.state.rebinding) and rebinding.keeps_gradient(self):
            return _as_lists(self)
        return self.numpy().tolist()

    def __hash__(self: Tensor) -> int:
        """Hash by identity, or by value for a constant scalar in NumPy code, which may use it as a key."""
        rebinding = local.state.rebinding
        if (
            rebinding
            and not self.ndim
            and not is_tracked(self)
            and rebinding.is_called_by_user(sys._getframe(1))
        ):
            return hash(self.item())
        return object.__hash__(self)

    @property
    def __deepcopy__(self: Tensor) -> Any:
        """NumPy code gets a copy that keeps the gradient. For any other, `__reduce__` decides."""
        if local.state.rebinding is None or self._is_parameter or not is_tracked(self):
            raise AttributeError("__deepcopy__")
        return lambda memo: self.copy("K")

    def __copy__(self: Tensor) -> Any:
        if hasattr(self, "__deepcopy__"):
            return self.copy("K")
        make, arguments = self.__reduce__()[:2]
        return make(*arguments)

    def __bool__(self: Tensor) -> bool:
        if self.size != 1:
            self._before_host_read()
            raise ValueError(f"a tensor of shape {self.shape} is neither true nor false; use any or all")
        return bool(self.item())

    def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        self._require_untracked("converting to an array", _FOR_AN_ARRAY)
        if copy is False and self._device != CPU:
            raise ValueError(f"a tensor on {self._device} cannot become a NumPy array without a copy")
        host, state = self._on_host(), local.state
        if state.tracer is not None and self._device == CPU:  # it may be a copy, and a write would be lost
            host = host.view()
            host.flags.writeable = False
        if state.rebinding is not None and self.dtype in (dtypes.INEXACT - {dtypes.bfloat16}):
            host = state.rebinding.lend(self, host)
        return np.array(host, dtype=dtype, copy=copy)

    def __float__(self: Tensor) -> float:
        if not ((rebinding := local.state.rebinding) and rebinding.is_formatting(sys._getframe(1))):
            self._require_untracked("float()", _FOR_A_NUMBER)
        return float(self.item())

    def __complex__(self: Tensor) -> complex:
        self._require_untracked("complex()", _FOR_A_NUMBER)
        return complex(self.item())

    def __dlpack__(self: Tensor, **options: Any) -> Any:
        array = self._untracked("exporting by DLPack", "Export x.detach() for the values alone")
        return dlpack.export(array, options)

    def __dlpack_device__(self: Tensor) -> tuple[int, int]:
        return self._array.__dlpack_device__()  # type: ignore[no-any-return]

    def __repr__(self: Tensor) -> str:
        prefix, host = f"{type(self).__name__}(", self._on_host()
        parts = [np.array2string(cast(host, dtypes.accumulator(host.dtype)), separator=", ", prefix=prefix)]
        if not 0 < self.size <= np.get_printoptions()["threshold"]:
            parts.append(f"shape={self.shape}")
        parts.append(f"dtype={self.dtype}")
        if self._device != CPU:
            parts.append(f"device={self._device!r}")
        if self.requires_grad:
            parts.append("requires_grad=True")
        if self.name:
            parts.append(f"name={self.name!r}")
        return f"{prefix}{', '.join(parts)})"

    def _before_host_read(self: Tensor) -> None:
        for listener in local.state.listeners:
            listener.on_host_read(self)
        tg.ops.arrays.aliases.warn_if_left_behind(self)

    def _on_host(self: Tensor) -> np.ndarray[Any, Any]:
        if (known := known_values(self)) is not None:
            return known  # type: ignore[no-any-return]
        self._before_host_read()
        return devices.to_host(self.data)

    def _untracked(self: Tensor, conversion: str, remedy: str) -> Array:
        """Return the raw array, for a conversion that no gradient can follow."""
        self._require_untracked(conversion, remedy)
        return self.data

    def _require_untracked(self: Tensor, conversion: str, remedy: str) -> None:
        if is_tracked(self):
            if (rebinding := local.state.rebinding) is not None:
                remedy = rebinding.advice(None if "tg.differentiable" in remedy else remedy)
            raise noted_refusal(
                RuntimeError(f"{conversion} would drop the gradient of a tracked tensor. {remedy}")
            )
        tg.engine.guards.warn_if_tracked_elsewhere(self, local.state)

    def _conform(self: Tensor, values: Operand, converts: bool = True) -> Array:
        """Return `values` as an array on this tensor's device and, if it `converts`, in its dtype."""
        if converts and not isinstance(values, Conversions) and not devices.is_array(values):
            return tg.tensor(values, self.dtype, self._device)._array
        x = tg.engine.create.as_tensor(values, self._device)
        for listener in local.state.listeners:
            listener.on_use(x)
        array = x._array
        if not converts:
            return array
        dtypes.require_same_field(array.dtype, self.dtype)
        return cast(array, self.dtype)


def _as_lists(x: Tensor) -> Any:
    return [_as_lists(each) for each in x] if x.ndim else x[()]
