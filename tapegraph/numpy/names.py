"""What each name of `tapegraph.numpy` is.

Most are NumPy's own function, which comes back to our ops by its protocols. Around that call, lists that hold
tensors are stacked, operands get NumPy's promotion, and new arrays become tensors.
"""

import functools
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy import constructors, matrices, promotion, table, tracked_only
from tapegraph.numpy.namespace import (
    Function,
    adopted,
    answering,
    as_array,
    device_for,
    is_scalar,
    tensors_in,
    the_rest_of,
)
from tapegraph.utils.trees import leaves_of, map_leaves

_LISTS = {list, tuple}
_WRITING_TEXT = "array2string", "array_repr", "array_str", "savetxt"  # for which the values suffice
_METHODS = "accumulate", "at", "outer", "reduce", "reduceat"


def stacked(value: Any) -> Any:
    """Return a list that holds float tensors as one tensor. Any other, such as a shape, stays as it is."""
    if type(value) in _LISTS and any(
        isinstance(x, Tensor) and x.dtype in dtypes.INEXACT for x in leaves_of(value)
    ):
        return as_array(value, device_for(value))
    return value


def dispatching(real: Any, name: str) -> Any:
    """Return our function for one of NumPy's."""
    if isinstance(real, np.ufunc):
        return Ufunc(real)
    promoted = promotion.for_function(real)

    def call(*args: Any, **kwargs: Any) -> Any:
        if real in table.JOINING and args and type(args[0]) in _LISTS:
            args = ([stacked(each) for each in args[0]], *args[1:])
        elif real not in table.NESTED and not _LISTS.isdisjoint(map(type, args)):
            args = tuple(map(stacked, args))
        if (device := kwargs.pop("device", None)) is not None:  # NumPy itself takes only "cpu"
            return as_array(call(*args, **kwargs), devices.resolve(device))
        result = promoted(*args, **kwargs)
        return result if type(result) is Tensor else adopted(result, (args, kwargs))

    return functools.update_wrapper(call, real, updated=())


class Ufunc:
    """One of NumPy's ufuncs, with its methods and attributes."""

    def __init__(self, real: np.ufunc) -> None:
        self._real, self.__doc__ = real, real.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _LISTS.isdisjoint(map(type, args)):
            args = tuple(map(stacked, args))
        if not matrices.KINDS.isdisjoint(map(type, args)) and tensors_in(args):
            return matrices.as_for_matrices(self._real, *args, **kwargs)
        result = self._real(*promotion.for_ufunc(self._real, args), **kwargs)
        return result if type(result) is Tensor else adopted(result, (args, kwargs))

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_real"), name)
        return dispatching(found, name) if name in _METHODS else found

    def __repr__(self) -> str:
        return repr(self._real)


class _ArrayType(type):
    def __instancecheck__(cls, x: object) -> bool:
        return not is_scalar(x) if isinstance(x, Tensor) else isinstance(x, np.ndarray)


class ndarray(metaclass=_ArrayType):
    """The type of NumPy's arrays, and of the tensors that stand for them."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return adopted(np.ndarray(*args, **kwargs), (args, kwargs))

    def __class_getitem__(cls, parameters: Any) -> Any:
        return cls


class _NamespaceInfo:
    """The array API's inspection object. Its dtypes are NumPy's."""

    def __getattr__(self, name: str) -> Any:
        return lambda device=None, **options: getattr(np.__array_namespace_info__(), name)(**options)

    def default_device(self) -> str:
        return device_for()

    def devices(self) -> list[str]:
        return [devices.CPU, *devices.gpu_names[: devices.gpu_count()]]


def _isscalar(element: Any) -> bool:
    return is_scalar(element) if isinstance(element, Tensor) else np.isscalar(element)


def _on_detached(real: Function, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_leaves(lambda x: x.numpy() if isinstance(x, Tensor) else x, (args, kwargs))
    return real(*args, **kwargs)


def _piecewise(x: Any, *args: Any, **kwargs: Any) -> Tensor:
    return tracked_only.piecewise(as_array(x, device_for((x, args))), *args, **kwargs)


OWN: dict[str, Function] = {
    "__array_namespace_info__": _NamespaceInfo,
    "asmatrix": matrices.Constructor(np.asmatrix),
    "matrix": matrices.Constructor(np.matrix),
    **{name: functools.partial(_on_detached, getattr(np, name)) for name in _WRITING_TEXT},
    "isscalar": _isscalar,
    "ndarray": ndarray,
    "piecewise": answering(np.piecewise, "np.piecewise", _piecewise, always=True),
    **constructors.BY_NAME,
}
_the_rest = the_rest_of("numpy", dispatching)


def find(name: str) -> Any:
    return OWN[name] if name in OWN else _the_rest(name)
