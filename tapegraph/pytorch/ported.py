"""Attributes that do more in ported code, which `forms.py` defines.

`x.size` must stay an int, `x.device` a string and `x.data` an array. A subclass of each can have
PyTorch's attributes too. But not every library takes a subclass, so only ported code gets one.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.regions import Footprint
from tapegraph.engine.node import SNAPSHOT
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Tensor
from tapegraph.ops import checks
from tapegraph.pytorch import casts
from tapegraph.pytorch.creation import of_legacy_arguments
from tapegraph.pytorch.forms import is_ported, warn_if_ambiguous
from tapegraph.utils import source


class Size(int):
    """The number of a tensor's elements. A call gives its shape, or one length, as PyTorch's `size` does."""

    _shape: Shape

    @overload
    def __call__(self, dim: None = None) -> Shape: ...
    @overload
    def __call__(self, dim: int) -> int: ...
    def __call__(self, dim: int | None = None) -> Any:
        if dim is None:
            return self._shape
        try:
            return self._shape[dim]
        except IndexError:
            raise checks.RangeError(f"size: axis {dim} is out of range for the shape {self._shape}") from None

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*[int(x) if type(x) is Size else x for x in args], **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


@functools.lru_cache(maxsize=1024)
def _size_of(shape: Shape) -> Size:
    size = Size(math.prod(shape))
    size._shape = shape
    return size


def size(x: Tensor) -> Size:
    """The number of elements."""
    return _size_of(x._array.shape) if is_ported(sys._getframe(1)) else int(x._array.size)  # type: ignore[return-value]


_device_of = functools.cache(casts.device)


def device(x: Tensor) -> casts.device:
    """`"cpu"` or `"cuda:N"`."""
    is_real = is_ported(sys._getframe(1)) and x._device not in devices.virtual_devices
    return _device_of(x._device) if is_real else x._device  # type: ignore[return-value]


_get_raw, _set_raw = vars(Tensor)["data"].fget, vars(Tensor)["data"].fset

_PYTORCHS_KEYWORDS = frozenset(("dim", "keepdim", "unbiased", "correction", "as_tuple", "descending"))


def _shared_method(name: str) -> Callable[..., Any]:
    """Return an array's method, which is a tensor's with PyTorch's keywords, and warns where that would."""

    def call(self: "_Data", *args: Any, **kwargs: Any) -> Any:
        if not _PYTORCHS_KEYWORDS.isdisjoint(kwargs):
            return getattr(Tensor(self), name)(*args, **kwargs)
        if not kwargs and is_ported(sys._getframe(1)):
            warn_if_ambiguous(getattr(Tensor, name), self, *args)
        return getattr(super(_Data, self), name)(*args, **kwargs)

    return call


class _Data:
    """An array that also has those methods of a tensor in its memory which it lacks, such as `normal_`."""

    max, min, var, std, sum, mean = map(_shared_method, ("max", "min", "var", "std", "sum", "mean"))
    argmax, argmin, squeeze = map(_shared_method, ("argmax", "argmin", "squeeze"))
    repeat, sort, nonzero = map(_shared_method, ("repeat", "sort", "nonzero"))

    def transpose(self: Any, *axes: Any) -> Any:
        if len(axes) == 2 and self.ndim > 2:
            return self.swapaxes(*axes)
        if len(axes) == 2 and axes == (0, 1) and is_ported(sys._getframe(1)):
            source.warn("transpose: x.data is an array, for which (0, 1) changes nothing. Write x.data.t()")
        return super().transpose(*axes)  # type: ignore[misc]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"x.data is an array, and has no {name}")
        return getattr(Tensor(self), name)

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array  # NumPy's results are plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return devices.without_subclass(self).__reduce_ex__(protocol)


@functools.cache
def _data_class(plain: type) -> type:
    return type("ndarray", (_Data, plain), {})


def data(x: Tensor) -> Array:
    """The raw array."""
    array, caller = _get_raw(x) if local.state.listeners else x._array, sys._getframe(1)
    # An op is array code, whether it is ours or a user's. The test for ours is first, for speed.
    is_in_an_op = caller.f_globals.get("__name__", "").startswith("tapegraph.") or x._synced == SNAPSHOT
    if is_in_an_op or not is_ported(caller):
        return array
    kind: type = type(array)
    return array.view(type=_data_class(kind)) if kind in (np.ndarray, devices.gpu_array) else array


def set_data(x: Tensor, values: Array) -> None:
    if isinstance(values, _Data):
        values, own = devices.without_subclass(values), _get_raw(x)
        if (
            type(values) is type(own)
            and values.dtype == own.dtype
            and Footprint.of(values) == Footprint.of(own)
        ):
            return  # `x.data -= step` has already written
    _set_raw(x, values)


def array_for(_: Tensor, *args: Any) -> Array:
    """Return the array of a `Tensor` that is given lengths or a list, as PyTorch's may be."""
    if not is_ported(sys._getframe(2)):
        given = ", ".join(type(each).__name__ for each in args)
        raise TypeError(f"Tensor: expected an array, got {given}; use tg.tensor(data)")
    return of_legacy_arguments(dtypes.float32, None, args)._untracked("Tensor()", "Use the tensor itself")
