"""Matrix products of lazy arrays that are written as sums, and so are fused.

A product with a vector or a thin matrix does little arithmetic for each element that it reads. cuBLAS can then
do no better than a plain loop, and would need its operands in memory.
"""

import functools
import math

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.devices import CPU, Array
from tapegraph.compiler import lazy
from tapegraph.compiler.splits import MAX_UNROLLED
from tapegraph.compiler.symbols import Symbol

# Of a product's three lengths, the shortest must be one of a few, or the two shortest must multiply to little.
_FEW, _MAX_THIN = 4, 512
_MAX_TERMS, _MIN_RESULTS = 32, 2**15  # a sum of so few terms is written out if there are that many sums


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
    return lazy.reduce(terms.copy(), "sum", (terms.ndim + axis,), False)


def _sum_of_products(*factors: Symbol) -> Symbol:
    def add(total: Symbol, pair: tuple[Symbol, Symbol]) -> Symbol:
        return Symbol("fma", (*pair, total), total.dtype, ())

    return functools.reduce(add, zip(factors[2::2], factors[3::2], strict=True), factors[0] * factors[1])
