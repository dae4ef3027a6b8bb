"""One op for all elementwise special functions, and the table of their derivatives.

SciPy or CuPy gives the values. Each derivative is written in ops and in other entries of the table, so
every order works. All of it is in double precision, since many of the formulas cancel digits.
"""

import math
from collections.abc import Callable

from tapegraph.backend import scipy_library
from tapegraph.engine.op import Result
from tapegraph.engine.tensor import Tensor
from tapegraph.ops.arrays.creation import full
from tapegraph.ops.elementwise.arithmetic import sign
from tapegraph.ops.elementwise.compare import keep, where
from tapegraph.ops.elementwise.complex_numbers import is_complex
from tapegraph.ops.elementwise.maths import cos, exp, log, log1p, sin, trunc
from tapegraph.ops.elementwise.rules import UnfusedRule, conjugated
from tapegraph.ops.naming import recorded_as

Slope = Callable[..., Tensor]  # of the function's result, and then its arguments

_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)
_FAR = 100  # from here on, four terms of an asymptotic series are exact in double precision

# CuPy has these for real numbers. Its i0e, i1e, k0e and k1e are left out, because they overflow beyond 713.
_IN_CUPY = {
    *("erfc", "erfcx", "erfinv", "erfcinv", "ndtr", "log_ndtr", "ndtri"),
    *("gamma", "gammaln", "loggamma", "rgamma", "psi", "polygamma", "beta", "betaln"),
    *("gammainc", "gammaincc", "j0", "j1", "y0", "y1", "i0", "i1", "k0", "k1"),
    *("logit", "xlogy", "xlog1py", "entr"),
}


def evaluate(name: str, *args: Tensor) -> Tensor:
    """Return the function of that name, for float64 or complex128 tensors that broadcast."""
    return recorded_as(name, _evaluate)(name, *args)


def _evaluate(_name: str, *args: Tensor) -> Result:
    is_in_cupy = _name in _IN_CUPY and not any(map(is_complex, args))
    call = scipy_library.call if is_in_cupy else scipy_library.call_on_host
    found = call(f"special.{_name}", *[x.data for x in args])
    y = Tensor(found)

    def backward_by(slope: Slope) -> Callable[[Tensor], Tensor]:
        return UnfusedRule(lambda gy, *values: gy * conjugated(slope(*values)), y, *args)

    return y, (None, *[slope and backward_by(slope) for slope in SLOPES[_name]])


def _faddeeva_slope(exact: Tensor, square: Tensor, factor: complex, is_decayed: Tensor) -> Tensor:
    """Return `exact`, or where its two terms cancel, the series that wofz, erfcx and dawsn share.

    The series holds far from 0, in the directions in which the function has no exponential part.
    """
    is_far = is_decayed & (abs(square) > _FAR**2)
    u = 1 / where(is_far, square, 1)
    series = factor * u * (1 + 1.5 * u * (1 + 2.5 * u * (1 + 3.5 * u)))
    return where(is_far, series, exact)


def _wofz_slope(y: Tensor, z: Tensor) -> Tensor:
    is_decayed = (z.imag >= 0) | ((z * z).real > _FAR**2)
    return _faddeeva_slope(2j / _ROOT_PI - 2 * z * y, z * z, -1j / _ROOT_PI, is_decayed)


def _erfcx_slope(y: Tensor, x: Tensor) -> Tensor:
    return _faddeeva_slope(2 * x * y - 2 / _ROOT_PI, -x * x, 1 / _ROOT_PI, x.real >= 0)


def _dawsn_slope(y: Tensor, x: Tensor) -> Tensor:
    return _faddeeva_slope(1 - 2 * x * y, x * x, -0.5, (x * x).real > _FAR)


def _normal_density(x: Tensor) -> Tensor:
    return exp(-x * x / 2) / (_ROOT_2 * _ROOT_PI)


def _log_ndtr_slope(y: Tensor, x: Tensor) -> Tensor:
    """Return the density over `ndtr`. On the left both underflow, but `erfcx` is their ratio."""
    is_left = x.real < 0
    left, right = keep(x, is_left), keep(x, ~is_left)
    on_left = _ROOT_2 / _ROOT_PI / evaluate("erfcx", -left / _ROOT_2)
    return where(is_left, on_left, _normal_density(right) / evaluate("ndtr", right))


def _psi(x: Tensor) -> Tensor:
    return evaluate("psi", x)


def _psi_slope(y: Tensor, x: Tensor) -> Tensor:
    if is_complex(x):
        raise TypeError(
            "digamma has no derivative for complex numbers, nor gamma and its kin a second one, "
            "because SciPy's polygamma is real. Pass real numbers, or x.detach() for the values alone"
        )
    return _of_order("polygamma", 1, x)


def _rgamma_slope(y: Tensor, x: Tensor) -> Tensor:
    """Use the reflection formula on the left, where `psi` has a pole at each zero of `y`."""
    is_left = x.real < 0.5
    far_side, turn = where(is_left, 1 - x, x), math.pi * keep(x, is_left)
    psi = _psi(far_side)
    on_left = evaluate("gamma", where(is_left, far_side, 1)) * (cos(turn) - psi * sin(turn) / math.pi)
    return where(is_left, on_left, -y * psi)


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    is_finite = x != math.inf
    x = where(is_finite, x, 1)
    return keep(exp(evaluate("xlogy", a - 1, x) - x - evaluate("gammaln", a)), is_finite)


def _neighbours(name: str, below: float, above: float) -> Slope:
    """Return the slope of a Bessel function, which is a sum over the two neighbouring orders."""
    return lambda y, v, x: below * evaluate(name, v - 1, x) + above * evaluate(name, v + 1, x)


def _of_order(name: str, order: int, x: Tensor) -> Tensor:
    return evaluate(name, full((), order, x.dtype, x.device), x)


def spherical_jn_slope(n: Tensor, z: Tensor) -> Tensor:
    """Return the derivative of `spherical_jn` in a form that does not divide by `z`."""
    n = trunc(n)
    below, above = evaluate("spherical_jn", abs(n - 1), z), evaluate("spherical_jn", n + 1, z)
    return (n * below - (n + 1) * above) / (2 * n + 1)


def _ratio(x: Tensor, y: Tensor) -> Tensor:
    """Return `x / y`, with 0 for 0 / 0, since `xlogy(0, y)` is 0 for every `y`."""
    return x / where((x == 0) & (y == 0), 1, y)


# Each function has a slope for each argument, or None for an order, which must not be tracked.
SLOPES: dict[str, tuple[Slope | None, ...]] = {
    "erf": (lambda y, x: 2 / _ROOT_PI * exp(-x * x),),
    "erfc": (lambda y, x: -2 / _ROOT_PI * exp(-x * x),),
    "erfi": (lambda y, x: 2 / _ROOT_PI * exp(x * x),),
    "erfcx": (_erfcx_slope,),
    "dawsn": (_dawsn_slope,),
    "wofz": (_wofz_slope,),
    "erfinv": (lambda y, x: _ROOT_PI / 2 * exp(y * y),),
    "erfcinv": (lambda y, x: -_ROOT_PI / 2 * exp(y * y),),
    "ndtr": (lambda y, x: _normal_density(x),),
    "log_ndtr": (_log_ndtr_slope,),
    "ndtri": (lambda y, x: 1 / _normal_density(y),),
    "gamma": (lambda y, x: y * _psi(x),),
    "gammaln": (lambda y, x: _psi(x),),
    "loggamma": (lambda y, x: _psi(x),),
    "rgamma": (_rgamma_slope,),
    "psi": (_psi_slope,),
    "polygamma": (None, lambda y, n, x: evaluate("polygamma", n + 1, x)),
    "beta": (lambda y, a, b: y * (_psi(a) - _psi(a + b)), lambda y, a, b: y * (_psi(b) - _psi(a + b))),
    "betaln": (lambda y, a, b: _psi(a) - _psi(a + b), lambda y, a, b: _psi(b) - _psi(a + b)),
    "gammainc": (None, lambda y, a, x: _gamma_density(a, x)),
    "gammaincc": (None, lambda y, a, x: -_gamma_density(a, x)),
    "j0": (lambda y, x: -evaluate("j1", x),),
    "j1": (lambda y, x: (evaluate("j0", x) - _of_order("jv", 2, x)) / 2,),
    "y0": (lambda y, x: -evaluate("y1", x),),
    "y1": (lambda y, x: evaluate("y0", x) - y / x,),
    "i0": (lambda y, x: evaluate("i1", x),),
    "i1": (lambda y, x: (evaluate("i0", x) + _of_order("iv", 2, x)) / 2,),
    "i0e": (lambda y, x: evaluate("i1e", x) - sign(x) * y,),
    "i1e": (lambda y, x: (evaluate("i0e", x) + _of_order("ive", 2, x)) / 2 - sign(x) * y,),
    "k0": (lambda y, x: -evaluate("k1", x),),
    "k1": (lambda y, x: -evaluate("k0", x) - y / x,),
    "k0e": (lambda y, x: y - evaluate("k1e", x),),
    "k1e": (lambda y, x: y - evaluate("k0e", x) - y / x,),
    "jv": (None, _neighbours("jv", 0.5, -0.5)),
    "yv": (None, _neighbours("yv", 0.5, -0.5)),
    "yn": (None, lambda y, n, x: _neighbours("yn", 0.5, -0.5)(y, trunc(n), x)),
    "iv": (None, _neighbours("iv", 0.5, 0.5)),
    "ive": (None, lambda y, v, x: _neighbours("ive", 0.5, 0.5)(y, v, x) - sign(x) * y),
    "kv": (None, _neighbours("kv", -0.5, -0.5)),
    "kn": (None, lambda y, n, x: _neighbours("kv", -0.5, -0.5)(y, trunc(n), x)),
    "kve": (None, lambda y, v, x: _neighbours("kve", -0.5, -0.5)(y, v, x) + y),
    "hankel1": (None, _neighbours("hankel1", 0.5, -0.5)),
    "hankel2": (None, _neighbours("hankel2", 0.5, -0.5)),
    "spherical_jn": (None, lambda y, n, z: spherical_jn_slope(n, z)),
    "logit": (lambda y, x: 1 / (x * (1 - x)),),
    "xlogy": (lambda _, x, y: log(y), lambda _, x, y: _ratio(x, y)),
    "xlog1py": (lambda _, x, y: log1p(y), lambda _, x, y: _ratio(x, 1 + y)),
    "entr": (lambda y, x: -1 - log(x),),
}
