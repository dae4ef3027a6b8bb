"""What the writers of CUDA and of CPU code share: the elements that a kernel computes, and where it reads."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from tapegraph.backend.common import WIDEST_ACCESS, address
from tapegraph.backend.devices import Shape
from tapegraph.compiler import indices
from tapegraph.compiler.indices import Index, Position
from tapegraph.compiler.schedule import Element, Kernel
from tapegraph.compiler.values import REDUCE, STORED, UPDATE, Value


class Extent(NamedTuple):
    """The memory that a stored value spans, in elements. Its first element is at `origin`."""

    strides: Shape
    origin: int
    length: int
    alignment: int

    @classmethod
    def of(cls, value: Value) -> "Extent":
        size, array = value.dtype.itemsize, value.array
        if array is None:
            return cls(indices.dense_strides(value.shape, value.order), 0, value.size, WIDEST_ACCESS // size)
        strides = tuple([stride // size for stride in array.strides])
        reaches = [(n - 1) * stride for n, stride in zip(value.shape, strides, strict=True)]
        origin = -sum([each for each in reaches if each < 0])
        alignment = math.gcd(WIDEST_ACCESS // size, address(array) // size - origin)
        return cls(strides, origin, 1 + sum(map(abs, reaches)), alignment)


def is_read(value: Value, kernel: Kernel) -> bool:
    return value.function == STORED or (value in kernel.reads and value not in kernel.members)


def reductions_of(kernel: Kernel) -> list[Value]:
    return [each for each in kernel.members if each.function == REDUCE]


def tests_of(update: Value, at: Position) -> list[tuple[Index, int]]:
    """Return the tests of whether the element is in the written part, without those that always hold."""
    _, inverse, _ = update.detail
    tests = zip(indices.composed(inverse.tests, at), inverse.limits, strict=True)
    return [(index, limit) for index, limit in tests if not index.is_below(limit)]


def inputs_of(value: Value, at: Position) -> list[Element]:
    """Return what an element is made from. Of an update, that is one side if the position settles it."""
    inputs = value.inputs(at)
    if value.function != UPDATE:
        return inputs
    tests = tests_of(value, at)
    if any(index.high < 0 or index.low >= limit for index, limit in tests):
        return inputs[:1]
    return inputs if tests else inputs[1:]


def in_order(roots: Sequence[Element], kernel: Kernel, known: Container[Element] = ()) -> list[Element]:
    """Return the elements that the roots need, each after those that it is made from, less the `known`."""
    done: dict[Element, None] = {}
    waiting = [(root, False) for root in reversed(roots)]
    while waiting:
        element, is_ready = waiting.pop()
        value, at = element
        if element in known:
            continue
        if is_ready or value.function == REDUCE or is_read(value, kernel):
            done[element] = None
        elif element not in done:
            waiting.append((element, True))
            waiting += [(each, False) for each in reversed(inputs_of(value, at))]
    return list(done)
