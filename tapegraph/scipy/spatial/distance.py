"""`scipy.spatial.distance` on tensors, in float64 as in SciPy. A distance of 0 has gradient 0.

Distances come from the points' differences, since expanding the square would lose those of close points.
"""

import math
from typing import Any

import numpy as np

from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import Lacking, as_arrays, in_place_of, the_rest_of
from tapegraph.ops.arrays import joining
from tapegraph.ops.elementwise import compare, maths
from tapegraph.ops.matrices import solving
from tapegraph.scipy.promotion import real_doubles
from tapegraph.transforms.checkpoint import checkpoint

_ours = in_place_of("scipy.spatial.distance")

_MAX_DIFFERENCES = 2**22  # that are held at a time

# Each metric's other names, and its options.
_METRICS = {
    "euclidean": (("euclid", "eu", "e"), ("w",)),
    "sqeuclidean": (("sqeuclid", "sqe"), ("w",)),
    "cityblock": (("cblock", "cb", "c"), ("w",)),
    "chebyshev": (("chebychev", "cheby", "cheb", "ch"), ()),
    "minkowski": (("pnorm", "mi", "m"), ("p", "w")),
    "cosine": (("cos",), ()),
    "seuclidean": (("se", "s"), ("V",)),
    "mahalanobis": (("mahal", "mah"), ("VI",)),
}


@_ours
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, out: Any = None, **kwargs: Any) -> Tensor:
    """The distance from each row of `XA` to each row of `XB`."""
    return _distances([XA, XB], metric, kwargs | {"out": out})


@_ours
def pdist(X: Any, metric: Any = "euclidean", *, out: Any = None, **kwargs: Any) -> Tensor:
    """The distances between the rows of `X`, for each pair once."""
    return _above_diagonal(_distances([X], metric, kwargs | {"out": out}))


@_ours
def squareform(X: Any, force: str = "no", checks: bool = True) -> Tensor:
    """The symmetric matrix for the result of `pdist`, or the reverse, which reads the upper triangle.

    `checks` is ignored, because checking would make the host wait for a GPU.
    """
    (x,) = as_arrays(X)
    ndim = {"tomatrix": 1, "tovector": 2}.get(force.lower(), x.ndim)
    if x.ndim == ndim == 2 and x.shape[0] == x.shape[1]:
        return _above_diagonal(x)
    n = math.isqrt(2 * x.size) + 1
    if not x.ndim == ndim == 1 or n * (n - 1) != 2 * x.size:
        raise ValueError(
            f"expected a square matrix or n * (n - 1) / 2 distances, got shape {x.shape} with force={force!r}"
        )
    places = np.zeros((n, n), np.int64)
    places[np.triu_indices(n, 1)] = np.arange(1, x.size + 1)
    return joining.pad(x, (1, 0))[places + places.T]


def _above_diagonal(x: Tensor) -> Tensor:
    return x[np.triu_indices(len(x), 1)]


def _metric_named(metric: Any, options: dict[str, Any]) -> str:
    for name, (aliases, keys) in _METRICS.items():
        if isinstance(metric, str) and metric.lower() in (name, *aliases):
            if unknown := options.keys() - set(keys):
                raise Lacking(f"metric={metric!r} and {min(unknown)}=")
            return name
    raise Lacking(f"metric={metric!r}")


def _distances(sets: list[Any], metric: Any, options: dict[str, Any]) -> Tensor:
    """Return the matrix of distances between two sets of points, or within one."""
    options = {key: value for key, value in options.items() if value is not None}
    name = _metric_named(metric, options)
    p = {"cityblock": 1, "chebyshev": math.inf}.get(name, options.pop("p", 2))
    if isinstance(p, Tensor) or (p == math.inf and options):
        raise Lacking("a tensor for p" if isinstance(p, Tensor) else "p=inf and w=")
    if not p > 0:
        raise ValueError(f"expected p above 0, got {p}")
    given = real_doubles(*sets, *options.values())
    sets, weights = given[: len(sets)], given[-1] if options else None
    a, b = sets[0], sets[-1]
    if a.ndim != 2 or b.shape[1:] != a.shape[1:]:
        raise ValueError(f"expected points as rows of one length, got shapes {a.shape} and {b.shape}")
    if name == "cosine":
        return _cosine_distances(a, b)
    if name in ("seuclidean", "mahalanobis") and weights is None:
        weights = _estimated(name, joining.concatenate(sets))
    if weights is not None and weights.shape != (shape := a.shape[1:] * (2 if name == "mahalanobis" else 1)):
        raise ValueError(f"expected {min(options)} of shape {shape}, got {weights.shape}")
    if name == "seuclidean" and weights is not None:
        weights = 1 / weights

    rows = max(1, _MAX_DIFFERENCES // max(b.size, 1))
    if len(a) <= rows:
        sums = _power_sums(a, b, weights, p)
    else:  # the backward pass computes each block's differences again
        blocks = [a[start : start + rows] for start in range(0, len(a), rows)]
        sums = joining.concatenate([checkpoint(_power_sums, block, b, weights, p) for block in blocks])
    return sums if name == "sqeuclidean" or p in (1, math.inf) else _power(sums, 1 / p)


def _estimated(name: str, points: Tensor) -> Tensor:
    """Return the default of V or of VI. It depends on the points, and so adds to their gradient."""
    if name == "seuclidean":
        return points.var(0, ddof=1)
    if len(points) <= points.shape[1]:
        raise ValueError(f"expected more points than dimensions to estimate VI, got shape {points.shape}")
    offsets = points - points.mean(0)
    return solving.inv(offsets.mT @ offsets / (len(points) - 1))


def _power_sums(a: Tensor, b: Tensor, weights: Tensor | None, p: float) -> Tensor:
    """Return the weighted sums of `|difference| ** p`, or the quadratic form of a matrix of weights."""
    differences = a[:, None] - b
    if p == math.inf:
        return abs(differences).max(-1)
    if weights is not None and weights.ndim == 2:
        return (differences @ weights * differences).sum(-1)
    # Unlike a power of `abs`, the product has the right second derivative at 0.
    terms = (
        differences * differences if p == 2 else abs(differences) if p == 1 else _power(abs(differences), p)
    )
    return (terms if weights is None else terms * weights).sum(-1)


def _power(x: Tensor, exponent: float) -> Tensor:
    """Return `x ** exponent`, with all derivatives 0 at 0."""
    return compare.keep(compare.where(x == 0, 1, x) ** exponent, x != 0)


def _cosine_distances(a: Tensor, b: Tensor) -> Tensor:
    a, b = (x / maths.sqrt((x * x).sum(1, keepdims=True)) for x in (a, b))
    y = 1 - a @ b.mT
    # Rounding may take it out of its range. Clipping it there must not flatten its derivatives.
    return y + (y.clip(0, 2) - y).detach()


__getattr__ = the_rest_of("scipy.spatial.distance")
