"""NumPy's functions that we answer only for a tracked tensor, or under `tg.compile`.

Any other call runs in NumPy and gives NumPy's arrays, and programs rely on that.
"""

import functools
import warnings
from typing import Any

import numpy as np

import tapegraph as tg
from tapegraph.backend import dtypes
from tapegraph.engine.create import as_tensor
from tapegraph.engine.state import is_tracked
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.spellings import Function
from tapegraph.ops import checks
from tapegraph.ops.arrays.joining import stack_nested
from tapegraph.ops.matrices import factors
from tapegraph.ops.matrices.least_squares import least_squares
from tapegraph.ops.operands import beside, broadcast_shape, inexact, tensors
from tapegraph.utils.errors import named


def _arrays(*given: Any) -> list[Tensor]:
    """Return tensors on one device. Numbers and lists get NumPy's dtypes."""
    stacked = map(stack_nested, given)
    return list(tensors(*[x if hasattr(x, "dtype") else np.asarray(x) for x in stacked]))


def _on_host(x: Any) -> Any:
    return x.numpy() if isinstance(x := stack_nested(x), Tensor) else x


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop, base = map(stack_nested, (start, stop, base))
    if np.ndim(base):
        start, stop, base = _arrays(start, stop, base)
        start = start.astype(np.result_type(start, stop))
        start = np.broadcast_to(start, broadcast_shape([start, stop, base]))
    y = np.moveaxis(np.power(base, np.linspace(start, stop, num, endpoint)), 0, axis)
    return y if dtype is None else y.astype(dtype)


def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    if x.ndim != 1:
        raise ValueError(f"expected a vector, got shape {x.shape}")
    count = len(x) if N is None else checks.count(N, "N", 0)
    x = x.astype(np.promote_types(x.dtype, int), copy=False)
    powers = tg.where(tg.arange(count, device=x.device) == 0, 1, x[:, None]).cumprod(1)
    return powers if increasing else powers[:, ::-1].copy()


def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Tensor:
    """Each function gets only its own elements, so the others cannot put NaN into a gradient."""
    x, masks = _arrays(x, condlist)
    masks = masks.astype(bool)
    conditions = list(masks if masks.ndim > min(x.ndim, 1) else masks[None])
    if len(funclist) == len(conditions) + 1:
        conditions.append(~tg.stack(conditions).any(0))
    if len(funclist) != len(conditions):
        count = len(conditions)
        raise ValueError(f"expected {count} or {count + 1} functions, got {len(funclist)}")
    y = tg.zeros_like(x)
    for mask, piece in zip(conditions, funclist, strict=True):
        if mask.any():
            y = y.at[mask].set(piece(x[mask], *args, **kw) if callable(piece) else piece)
    return y


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Tensor, Tensor]:
    """The sums have a gradient for the weights, and the edges one for whatever set them."""
    if weights is None:
        raise TypeError("counts have no gradient. Give it weights, or pass x.detach() for the values alone")
    a, weights = _arrays(a, weights)
    if a.shape != weights.shape:
        raise ValueError(f"expected weights of shape {a.shape}, got {weights.shape}")
    values = a.numpy().ravel()
    fixed = np.histogram_bin_edges(values, _on_host(bins), _on_host(range), np.empty(values.shape))
    inside = np.flatnonzero((fixed[0] <= values) & (values <= fixed[-1]))
    places = np.searchsorted(fixed[1:-1], values[inside], "right")
    sums = tg.zeros(len(fixed) - 1, weights.dtype, a.device).at[places].add(weights.ravel()[inside])
    edges = as_tensor(fixed, a.device)
    if np.ndim(bins := stack_nested(bins)):
        edges = beside(a, bins) if isinstance(bins, Tensor) else edges
    elif range is not None or a.size:
        low, high = (a.min(), a.max()) if range is None else range
        if any(isinstance(each, Tensor) and is_tracked(each) for each in (low, high)):
            moving = tg.asarray(np.linspace(low, high, len(fixed)))
            edges = edges + (moving - moving.detach()).astype(edges.dtype)  # NumPy's values, to the last bit
    return (sums / tg.diff(edges).astype("float64") / sums.sum() if density else sums), edges


def reduceat(ufunc: np.ufunc, x: Tensor, indices: Any, axis: int = 0, dtype: Any = None) -> Tensor:
    """Runs of one length are reduced together."""
    axis, starts = checks.one_axis(axis, x.ndim), np.asarray(_on_host(indices))
    if starts.ndim != 1 or (starts.size and starts.dtype.kind not in "iu"):
        raise TypeError(f"expected a vector of integers, got {starts.dtype} of shape {starts.shape}")
    rows, starts = tg.moveaxis(x if dtype is None else x.astype(dtype), axis, 0), starts.astype(np.int64)
    if (outside := starts[(starts < 0) | (starts >= len(rows))]).size:
        raise IndexError(f"expected indices from 0 to {len(rows) - 1}, got {outside[0]}")
    lengths = np.maximum(np.diff(starts, append=len(rows)), 1)
    parts = [
        ufunc.reduce(rows[starts[lengths == n, None] + np.arange(n)], axis=1) for n in np.unique(lengths)
    ]
    places = np.argsort(np.argsort(lengths, kind="stable"))
    return tg.moveaxis(tg.concatenate([rows[:0], *parts])[places], 0, axis).as_contiguous()


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Tensor, Tensor, Any, Tensor]:
    """Like NumPy, it works in double precision. The gradient is for changes that keep the rank."""
    a, b = map(inexact, _arrays(a, b))
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"expected shapes (m, n) and (m,) or (m, k), got {a.shape} and {b.shape}")
    dtype, epsilon = dtypes.promote(a.dtype, b.dtype), dtypes.epsilon(dtypes.float64)
    a, b = (x.astype(dtypes.promote(dtype, dtypes.float64), copy=False) for x in (a, b))
    cut = epsilon * max(a.shape) if rcond is None else rcond if 0 < rcond < 1 else epsilon / 2
    x, rank = least_squares(a, b if b.ndim == 2 else b[:, None], cut)
    x, values = x if b.ndim == 2 else x[:, 0], tg.svd(a, compute_uv=False)
    if rank == a.shape[1] < len(a):
        errors = b - a @ x
        residuals = (errors * errors.conj()).real.sum(0).reshape(-1)
    else:
        residuals = values[:0]
    real = dtypes.real_of(dtype)
    return x.astype(dtype), residuals.astype(real), np.int32(rank), values.astype(real)


def polyfit(
    x: Any, y: Any, deg: int, rcond: float | None = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    x, y, *weights = map(inexact, _arrays(x, y, *[] if w is None else [w]))
    terms = checks.count(int(deg), "deg", 0) + 1
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(y) != len(x):
        raise TypeError(f"expected x of shape (n,) and y of (n,) or (n, k), got {x.shape} and {y.shape}")
    design, rcond = vander(x, terms), len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    for each in weights:
        if each.shape != x.shape:
            raise TypeError(f"expected w of shape {x.shape}, got {each.shape}")
        design, y = design * each[:, None], (y.T * each).T
    lengths = tg.sqrt((design * design).sum(0))  # columns of one length are better conditioned
    design = design / lengths
    solution, residuals, rank, values = lstsq(design, y, rcond)
    coefficients = (solution.T / lengths).T
    if full:
        return coefficients, residuals, rank, values, rcond
    if rank != terms:
        warnings.warn("polyfit: the fit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=2)
    if not cov:
        return coefficients
    spread = tg.inv(design.T @ design) / tg.outer(lengths, lengths)
    if cov != "unscaled" and len(x) <= terms:
        raise ValueError(f"expected more than {terms} points to scale the covariance, got {len(x)}")
    variance = 1 if cov == "unscaled" else residuals / (len(x) - terms)
    return coefficients, (spread if y.ndim == 1 else spread[..., None]) * variance


def geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Any:
    start, stop = map(inexact, _arrays(start, stop))
    shares = np.linspace(0, 1, num, endpoint).reshape(-1, *[1] * len(broadcast_shape([start, stop])))
    return start * (stop / start) ** shares


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Tensor:
    x, before, after = _arrays(ary, *[[] if each is None else each for each in (to_begin, to_end)])
    return tg.concatenate([before.ravel().astype(x.dtype), tg.diff(x.ravel()), after.ravel().astype(x.dtype)])


def partition(a: Tensor, kth: Any, axis: int | None = -1) -> Tensor:
    """On each side of the k-th element, the order is that of `argpartition`."""
    return tg.take_along_axis(a, np.argpartition(a.numpy(), kth, axis), axis)


def real_if_close(a: Tensor, tol: float = 100) -> Tensor:
    return a if np.iscomplexobj(np.real_if_close(a.numpy(), tol)) else a.real


def eigvals(a: Tensor) -> Tensor:
    return factors.eig(a).eigenvalues


# By the name that `table.name_of` gives.
BY_NAME: dict[str, Function] = {
    "np.ediff1d": named(ediff1d),
    "np.geomspace": named(geomspace),
    "np.partition": named(partition),
    "np.real_if_close": named(real_if_close),
    "np.histogram": named(histogram),
    "np.logspace": named(logspace),
    "np.piecewise": named(piecewise),
    "np.polyfit": named(polyfit),
    "np.vander": named(vander),
    "np.linalg.eig": named(factors.eig),
    "np.linalg.eigvals": named(eigvals),
    "np.linalg.lstsq": named(lstsq),
    **{
        f"np.{ufunc.__name__}.reduceat": functools.partial(named(reduceat), ufunc)
        for ufunc in (np.add, np.multiply, np.maximum, np.minimum, np.logaddexp)
    },
}
