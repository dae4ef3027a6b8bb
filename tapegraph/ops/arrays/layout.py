"""Ops that keep the values and change their shape, order, dtype or device."""

import functools
import math
from collections.abc import Sequence

from tapegraph.backend import copying, devices, dtypes
from tapegraph.backend.devices import Shape
from tapegraph.backend.dtypes import DTypeLike
from tapegraph.compiler import pointwise
from tapegraph.engine.create import as_tensor
from tapegraph.engine.op import Result, declares, op
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.ops import checks
from tapegraph.ops.checks import Axes
from tapegraph.utils.errors import named

# Caches the checks of a view's settings. They must be plain ints by then, or 1.0 would find the entry of 1.
_remembered = functools.lru_cache(maxsize=4096)


@op(higher_order=True)
@declares(keeps_nothing=True)
def astype(x: Operand, dtype: DTypeLike, *, copy: bool = True) -> Result:
    """A copy of `x` in another dtype. With `copy=False` it shares memory if the dtype is the same."""
    dtype = dtypes.resolve(dtype)
    x = as_tensor(x)
    y = x._view(pointwise.cast(x._array, dtype, copy))
    return y, (lambda gy: gy) if dtype in dtypes.INEXACT else None


@op(higher_order=True)
@declares(keeps_nothing=True)
def to(x: Operand, device: str) -> Result:
    """`x` on another device. It shares memory with `x` if the device is the same."""
    x = as_tensor(x)
    source = x.device
    return x._view(devices.to_device(x._array, devices.resolve(device))), lambda gy: to(gy, source)


@op(higher_order=True)
@declares(keeps_nothing=True)
def copy(x: Operand) -> Result:
    """A row-major copy."""
    return Tensor(copying.copy(as_tensor(x).data)), lambda gy: gy


@op(higher_order=True)
@declares(keeps_nothing=True)
def as_contiguous(x: Operand) -> Result:
    """`x` in row-major order, copied only if it is not."""
    x = as_tensor(x)
    return x._view(copying.packed(x._array)), lambda gy: gy


@op(higher_order=True)
@declares(keeps_nothing=True)
def reshape(x: Operand, shape: int | Sequence[int]) -> Result:
    """The same elements in a new shape, where one length may be -1. Copies only if the strides force it."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    array = x._array
    before = array.shape

    def backward(gy: Tensor) -> Tensor:
        return reshape(gy, before) if local.state.graphs else Tensor(copying.reshape(gy.data, before))

    return x._view(copying.reshape(array, lengths_for(before, checks.integers(shape, "a length")))), backward


@_remembered
def lengths_for(before: Shape, shape: Shape) -> Shape:
    size, known, lengths = math.prod(before), math.prod(shape), shape
    if shape.count(-1) == 1 and known < 0:
        lengths = tuple([size // -known if n == -1 else n for n in shape])
    if min(lengths, default=0) < 0 or math.prod(lengths) != size:
        raise ValueError(
            f"expected a shape for the {size} elements of {before}, with at most one -1, got {shape}"
        )
    return lengths


@named
def view(x: Operand, *shape: int | Sequence[int]) -> Tensor:
    """`reshape`, with the shape as `view(x, 2, 3)` or `view(x, (2, 3))`."""
    return reshape(x, shape[0] if len(shape) == 1 else shape)  # type: ignore[arg-type]


@named
def ravel(x: Operand) -> Tensor:
    """All the elements along one axis: a view if `x` is row-major, and otherwise a copy."""
    x = as_tensor(x)
    return reshape(x if x.is_contiguous() else copy(x), -1)


@named
def flatten(x: Operand, start_axis: int = 0, end_axis: int = -1) -> Tensor:
    """Merge the axes from `start_axis` to `end_axis`, both included. Merging all copies, as in NumPy."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    ends = checks.integers((start_axis, end_axis), "axis")
    shape = _flattened(x._array.shape or (1,), *ends)
    return reshape(copy(x) if ends == (0, -1) else x, shape)


@_remembered
def _flattened(shape: Shape, start_axis: int, end_axis: int) -> Shape:
    first, last = checks.one_axis(start_axis, len(shape)), checks.one_axis(end_axis, len(shape))
    if first > last:
        raise ValueError(f"expected start_axis not to come after end_axis, got {start_axis} and {end_axis}")
    return (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


@named
def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """Drop the given axes of length 1, or all of them."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    return reshape(x, _squeezed(x._array.shape, None if axis is None else checks.integers(axis, "axis")))


@_remembered
def _squeezed(shape: Shape, given: Shape | None) -> Shape:
    axes = checks.many_axes(given, len(shape))
    for axis in given or ():
        if shape[axis] != 1:
            raise ValueError(f"expected axis {axis} to have length 1, got shape {shape}")
    return tuple([n for axis, n in enumerate(shape) if n != 1 or axis not in axes])


@named
def expand_dims(x: Operand, axis: int | Sequence[int]) -> Tensor:
    """Add axes of length 1, at these places in the result."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    return reshape(x, _expanded(x._array.shape, checks.integers(axis, "axis")))


@_remembered
def _expanded(shape: Shape, axes: Shape) -> Shape:
    lengths = list(shape)
    for axis in sorted(checks.many_axes(axes, len(shape) + len(axes))):
        lengths.insert(axis, 1)
    return tuple(lengths)


@op(higher_order=True)
@declares(keeps_nothing=True)
def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Result:
    """A read-only view that repeats `x` to fill `shape`."""
    x, lengths = as_tensor(x), checks.shape_of(shape)
    array = x._array
    try:
        return x._view(devices.xp_of(array).broadcast_to(array, lengths)), lambda gy: gy
    except ValueError:
        raise ValueError(f"expected a shape that {array.shape} broadcasts to, got {lengths}") from None


@_remembered
def _permutation(axes: Shape, ndim: int) -> Shape:
    order = checks.many_axes(axes, ndim)
    if len(order) != ndim:
        raise ValueError(f"expected each of the {ndim} axes once, got {axes}; swapaxes exchanges two")
    return order


@op(higher_order=True)
@declares(keeps_nothing=True)
def permute(x: Operand, *axes: int | Sequence[int]) -> Result:
    """A view whose axis i is axis `axes[i]` of `x`."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    array = x._array
    order = _permutation(checks.integers(axes[0] if len(axes) == 1 else axes, "axis"), array.ndim)

    def backward(gy: Tensor) -> Tensor:
        back = copying.inverse(order)
        return permute(gy, back) if local.state.graphs else Tensor(gy.data.transpose(back))

    return x._view(array.transpose(order)), backward


@named
def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """`permute`, or the axes reversed. An order that changes nothing is taken for a mistake, and raises."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    unchanged = tuple(range(x._array.ndim))
    if axes is None:
        return permute(x, unchanged[::-1])
    if _permutation(order := checks.integers(axes, "axis"), len(unchanged)) == unchanged:
        raise ValueError(f"the order {axes} would change nothing; swapaxes exchanges two axes")
    return permute(x, order)


@named
def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """A view with two axes exchanged."""
    x = x if isinstance(x, Tensor) else as_tensor(x)
    return permute(x, _swapped(x._array.ndim, checks.integers((axis1, axis2), "axis")))


@_remembered
def _swapped(ndim: int, axes: Shape) -> Shape:
    order, (first, second) = list(range(ndim)), [checks.one_axis(axis, ndim) for axis in axes]
    order[first], order[second] = second, first
    return tuple(order)


@named
def moveaxis(x: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view with the `source` axes at new places, and the others in their old order."""
    x = as_tensor(x)
    sources, places = checks.many_axes(source, x.ndim), checks.many_axes(destination, x.ndim)
    if len(sources) != len(places):
        raise ValueError(f"expected a destination for each source, got {source} and {destination}")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return permute(x, tuple(order))


@op(higher_order=True)
@declares(keeps_nothing=True)
def flip(x: Operand, axis: Axes = None) -> Result:
    """A view that reverses the given axes, or all of them."""
    x = as_tensor(x)
    axes = checks.many_axes(axis, x.ndim)
    steps = [slice(None, None, -1 if each in axes else 1) for each in range(x.ndim)]
    return x._view(x._array[(*steps, ...)]), lambda gy: flip(gy, axes)


@op(higher_order=True)
@declares(keeps_nothing=True)
def transpose_batch(x: Operand, batch_size: int) -> Result:
    """Rows in time-major order, (T * B, ...), put in batch-major order, (B * T, ...).

    >>> import tapegraph as tg
    >>> tg.transpose_batch(tg.arange(6), batch_size=2).tolist()
    [0, 2, 4, 1, 3, 5]
    """
    x, batch = as_tensor(x), checks.integer(batch_size, "batch_size")
    shape = x.shape
    if batch < 1 or not shape or shape[0] % batch:
        raise ValueError(
            f"expected a positive batch_size that divides the rows of shape {x.shape}, got {batch}"
        )
    steps = shape[0] // batch
    y = copying.copy(x.data.reshape((steps, batch, *shape[1:])).swapaxes(0, 1)).reshape(shape)
    return Tensor(y), lambda gy: transpose_batch(gy, steps or 1)
