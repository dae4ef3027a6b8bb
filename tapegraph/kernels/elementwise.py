"""Elementwise functions by name, with the same result dtype on both devices."""

import collections
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tapegraph.kernels import dtypes, symbols
from tapegraph.kernels.devices import CPU, Array, xp_of, xp_on
from tapegraph.kernels.dtypes import DType

_SPECIAL = {"expit", "erf"}

# What `function` has found, by device and name. The hottest path reads this directly.
found: dict[str, dict[str, Callable[..., Array]]] = collections.defaultdict(dict)


def function(name: str, device: str) -> Callable[..., Array]:
    """NumPy's or SciPy's function of that name, or its version for that device."""
    known = found[device]
    if name not in known and device is symbols.DEVICE:
        known[name] = symbols.function(name)
    elif name not in known:
        special = "scipy.special" if device == CPU else "cupyx.scipy.special"
        known[name] = getattr(importlib.import_module(special) if name in _SPECIAL else xp_on(device), name)
    return known[name]


def cast(array: Array, dtype: DType) -> Array:
    return array if array.dtype == dtype else array.astype(dtype)


def widen(array: Array) -> Array:
    """`array` in the dtype that its arithmetic is done in."""
    return array.astype(np.float32) if array.dtype in dtypes.HALVES else array


def evaluate(name: str, device: str, dtype: DType, operands: list[Any]) -> Array:
    """A function of arrays and Python numbers, all taken as `dtype`."""
    work = dtypes.accumulator(dtype)
    number = float if dtype in dtypes.FLOATS else bool if dtype == dtypes.bool_ else int
    result = function(name, device)(
        *[number(each) if isinstance(each, int | float) else cast(each, work) for each in operands]
    )
    return result if result.dtype == dtypes.bool_ or dtype not in dtypes.FLOATS else cast(result, dtype)


def keep(x: Array, mask: Array) -> Array:
    """`x` where `mask` holds and 0 elsewhere, also where x is infinite or NaN."""
    if isinstance(x, np.ndarray):  # several times faster than `where`, which branches on each element
        return np.asarray(x.view(f"u{x.itemsize}") * mask).view(x.dtype)
    return cast(xp_of(x).where(mask, widen(x), dtypes.accumulator(x.dtype).type(0)), x.dtype)
