"""The correlation of two images at a few lags, which is the gradient of a filter's weights."""

import itertools
import math
from pathlib import Path

import numpy as np

from tapegraph.backend import devices, launcher
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.launcher import Kernel

_TERMS = 256  # that one thread sums, unless there would then be too many partial sums
_MAX_SUMS = 2**22
_HOST_TERMS = 2**15  # of one dot product, whose operands then stay in the cache for the next lag


def partial_sums(x: Array, y: Array, shape: Shape) -> Array:
    """Return (*shape, parts), whose last axis sums to that of x[i + lag] * y[i] over i.

    The images have one shape, and each axis of y ends with as many zeros as its largest lag. So they can
    be taken as vectors: what a lag carries over into the next row meets a zero.
    """
    lags = np.ravel_multi_index(tuple(np.indices(shape)), x.shape).ravel().astype(np.int64)
    length = x.size - int(lags[-1])
    parts = min(
        math.ceil(length / (_TERMS if launcher.launches(x) else _HOST_TERMS)), _MAX_SUMS // len(lags) + 1
    )
    lags = devices.to_device(lags, devices.device_of(x))
    return _LAGGED_PRODUCTS(x, y, lags, length, parts, shape=(*shape, parts))


def _lagged_products_twin(x: Array, y: Array, lags: Array, length: int, parts: int, shape: Shape) -> Array:
    x, y, edges = x.ravel(), y.ravel(), np.arange(parts + 1) * length // parts
    sums = [[x[a + lag : b + lag] @ y[a:b] for lag in lags] for a, b in itertools.pairwise(edges)]
    return np.transpose(sums).reshape(shape)


_LAGGED_PRODUCTS = Kernel(Path(__file__).with_suffix(".cu"), twin=_lagged_products_twin)
