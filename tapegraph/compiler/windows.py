"""`Window`: where a view lies in dense memory, and how to go between its positions and that memory's."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from tapegraph.backend.devices import Shape
from tapegraph.compiler import indices
from tapegraph.compiler.indices import Index, Position

_remembered = functools.lru_cache(maxsize=2**13)


class Window(NamedTuple):
    """A view's shape, with its strides and its offset in elements."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def dense(cls, shape: Shape, order: Shape) -> Self:
        return cls(shape, indices.dense_strides(shape, order))

    @property
    def is_row_major(self) -> bool:
        wanted = indices.dense_strides(self.shape, tuple(range(len(self.shape))))
        return 0 in self.shape or all(
            n == 1 or own == step for n, own, step in zip(self.shape, self.strides, wanted, strict=True)
        )

    def indexed(self, items: Sequence[Any]) -> "Window":
        """Return the view by a basic index, whose integers are in range."""
        spare = len(self.shape) - sum(item is not None and item is not ... for item in items)
        axes, start = zip(self.shape, self.strides, strict=True), self.offset
        found: list[tuple[int, int]] = []
        for item in items:
            if item is ...:
                found += itertools.islice(axes, spare)
            elif item is None:
                found.append((1, 0))
            elif isinstance(item, slice):
                length, stride = next(axes)
                taken = range(length)[item]
                start += taken.start * stride * bool(taken)
                found.append((len(taken), stride * taken.step))
            else:
                length, stride = next(axes)
                start += range(length)[item] * stride
        found += axes
        return Window(tuple([n for n, _ in found]), tuple([stride for _, stride in found]), start)

    def transposed(self, order: Sequence[int]) -> "Window":
        shape, strides = (tuple([each[axis] for axis in order]) for each in (self.shape, self.strides))
        return Window(shape, strides, self.offset)

    def broadcast(self, shape: Shape) -> "Window":
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(
            n not in (1, wanted) for n, wanted in zip(self.shape, shape[extra:], strict=True)
        ):
            raise ValueError(f"expected values that broadcast to shape {shape}, got {self.shape}")
        kept = [
            stride * (n == wanted)
            for n, wanted, stride in zip(self.shape, shape[extra:], self.strides, strict=True)
        ]
        return Window(shape, (*[0] * extra, *kept), self.offset)

    def reshaped(self, shape: Shape) -> "Window | None":
        """Return the same elements in a new shape, or None if no strides give that."""
        if 0 in shape or self.is_row_major:
            return Window(shape, indices.dense_strides(shape, tuple(range(len(shape)))), self.offset)
        flat = indices.offset(indices.own(shape), indices.dense_strides(shape, tuple(range(len(shape)))))
        old = indices.unravelled(flat, self.shape, tuple(range(len(self.shape))))
        strides = linear_strides(indices.offset(old, self.strides), len(shape))
        return None if strides is None else Window(shape, strides, self.offset)


def linear_strides(offset: Index, ndim: int) -> Shape | None:
    """Return the strides of the view whose elements lie at `offset`, or None if it is not a strided one."""
    factors = {atom.of: factor for atom, factor in offset.terms}
    return (
        tuple([factors.get(indices.axis_name(axis), 0) for axis in range(ndim)]) if offset.is_linear else None
    )


@_remembered
def place(window: Window, shape: Shape, order: Shape) -> Position:
    """Return where each element of the view is, in a dense array of that shape and order."""
    flat = indices.offset(indices.own(window.shape), window.strides) + window.offset
    return indices.unravelled(flat, shape, order)


class Inverse(NamedTuple):
    """An array's element is in the view if each of `tests` is from 0 up to its limit. It is then `at`."""

    at: Position
    tests: Position
    limits: Shape


@_remembered
def inverse(window: Window, shape: Shape, order: Shape) -> Inverse | None:
    """Return the inverse of `place`, or None if the view's axes interleave."""
    whole, placed = indices.own(shape), place(window, shape, order)
    at, tests = [indices.ZERO] * len(window.shape), []
    terms, long_axes = sum(len(index.terms) for index in placed), sum(n > 1 for n in window.shape)
    if terms == long_axes and all(index.is_linear for index in placed):
        # Each of the view's axes runs along one of the array's.
        lines = [
            (own, index.constant, linear_strides(index, len(at)) or ())
            for own, index in zip(whole, placed, strict=True)
        ]
    else:
        lines = [(indices.offset(whole, indices.dense_strides(shape, order)), window.offset, window.strides)]
    for line, start, strides in lines:
        axes = [(abs(step), axis) for axis, step in enumerate(strides) if step and window.shape[axis] > 1]
        reaches = [(window.shape[axis] - 1) * step for step, axis in sorted(axes)]
        if any(
            map(operator.gt, itertools.accumulate(reaches, initial=1), [step for step, _ in sorted(axes)])
        ):
            return None
        rest = (
            line - start + sum([(window.shape[axis] - 1) * step for step, axis in axes if strides[axis] < 0])
        )
        for step, axis in sorted(axes, reverse=True):
            count, rest = rest // step, rest % step
            at[axis] = count if strides[axis] > 0 else count * -1 + (window.shape[axis] - 1)
            tests.append((count, window.shape[axis]))
        tests.append((rest, 1))
    if math.prod(window.shape) == math.prod(shape):
        tests = []
    tests = [(index, limit) for index, limit in tests if not index.is_below(limit)]
    return Inverse(tuple(at), tuple([index for index, _ in tests]), tuple([limit for _, limit in tests]))
