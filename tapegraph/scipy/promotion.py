"""Operands in the dtypes and the numbers of axes that SciPy gives them."""

from typing import Any

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.dtypes import DType
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import Lacking, as_arrays


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Return `x` in that dtype, with no record if nothing changes."""
    return x if x.dtype == dtype else x.astype(dtype)


def doubled(x: Tensor) -> Tensor:
    """Return `x` as float64, or as complex128 if it is complex."""
    return cast(x, dtypes.promote(x.dtype, dtypes.float64))


def real_doubles(*values: Any) -> list[Tensor]:
    """Return float64 tensors, for a function that works in nothing else."""
    tensors = as_arrays(*values)
    if any(x.dtype.kind == "c" for x in tensors):
        raise Lacking("complex numbers")
    return [doubled(x) for x in tensors]


def common_floats(*values: Any) -> list[Tensor]:
    """Return tensors of the one dtype, among LAPACK's four, that holds all the values."""
    tensors = as_arrays(*values)
    dtype = np.result_type(dtypes.float32, *[dtypes.accumulator(x.dtype) for x in tensors])
    return [cast(x, dtype) for x in tensors]


def with_ndim(x: Tensor, ndim: int) -> Tensor:
    """Return `x` with at least `ndim` axes. The new ones lead."""
    return x if x.ndim >= ndim else x[(None,) * (ndim - x.ndim)]
