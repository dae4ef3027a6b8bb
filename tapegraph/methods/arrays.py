"""A tensor's operators and array methods. Each is a call to the op of the same name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np

import tapegraph as tg
from tapegraph.backend import copying, devices, dtypes
from tapegraph.engine.state import local
from tapegraph.methods.conversions import Conversions

if TYPE_CHECKING:
    from tapegraph.backend.devices import Array, Shape
    from tapegraph.backend.dtypes import DTypeLike
    from tapegraph.engine.tensor import Operand, Tensor
    from tapegraph.ops.arrays.indexing import At
    from tapegraph.ops.checks import Axes

# PyTorch's methods that cannot be had, and what to write instead.
_ELSEWHERE = {
    "backward": "g.backward(x), where g is the Graph that recorded x",
    "grad_fn": "g.tape or g.draw(), where g is the Graph that recorded x",
    "as_strided": "slices, x.unfold or tg.unfold",
    "detach_": "x = x.detach()",
    "resize_": "x = x.reshape(shape)",
    "squeeze_": "x = x.squeeze(dim=dim)",
    "t_": "x = x.t()",
    "transpose_": "x = x.swapaxes(dim0, dim1)",
    "unsqueeze_": "x = x.unsqueeze(dim)",
}

_USUAL_OPERANDS: set[type] = {int, float, complex, np.ndarray}  # and the tensors' classes


class ArrayMethods:
    __slots__ = ()
    __array_priority__ = 100  # so that NumPy's subclasses leave `array + tensor` to us
    __hash__ = Conversions.__hash__  # which defining `__eq__` would drop

    if TYPE_CHECKING:
        _array: Array

        def item(self) -> Any: ...
        def numpy(self) -> np.ndarray[Any, Any]: ...

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("tapegraph."):
            _USUAL_OPERANDS.add(cls)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._array.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return int(self._array.size)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return int(self._array.itemsize)

    @property
    def nbytes(self) -> int:
        """`size * itemsize`."""
        return int(self._array.nbytes)

    @property
    def strides(self) -> Shape:
        """The bytes from one element to the next along each axis."""
        return tuple(self._array.strides)

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return tg.transpose(self)

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes exchanged."""
        return tg.swapaxes(self, -1, -2)

    @property
    def real(self) -> Tensor:
        """A view of the real part."""
        return tg.real(self)

    @real.setter
    def real(self, values: Operand) -> None:
        tg.real(self)[...] = values

    @property
    def imag(self) -> Tensor:
        """A view of the imaginary part, or zeros if there is none."""
        return tg.imag(self)

    @imag.setter
    def imag(self, values: Operand) -> None:
        if self._array.dtype.kind != "c":
            raise TypeError(f"imag: a {self._array.dtype} tensor has no imaginary part to set")
        tg.imag(self)[...] = values

    @property
    def at(self) -> At:
        """`x.at[index].set(v)` and `.add(v)` give a changed copy, and are differentiable."""
        return tg.ops.arrays.indexing.At(self)

    def is_contiguous(self) -> bool:
        """Whether it lies in memory in row-major order, without gaps."""
        return bool(self._array.flags.c_contiguous)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        for x in args:
            if type(x) not in _USUAL_OPERANDS and hasattr(x, "__array_ufunc__") and not takes(x):
                if type(x) is not np.matrix:
                    return NotImplemented
                return tg.numpy.matrices.as_for_matrices(getattr(ufunc, method), *args, **kwargs)
        result = tg.numpy.protocols.call_ufunc(ufunc, method, args, kwargs)
        if (tracer := local.state.tracer) is not None:
            tracer.note_raw([result], [args, kwargs])
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for kind in types:
            if kind not in _USUAL_OPERANDS:
                if kind is tg.numpy.matrices.Matrix or (kind is np.matrix and local.state.rebinding):
                    return tg.numpy.matrices.as_for_matrices(function, *args, **kwargs)
                if not devices.is_array_like(kind):
                    return NotImplemented
        result = tg.numpy.protocols.call_function(self, function, args, kwargs)
        if (tracer := local.state.tracer) is not None:
            tracer.note_raw([result], [self, args, kwargs])
        return result

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]  # NumPy checks it
        return tg.numpy

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in _ELSEWHERE]

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("a 0-d tensor has no length and cannot be iterated over")
        return len(self._array)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Operand) -> bool:
        return bool(tg.equal(self, value).any())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self._array.dtype not in dtypes.INTEGERS:
            raise TypeError(
                f"expected an integer, got a {self._array.dtype} tensor of shape {self._array.shape}"
            )
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __getitem__(self, index: Any) -> Tensor:
        return tg.ops.arrays.indexing.index(self, index)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return tg.equal(self, other) if takes(other) else NotImplemented

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return tg.not_equal(self, other) if takes(other) else NotImplemented

    def __lt__(self, other: Operand) -> Tensor:
        return tg.less(self, other) if takes(other) else NotImplemented

    def __le__(self, other: Operand) -> Tensor:
        return tg.less_equal(self, other) if takes(other) else NotImplemented

    def __gt__(self, other: Operand) -> Tensor:
        return tg.greater(self, other) if takes(other) else NotImplemented

    def __ge__(self, other: Operand) -> Tensor:
        return tg.greater_equal(self, other) if takes(other) else NotImplemented

    def __neg__(self) -> Tensor:
        return tg.negative(self)

    def __pos__(self) -> Tensor:
        return tg.copy(self)

    def __abs__(self) -> Tensor:
        return tg.abs(self)

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item()) if ndigits is None else tg.round(self, ndigits)

    def __divmod__(self, other: Operand) -> tuple[Tensor, Tensor]:
        return (self // other, self % other) if takes(other) else NotImplemented

    def __rdivmod__(self, other: Operand) -> tuple[Tensor, Tensor]:
        return (tg.floor_divide(other, self), tg.remainder(other, self)) if takes(other) else NotImplemented

    def __invert__(self) -> Tensor:
        return tg.invert(self)

    # For speed, ops/elementwise/arithmetic.py replaces +, -, *, / and ** on Tensor with their ops.
    def __add__(self, other: Operand) -> Tensor:
        return tg.add(self, other) if takes(other) else NotImplemented

    def __radd__(self, other: Operand) -> Tensor:
        return tg.add(other, self) if takes(other) else NotImplemented

    def __sub__(self, other: Operand) -> Tensor:
        return tg.subtract(self, other) if takes(other) else NotImplemented

    def __rsub__(self, other: Operand) -> Tensor:
        return tg.subtract(other, self) if takes(other) else NotImplemented

    def __mul__(self, other: Operand) -> Tensor:
        return tg.multiply(self, other) if takes(other) else NotImplemented

    def __rmul__(self, other: Operand) -> Tensor:
        return tg.multiply(other, self) if takes(other) else NotImplemented

    def __truediv__(self, other: Operand) -> Tensor:
        return tg.divide(self, other) if takes(other) else NotImplemented

    def __rtruediv__(self, other: Operand) -> Tensor:
        return tg.divide(other, self) if takes(other) else NotImplemented

    def __floordiv__(self, other: Operand) -> Tensor:
        return tg.floor_divide(self, other) if takes(other) else NotImplemented

    def __rfloordiv__(self, other: Operand) -> Tensor:
        return tg.floor_divide(other, self) if takes(other) else NotImplemented

    def __mod__(self, other: Operand) -> Tensor:
        return tg.remainder(self, other) if takes(other) else NotImplemented

    def __rmod__(self, other: Operand) -> Tensor:
        return tg.remainder(other, self) if takes(other) else NotImplemented

    def __pow__(self, other: Operand) -> Tensor:
        return tg.power(self, other) if takes(other) else NotImplemented

    def __rpow__(self, other: Operand) -> Tensor:
        return tg.power(other, self) if takes(other) else NotImplemented

    def __matmul__(self, other: Operand) -> Tensor:
        return tg.matmul(self, other) if takes(other) else NotImplemented

    def __rmatmul__(self, other: Operand) -> Tensor:
        return tg.matmul(other, self) if takes(other) else NotImplemented

    def __and__(self, other: Operand) -> Tensor:
        return tg.bitwise_and(self, other) if takes(other) else NotImplemented

    def __rand__(self, other: Operand) -> Tensor:
        return tg.bitwise_and(other, self) if takes(other) else NotImplemented

    def __or__(self, other: Operand) -> Tensor:
        return tg.bitwise_or(self, other) if takes(other) else NotImplemented

    def __ror__(self, other: Operand) -> Tensor:
        return tg.bitwise_or(other, self) if takes(other) else NotImplemented

    def __xor__(self, other: Operand) -> Tensor:
        return tg.bitwise_xor(self, other) if takes(other) else NotImplemented

    def __rxor__(self, other: Operand) -> Tensor:
        return tg.bitwise_xor(other, self) if takes(other) else NotImplemented

    def to(self, device: str) -> Tensor:
        """This tensor on `device`, copied only if it is elsewhere. It is differentiable."""
        return tg.to(self, device)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Tensor:
        """A differentiable copy in `dtype`. With `copy=False` it shares memory if the dtype is the same."""
        return tg.astype(self, dtype, copy=copy)

    def to_device(self, device: str, /) -> Tensor:
        """The array API's name for `to`."""
        return tg.to(self, device)

    def copy(self, order: str = "C") -> Tensor:
        """A copy, which passes its gradient back. It is row-major, unless NumPy's `order` says otherwise."""
        if order == "C":
            return tg.copy(self)
        axes = self._axes_in(order)
        return tg.permute(tg.copy(tg.permute(self, axes)), copying.inverse(axes))

    def _axes_in(self, order: str) -> Shape:
        """Return the axes from outermost to innermost, in one of NumPy's orders."""
        tg.ops.checks.require_choice(order := order.upper(), "order", ("C", "F", "A", "K"))
        if order == "K":
            return tuple(sorted(range(self.ndim), key=lambda axis: -abs(self.strides[axis])))
        is_by_columns = order == "A" and not self.is_contiguous() and self._array.T.flags.c_contiguous
        return tuple(range(self.ndim)[:: -1 if order == "F" or is_by_columns else 1])

    def as_contiguous(self) -> Tensor:
        """This tensor in row-major order, copied only if it is not."""
        return tg.as_contiguous(self)

    def ravel(self, order: str = "C") -> Tensor:
        """All the elements along one axis: a view if they lie in NumPy's `order`, and otherwise a copy."""
        return tg.ravel(self if order == "C" else tg.permute(self, self._axes_in(order)))

    def flatten(self, start_axis: int | str = 0, end_axis: int = -1, *, order: str = "C") -> Tensor:
        """Merge the axes from `start_axis` to `end_axis`, both included. By default that gives a copy.

        NumPy's `order`, by name or in first place, is for all the axes.
        """
        if isinstance(start_axis, str) or order != "C":
            return self.ravel(start_axis if isinstance(start_axis, str) else order).copy()
        return tg.flatten(self, start_axis, end_axis)

    def view(self, *shape: int | Shape) -> Tensor:
        """Another name for `reshape`."""
        return tg.view(self, *shape)

    def reshape(self, *lengths: int | Sequence[int], order: str = "C", shape: Sequence[int] = ()) -> Tensor:
        """The same elements in a new shape, with at most one -1. Copies only if the strides force it."""
        y = tg.reshape(self, lengths[0] if len(lengths) == 1 else lengths or shape)  # type: ignore[arg-type]
        if order == "C":
            return y
        tg.ops.checks.require_choice(order.upper(), "order", ("C", "F", "A"))
        is_by_columns = order in "Ff" or self._axes_in(order) != self._axes_in("C")
        return tg.reshape(self.T, y.shape[::-1]).T if is_by_columns else y

    def permute(self, *axes: int | Shape) -> Tensor:
        """A view whose axis i is this tensor's axis `axes[i]`."""
        return tg.permute(self, *axes)

    def transpose(self, *axes: int | Shape) -> Tensor:
        """`permute`, or the axes reversed. An order that changes nothing, such as (0, 1), raises."""
        if axes and local.state.rebinding is not None:  # in NumPy code, (0, 1) is no mistaken exchange
            return tg.permute(self, *axes)
        return tg.transpose(self, tg.ops.checks.unpack(axes) if axes else None)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """A view with two axes exchanged."""
        return tg.swapaxes(self, axis1, axis2)

    def squeeze(self, axis: Axes = None) -> Tensor:
        """Drop the given axes of length 1, or all of them."""
        return tg.squeeze(self, axis)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """The elements limited to [min, max]; None is no limit."""
        return tg.clip(self, min, max)

    def round(self, decimals: int = 0) -> Tensor:
        """Round to `decimals` places, and halves to even."""
        return tg.round(self, decimals)

    def dot(self, other: Operand) -> Tensor:
        """NumPy's `dot`, which for matrices is `@`."""
        return tg.dot(
            self, other if (rebinding := local.state.rebinding) is None else rebinding.stacked(other)
        )

    def conj(self) -> Tensor:
        """The complex conjugate."""
        return tg.conj(self)

    conjugate = conj

    def repeat(self, repeats: Any, axis: int | None = None) -> Tensor:
        """Each element `repeats` times along `axis`, as in NumPy. PyTorch's `repeat` is `tile`."""
        return tg.repeat(self, repeats, axis)

    def take(self, indices: Operand, axis: int | None = None, *, mode: str = "raise") -> Tensor:
        """The elements at `indices` along `axis`, or in the flattened tensor."""
        return tg.take(self, indices, axis, mode=mode)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """The diagonal `offset` above the main one, as the last axis. Outside NumPy code it is a copy."""
        return tg.diagonal(self, offset, axis1, axis2)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """The sum of `diagonal`."""
        return tg.trace(self, offset, axis1, axis2)

    def nonzero(self) -> Any:
        """The indices of the non-zero elements, as a tuple with a tensor for each axis."""
        return np.nonzero(self)  # type: ignore[arg-type]

    def argsort(self, axis: int | None = -1, kind: str | None = None) -> Tensor:
        """The indices that sort it along `axis`. The order is always stable."""
        return tg.argsort(self, axis, kind)

    def cumprod(self, axis: int | None = None) -> Tensor:
        """Running products along `axis`, or along the flattened tensor."""
        return tg.cumprod(self, axis)

    def cumsum(self, axis: int | None = None) -> Tensor:
        """Running sums along `axis`, or along the flattened tensor."""
        return tg.cumsum(self, axis)

    def sum(self, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False) -> Tensor:
        """The sum over `axis`, by default over all."""
        return tg.sum(self, axis, dtype, keepdims=keepdims)

    def mean(self, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False) -> Tensor:
        """The mean over `axis`, by default over all."""
        return tg.mean(self, axis, dtype, keepdims=keepdims)

    def prod(self, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False) -> Tensor:
        """The product over `axis`, by default over all."""
        return tg.prod(self, axis, dtype, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The largest element over `axis`, by default over all. `argmax` gives its index."""
        return tg.max(self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The smallest element over `axis`, by default over all. `argmin` gives its index."""
        return tg.min(self, axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Whether some element over `axis` is non-zero."""
        return tg.any(self, axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Whether every element over `axis` is non-zero."""
        return tg.all(self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The index of the first largest element, along `axis` or in the flattened tensor."""
        return tg.argmax(self, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The index of the first smallest element, along `axis` or in the flattened tensor."""
        return tg.argmin(self, axis, keepdims=keepdims)

    def var(self, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
        """The variance over `axis`: the summed squared deviations over `count - ddof`."""
        return tg.var(self, axis, ddof=ddof, keepdims=keepdims)

    def std(self, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
        """The square root of `var`."""
        return tg.std(self, axis, ddof=ddof, keepdims=keepdims)


def _missing(name: str) -> property:
    def explain(_: object) -> None:
        raise AttributeError(f"a Tensor has no {name}; use {_ELSEWHERE[name]}")

    return property(explain)


for _name in _ELSEWHERE:  # a `__getattr__` would slow every attribute of every tensor
    setattr(ArrayMethods, _name, _missing(_name))


def takes(value: object) -> bool:
    """Return whether an operator can make an operand of it. If not, Python asks that value's own method."""
    if type(value) in _USUAL_OPERANDS or type(value) is devices.gpu_array:
        return True
    if _is_operand(value):  # NumPy code means a matrix product by a matrix's `*`
        return type(value) is not np.matrix or local.state.rebinding is None
    if getattr(type(value), "__array_ufunc__", ...) is None:  # NumPy's sign that a type wants to be asked
        return False
    is_numbers = isinstance(value, Number | Sequence) and not isinstance(value, str | bytes)
    return is_numbers or devices.is_array_like(value)


def _is_operand(value: object) -> bool:
    return isinstance(
        value, ArrayMethods | int | float | complex | list | tuple | np.generic
    ) or devices.is_array(value)
