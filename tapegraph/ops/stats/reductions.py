"""Reductions over `axis`, which is one axis, several, or None for all. 16-bit floats sum in float32."""

import builtins
import functools
import math
from collections.abc import Callable

from tapegraph.backend import devices, dtypes
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType, DTypeLike
from tapegraph.backend.elementwise import cast, widen
from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, declares, op
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.reductions import moments, scans
from tapegraph.kernels.reductions.reduce import reduce
from tapegraph.ops import checks
from tapegraph.ops.arrays.layout import broadcast_to, flip, moveaxis
from tapegraph.ops.checks import Axes
from tapegraph.ops.elementwise.activations import softmax
from tapegraph.ops.elementwise.compare import isnan, keep, where
from tapegraph.ops.elementwise.rules import conjugated
from tapegraph.ops.operands import overflow_safe, rounded_as, wide
from tapegraph.ops.stats.running_products import others, running_products
from tapegraph.utils.errors import named


class _Reduction:
    """The shapes of one reduction. It holds no array, so a closure can keep it for free."""

    def __init__(self, shape: Shape, own: DType, axes: Shape, keepdims: bool, asked: DType | None) -> None:
        self.shape, self.axes, self.keepdims, self._asked = shape, axes, keepdims, asked
        self.count = math.prod([shape[each] for each in axes])
        self.kept: Shape = tuple([1 if each in axes else n for each, n in enumerate(shape)])
        self.dtype: DType = own if asked is None else asked
        if asked is not None:
            dtypes.require_same_field(own, asked)

    def run(self, method: str, x: Tensor) -> Tensor:
        """The array method of that name."""
        return self.finish(reduce(cast(x._array, self.dtype), method, self.axes, self.keepdims))

    def variance(self, x: Tensor, ddof: float, is_root: bool) -> tuple[Tensor, moments.Centre | None]:
        """Return the variance or its square root, and what was found of the mean."""
        array = x.data if x.dtype in dtypes.INEXACT else cast(x.data, dtypes.float64)
        if self.count <= builtins.max(ddof, 0):  # which gives NaN or infinity, and NumPy's warning
            method = getattr(widen(array), "std" if is_root else "var")
            return self.finish(method(axis=self.axes, ddof=ddof)), None
        y, centre = moments.variance(array, self.axes, float(ddof), is_root)
        return self.finish(y), centre

    def finish(self, result: Array) -> Tensor:
        """Give a result its dtype, and its shape, whether or not it has kept the reduced axes."""
        if self.axes and self.keepdims != (result.ndim == len(self.shape)):
            result = result.reshape(self.kept) if self.keepdims else result.squeeze(self.axes)
        is_fixed = self.dtype in dtypes.FLOATS or self._asked is not None
        return Tensor(cast(result, self.dtype) if is_fixed else result)

    def align(self, y: Tensor) -> Tensor:
        """A result, or its gradient, shaped to broadcast against the input."""
        return y if y._array.shape in (self.kept, ()) else y.reshape(self.kept)

    def spread(self, y: Tensor) -> Tensor:
        if local.state.graphs:
            return broadcast_to(self.align(y), self.shape)
        return Tensor(devices.xp_of(y._array).broadcast_to(self.align(y)._array, self.shape))

    def rows(self, x: Tensor) -> Tensor:
        """`x` with the reduced axes merged to make the last one."""
        moved = moveaxis(x, self.axes, range(-len(self.axes), 0))
        return moved.reshape(*moved.shape[: x.ndim - len(self.axes)], self.count)

    def by_rows(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply a function of the last axis to `rows`, and undo the merging."""
        y = function(self.rows(x))
        y = y.reshape(*y.shape[:-1], *[self.shape[each] for each in self.axes])
        return moveaxis(y, range(-len(self.axes), 0), self.axes)

    def require_order(self) -> None:
        """Raise unless there is a largest element to find."""
        dtypes.require_real(self.dtype)
        if self.count == 0:
            raise ValueError(f"expected at least one element along axes {self.axes}, got shape {self.shape}")


_cached_reduction = functools.lru_cache(maxsize=1024)(_Reduction)


def _reduction_of(x: Tensor, axis: Axes, keepdims: bool, dtype: DTypeLike = None) -> _Reduction:
    shape, asked = x._array.shape, None if dtype is None else dtypes.resolve(dtype)
    return _cached_reduction(shape, x._array.dtype, checks.many_axes(axis, len(shape)), bool(keepdims), asked)


def _for_total(x: Tensor, asked: DTypeLike) -> DTypeLike:
    """Return the dtype to ask for a sum or a product, which may not fit in its terms' own."""
    own = x._array.dtype
    return asked if asked is not None or overflow_safe(own) is own else overflow_safe(own)


@op(higher_order=True)
@declares(keeps_nothing=True)
def sum(x: Operand, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False) -> Result:
    """The sum."""
    x = as_tensor(x)
    reduction = _reduction_of(x, axis, keepdims, _for_total(x, dtype))
    return reduction.run("sum", x), reduction.spread


@op(higher_order=True)
@declares(keeps_nothing=True)
def mean(x: Operand, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False) -> Result:
    """The mean."""
    x = as_tensor(x)
    reduction = _reduction_of(x, axis, keepdims, dtype)
    return reduction.run("mean", x), lambda gy: reduction.spread(gy / (reduction.count or 1))


@op(higher_order=True)
def prod(x: Operand, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False) -> Result:
    """The product. Its derivatives are right at zeros too."""
    x = as_tensor(x)
    reduction = _reduction_of(x, axis, keepdims, _for_total(x, dtype))
    work = dtypes.accumulator(reduction.dtype)
    if work in dtypes.INEXACT and x.size:
        rows = widen(cast(reduction.rows(x).data, reduction.dtype))
        y = reduction.finish(scans.product(rows).reshape(reduction.kept))
    else:
        y = reduction.run("prod", x)
    return (
        y,
        lambda gy: reduction.align(gy) * reduction.by_rows(others, conjugated(x).astype(work, copy=False)),
    )


def _extreme(method: str, x: Tensor, axis: Axes, keepdims: bool) -> Result:
    reduction = _reduction_of(x, axis, keepdims)
    reduction.require_order()
    y = reduction.run(method, x)

    def backward(gy: Tensor) -> Tensor:
        ties = (x == reduction.align(y)) | isnan(x)
        count = sum(ties, reduction.axes, keepdims=True).astype(dtypes.accumulator(gy.dtype))
        return keep(reduction.align(gy) / count, ties)

    return y, backward


@op(higher_order=True)
def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Result:
    """The largest element, or NaN if there is one. Ties share the gradient equally."""
    return _extreme("max", as_tensor(x), axis, keepdims)


@op(higher_order=True)
def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Result:
    """The smallest element, or NaN if there is one. Ties share the gradient equally."""
    return _extreme("min", as_tensor(x), axis, keepdims)


def _position(method: str, x: Tensor, axis: int | None, keepdims: bool) -> Result:
    axis = None if axis is None else checks.one_axis(axis, x.ndim)
    _reduction_of(x, axis, keepdims).require_order()
    return Tensor(getattr(widen(x.data), method)(axis=axis, keepdims=keepdims)), None


@op
def argmax(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Result:
    """The index of the first largest element, along one axis or in the flattened tensor."""
    return _position("argmax", as_tensor(x), axis, keepdims)


@op
def argmin(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Result:
    """The index of the first smallest element, along one axis or in the flattened tensor."""
    return _position("argmin", as_tensor(x), axis, keepdims)


@op
def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Result:
    """Whether some element is non-zero."""
    x = as_tensor(x)
    return _reduction_of(x, axis, keepdims, bool).run("any", x), None


@op
def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Result:
    """Whether every element is non-zero."""
    x = as_tensor(x)
    return _reduction_of(x, axis, keepdims, bool).run("all", x), None


@op(higher_order=True)
def deviations(x: Tensor, axes: Shape, _centre: moments.Centre | None = None) -> Result:
    """Floats less their mean along `axes`, without the rounding of that mean. 16 bits give float32."""
    return Tensor(moments.deviations(x.data, axes, _centre)), lambda gy: deviations(gy, axes)


@op(higher_order=True)
def var(x: Operand, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Result:
    """The variance: the summed squared deviations over `count - ddof`."""
    x = as_tensor(x)
    reduction = _reduction_of(x, axis, keepdims)
    divisor = builtins.max(reduction.count - ddof, 0)
    y, centre = reduction.variance(x, ddof, is_root=False)
    return y, lambda gy: deviations(x, reduction.axes, centre) * reduction.align(wide(gy) / (divisor / 2))


@op(higher_order=True)
def std(x: Operand, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Result:
    """The square root of `var`. The gradient is 0 where it is 0."""
    x = as_tensor(x)
    reduction = _reduction_of(x, axis, keepdims)
    divisor = builtins.max(reduction.count - ddof, 0)
    y, centre = reduction.variance(x, ddof, is_root=True)

    def backward(gy: Tensor) -> Tensor:
        standard = deviations(x, reduction.axes, centre) / reduction.align(where(y == 0, 1, y))
        return standard * reduction.align(keep(wide(gy), y != 0) / divisor)

    return y, backward


@op(higher_order=True)
def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Result:
    """`log(sum(exp(x)))`, without overflow. Where all are -inf it is -inf, with gradient 0."""
    x = as_tensor(x)
    reduction = _reduction_of(x, axis, keepdims, dtypes.floating(x.dtype))
    reduction.require_order()
    xp, array = devices.xp_of(x._array), cast(x.data, dtypes.accumulator(reduction.dtype))
    top = reduce(array, "max", reduction.axes, keepdims=True)
    is_finite = xp.isfinite(top)
    powers = xp.exp(xp.where(is_finite, array, 0) - xp.where(is_finite, top, 0))
    y = reduction.finish(top + xp.log(reduce(powers, "sum", reduction.axes, keepdims=True)))
    return y, lambda gy: reduction.align(gy) * reduction.by_rows(softmax, x)


@op(higher_order=True)
def cumsum(x: Operand, axis: int | None = None) -> Result:
    """Running sums along one axis, or along the flattened tensor."""
    x = as_tensor(x)
    shape, along = x.shape, 0 if axis is None else checks.one_axis(axis, x.ndim)
    y = Tensor(scans.sums(cast(x.data.ravel() if axis is None else x.data, overflow_safe(x.dtype)), along))
    return y, lambda gy: flip(cumsum(flip(gy, along), along), along).reshape(shape)


@named
def cumprod(x: Operand, axis: int | None = None) -> Tensor:
    """Running products along one axis, or the flattened tensor. Its derivatives are right at zeros too."""
    x, along = checks.with_axis(as_tensor(x), axis)
    return rounded_as(moveaxis(running_products(wide(moveaxis(x, along, -1))), -1, along), x)
