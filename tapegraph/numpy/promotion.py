"""NumPy's promotion, for `tapegraph.numpy`.

Our ops keep single precision beside an integer array, a NumPy scalar or a list, where NumPy gives double. So
the operands are converted before an op sees them.
"""

from typing import Any

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.dtypes import DType
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import Function
from tapegraph.utils.trees import leaves_of, map_leaves

_NUMBERS = {int, float, complex}
_SETTLED = {dtypes.float64, dtypes.complex128, dtypes.bfloat16}  # NumPy has no promotion for the last

# The functions that promote their operands together, and which of the arguments those are.
_TOGETHER = {
    **dict.fromkeys(["column_stack", "concatenate", "dstack", "hstack", "stack", "vstack"], slice(1)),
    **dict.fromkeys(["block", "multi_dot"], slice(1)),
    **dict.fromkeys(["append", "convolve", "correlate", "cross", "dot", "inner", "kron", "outer"], slice(2)),
    **dict.fromkeys(["matmul", "polyval", "solve", "tensordot", "trapezoid", "vdot", "vecdot"], slice(2)),
    **dict.fromkeys(["linspace"], slice(2)),
    "clip": slice(3),
    "einsum": slice(1, None),
    "where": slice(1, 3),
}
# Those that work in double precision for integers, and those that always do.
_INTEGERS_AS_DOUBLE = {"average", "mean", "median", "nanmean", "nanstd", "nanvar", "std", "trapezoid", "var"}
_INTEGERS_AS_DOUBLE |= {"gradient", "linspace", "percentile", "quantile", "sinc"}
_ALWAYS_DOUBLE = {"corrcoef": slice(2), "cov": slice(2), "interp": slice(3)}


def _is_settled(args: Any) -> bool:
    """Return whether our promotion is NumPy's for these: no tensor, or none that could be widened."""
    return all(x._array.dtype in _SETTLED for x in args if isinstance(x, Tensor))


def _kind_of(x: Any) -> Any:
    return type(x) if type(x) in _NUMBERS else x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype


def _converted(x: Any, dtype: DType) -> Any:
    if not isinstance(x, Tensor) or x.dtype == dtype or dtype not in dtypes.INEXACT:
        return x
    return x.astype(dtype if x.dtype.kind == "c" else dtypes.real_of(dtype))


def for_ufunc(ufunc: np.ufunc, args: tuple[Any, ...]) -> Any:
    """Return the arguments, with each tensor in the precision in which NumPy would compute."""
    if _is_settled(operands := args[: ufunc.nin]):
        return args
    try:
        loop = ufunc.resolve_dtypes((*map(_kind_of, operands), *[None] * ufunc.nout))
    except TypeError:  # the call itself will say what is wrong
        return args
    return [*map(_converted, operands, loop), *args[ufunc.nin :]]


def for_function(function: Function) -> Function:
    """Return `function`, with its operands converted first."""
    name = function.__name__
    if name not in {*_TOGETHER, *_INTEGERS_AS_DOUBLE, *_ALWAYS_DOUBLE}:
        return function
    places = _ALWAYS_DOUBLE.get(name) or _TOGETHER.get(name, slice(1))
    is_nested = places == slice(1) and name in _TOGETHER

    def call(*args: Any, **kwargs: Any) -> Any:
        operands = [x for x in args[places] if x is not None]
        if is_nested and operands and type(operands[0]) in (list, tuple):
            operands = leaves_of(operands) if name == "block" else operands[0]
        if _is_settled(operands) or "dtype" in kwargs:
            return function(*args, **kwargs)
        dtype = np.result_type(*[x if type(x) in _NUMBERS else _kind_of(x) for x in operands])
        if name in _ALWAYS_DOUBLE or (name in _INTEGERS_AS_DOUBLE and dtype not in dtypes.INEXACT):
            dtype = np.promote_types(dtype, dtypes.float64)
        given = list(args)
        given[places] = map_leaves(lambda x: _converted(x, dtype), given[places])
        return function(*given, **kwargs)

    return call
