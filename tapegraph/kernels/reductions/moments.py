"""Means and sums of squares that hold for data far from 0, and at the ends of the dtype's range.

There are two passes. The first averages the differences from each set's first element, its *origin*, so equal
values give exactly that value. The second sums the deviations from that mean, and their squares. The
deviations' own mean is the *residual*: what rounding dropped of the true mean. For float32 2**24 + [0, 0, 2],
the mean is 2**24 and the residual 2/3.

Squares leave the range long before their root does. So the second pass also sums them with each deviation
shrunk by a fixed power of two, and with each grown by it, and the sum that came to no harm is used (Blue,
1978). On a GPU that arithmetic is free. On a CPU it is not, but results can be checked without a wait. So it
takes the plain mean and squares first, and does all this only if they show the need.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import dtypes, launcher
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.elementwise import joined, parts, widen
from tapegraph.compiler import fused, symbols
from tapegraph.kernels.reductions.reduce import sums

# Shrunk by this, 2**40 of the largest squares still sum. Grown by it, the smallest number has a square.
GROWTH = {dtypes.float32: 2.0**84, dtypes.float64: 2.0**672}
_MAX_PLAIN_MEAN = 8  # standard deviations from 0

# A program's last steps. It is given the variance of the data times a factor, that factor, and a number.
Finish = Callable[[Any, Any, Any], tuple[Any, ...]]


class Centre(NamedTuple):
    """Each set's mean and residual. Without a mean, deviations are from 0."""

    mean: Array = None
    residual: Array = None


def measure(
    x: Array, axes: Shape, finish: Finish, number: float, centres: bool, grows: bool = True, ddof: float = 0
) -> tuple[Sequence[Array], Centre]:
    """Return the results of `finish` for the variance of real numbers along `axes`, which are kept.

    Without `centres` that is the mean square. Without `grows`, tiny squares are left to underflow.
    """
    count = _count(x, axes)
    with np.errstate(over="ignore", invalid="ignore"):
        if not launcher.launches(x) and (plain := _plainly(x, axes, count - ddof, centres, grows)):
            return fused.apply([plain[1], number], _finish_plain, finish), Centre(plain[0])
        given = _with_mean(x, axes) if centres else [x, None, None]
        totals = sums(given, axes, count - ddof, _terms, grows)
        results = fused.apply([*given[1:], number, 1 - ddof / count, *totals], _finish_in_range, finish)
    return (results[:-2], Centre(*results[-2:])) if centres else (results, Centre())


def variance(x: Array, axes: Shape, ddof: float, is_root: bool) -> tuple[Array, Centre]:
    """Return the variance along `axes`, which are kept, or its root; and the centre, for `deviations`."""
    (y,), centre = measure(parts(x), axes, _root if is_root else _square, 0.0, centres=True, ddof=ddof)
    if x.dtype.kind == "c":
        y = fused.apply([y[..., 0], y[..., 1]], fused.single, "hypot" if is_root else "add", y.dtype)[0]
    return y, centre


def root_sum_of_squares(x: Array, axes: Shape) -> Array:
    """Return the 2-norms of real numbers along `axes`, which are kept."""
    return measure(x, axes, _root, 0.0, centres=False, ddof=_count(x, axes) - 1)[0][0]


def deviations(x: Array, axes: Shape, centre: Centre | None) -> Array:
    """Return `x` less its mean along `axes`, in the dtype of its arithmetic. Equal values give zeros."""
    if x.dtype.kind == "c":
        return joined(deviations(parts(x), axes, centre))
    return fused.apply([x, *(centre or variance(x, axes, 0, False)[1])], centred)[0]


def centred(x: Any, mean: Any, residual: Any) -> Any:
    """In a program, return `x` less a `Centre`."""
    rough = widen(x) if mean is None else widen(x) - widen(mean)
    return rough if residual is None else rough - residual


def _count(x: Array, axes: Shape) -> int:
    return max(math.prod([x.shape[axis] for axis in axes]), 1)


def _plainly(x: Array, axes: Shape, divisor: float, centres: bool, grows: bool) -> list[Array] | None:
    """Return the plain mean and variance, or None if rounding or the range may have harmed them."""
    mean = sums([x], axes, _count(x, axes), widen)[0] if centres else None
    (squares,) = sums([x, mean], axes, divisor, _squared)
    least = 1 / GROWTH[squares.dtype] if grows else 0
    if mean is not None:
        least = least + mean * mean / _MAX_PLAIN_MEAN**2
    return [mean, squares] if ((least <= squares) & (squares < math.inf)).all() else None


def _squared(x: Any, mean: Any) -> Any:
    return centred(x, mean, None) * centred(x, mean, None)


def _finish_plain(finish: Finish, squares: Any, number: Any) -> Any:
    return finish(squares, symbols.ones((), squares.dtype), number.astype(squares.dtype))


def _with_mean(x: Array, axes: Shape) -> list[Array]:
    """Make the first pass, and return `x`, the origin, and the shift from there to the mean."""
    origin = x[(*[slice(1 if axis in axes else None) for axis in range(x.ndim)], ...)]
    if not x.size:
        (origin,) = sums([x], axes, 1, widen)
    return [x, origin, *sums([x, origin, None], axes, _count(x, axes), centred)]


def _terms(grows: bool, x: Any, origin: Any, shift: Any) -> Any:
    """Return the deviation if there is a mean, and then its square: plain, shrunk, and perhaps grown."""
    deviation = centred(x, None if origin is None else widen(origin) + shift, None)
    growth = GROWTH[deviation.dtype]
    squares = [each * each for each in (deviation, deviation * (1 / growth), deviation * growth)]
    return (*[deviation] * (origin is not None), *squares[: 3 if grows else 2])


def _finish_in_range(finish: Finish, origin: Any, shift: Any, number: Any, share: Any, *totals: Any) -> Any:
    """Finish the sums of `_terms`. `share` is what they were divided by, over the number of terms."""
    excess = None if origin is None else totals[0]
    plain, shrunk, *grown = totals if origin is None else totals[1:]
    dtype, growth = plain.dtype, GROWTH[plain.dtype]
    is_large = symbols.call("equal", plain, math.inf)
    squares = symbols.where(is_large, shrunk, plain)
    factor = symbols.where(is_large, symbols.full((), 1 / growth, dtype), symbols.ones((), dtype))
    if grown:
        is_small = symbols.call("less", plain, 1 / growth)
        squares = symbols.where(is_small, grown[0], squares)
        factor = symbols.where(is_small, symbols.full((), growth, dtype), factor)
    if excess is None:
        return finish(squares, factor, number.astype(dtype))
    rough, residual = widen(origin) + shift, excess * share.astype(dtype)
    squares = symbols.call("maximum", squares - (excess * factor) * (residual * factor), 0)
    mean = rough + residual
    return *finish(squares, factor, number.astype(dtype)), mean, residual - (mean - rough)


def _square(squares: Any, factor: Any, _: Any) -> tuple[Any, ...]:
    return (squares / factor / factor,)


def _root(squares: Any, factor: Any, _: Any) -> tuple[Any, ...]:
    return (symbols.call("sqrt", squares) / factor,)
