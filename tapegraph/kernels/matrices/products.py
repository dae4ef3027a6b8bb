"""Matrix products, with or without a bias, on either device."""

import math
from collections.abc import Callable

import numpy as np

from tapegraph.backend import blas, copying
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.elementwise import cast, widen
from tapegraph.backend.plans import Operands, planned
from tapegraph.compiler import fused, lazy, lazy_sums
from tapegraph.kernels.reductions import reduce

# From two arrays, it gives the matrices to multiply and the shape that their product is to have.
Arrange = Callable[[Array, Array], tuple[Array, Array, Shape]]


def as_rows(x: Array) -> Array:
    return x if x.ndim == 2 else copying.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def times_transposed(x: Array, w: Array) -> tuple[Array, Array, Shape]:
    """Arrange `x @ w.T`, for a matrix `w`."""
    return as_rows(x), w.T, (*x.shape[:-1], len(w))


def times(x: Array, w: Array) -> tuple[Array, Array, Shape]:
    """Arrange `x @ w`, for a matrix `w`."""
    return as_rows(x), w, (*x.shape[:-1], w.shape[1])


def over_rows(a: Array, b: Array) -> tuple[Array, Array, Shape]:
    """Arrange `a.T @ b`, where all axes but the last are rows."""
    return as_rows(a).T, as_rows(b), (a.shape[-1], b.shape[-1])


def second_transposed(a: Array, b: Array) -> tuple[Array, Array, Shape]:
    """Arrange `a @ b.mT`, for batches of one shape."""
    return a, b.swapaxes(-1, -2), (*a.shape[:-1], b.shape[-2])


def first_transposed(a: Array, b: Array) -> tuple[Array, Array, Shape]:
    """Arrange `a.mT @ b`, for batches of one shape."""
    return a.swapaxes(-1, -2), b, (*a.shape[:-2], a.shape[-1], b.shape[-1])


def product(a: Array, b: Array, arrange: Arrange, tf32: bool, dtype: DType | None = None) -> Array:
    """Return the product that `arrange` gives. A GPU takes those views only while it plans."""
    if type(a) is np.ndarray or type(a) is lazy.LazyArray:
        return _arranged((a, b), arrange, tf32, dtype)
    return _product_on_gpu((a, b), arrange, tf32, dtype)


def matmul(a: Array, b: Array, tf32: bool, dtype: DType | None = None) -> Array:
    """Return `blas.matmul`, also of lazy arrays."""
    if type(a) is not lazy.LazyArray:
        return blas.matmul(a, b, tf32, dtype)
    if lazy_sums.is_thin(a, b):
        return cast(lazy_sums.multiply(a, b), a.dtype if dtype is None else dtype)
    return a.namespace.on_real(lambda a, b: blas.matmul(a, b, tf32, dtype), a, b)


def _arranged(operands: Operands, arrange: Arrange, tf32: bool, dtype: DType | None) -> Array:
    a, b, shape = arrange(*operands)
    return matmul(a, b, tf32, dtype).reshape(shape)


@planned
def _product_on_gpu(
    operands: Operands, arrange: Arrange, tf32: bool, dtype: DType | None
) -> Callable[[Operands], Array]:
    a, b, shape = arrange(*operands)
    are_views = all(x.data.ptr == own.data.ptr for x, own in zip((a, b), operands, strict=True))
    direct = blas.plan_direct(a, b, tf32, dtype, shape) if are_views else None
    return direct or (lambda given: _arranged(given, arrange, tf32, dtype))


def affine(x: Array, weight: Array, bias: Array | None, tf32: bool = False) -> Array:
    """Return `x @ weight.T + bias`, for a matrix `weight`. A GPU adds the bias as it stores the product."""
    if bias is None:
        return product(x, weight, times_transposed, tf32)
    if type(x) is not np.ndarray:
        return _affine_on_gpu((x, weight, bias), tf32)
    y = widen(as_rows(x)) @ widen(weight).T
    y += widen(bias)
    return cast(y, x.dtype).reshape(*x.shape[:-1], len(weight))


@planned
def _affine_on_gpu(operands: Operands, tf32: bool) -> Callable[[Operands], Array]:
    dtype = operands[0].dtype

    def in_two_steps(given: Operands) -> Array:
        return fused.evaluate("add", dtype, [product(given[0], given[1], times_transposed, tf32), given[2]])

    return blas.plan_with_bias(operands, tf32, _affine_on_gpu) or in_two_steps


def sum_of_rows(x: Array, dtype: DType) -> Array:
    """Return the sum over all axes but the last, in that dtype."""
    if fused.should_fuse(x):
        return reduce.sum_to((x,), x.shape[-1:], dtype, fused.single, "cast", x.dtype)
    return cast(reduce.reduce(widen(as_rows(x)), "sum", (0,)), dtype)
