"""`math`, on tensors without axes."""

import functools
import importlib
import operator
from typing import Any

from tapegraph.engine.tensor import Tensor
from tapegraph.numpy import names
from tapegraph.numpy.namespace import Function, as_arrays, tensors_in
from tapegraph.ops.matrices.norms import norm
from tapegraph.utils.trees import map_leaves

_AS_IN_NUMPY = """
    acos acosh asin asinh atan atan2 atanh cbrt copysign cos cosh degrees exp exp2 expm1 fabs fmod log10 log1p
    log2 modf radians sin sinh sqrt tan tanh
"""
_AS_IN_SCIPY = {"erf": "erf", "erfc": "erfc", "gamma": "gamma", "lgamma": "gammaln"}
_WITHOUT_GRADIENT = {"ceil", "floor", "isclose", "isfinite", "isinf", "isnan", "trunc"}


def _special(name: str, x: Tensor) -> Any:
    return getattr(importlib.import_module("tapegraph.scipy.special"), name)(x)


def _log(x: Any, base: Any = None) -> Any:
    log = names.find("log")
    return log(x) if base is None else log(x) / log(base)


def _on_numbers(real: Function, *args: Any, **kwargs: Any) -> Any:
    return real(*map_leaves(lambda x: x.item() if isinstance(x, Tensor) else x, args), **kwargs)


_OURS: dict[str, Function] = {
    **{name: names.find(name) for name in _AS_IN_NUMPY.split()},
    **{name: functools.partial(_special, theirs) for name, theirs in _AS_IN_SCIPY.items()},
    "dist": lambda p, q: norm(operator.sub(*as_arrays(p, q))),
    "fsum": lambda values: as_arrays(values)[0].sum(),
    "hypot": lambda *sides: norm(as_arrays(sides)[0]),
    "log": _log,
    "pow": names.find("float_power"),
}


def find(name: str, real: Any) -> Any:
    """Return what that name of `math` is to mean."""
    ours = functools.partial(_on_numbers, real) if name in _WITHOUT_GRADIENT else _OURS.get(name)
    if ours is None:
        return real

    def call(*args: Any, **kwargs: Any) -> Any:
        if name == "fsum":  # it may be given a generator
            args = tuple([x if isinstance(x, Tensor) else list(x) for x in args])
        return (ours if tensors_in(args) else real)(*args, **kwargs)

    return call
