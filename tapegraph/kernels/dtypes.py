"""The element types a tensor can have, and the type that a mix of them gives."""

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = Any

bool_: DType = np.dtype(np.bool_)
int64: DType = np.dtype(np.int64)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype(np.float16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)

HALVES = frozenset({float16, bfloat16})
FLOATS = HALVES | {float32, float64}
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
SUPPORTED = FLOATS | INTEGERS | {bool_}


def resolve(dtype: DTypeLike) -> DType:
    """The supported dtype that `dtype` names, in native byte order."""
    try:
        found: DType = np.dtype(dtype).newbyteorder("=")
    except TypeError:
        raise TypeError(f"expected a dtype such as 'float32', got {dtype!r}") from None
    if found not in SUPPORTED:
        raise TypeError(
            f"expected a bool, integer, float16, bfloat16, float32 or float64 dtype, got {np.dtype(dtype)}"
        )
    return np.dtype(found.type)


def accumulator(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done."""
    return float32 if dtype in HALVES else dtype


@functools.cache
def promote(a: DType, b: DType) -> DType:
    """NumPy's promotion, except that an integer or a bool never raises a float's precision."""
    if (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    if a != b and a in HALVES and b in HALVES:
        return float32
    return np.promote_types(a, b)


def floating(dtype: DType) -> DType:
    """The dtype that NumPy gives to the sine of a `dtype` array."""
    return dtype if dtype in FLOATS else np.promote_types(dtype, float16)


def epsilon(dtype: DType) -> float:
    """The gap between 1 and the next number of a float dtype."""
    return 2.0**-7 if dtype == bfloat16 else float(np.finfo(dtype).eps)
