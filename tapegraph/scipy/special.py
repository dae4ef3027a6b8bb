"""`scipy.special` on tensors. `UFUNCS` maps each of SciPy's ufuncs that is differentiated to our function."""

import math
from typing import Any

import numpy as np
import scipy.special

from tapegraph.backend import dtypes
from tapegraph.backend.dtypes import DType
from tapegraph.engine.state import is_tracked
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import Function, Lacking, answering, as_arrays, in_place_of, the_rest_of
from tapegraph.ops import checks
from tapegraph.ops.arrays import layout
from tapegraph.ops.elementwise import activations, arithmetic, compare, maths
from tapegraph.ops.elementwise.complex_numbers import is_complex
from tapegraph.ops.stats import reductions
from tapegraph.scipy.promotion import cast, doubled, with_ndim
from tapegraph.scipy.special_functions import SLOPES, evaluate, spherical_jn_slope

# For real numbers these are ops already, which `tg.compile` fuses.
_FUSIBLE: dict[str, Function] = {
    "erf": maths.erf,
    "expit": maths.sigmoid,
    "log_expit": activations.logsigmoid,
}


def _samples(values: Any, tensors: list[Tensor]) -> list[Any]:
    """Return what promotes as the operands do. A Python number stays one, and so raises no precision."""
    return [
        value if type(value) in (int, float, complex) else np.empty(0, x.dtype)
        for value, x in zip(values, tensors, strict=True)
    ]


def _checked(name: str, *values: Any) -> tuple[list[Tensor], DType]:
    """Return the operands, and the dtype of SciPy's result. SciPy raises for a dtype that it refuses."""
    tensors = as_arrays(*values)
    if name in SLOPES and SLOPES[name][0] is None and is_tracked(tensors[0]):
        raise Lacking("a tracked first argument")
    if name == "ive" and is_complex(tensors[1]):  # its scale, exp(-|Re z|), has no complex derivative
        raise Lacking("complex numbers")
    return tensors, getattr(scipy.special, name)(*_samples(values, tensors)).dtype


def _elementwise(name: str, *values: Any) -> Tensor:
    tensors, dtype = _checked(name, *values)
    if name in _FUSIBLE and dtype.kind != "c":
        y: Tensor = _FUSIBLE[name](cast(tensors[0], dtype))
        return y
    return cast(evaluate(name, *map(doubled, tensors)), dtype)


def _in_place_of_ufunc(ufunc: np.ufunc) -> Function:
    def ours(*args: Any, **options: Any) -> Tensor:
        if given := [f"{key}=" for key, value in options.items() if value is not None]:
            raise Lacking(", ".join(given))
        if len(args) != ufunc.nin:
            raise Lacking(f"{len(args)} arguments")
        return _elementwise(ufunc.__name__, *args)

    ours.__name__ = ours.__qualname__ = ufunc.__name__
    return answering(ufunc, f"scipy.special.{ufunc.__name__}", ours)


UFUNCS: dict[np.ufunc, Function] = {
    ufunc: _in_place_of_ufunc(ufunc)
    for name in SLOPES | _FUSIBLE
    if isinstance(ufunc := getattr(scipy.special, name), np.ufunc)
}
globals().update({ufunc.__name__: ours for ufunc, ours in UFUNCS.items()})
digamma, jn = UFUNCS[scipy.special.psi], UFUNCS[scipy.special.jv]


@in_place_of("scipy.special")
def polygamma(n: Any, x: Any) -> Tensor:
    """The `n`th derivative of `digamma`."""
    return _elementwise("polygamma", n, x)


@in_place_of("scipy.special")
def spherical_jn(n: Any, z: Any, derivative: bool = False) -> Tensor:
    """The spherical Bessel function of the first kind, or its derivative."""
    if not derivative:
        return _elementwise("spherical_jn", n, z)
    tensors, dtype = _checked("spherical_jn", n, z)
    return cast(spherical_jn_slope(*map(doubled, tensors)), dtype)


@in_place_of("scipy.special")
def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """`log(sum(b * exp(a)))`, without overflow. With `return_sign`, that of the sum's size, and its sign."""
    given = [a, 1.0 if b is None else b]
    tensors = as_arrays(*given)
    dtype = np.result_type(*_samples(given, tensors), 1.0) if b is not None else _float_for(tensors[0])
    x, weights = (with_ndim(cast(each, dtype), 1) for each in tensors)
    if not x.size:
        raise Lacking("an empty array")
    if b is None and not return_sign and not is_complex(x):
        return reductions.logsumexp(x, axis, keepdims=keepdims)

    top = compare.where(weights != 0, x.real, -math.inf).detach().max(axis, keepdims=True)
    top = compare.keep(top, compare.isfinite(top))
    # A term of weight 0 stays in the sum, for that weight's gradient, but it must not overflow.
    shifted, limit = x - top, math.log(dtypes.largest(top.dtype)) - 1
    shifted = compare.where((weights != 0) | (shifted.real < limit), shifted, limit)
    total = (weights * maths.exp(shifted)).sum(axis, keepdims=keepdims)
    y = maths.log(abs(total) if return_sign else total) + top.reshape(total.shape)
    return (y, arithmetic.sign(total)) if return_sign else y


def _float_for(x: Tensor) -> DType:
    return x.dtype if x.dtype in dtypes.INEXACT else dtypes.float64


@in_place_of("scipy.special")
def softmax(x: Any, axis: Any = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along the axes, by default all."""
    return _along_axes(activations.softmax, x, axis)


@in_place_of("scipy.special")
def log_softmax(x: Any, axis: Any = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _along_axes(activations.log_softmax, x, axis)


def _along_axes(function: Function, values: Any, axis: Any) -> Tensor:
    """Apply a function of the last axis to any axes, by merging them into one."""
    (x,) = as_arrays(values)
    if is_complex(x):
        raise Lacking("complex numbers")
    axes = checks.many_axes(axis, x.ndim)
    kept = x.ndim - len(axes)
    moved = layout.moveaxis(cast(x, dtypes.floating(x.dtype)), axes, range(kept, x.ndim))
    rows = moved.reshape((*moved.shape[:kept], math.prod(moved.shape[kept:])))
    return layout.moveaxis(function(rows).reshape(moved.shape), range(kept, x.ndim), axes)


__getattr__ = the_rest_of("scipy.special")
