"""`Symbol`: an array that only remembers how it was computed. This module has its array functions."""

import functools
import itertools
import sys
import types
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.backend.dtypes import DType

DEVICE = "fused"
NOT_ELEMENTWISE = "expected only elementwise ops in a fused function"
BRANCHES = (
    "a fused function cannot read, check or branch on a value, nor on a number among its arguments. "
    "Use tg.where, tg.sqrt and the like, or close over a number that is fixed"
)
MIXING_ERROR = "a fused function cannot use a tensor or array that it makes or closes over; pass it in"

_COMPARISONS = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"
_OF_NUMBERS = dtypes.int64, dtypes.float64, dtypes.complex128  # those of Python's
_next_serial = itertools.count().__next__

devices.virtual_devices[DEVICE] = sys.modules[__name__]


class Symbol(devices.VirtualArray):
    """An array without values: `function` of `operands`, an "input", or a "constant" with a `value`.

    A weak one stands for a Python number, and so gives way in promotion.
    """

    __slots__ = ("dtype", "function", "is_weak", "operands", "serial", "shape", "value")
    __array_ufunc__ = base = None
    device_name, namespace = DEVICE, sys.modules[__name__]
    flags = types.SimpleNamespace(c_contiguous=True, writeable=False)

    def __init__(
        self,
        function: str,
        operands: tuple["Symbol", ...],
        dtype: DType,
        shape: tuple[int, ...],
        value: Any = None,
    ) -> None:
        self.function, self.operands, self.dtype, self.shape, self.value = (
            function,
            operands,
            dtype,
            shape,
            value,
        )
        variables = [each for each in operands if each.function != "constant" or each.shape]
        self.is_weak: bool = (
            bool(variables) and all(each.is_weak for each in variables) and dtype in _OF_NUMBERS
        )
        self.serial = _next_serial()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape, dtype=int))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def real(self) -> "Symbol":
        return call("real", self)

    @property
    def imag(self) -> "Symbol":
        return call("imag", self)

    def astype(self, dtype: Any, **_: Any) -> "Symbol":
        return self if self.dtype == dtype else Symbol("cast", (self,), np.dtype(dtype), self.shape)

    def copy(self) -> "Symbol":
        return self

    def get(self) -> Any:
        """Refuse a copy to the host."""
        raise TypeError(BRANCHES)

    def round(self, decimals: int) -> "Symbol":
        if self.dtype not in dtypes.INEXACT and decimals >= 0:
            return self
        return call("true_divide", call("rint", self * 10.0**decimals), 10.0**decimals)

    def __add__(self, other: Any) -> "Symbol":
        return call("add", self, other)

    def __sub__(self, other: Any) -> "Symbol":
        return call("subtract", self, other)

    def __mul__(self, other: Any) -> "Symbol":
        return call("multiply", self, other)

    def __truediv__(self, other: Any) -> "Symbol":
        return call("true_divide", self, other)

    def __rsub__(self, other: Any) -> "Symbol":
        return call("subtract", other, self)

    def _refuse(self, *_: Any) -> Any:
        raise TypeError(NOT_ELEMENTWISE)

    __getattr__ = __getitem__ = __setitem__ = __matmul__ = __len__ = _refuse


def call(name: str, *operands: Any) -> Symbol:
    """Return the symbol for NumPy's elementwise function `name`, applied to symbols and numbers."""
    work = np.result_type(*(each.dtype if isinstance(each, Symbol) else each for each in operands))
    if name in _COMPARISONS and work.kind in "iu":  # NumPy compares with an integer that does not fit
        fits = all(np.iinfo(work).min <= n <= np.iinfo(work).max for n in operands if isinstance(n, int))
        work = work if fits else dtypes.float64
    given = tuple(
        each.astype(work) if isinstance(each, Symbol) else full((), each, work) for each in operands
    )
    with np.errstate(all="ignore"):
        dtype = getattr(np, name, np.positive)(*[np.ones(1, work)] * len(given)).dtype
    return Symbol(name, given, dtype, np.broadcast_shapes(*(each.shape for each in given)))


def function(name: str) -> Any:
    return functools.partial(call, name)


def where(mask: Symbol, a: Symbol, b: Any) -> Symbol:
    """Return the symbol for `np.where`. `b` is a symbol of the dtype of `a`, or zero."""
    given = (mask, a, b) if isinstance(b, Symbol) else (mask, a)
    shape = np.broadcast_shapes(*(each.shape for each in given))
    chosen = Symbol("where" if len(given) == 3 else "keep", given, a.dtype, shape)
    chosen.is_weak = (
        all(each.is_weak or each.function == "constant" for each in given[1:]) and a.dtype in _OF_NUMBERS
    )
    return chosen


def full(shape: Any, value: Any, dtype: Any = None) -> Symbol:
    number = np.asarray(value, dtype)
    return Symbol("constant", (), number.dtype, tuple(shape), number.item())


def zeros(shape: Any, dtype: Any) -> Symbol:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any) -> Symbol:
    return full(shape, 1, dtype)


def array(values: Any, **_: Any) -> Symbol:
    if values.ndim or not isinstance(values, np.ndarray):
        raise TypeError(MIXING_ERROR)
    return full((), values)


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(np, name):
        raise AttributeError(name)
    raise TypeError(NOT_ELEMENTWISE)
