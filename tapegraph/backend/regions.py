"""Where a view lies in the memory of another array, in terms that outlast both.

Any chain of slices, transposes, reshapes and `.real` comes down to an offset and strides. Those pick out
the same elements of any array that is laid out like the base, such as a buffer for the base's gradient.
"""

import math
import types
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.backend.common import address
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType

_MAX_OVERLAP_WORK = 10_000  # NumPy's exact test can take exponential time


@dataclass(frozen=True, slots=True)
class Layout:
    """An array's shape and strides, in bytes. An axis of length 1 has the stride 0."""

    shape: Shape
    strides: Shape
    itemsize: int

    @classmethod
    def of(cls, array: Array) -> Self:
        return cls.from_strides(array.shape, array.strides, array.itemsize)

    @classmethod
    def from_strides(cls, shape: Shape, strides: Sequence[int], itemsize: int) -> Self:
        return cls(shape, tuple([s if n > 1 else 0 for n, s in zip(shape, strides, strict=True)]), itemsize)

    @property
    def span(self) -> int:
        """The bytes from the start of its lowest element to the end of its highest."""
        return self.itemsize + sum(
            [(n - 1) * abs(step) for n, step in zip(self.shape, self.strides, strict=True)]
        )

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill their span, each once."""
        return not self.repeated_axes and self.span == math.prod(self.shape) * self.itemsize

    @property
    def repeated_axes(self) -> Shape:
        """The axes along which it is broadcast."""
        return tuple([axis for axis, n in enumerate(self.shape) if n > 1 and not self.strides[axis]])

    def without_repeats(self) -> Self:
        """Return the layout with each broadcast axis cut to length 1."""
        lengths = [n if step else min(n, 1) for n, step in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=tuple(lengths))

    def batched(self, size: int, stride: int | None = None) -> Self:
        """Return the layout of `size` such arrays along a new first axis: by default, one after another."""
        stride = self.span if stride is None else stride
        return self.from_strides((size, *self.shape), (stride, *self.strides), self.itemsize)

    def widened(self, factor: int) -> Self:
        """Return the layout for elements that are `factor` times as wide."""
        if factor == 1:
            return self
        return type(self)(self.shape, tuple([step * factor for step in self.strides]), self.itemsize * factor)

    def fits(self, array: Array) -> bool:
        """Return whether `array` is laid out like this, though perhaps in a wider dtype."""
        return Layout.of(array) == self.widened(array.itemsize // self.itemsize)

    def copy_of(self, array: Array) -> Array:
        """Return a copy of `array` that `fits`."""
        own = self.widened(array.itemsize // self.itemsize)
        if not array.size:
            return array.copy()
        memory = devices.xp_of(array).empty(-(-own.span // own.itemsize), array.dtype)
        below = sum([(1 - n) * step for n, step in zip(own.shape, own.strides, strict=True) if step < 0])
        copy = restrided(memory, below, own, array.dtype)
        copy[...] = array
        return copy


@dataclass(frozen=True, slots=True)
class Region:
    """The elements of a base that a view shows. The view starts `offset` bytes after the base."""

    base: Layout
    view: Layout
    offset: int

    @classmethod
    def of(cls, view: Array, base: Array) -> Self:
        return cls(Layout.of(base), Layout.of(view), address(view) - address(base) if view.size else 0)

    @classmethod
    def of_diagonal(cls, array: Array, shape: Shape, offset: int, axis1: int, axis2: int) -> Self:
        """Return the region of a diagonal of that shape, in a row-major array like this one."""
        steps = [array.itemsize * math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        others = [step for axis, step in enumerate(steps) if axis not in (axis1, axis2)]
        start = 0 if 0 in shape else offset * steps[axis2] if offset > 0 else -offset * steps[axis1]
        view = Layout(shape, (*others, steps[axis1] + steps[axis2]), array.itemsize)
        return cls(Layout.from_strides(array.shape, steps, array.itemsize), view, start)

    def without_repeats(self) -> Self:
        return replace(self, view=self.view.without_repeats())

    def batched(self, size: int) -> Self:
        """Return the same region of each of `size` bases, which lie one after another."""
        return type(self)(self.base.batched(size), self.view.batched(size, self.base.span), self.offset)

    def within(self, array: Array) -> Array:
        """Return the same view of an array that the base's layout `fits`."""
        factor = array.itemsize // self.base.itemsize
        dtype = array.dtype if self.view.itemsize == self.base.itemsize else dtypes.real_of(array.dtype)
        return restrided(array, self.offset * factor, self.view.widened(factor), dtype)


class Footprint(NamedTuple):
    """The memory that an array covers. It does not keep that memory alive."""

    start: int
    layout: Layout

    @classmethod
    def of(cls, array: Array) -> Self:
        return cls(address(array), Layout.of(array))

    def overlaps(self, other: Self) -> bool:
        """Return whether they share a byte, or True if that is too hard to tell. No memory is read."""
        first, second = (_at_address(each.start, each.layout, None) for each in (self, other))
        return bool(np.may_share_memory(first, second, _MAX_OVERLAP_WORK))  # type: ignore[arg-type]


def writable_alias(array: Array) -> Array:
    """Return the memory of any array, even a read-only or broadcast one, in a form that can be written."""
    return restrided(array, 0, Layout.of(array).without_repeats(), array.dtype)


def restrided(array: Array, offset: int, layout: Layout, dtype: DType) -> Array:
    """Return a writable array of that layout, which starts `offset` bytes after `array` in its memory."""
    if isinstance(array, np.ndarray):
        return _at_address(address(array) + offset, layout, array).view(dtype)
    if isinstance(array, devices.VirtualArray):
        return array.restrided(offset, layout, dtype)  # type: ignore[attr-defined]
    xp = devices.xp_of(array)
    if 0 in layout.shape:
        return xp.empty(layout.shape, dtype)
    # CuPy may refuse strides that reach below the pointer, so reversed axes are flipped afterwards.
    lowest = offset + sum(
        [(n - 1) * step for n, step in zip(layout.shape, layout.strides, strict=True) if step < 0]
    )
    forwards = xp.ndarray(layout.shape, dtype, array.data + lowest, tuple(map(abs, layout.strides)))
    if min(layout.strides, default=0) >= 0:
        return forwards
    return forwards[tuple([slice(None, None, -1 if step < 0 else 1) for step in layout.strides])]


def _at_address(start: int, layout: Layout, base: Array | None) -> Array:
    """Return a NumPy array of raw bytes at that address, which keeps `base` alive."""
    interface = {
        "data": (start, False),
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"|V{layout.itemsize}",
        "version": 3,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, base=base))
