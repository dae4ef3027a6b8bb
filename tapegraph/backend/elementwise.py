"""Elementwise functions by name, with the same result dtype on both devices."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.devices import CPU, Array, virtual_devices, xp_of, xp_on
from tapegraph.backend.dtypes import DType

_SPECIAL = {"expit", "erf"}
_MIN_SIZE_FOR_EXP_BY_PARTS = 2**10  # elements
_MAX_EXPONENT = 88  # of e, in float32
# NumPy also orders complex numbers, by their real parts first, but that is seldom what was meant.
_TAKE_COMPLEX = {
    *("add", "subtract", "multiply", "true_divide", "power", "negative", "square", "sqrt"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "absolute", "conjugate", "real", "imag"),
    *(f"{arc}{name}{h}" for arc in ("", "arc") for name in ("sin", "cos", "tan") for h in ("", "h")),
    *("equal", "not_equal", "isnan", "isinf", "isfinite"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
}


@functools.cache
def function(name: str, device: str) -> Callable[..., Array]:
    """Return NumPy's or SciPy's function of that name, or its version for that device."""
    if device in virtual_devices:
        return virtual_devices[device].function(name)  # type: ignore[no-any-return]
    special = "scipy.special" if device == CPU else "cupyx.scipy.special"
    return getattr(importlib.import_module(special) if name in _SPECIAL else xp_on(device), name)  # type: ignore[no-any-return]


def cast(array: Array, dtype: DType) -> Array:
    return array if array.dtype == dtype else array.astype(dtype)


def widen(array: Array) -> Array:
    """Return `array` in the dtype that its arithmetic is done in: float32 for a 16-bit float."""
    return array.astype(np.float32) if array.dtype in dtypes.HALVES else array


def parts(z: Array) -> Array:
    """View complex numbers as real ones, with a last axis for the two parts. Others stay as they are."""
    return z[..., None].view(dtypes.real_of(z.dtype)) if z.dtype.kind == "c" else z


def joined(pairs: Array) -> Array:
    """Return complex numbers from their `parts`. This copies unless the pairs are row-major."""
    return xp_of(pairs).ascontiguousarray(pairs).view(dtypes.complex_of(pairs.dtype))[..., 0]


def evaluate(name: str, device: str, dtype: DType, operands: list[Any]) -> Array:
    """Return the array function `name` of arrays and Python numbers, all taken as `dtype`."""
    work = dtypes.accumulator(dtype)
    number: type = float if dtype in dtypes.FLOATS else bool if dtype == dtypes.bool_ else int
    if dtype.kind == "c":
        number = complex
        if name not in _TAKE_COMPLEX:
            dtypes.require_real(dtype)
        if (
            name == "exp"
            and type(operands[0]) is np.ndarray
            and dtype == dtypes.complex64
            and np.size(operands[0]) >= _MIN_SIZE_FOR_EXP_BY_PARTS
        ):
            return _exp_by_parts(cast(operands[0], dtype))
    result = function(name, device)(
        *[number(each) if isinstance(each, int | float | complex) else cast(each, work) for each in operands]
    )
    return result if result.dtype == dtypes.bool_ or dtype not in dtypes.FLOATS else cast(result, dtype)


def _exp_by_parts(z: Array) -> Array:
    """Return `exp(z)` by real functions. That is several times as fast, since NumPy vectorises only those."""
    lengths, angles = z.real.copy(), z.imag.copy()
    if not (lengths.max() < _MAX_EXPONENT and np.isfinite(angles).all()):
        return np.exp(z)
    result = np.empty(z.shape, z.dtype)
    np.exp(lengths, out=lengths)
    np.multiply(lengths, np.cos(angles), out=result.real)
    np.multiply(lengths, np.sin(angles), out=result.imag)
    return result


def keep(x: Array, mask: Array) -> Array:
    """Return `x` where `mask` holds and 0 elsewhere, also where x is infinite or NaN."""
    if isinstance(x, np.ndarray) and x.itemsize <= 8:  # faster than `where`, which branches on each element
        return np.asarray(x.view(f"u{x.itemsize}") * mask).view(x.dtype)
    return cast(xp_of(x).where(mask, widen(x), dtypes.accumulator(x.dtype).type(0)), x.dtype)
