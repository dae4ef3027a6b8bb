"""Differences, integrals, interpolation and 1-D convolution of sampled functions."""

import functools
import math
from typing import Any

import numpy as np

from tapegraph.backend import copying, devices, dtypes
from tapegraph.backend.dtypes import DType
from tapegraph.engine.create import as_tensor, tensor
from tapegraph.engine.op import Result, op
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.convolution import vectors
from tapegraph.ops import checks, operands
from tapegraph.ops.arrays.creation import zeros_like
from tapegraph.ops.arrays.indexing import along
from tapegraph.ops.arrays.joining import concatenate, pad
from tapegraph.ops.arrays.layout import broadcast_to, moveaxis
from tapegraph.ops.checks import Axes
from tapegraph.ops.elementwise.arithmetic import sign
from tapegraph.ops.elementwise.blending import lerp, weighted
from tapegraph.ops.elementwise.compare import isfinite, isnan, keep, where
from tapegraph.ops.elementwise.maths import ceil
from tapegraph.ops.elementwise.rules import conjugated
from tapegraph.ops.members import per_member
from tapegraph.ops.operands import inexact, rounded_as, tensors
from tapegraph.ops.replaying import in_each_replay
from tapegraph.utils.errors import named


@named
def diff(
    x: Operand, n: int = 1, axis: int = -1, prepend: Operand | None = None, append: Operand | None = None
) -> Tensor:
    """Each element less the one before it along `axis`, `n` times over, after joining the ends on."""
    x = operands.first_of(x, prepend, append)
    axis = checks.one_axis(axis, x.ndim)
    if checks.count(n, "n", 0) and (prepend is not None or append is not None):
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        pieces = tensors(*(each for each in (prepend, x, append) if each is not None))
        x = concatenate([each if each.ndim else broadcast_to(each, edge) for each in pieces], axis)
    for _ in range(min(n, x.shape[axis])):  # after that, nothing is left
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return x


def _coordinates(given: Operand, device: str) -> Tensor:
    """Return coordinates with all their digits, and in a dtype that holds their differences."""
    if not (isinstance(given, Tensor) or devices.is_array(given)):
        with np.errstate(over="ignore"):  # only the kind of the numbers is wanted here
            dtype = tensor(given, device=devices.CPU).dtype
        given = tensor(
            given, dtypes.promote(dtype, dtypes.float64) if dtype in dtypes.INEXACT else dtype, device
        )
    places = as_tensor(given, device)
    return (
        operands.wide(places) if places.dtype in dtypes.INEXACT else places.astype(dtypes.int64, copy=False)
    )


def _steps(given: Operand, samples: Tensor, axis: int = -1) -> Tensor:
    """Return the differences of coordinates, or a lone spacing. They are rounded only after subtracting.

    Those of integers and lists take the precision of the samples.
    """
    places = _coordinates(given, samples.device)
    steps = diff(places, axis=axis if places.ndim > 1 else 0) if places.ndim else places
    if steps.dtype in dtypes.INEXACT and (isinstance(given, Tensor) or devices.is_array(given)):
        return steps
    return _in_precision(steps, samples.dtype)


def _in_precision(x: Tensor, dtype: DType) -> Tensor:
    """Return `x` with the precision of `dtype`, and complex only if it was."""
    return x.astype((dtypes.complex_of if x.dtype.kind == "c" else dtypes.real_of)(dtype), copy=False)


@named
def gradient(f: Operand, *spacings: Operand, axis: Axes = None, edge_order: int = 1) -> Any:
    """NumPy's `gradient`: central differences along each axis, as a tuple if there are several.

    A spacing is a number or the coordinates. For the derivative of a function, see `grad`.
    """
    checks.require_choice(edge_order, "edge_order", (1, 2))
    f = operands.first_of(f, *spacings)
    samples, axes = inexact(f), checks.many_axes(axis, f.ndim)
    steps = [_steps(each, samples) for each in spacings or [1]]
    steps *= len(axes) if len(steps) == 1 and steps[0].ndim == 0 else 1
    if len(steps) != len(axes):
        raise TypeError(f"expected one number, or a spacing for each of {len(axes)} axes, got {len(steps)}")
    slopes = [
        rounded_as(moveaxis(_slopes(moveaxis(samples, each, -1), step, edge_order), -1, each), f)
        for each, step in zip(axes, steps, strict=True)
    ]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(rows: Tensor, spacing: Tensor, edge_order: int) -> Tensor:
    n = rows.shape[-1]
    if n <= edge_order or spacing.shape not in ((), (n - 1,)):
        got = (*spacing.shape[:-1], spacing.shape[-1] + 1) if spacing.ndim else ()
        raise ValueError(
            f"expected over {edge_order} samples, and a number or a coordinate for each, "
            f"got {n} and shape {got}"
        )
    steps = broadcast_to(spacing, n - 1)
    before, after = steps[:-1], steps[1:]
    chords, spans = diff(rows) / steps, before + after
    bends = diff(chords)
    inner = (rows[..., 2:] - rows[..., :-2]) / spans
    if spacing.ndim:  # between equal steps the middle sample must not count, even if it is not finite
        inner = inner + weighted(bends, (before - after) / spans)
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first = first - bends[..., :1] * (before[0] / spans[0])
        last = last + bends[..., -1:] * (after[-1] / spans[-1])
    return concatenate([first, inner, last], -1)


@named
def trapezoid(y: Operand, x: Operand | None = None, dx: Operand = 1.0, axis: int = -1) -> Tensor:
    """The integral along `axis` by the trapezoidal rule, for samples at `x`, or `dx` apart."""
    y = operands.first_of(y, x, dx)
    samples, index = inexact(y), checks.one_axis(axis, y.ndim)
    if x is not None:
        steps = _steps(x, samples, axis)
        if not steps.ndim:
            raise ValueError("expected a coordinate for each sample in x, got one number; pass that as dx")
        dx = steps.reshape(-1, *[1] * (y.ndim - 1 - index)) if steps.ndim == 1 else steps
    pairs = samples[along(index, slice(1, None))] + samples[along(index, slice(-1))]
    return rounded_as((pairs * dx).sum(axis) / 2, y)


@named
def interp(
    x: Operand, xp: Operand, fp: Operand, left: Operand | None = None, right: Operand | None = None
) -> Tensor:
    """The broken line through the points (xp, fp), at `x`. `xp` rises. Outside it, `left` and `right`."""
    given = operands.each_as_tensor(x, xp, fp)
    values = inexact(given[2])
    at, knots = (_coordinates(each, values.device) for each in (x, xp))
    if at.dtype != knots.dtype:  # an integer beside a float would take that float's precision
        at, knots = (_in_precision(each, dtypes.float64) for each in (at, knots))
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ValueError(
            f"expected xp and fp to be vectors of one length, got {knots.shape} and {values.shape}"
        )
    inside = at.clip(knots[0], knots[-1])
    above = _knots_up_to(inside, knots).clip(max=len(knots) - 1)
    below = (above - 1).clip(0)
    dtype = functools.reduce(dtypes.promote, [operands.inexact_dtype(each.dtype) for each in given])
    share = _in_precision(_share(inside, knots[below], knots[above]), dtype)
    y = lerp(values[below], values[above], share)
    if len(knots) > 1:
        y = where(isnan(at), math.nan, y)
    y = where(at < knots[0], values[0] if left is None else left, y)
    y = where(at > knots[-1], values[-1] if right is None else right, y)
    return rounded_as(y, given[0]) if len({each.dtype for each in given}) == 1 else y


@per_member
def _knots_up_to(at: Tensor, knots: Tensor) -> Tensor:
    return in_each_replay("searchsorted", at.device, _search, at, knots)


def _search(at: Tensor, knots: Tensor) -> Tensor:
    with devices.use(at.device):
        points, edges = copying.packed(at.data), copying.packed(knots.data)
        return Tensor(devices.xp_of(edges).searchsorted(edges, points, "right"))


def _share(at: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return how far `at` is from `low` towards `high`. An infinite stretch keeps to its finite end."""
    is_ordinary = isfinite(low) & isfinite(high) & (low != high)
    is_at_high = (at == high) | ((low == -math.inf) & (at != low))
    at, low, high = keep(at, is_ordinary), keep(low, is_ordinary), where(is_ordinary, high, 1)
    return inexact(at - low) / inexact(high - low) + (is_at_high & ~is_ordinary)


@named
def polyval(p: Operand, x: Operand) -> Tensor:
    """The polynomial with coefficients `p`, the highest power's first."""
    p, x = tensors(p, x)
    y = zeros_like(x)
    for coefficient in p:
        y = y * x + coefficient
    return y


@named
def unwrap(
    p: Operand, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi
) -> Tensor:
    """Phases with whole periods added, so that none jumps by more than half of one, or than `discont`."""
    p = as_tensor(p)
    checks.require_real(phases := inexact(p))
    jumps = diff(phases.detach(), axis=axis)
    turns = ceil(abs(jumps) / period - 0.5) * sign(jumps)
    turns = keep(turns, abs(jumps) >= (discont or 0)).cumsum(axis)
    widths = [(int(each == checks.one_axis(axis, p.ndim) and p.size > 0), 0) for each in range(p.ndim)]
    return rounded_as(phases - period * pad(turns, widths), p)


@named
def convolve(a: Operand, v: Operand, mode: str = "full") -> Tensor:
    """The convolution of two vectors: "full", "same" as long as the longer, or "valid" at full overlap."""
    checks.require_choice(mode, "mode", ("full", "same", "valid"))
    pair = [each if each.ndim else each[None] for each in tensors(a, v)]
    if any(each.ndim != 1 or not each.size for each in pair):
        raise ValueError(
            f"expected two vectors with elements, got shapes {pair[0].shape} and {pair[1].shape}"
        )
    short, long = sorted(map(len, pair))
    windows = {
        "full": (0, long + short - 1),
        "same": ((short - 1) // 2, long),
        "valid": (short - 1, long - short + 1),
    }
    return _convolve(pair[0], pair[1], *windows[mode])


@op(higher_order=True)
def _convolve(a: Tensor, v: Tensor, _start: int, _length: int) -> Result:
    n, m = len(a), len(v)
    first, second = operands.as_arrays([a, v])
    return Tensor(vectors.convolve(first, second, _start, _length)), (
        lambda gy: _convolve(gy, conjugated(v[::-1]), m - 1 - _start, n),
        lambda gy: _convolve(gy, conjugated(a[::-1]), n - 1 - _start, m),
    )


@named
def correlate(a: Operand, v: Operand, mode: str = "valid") -> Tensor:
    """The sums of `a[n + k] * conj(v[n])`, with the modes of `convolve`."""
    a, v = tensors(a, v)
    if a.ndim != 1 or v.ndim != 1:
        raise ValueError(f"expected two vectors, got shapes {a.shape} and {v.shape}")
    if len(a) < len(v):  # NumPy centres "same" from the other end
        return convolve(a[::-1], conjugated(v), mode)[::-1]
    return convolve(a, conjugated(v[::-1]), mode)
