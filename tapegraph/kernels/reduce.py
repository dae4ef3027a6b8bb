"""Sums, means and extremes. CuPy's are slow along leading axes, as in the gradient of a bias."""

import itertools
import math
from pathlib import Path

import numpy as np

from tapegraph.kernels import devices, dtypes, launcher
from tapegraph.kernels.devices import Array, Shape
from tapegraph.kernels.elementwise import cast, widen
from tapegraph.kernels.launcher import Kernel

_HOW = {"sum": 0, "mean": 0, "max": 1, "min": 2}
_SMALLEST = 2**17  # below this, CuPy's single launch is quicker than our passes
_LONGEST_RUN = 1024  # of float32 additions one after another; NumPy sums a longer one in float64
_SHORTEST_ROW = 256
_THREADS = 2**18  # enough to fill a large GPU
_MOST_ROWS_ALONE, _FEWEST_ROWS_A_PART, _SECTOR = 64, 16, 8


def reduce(x: Array, method: str, axes: Shape, keepdims: bool = False) -> Array:
    """The array method of that name. A float keeps its dtype, though 16-bit ones are reduced in float32."""
    if x.dtype not in dtypes.FLOATS:
        return getattr(x, method)(axis=axes, keepdims=keepdims)
    count = math.prod([x.shape[axis] for axis in axes])
    options = {}
    if not launcher.launches(x):
        if method in ("sum", "mean") and count > _LONGEST_RUN and _serial_adds(x, axes) > _LONGEST_RUN:
            options["dtype"] = dtypes.float64
    elif method in _HOW and x.size >= _SMALLEST and count > 1 and not _suits_cupy(x, axes):
        y = _in_passes(x, method, axes, count)
        return y if keepdims else y.squeeze(axes)
    return cast(getattr(widen(x), method)(axis=axes, keepdims=keepdims, **options), x.dtype)


def norm(x: Array, order: float = 2.0) -> Array:
    """Of all the elements, left on the device. In float64, where squares of float32 stay in range."""
    xp = devices.xp_of(x)
    with devices.use(devices.device_of(x)), np.errstate(all="ignore"):
        flat = widen(x).reshape(-1)
        if order == math.inf and x.size:
            return xp.asarray(abs(flat).max(), np.float64)
        if order == 2 and xp is np:  # without a widened copy
            return np.asarray(np.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64)))
        powers = xp.square(flat, dtype=np.float64) if order == 2 else abs(flat.astype(np.float64)) ** order
        return xp.asarray(powers.sum() ** (1 / order if x.size else 1))


def _in_passes(x: Array, method: str, axes: Shape, count: int) -> Array:
    # Take the axes in the order that they lie in memory, so that a permuted view needs no copy.
    order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
    runs = itertools.groupby([axis for axis in order if x.shape[axis] > 1], axes.__contains__)
    groups = [(is_reduced, math.prod([x.shape[axis] for axis in run])) for is_reduced, run in runs]
    y, inner, left = x.transpose(order), 1, count
    for is_reduced, rows in reversed(groups):
        if not is_reduced:
            inner *= rows
            continue
        outer, left = y.size // (rows * inner), left // rows
        while rows > 1:
            wanted = max(-(-_THREADS // (outer * inner)), -(-_SECTOR // inner))
            parts = 1 if rows <= _MOST_ROWS_ALONE else min(wanted, rows // _FEWEST_ROWS_A_PART)
            is_last = parts == left == 1
            divisor = count if is_last and method == "mean" else 1
            dtype, shape = x.dtype if is_last else dtypes.accumulator(x.dtype), (outer * parts * inner,)
            y = _REDUCE(y, rows * inner, parts * inner, divisor, shape=shape, Out=dtype, How=_HOW[method])
            rows = parts
    y = y.reshape([1 if axis in axes else x.shape[axis] for axis in order])
    return y.transpose(sorted(range(x.ndim), key=order.__getitem__))


def _suits_cupy(x: Array, axes: Shape) -> bool:
    """It is quick over all of a packed array, or along long rows, but would widen 16-bit floats first."""
    is_trailing = min(axes) == x.ndim - len(axes) and math.prod(x.shape[min(axes) :]) >= _SHORTEST_ROW
    return (
        is_trailing
        and x.flags.c_contiguous
        and x.itemsize > 2
        and (len(axes) == x.ndim or x.shape[0] >= _SHORTEST_ROW)
    )


def _serial_adds(x: Array, axes: Shape) -> int:
    """NumPy adds pairwise only along the innermost axes of a packed array."""
    kept = [axis for axis in range(x.ndim) if axis not in axes and x.shape[axis] > 1]
    stop = max(kept, default=0) if x.flags.c_contiguous else x.ndim
    return math.prod([x.shape[axis] for axis in axes if axis < stop])


_REDUCE = Kernel(Path(__file__).with_suffix(".cu"))
