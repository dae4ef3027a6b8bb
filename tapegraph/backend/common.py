"""The host's side of common.cuh, and other pieces that several launches and twins use."""

import math

import numpy as np

from tapegraph.backend.devices import Array, VirtualArray
from tapegraph.backend.dtypes import DType

WARP = 32
WIDEST_ACCESS = 16  # bytes
ALIGNMENT = 256  # bytes; the most that any kernel's choice depends on
CACHED_ELEMENTS = 2**17  # as many as a twin works on at a time, so that a CPU's cache holds them
DIVIDER = np.dtype([("length", "i8"), ("magic", "u4"), ("shift", "u4")], align=True)


def divider(length: int) -> tuple[int, int, int]:
    """Return the fields of a `Divider`."""
    shift = max(length - 1, 0).bit_length()
    return length, ((2**shift - length) << 32) // max(length, 1) + 1 & 0xFFFFFFFF, shift


def pack_width(itemsize: int, *lengths: int) -> int:
    """Return the largest number of elements in a `Pack` that divides all these lengths."""
    return math.gcd(WIDEST_ACCESS // itemsize, *lengths)


def narrowest_signed(length: int) -> DType:
    """Return a dtype for -1 and the positions along `length`. int8 is left out, to compile fewer kernels."""
    return np.dtype(np.int16 if length <= 2**15 else np.int32 if length <= 2**31 else np.int64)


def address(array: Array) -> int:
    if isinstance(array, np.ndarray):
        return array.ctypes.data
    return array.address if isinstance(array, VirtualArray) else array.data.ptr  # type: ignore[attr-defined, no-any-return]


def threads_for(items: int, many: int = 1) -> int:
    """Return the number of threads, in whole warps, for `items` at `many` to a thread."""
    return -(-items // (WARP * many)) * WARP


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def per_channel(values: Array, x: Array) -> Array:
    """Reshape one value for each channel to broadcast against x (N, C, ...)."""
    return values.reshape(-1, *[1] * (x.ndim - 2))
