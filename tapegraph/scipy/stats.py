"""`scipy.stats` on tensors: the normal distributions, in float64 as in SciPy."""

import functools
import math
from typing import Any

import numpy as np
import scipy.stats

from tapegraph.engine.tensor import Tensor
from tapegraph.numpy import namespace
from tapegraph.numpy.namespace import Function, Lacking, answering, the_rest_of
from tapegraph.ops.arrays import arranging, creation, layout
from tapegraph.ops.elementwise import compare, maths
from tapegraph.ops.matrices import factors
from tapegraph.scipy.linalg_ops import solve_triangular
from tapegraph.scipy.promotion import real_doubles, with_ndim
from tapegraph.scipy.special_functions import evaluate

_LOG_ROOT_2_PI = math.log(2 * math.pi) / 2
_UNDERFLOWS = 40  # the z-score from which the density is 0 in float64


class _Distribution:
    """One of SciPy's distributions, with our own version of some methods. Calling it freezes it."""

    __slots__ = ("_methods", "_name", "_real")

    def __init__(self, name: str, **methods: Function) -> None:
        self._name, self._real, self._methods = f"scipy.stats.{name}", getattr(scipy.stats, name), methods

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._real, name)
        return answering(found, f"{self._name}.{name}", self._methods.get(name)) if callable(found) else found

    def __reduce__(self) -> str:
        return self._name.rpartition(".")[2]

    def __call__(self, *args: Any, **options: Any) -> "_Frozen":
        return _Frozen(self, args, options)


class _Frozen:
    """A distribution with its parameters. It is ours even if they hold no tensor, since `x` may be one."""

    __slots__ = ("_args", "_distribution", "_options", "_seed")

    def __init__(self, distribution: _Distribution, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        # SciPy's object is made anew for each use, so the random state must live here.
        if len(args) > 3:
            args, options["seed"] = args[:3], args[3]
        seed = options.pop("seed", None)
        seed = np.random.RandomState(seed) if isinstance(seed, int | np.integer) else seed
        self._distribution, self._args, self._options = distribution, args, options
        self._seed = {} if seed is None else {"seed": seed}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        distribution, given = self._distribution, (self._args, self._options | self._seed)
        if name in distribution._methods:
            return functools.partial(self._call, getattr(distribution, name))
        what = f"{distribution._name}(...).{name}"
        found = getattr(
            namespace.on_values(distribution._real, what, *given, namespace.GIVE_IT_A_GRADIENT), name
        )
        if not callable(found):
            return found
        return functools.partial(answering(lambda _, *args, **options: found(*args, **options), what), given)

    def _call(self, method: Function, *args: Any, **options: Any) -> Any:
        """Call a method of one argument, which may come by its keyword."""
        (x,) = (*args, *options.values())
        return method(x, *self._args, **self._options)


def _checked_scale(scale: Tensor) -> Tensor:
    """Return NaN where a scale is not positive. It is a product, so that the gradient is NaN too."""
    return scale * compare.where(scale > 0, creation.ones_like(scale), math.nan)


def _standardised(x: Any, loc: Any, scale: Any) -> tuple[Tensor, Tensor]:
    """Return the z-scores and the scale. An infinite `x`, such as a bin's open end, passes no gradient."""
    x, loc, scale = real_doubles(x, loc, scale)
    is_infinite, scale = compare.isinf(x), _checked_scale(scale)
    z = (compare.keep(x, ~is_infinite) - loc) / scale
    return compare.where(is_infinite, x.detach() + z.detach(), z), scale


def _normal_logpdf(x: Any, loc: Any = 0, scale: Any = 1) -> Tensor:
    z, scale = _standardised(x, loc, scale)
    return -z * z / 2 - _LOG_ROOT_2_PI - maths.log(scale)


def _normal_pdf(x: Any, loc: Any = 0, scale: Any = 1) -> Tensor:
    z, scale = _standardised(x, loc, scale)
    z = compare.clip(z, -_UNDERFLOWS, _UNDERFLOWS)  # or an infinite one would make the derivatives NaN
    density: Tensor = maths.exp(-z * z / 2 - _LOG_ROOT_2_PI) / scale
    return density


def _normal_tail(name: str, side: int) -> Function:
    return lambda x, loc=0, scale=1: evaluate(name, side * _standardised(x, loc, scale)[0])


def _normal_quantile(side: int, q: Any, loc: Any = 0, scale: Any = 1) -> Tensor:
    p, centre, width = real_doubles(q, loc, scale)
    return centre + side * _checked_scale(width) * evaluate("ndtri", p)


def _multivariate_logpdf(x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Tensor:
    """Return the log density. Like SciPy's, it reads only the lower triangle of `cov`."""
    if allow_singular or isinstance(cov, scipy.stats.Covariance):
        raise Lacking("allow_singular=True" if allow_singular else "a Covariance object")
    points, centre, spread = real_doubles(x, 0 if mean is None else mean, 1 if cov is None else cov)
    n = len(spread) if mean is None and spread.ndim == 2 else centre.size
    if n == 1:
        centre, spread = centre.reshape(()), spread.reshape(())
    if centre.ndim > 1 or spread.shape not in ((), (n,), (n, n)):
        raise ValueError(
            f"expected a mean (n,) and a cov (n, n), (n,) or (), got {centre.shape} and {spread.shape}"
        )
    points = points[:, None] if n == 1 and points.ndim == 1 else with_ndim(points, 1)
    offsets = points - layout.broadcast_to(centre, n)
    if offsets.shape[-1] != n:
        raise ValueError(f"expected x of shape (..., {n}), got {points.shape}")
    factor = factors.cholesky(spread if spread.ndim == 2 else arranging.diag(layout.broadcast_to(spread, n)))
    z = solve_triangular(factor, offsets.reshape(-1, n).mT, True)
    y = -(z * z).sum(0) / 2 - maths.log(arranging.diag(factor)).sum() - n * _LOG_ROOT_2_PI
    return y.reshape(offsets.shape[:-1]).squeeze()


norm = _Distribution(
    "norm",
    logpdf=_normal_logpdf,
    pdf=_normal_pdf,
    cdf=_normal_tail("ndtr", 1),
    sf=_normal_tail("ndtr", -1),
    logcdf=_normal_tail("log_ndtr", 1),
    logsf=_normal_tail("log_ndtr", -1),
    ppf=functools.partial(_normal_quantile, 1),
    isf=functools.partial(_normal_quantile, -1),
)
multivariate_normal = _Distribution(
    "multivariate_normal",
    logpdf=_multivariate_logpdf,
    pdf=lambda *args, **options: maths.exp(_multivariate_logpdf(*args, **options)),
)

__getattr__ = the_rest_of("scipy.stats")
