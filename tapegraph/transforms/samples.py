"""A few numbers that stand for a tensor, to tell later whether a second run made the same one."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tapegraph.backend import copying, devices, dtypes
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.elementwise import parts, widen
from tapegraph.compiler import lazy

_MAX_ELEMENTS = 256
_BINS = 251  # a prime, so that no axis lines up with them
_MIN_TOLERANCE = 1e-4  # a user's kernel may add in any order


class Sample(NamedTuple):
    values: Array  # on the tensor's device, so that taking it makes nothing wait
    tolerance: float


def spread(array: Array) -> Sample:
    """Sample elements from all over `array`, which costs the same at any size."""
    with devices.use(devices.device_of(array)):
        return Sample(parts(pick(lazy.to_check(array))).astype(np.float64).ravel(), _tolerance(array))


def pick(array: Array) -> Array:
    """Return a view of the elements that `spread` takes."""
    return array[_grid(array.shape)]


def sums(array: Array) -> Sample:
    """Sample `array` by partial sums, to which every element adds."""
    array = parts(lazy.to_check(array))
    with devices.use(devices.device_of(array)), np.errstate(all="ignore"):
        flat, whole = copying.reshape(widen(array), (array.size,)), array.size // _BINS * _BINS
        pieces = [flat[:whole].reshape(-1, _BINS).sum(0), flat[whole:]]
        return Sample(devices.xp_of(array).concatenate(pieces).astype(np.float64), _tolerance(array))


def agree(first: list[Sample], second: list[Sample]) -> bool:
    """Return whether two lists of samples are close, relative to each number or to their median size."""
    sizes = [each.values.size for each in first]
    if sizes != [each.values.size for each in second]:
        return False
    for sample, a, b in zip(first, _on_host(first), _on_host(second), strict=True):
        if not np.array_equal(a, b):
            typical = np.median(abs(a[np.isfinite(a)])) if np.isfinite(a).any() else 0
            if not np.allclose(b, a, sample.tolerance, sample.tolerance * typical, equal_nan=True):
                return False
    return True


def _on_host(samples: list[Sample]) -> list[Array]:
    """Bring their values to the host, in one copy if they share a device."""
    arrays = [each.values for each in samples]
    if len(set(map(devices.device_of, arrays))) != 1:
        return list(map(devices.to_host, arrays))
    with devices.use(devices.device_of(arrays[0])):
        joined = devices.to_host(devices.xp_of(arrays[0]).concatenate(arrays))
    return np.split(joined, np.cumsum([each.size for each in arrays[:-1]], dtype=int))


def _tolerance(array: Array) -> float:
    return max(2 * dtypes.epsilon(array.dtype), _MIN_TOLERANCE) if array.dtype in dtypes.INEXACT else 0


@functools.lru_cache(maxsize=512)
def _grid(shape: Shape) -> tuple[object, ...]:
    counts = list(shape)
    while math.prod(counts) > _MAX_ELEMENTS:
        counts[counts.index(max(counts))] = (max(counts) + 1) // 2
    steps = [-(-n // count) if n else 1 for n, count in zip(shape, counts, strict=True)]
    return *(slice(step // 2, None, step) for step in steps), ...
