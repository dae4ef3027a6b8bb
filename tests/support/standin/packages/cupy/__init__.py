"""A stand-in for CuPy. A function that is not defined here is NumPy's, run as one launch."""

import builtins
import functools
import types

import numpy as np

from cupy import card, cuda, fft, linalg
from cupy._array import compute, empty_like, from_dlpack, ndarray, require_no_capture, unwrap, upload
from cupy.cuda import RawModule

__all__ = ["RawModule", "cuda", "empty_like", "fft", "from_dlpack", "linalg", "ndarray"]
__version__ = "14.1.0"

_MAX_SEPARATE_COPIES = 8  # to join more arrays than this, CuPy uploads a table of their addresses
_SHAPED_BY_VALUES = {"argwhere", "bincount", "flatnonzero", "nonzero", "unique"}
_ONLY_ABOUT_TYPES = {"can_cast", "iscomplexobj", "isrealobj", "ndim", "result_type", "shape", "size"}


class ufunc:
    def __init__(self, function):
        self._function, self.__name__ = function, function.__name__

    def __call__(self, *args, out=None, **options):
        args, outputs = args[: self._function.nin], args[self._function.nin :]
        for each in args:
            if isinstance(each, list | tuple):
                raise TypeError(f"Unsupported type {type(each)}")
        if self._function is np.matmul and args[0].dtype.kind not in "biu":
            require_no_capture("calling cuBLAS through CuPy")
        return compute(self.__name__, self._function, *args, out=outputs or out, **options)

    def reduce(self, *args, **options):
        return compute(self.__name__, self._function.reduce, *args, **options)

    def accumulate(self, *args, **options):
        return compute(self.__name__, self._function.accumulate, *args, **options)

    def at(self, *args):
        card.submit("cupy", self.__name__, functools.partial(self._function.at, *unwrap(args)))


@functools.cache
def __getattr__(name):
    function = getattr(np, name, None)
    if function is None or name.startswith("_") or isinstance(function, type(np)):
        raise AttributeError(f"the stand-in for CuPy has no {name!r}")
    if isinstance(function, np.ufunc):
        return ufunc(function)
    if isinstance(function, type) or not callable(function):
        return function
    if name in _ONLY_ABOUT_TYPES:
        return lambda *args: function(*[x._view if isinstance(x, ndarray) else x for x in args])

    def call(*args, **options):
        if name in _SHAPED_BY_VALUES:
            card.wait(f"counting the results of {name}")
        if name in ("concatenate", "stack") and len(args[0]) > _MAX_SEPARATE_COPIES:
            require_no_capture("a copy from the host")
        return compute(name, function, *args, **options)

    return call


def get_default_memory_pool():
    return cuda.default_pool


def get_array_module(*args):
    return __import__("cupy") if builtins.any(isinstance(x, ndarray) for x in args) else np


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def full(shape, fill_value, dtype=None, order="C"):
    result = ndarray(shape, np.result_type(unwrap(fill_value)) if dtype is None else dtype, order=order)
    result.fill(fill_value)
    return result


def zeros(shape, dtype=float, order="C"):
    return full(shape, 0, float if dtype is None else dtype, order)


def ones(shape, dtype=float, order="C"):
    return full(shape, 1, float if dtype is None else dtype, order)


def array(values, dtype=None, copy=True, order="K"):
    if isinstance(values, ndarray):
        return values.astype(values.dtype if dtype is None else dtype, order, copy=copy)
    if isinstance(values, list | tuple) and values and builtins.all(isinstance(x, ndarray) for x in values):
        return compute("array", np.array, values, dtype)
    if described := getattr(values, "__cuda_array_interface__", None):
        view = np.asarray(types.SimpleNamespace(__array_interface__=described, base=values))
        memory = cuda.MemoryPointer(cuda.UnownedMemory(described["data"][0], view), 0)
        return array(ndarray(view.shape, view.dtype, memory, view.strides), dtype, copy, order)
    values = np.asarray(values, dtype)
    return upload(values, "F" if order == "F" or (order == "K" and np.isfortran(values)) else "C")


def asarray(values, dtype=None, order="K"):
    return array(values, dtype, False, order)


def ascontiguousarray(values, dtype=None):
    if not isinstance(values, ndarray):
        raise TypeError(f"Unsupported type {type(values)}")
    return asarray(values if values.ndim else values[None], dtype, "C")


def asnumpy(values):
    return values.get() if isinstance(values, ndarray) else np.asarray(values)


def copyto(target, values, casting="same_kind", where=True):
    work = functools.partial(np.copyto, *unwrap((target, values, casting)), where=unwrap(where))
    card.submit("cupy", "copyto", work)


def fill_diagonal(target, values, wrap=False):
    card.submit("cupy", "fill_diagonal", functools.partial(np.fill_diagonal, *unwrap((target, values, wrap))))


def take(values, indices, axis=None):
    return compute("take", np.take, values, indices, axis, mode="wrap")


def take_along_axis(values, indices, axis):
    def wrapping(values, indices):
        return np.take_along_axis(values, indices % builtins.max(values.shape[axis], 1), axis)

    return compute("take_along_axis", wrapping, values, indices)


def may_share_memory(a, b):
    return a.data.mem is b.data.mem and np.may_share_memory(a._view, b._view)


def shares_memory(a, b):
    return a.data.mem is b.data.mem and np.shares_memory(a._view, b._view)
