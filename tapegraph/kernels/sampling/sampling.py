"""B-splines at scattered points, and the adjoint of that. See sampling.cu.

The adjoint on a GPU lists its terms, and lets the embedding's kernels sort and sum them. So it needs no
atomics, and gives the same bits on every run.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import copying, devices, launcher
from tapegraph.backend.binding import Struct
from tapegraph.backend.common import DIVIDER, divider
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.launcher import Kernel
from tapegraph.kernels.indexing import embedding

BORDERS = "nearest", "mirror", "reflect", "wrap", "bounded"
MAX_DIMS, MAX_ORDER = 3, 5

_FAR = 2.0**52
_GPU_TERMS = 2**24  # that are listed at a time, which bounds the adjoint's memory
_HOST_TERMS = 2**16  # likewise, so that NumPy's temporaries stay in the cache
_GRID = np.dtype(
    [("lengths", "i8", 3), ("derivatives", "i4", 3), ("points", DIVIDER), ("channels", DIVIDER)], align=True
)


class Spline(NamedTuple):
    order: int
    border: str
    derivatives: Shape  # how often it is differentiated along each axis


def sample(x: Array, coordinates: Array, spline: Spline) -> Array:
    """Return (batch, points, channels) for x (batch, *lengths, channels) and (axes, batch, points)."""
    shape = (*coordinates.shape[1:], x.shape[-1])
    if not math.prod(shape):
        return devices.xp_of(x).zeros(shape, x.dtype)
    if not launcher.launches(x):
        return _sample_twin(x, coordinates, spline).reshape(shape)
    args, template = _arguments(x.shape, coordinates, spline)
    return _SAMPLE(x, *args, shape=shape, **template)


def spread(gy: Array, coordinates: Array, spline: Spline, shape: Shape) -> Array:
    """Apply the adjoint of `sample` for an x of that shape."""
    gx = devices.xp_of(gy).zeros(shape, gy.dtype)
    if not gy.size:
        return gx
    table, gy = gx.reshape(-1, shape[-1]), copying.packed(gy).reshape(-1, shape[-1])
    if not launcher.launches(gy):
        _spread_twin(table, gy, coordinates, spline, shape)
        return gx
    args, template = _arguments(shape, copying.packed(coordinates), spline)
    taps, channels = (spline.order + 1) ** len(coordinates), shape[-1]
    for part in _parts(len(gy), taps * channels, _GPU_TERMS):
        count = part.stop - part.start
        shapes = [(taps * count, channels), (taps * count,)]
        listed = _LIST_TERMS(gy, *args, part.start, count, shape=shapes, size=count * channels, **template)
        if not embedding.add_rows((table, *listed), None, False):
            raise ValueError(f"expected fewer than 2**30 pixels for a gradient on a GPU, got {len(table)}")
    return gx


def _arguments(shape: Shape, coordinates: Array, spline: Spline) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments and the template arguments that both kernels have."""
    dims, batch, points = coordinates.shape
    unused = (0,) * (MAX_DIMS - dims)
    grid = Struct(
        _GRID, shape[1:-1] + unused, spline.derivatives + unused, divider(points), divider(shape[-1])
    )
    template = {"Dims": dims, "Order": spline.order, "Border": BORDERS.index(spline.border)}
    return (coordinates, batch * points, grid), template


def _parts(points: int, terms_each: int, terms: int) -> Iterator[slice]:
    step = max(terms // terms_each, 1)
    return (slice(first, min(first + step, points)) for first in range(0, points, step))


def _sample_twin(x: Array, coordinates: Array, spline: Spline) -> Array:
    table = copying.packed(x).reshape(-1, x.shape[-1])
    y = np.empty((coordinates[0].size, x.shape[-1]), x.dtype)
    for part, rows, weights, exists in _taps(coordinates, spline, x.shape, x.dtype):
        values = table.take(rows, axis=0, mode="clip")  # which is quicker than checking the rows
        for along_axis in weights:
            values = np.einsum("k...pc,kp->...pc", values, along_axis)
        values[~exists] = 0
        y[part] = values
    return y


def _spread_twin(table: Array, gy: Array, coordinates: Array, spline: Spline, shape: Shape) -> None:
    channels = shape[-1]
    for part, rows, weights, exists in _taps(coordinates, spline, shape, gy.dtype):
        terms = np.where(exists[:, None], gy[part], 0)
        for along_axis in reversed(weights):
            terms = np.einsum("...pc,kp->k...pc", terms, along_axis, order="C")
        places = rows if channels == 1 else rows[..., None] * channels + np.arange(channels)
        np.add.at(table.ravel(), places.ravel(), terms.ravel())  # which is fast only for vectors


def _taps(
    coordinates: Array, spline: Spline, shape: Shape, dtype: Any
) -> Iterator[tuple[slice, Array, list[Array], Array]]:
    """Yield parts of the points, their rows (*taps, points), each axis's weights, and which points exist."""
    (dims, batch, points), order = coordinates.shape, spline.order
    coordinates, steps = coordinates.reshape(dims, -1), np.arange(order + 1)[:, None] - order // 2
    for part in _parts(batch * points, (order + 1) ** dims * shape[-1], _HOST_TERMS):
        rows = np.arange(part.start, part.stop) // points
        weights, exists = [], np.ones(len(rows), bool)
        for at, length, derivative in zip(coordinates[:, part], shape[1:-1], spline.derivatives, strict=True):
            at = at.astype(np.float64, copy=False)
            exists &= (at >= 0) & (at <= length - 1) if spline.border == "bounded" else at == at
            at = np.where(exists, at, 0).clip(-_FAR, _FAR) + (0 if order % 2 else 0.5)
            cell = np.floor(at)
            if spline.border == "bounded" and order % 2:
                np.minimum(cell, length - 2, out=cell)
            weights.append(_weights((at - cell).astype(dtype, copy=False), order, derivative))
            rows = rows[..., None, :] * length + _folded(cell.astype(np.int64) + steps, length, spline.border)
        yield part, rows, weights, exists


def _folded(places: Array, length: int, border: str) -> Array:
    if border == "nearest" or length == 1:
        return places.clip(0, length - 1)
    period = {"wrap": length, "reflect": 2 * length}.get(border, 2 * length - 2)
    outside = np.flatnonzero(places.view(np.uint64) >= length)
    within = places.take(outside) % period
    places.put(outside, np.where(within < length, within, period - within - (border == "reflect")))
    return places


def _weights(fraction: Array, order: int, derivative: int) -> Array:
    weights = np.zeros((order + 1, len(fraction)), fraction.dtype)
    weights[0] = derivative <= order
    for degree in range(1, order + 1):
        differs = degree > order - derivative
        for k in reversed(range(degree)):
            share = weights[k] if differs else weights[k] * (fraction + (degree - 1 - k)) * (1 / degree)
            weights[k + 1] += share
            weights[k] = -share if differs else weights[k] - share
    return weights


_SOURCE = Path(__file__).with_suffix(".cu")
_SAMPLE = Kernel(_SOURCE, "sample")
_LIST_TERMS = Kernel(_SOURCE, "list_terms")
