"""`math` and `cmath`, on tensors without axes."""

import functools
import importlib
import math
import operator
from typing import Any

from tapegraph.backend.devices import CPU
from tapegraph.engine.state import is_tracked, local, whole_of
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy import names
from tapegraph.numpy.namespace import Function, as_arrays, tensors_in
from tapegraph.ops.matrices.norms import norm
from tapegraph.ops.stats import reductions
from tapegraph.utils.trees import map_leaves

_IN_BOTH = "acos acosh asin asinh atan atanh cos cosh exp log10 sin sinh sqrt tan tanh"
_ONLY_REAL = "atan2 cbrt copysign degrees exp2 expm1 fabs fmod log1p log2 modf radians"
_IN_SCIPY = {"erf": "erf", "erfc": "erfc", "gamma": "gamma", "lgamma": "gammaln"}
_WITHOUT_GRADIENT = {"ceil", "floor", "isclose", "isfinite", "isinf", "isnan", "trunc"}


def _special(name: str, x: Tensor) -> Any:
    return getattr(importlib.import_module("tapegraph.scipy.special"), name)(x)


def _log(x: Any, base: Any = None) -> Any:
    log = names.find("log")
    return log(x) if base is None else log(x) / log(base)


def _of_complex(function: Function, *args: Any) -> Any:
    return function(*[x + 0j for x in args])


_SHARED: dict[str, Function] = {"log": _log, **{name: names.find(name) for name in _IN_BOTH.split()}}
_OURS: dict[str, dict[str, Function]] = {
    "math": {
        **_SHARED,
        **{name: names.find(name) for name in _ONLY_REAL.split()},
        **{name: functools.partial(_special, theirs) for name, theirs in _IN_SCIPY.items()},
        "dist": lambda p, q: norm(operator.sub(*as_arrays(p, q))),
        "fsum": lambda values: reductions.sum(as_arrays(values)[0]),
        "hypot": lambda *sides: norm(as_arrays(sides)[0]),
        "pow": names.find("float_power"),
    },
    "cmath": {
        **{name: functools.partial(_of_complex, function) for name, function in _SHARED.items()},
        "phase": names.find("angle"),
        "polar": lambda z: (abs(z), names.find("angle")(z)),
        "rect": lambda r, phi: r * names.find("exp")(1j * phi),
    },
}


def _number(x: Any) -> Any:
    return (x.tolist() if x.size > 1 else x.item()) if isinstance(x, Tensor) else x


def find(name: str, real: Any, library: str) -> Any:
    """Return what that name of `math` or `cmath` is to mean."""
    ours = _OURS[library].get(name)
    if ours is None and name not in _WITHOUT_GRADIENT:
        return real

    def call(*args: Any, **kwargs: Any) -> Any:
        if real is math.fsum:  # it may be given a generator
            args = tuple([x if isinstance(x, Tensor) else list(x) for x in args])
        if not (given := tensors_in(args)):
            return real(*args, **kwargs)
        # Where the values are at hand, Python's function sees them too, and raises outside its domain.
        if ours is None or (
            local.state.tracer is None and all(x._device == CPU and whole_of(x) is x for x in given)
        ):
            number = real(*map_leaves(_number, args), **kwargs)
            if ours is None or not any(map(is_tracked, given)):
                return number
        return ours(*args, **kwargs)

    return call
