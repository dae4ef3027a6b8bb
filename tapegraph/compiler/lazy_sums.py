"""Reductions of lazy arrays, and the matrix products that are written as sums so that they are fused.

A product with a vector or a thin matrix does little arithmetic for each element that it reads. cuBLAS can
then do no better than a plain loop, and would need its operands in memory.
"""

import functools
import math
import operator

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.devices import CPU, Array, Shape
from tapegraph.compiler import lazy
from tapegraph.compiler.splits import MAX_UNROLLED
from tapegraph.compiler.symbols import Symbol

# Of a product's three lengths, the shortest may be this, or else the two shortest may multiply to that.
_FEW, _MAX_THIN = 4, 512
_MAX_TERMS, _MIN_RESULTS = 32, 2**15  # a sum of so few terms is written out if there are that many sums


def reduce(x: lazy.LazyArray, method: str, axes: Shape, keepdims: bool) -> Array:
    """Reduce as the array method of that name does. A float keeps its dtype."""
    trace, count = x.memory.trace, math.prod([x.shape[axis] for axis in axes])
    if method in ("any", "all"):
        hits = reduce(lazy.call("not_equal" if method == "any" else "equal", x, 0), "sum", axes, keepdims)
        return lazy.call("not_equal" if method == "any" else "equal", hits, 0)
    if x.dtype.kind == "c" and method in ("sum", "mean"):
        return lazy.apply(
            [reduce(each, method, axes, keepdims) for each in (x.real, x.imag)], lazy.complex_of
        )[0]
    if not (method == "sum" or (x.dtype in dtypes.FLOATS and method in ("mean", "max", "min"))):
        return lazy.through(trace, operator.methodcaller(method, axis=axes, keepdims=keepdims), x)
    dtype = x.dtype if x.dtype in dtypes.FLOATS else np.zeros(0, x.dtype).sum().dtype
    wide, kept = x.astype(dtypes.accumulator(dtype), copy=False), kept_shape(x.shape, axes)
    total = trace.builder.reduce(wide.read(), "sum" if method == "mean" else method, x.shape, x.order, axes)
    y = lazy.wrapped(trace, total, kept, x.order)
    y = (y / count if method == "mean" else y).astype(dtype, copy=False)
    return y if keepdims else y.squeeze(axes)


def kept_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple([1 if axis in axes else n for axis, n in enumerate(shape)])


def is_thin(a: Array, b: Array) -> bool:
    """Return whether `a @ b` should be fused. NumPy would store every term, so on a CPU it never is."""
    if lazy.trace_among([a, b]).device == CPU or not (a.size and b.size):
        return False
    if a.dtype != b.dtype or a.dtype not in (dtypes.float32, dtypes.float64):
        return False
    shortest, middle, _ = sorted(
        [a.shape[-2] if a.ndim > 1 else 1, a.shape[-1], b.shape[-1] if b.ndim > 1 else 1]
    )
    return shortest <= _FEW or (shortest <= MAX_UNROLLED and shortest * middle <= _MAX_THIN)


def multiply(a: Array, b: Array) -> Array:
    """Return `a @ b`."""
    trace, added = lazy.trace_among([a, b]), (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    a, b = (lazy.adopted(trace, x) for x in (a, b))
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    shape, count = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.shape[-1]
    if count <= MAX_UNROLLED or (count <= _MAX_TERMS and math.prod(shape) >= _MIN_RESULTS):
        pairs = [x for k in range(count) for x in (a[..., k : k + 1], b[..., k : k + 1, :])]
        y = lazy.apply(pairs, _sum_of_products)[0]
    else:
        y = _by_reducing(a, b)
    return y.copy().squeeze([len(shape) + axis for axis in added])


def _by_reducing(a: Array, b: Array) -> Array:
    """Sum the terms, laid out so that neighbouring threads read neighbours in the larger operand."""
    if b.size > a.size:
        return _by_reducing(b.swapaxes(-1, -2), a.swapaxes(-1, -2)).swapaxes(-1, -2)
    if a.shape[-2] == 1 or abs(a.strides[-1]) <= abs(a.strides[-2]):
        terms, axis = a[..., None] * b[..., None, :, :], -2
    else:
        terms, axis = a.swapaxes(-1, -2)[..., None] * b[..., None, :], -3
    return reduce(terms.copy(), "sum", (terms.ndim + axis,), False)


def _sum_of_products(*factors: Symbol) -> Symbol:
    def add(total: Symbol, pair: tuple[Symbol, Symbol]) -> Symbol:
        return Symbol("fma", (*pair, total), total.dtype, ())

    return functools.reduce(add, zip(factors[2::2], factors[3::2], strict=True), factors[0] * factors[1])
