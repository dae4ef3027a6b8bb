"""The graph of a compiled step: immutable array values, each a function of earlier ones.

Besides the elementwise functions of a `Program`, there are these.

| function | is | its `detail` |
|---|---|---|
| "stored" | an array in memory | a `Read`, if that is not the trace's own |
| "constant" | one number, which serves for any shape | the number |
| "view" | its operand, sliced, permuted, broadcast, reshaped, rolled or indexed | the operand's position |
| "update" | its first operand, with the second written in a part | the `Window`, its `Inverse`, the order |
| "barrier" | its operand, which is always stored here | |
| "reduce" | its operand, of three axes, reduced along the middle one | how, and the `Split` |

Each value is rounded as it is written here, and the order of a sum follows from its shape alone. So no choice
of what to fuse changes a bit of the results.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import copying, devices, dtypes
from tapegraph.backend.devices import CPU, Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.compiler import indices, splits, windows
from tapegraph.compiler.indices import Position
from tapegraph.compiler.programs import step_function
from tapegraph.compiler.windows import Window

STORED, CONSTANT, VIEW, UPDATE, REDUCE = "stored", "constant", "view", "update", "reduce"
BARRIER = "barrier"
_MAX_RESHAPES = 3
_COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}
_NEUTRAL = {"sum": 0, "max": -math.inf, "min": math.inf}
_NEUTRAL_OPERAND = {"multiply": 1, "true_divide": 1}
_NEUTRAL_IN_BACKWARD = _NEUTRAL_OPERAND | {"add": 0, "subtract": 0}
_MAX_DIVISOR = 1e30  # whose reciprocal float32 still holds well
_MAX_EXPONENT = 16  # that is done by multiplying

_next_serial = itertools.count().__next__


TABLES: "weakref.WeakValueDictionary[int, Value]" = weakref.WeakValueDictionary()


class Origin(NamedTuple):
    """The op that made a value, and the user's line. `key` tells one call of it from another."""

    op: str
    filename: str
    lineno: int
    is_backward: bool
    key: int


class Slot(NamedTuple):
    """For a value whose address changes with each call: where a replay finds it. A warm-up run has None."""

    address: Array


class Value:
    """An array's values at one time. It is *pending* until it has an `array`, and then drops its operands.

    `order` is that of its axes in memory, should it be stored. `users` counts the values and the lazy arrays
    that hold it. `reshapes` counts the views on the way from stored values whose indices divide.

    One that is made from numbers and host arrays alone is the same in every replay, so the host may read it.
    It has a `twin`: the same work as a value for the CPU, which is computed only then.
    """

    __slots__ = (
        *("__weakref__", "array", "detail", "dtype", "function", "operands"),
        *("order", "origin", "reshapes", "serial", "shape", "size", "slot", "tables", "twin", "users"),
    )

    def __init__(
        self,
        function: str,
        operands: tuple["Value", ...],
        dtype: DType,
        shape: Shape,
        order: Shape | None = None,
        detail: Any = None,
        origin: Origin | None = None,
    ) -> None:
        self.function, self.operands, self.detail, self.origin = function, operands, detail, origin
        self.dtype, self.shape, self.size = dtype, shape, math.prod(shape)
        self.order = tuple(range(len(shape))) if order is None else order
        self.array: Array = None
        self.slot: Slot | None = None
        self.tables: tuple[Value, ...] = ()  # the index arrays that a view looks its position up in
        self.reshapes: int = 0 if function == REDUCE else max([each.reshapes for each in operands], default=0)
        self.serial, self.users = _next_serial(), 0
        for each in operands:
            each.users += 1
        self.twin: Value | None = None
        if operands and operands[0].twin and all(each.twin for each in operands):
            twins: Any = tuple([each.twin for each in operands])
            self.twin = ITSELF if twins[0] is ITSELF else Value(function, twins, dtype, shape, order, detail)

    @classmethod
    def of(cls, array: Array) -> "Value":
        value = cls(STORED, (), array.dtype, array.shape, copying.order_of(array.shape, array.strides))
        value.array = array
        return value

    def as_table(self) -> int:
        """Return the number by which an index can look things up in this stored array of integers."""
        TABLES[self.serial] = self
        return self.serial

    def __del__(self) -> None:
        for each in self.operands:
            each.users -= 1

    def store(self, array: Array) -> None:
        self.__del__()
        self.tables = ()
        self.function, self.operands, self.array, self.detail, self.reshapes = STORED, (), array, None, 0

    @property
    def domain(self) -> Shape:
        """The shape over which it is computed."""
        return self.operands[0].shape if self.function == REDUCE else self.shape

    def inputs(self, at: Position) -> list[tuple["Value", Position]]:
        """Return the elements that the one `at` a position in its domain is made from."""
        if self.function == VIEW:
            return [(self.operands[0], indices.composed(self.detail, at))]
        if self.function == UPDATE:
            return [(self.operands[0], at), (self.operands[1], indices.composed(self.detail[1].at, at))]
        return [(each, at) for each in self.operands]


ITSELF = Value(CONSTANT, (), dtypes.bool_, ())  # the twin of a value that is on the CPU already


def allocate(shape: Shape, dtype: DType, order: Shape, device: str) -> Array:
    """Return an empty array whose axes lie in memory in that order."""
    array = devices.xp_on(device).ndarray(tuple([shape[axis] for axis in order]), dtype)
    return array if order == tuple(sorted(order)) else array.transpose(copying.inverse(order))


class Builder:
    """Makes values, simplified. It gives the same one for the same work, for as long as that is alive."""

    def __init__(self, device: str) -> None:
        self._device = device
        self.origin: Origin | None = None  # of what is made next
        self.count = 0
        self._known: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()

    def _make(
        self,
        function: str,
        operands: Sequence[Value],
        dtype: DType,
        shape: Shape,
        order: Any,
        detail: Any = None,
    ) -> Value:
        if 0 in shape:
            return self.constant(0, dtype)
        key = function, dtype, shape, detail, *[each.serial for each in operands]
        if (found := self._known.get(key)) is None:
            found = self._known[key] = Value(
                function, tuple(operands), dtype, shape, order, detail, self.origin
            )
            self.count += 1
        return found

    def constant(self, number: Any, dtype: DType) -> Value:
        with np.errstate(all="ignore"):
            exact = np.asarray(number, dtype)
        if (found := self._known.get(key := (dtype, exact.tobytes()))) is None:
            found = self._known[key] = Value(CONSTANT, (), dtype, (), detail=exact)
            found.twin = ITSELF if self._device == CPU else Value(CONSTANT, (), dtype, (), detail=exact)
        return found

    def copy(self, x: Value, shape: Shape, order: Shape) -> Value:
        """Return a value of its own, which can be stored in that order."""
        return Value(
            "cast",
            (x,),
            x.dtype,
            shape,
            order,
            origin=x.origin or (self.origin and self.origin._replace(op="copy")),
        )

    def view(self, x: Value, position: Position, shape: Shape, tables: tuple[Value, ...] = ()) -> Value:
        x, more = self._before_reshaping(x, position)
        reshapes = x.reshapes + more
        if x.function == VIEW:
            x, position, tables = x.operands[0], indices.composed(x.detail, position), x.tables + tables
        if x.function == CONSTANT or (shape == x.shape and position == indices.own(shape)):
            return x
        y = self._make(VIEW, [x], x.dtype, shape, None, position)
        y.tables, y.twin = tables, None if tables else y.twin
        y.reshapes = x.reshapes if all(index.is_linear for index in position) else reshapes
        return y

    def _before_reshaping(self, x: Value, position: Position) -> tuple[Value, bool]:
        """Return `x`, or after too many reshapes a copy that must be stored; and whether this is one more.

        Each puts an index in several places of the next, so their size grows exponentially.
        """
        divides = any(index.has_quotient for index in position)
        if divides and x.reshapes >= _MAX_RESHAPES:
            x = self._make(BARRIER, [x], x.dtype, x.shape, x.order)
            x.reshapes = 0
        return x, divides

    def broadcast(self, x: Value, shape: Shape) -> Value:
        if x.shape == shape or x.function == CONSTANT:
            return x
        axes = indices.own(shape)[len(shape) - len(x.shape) :]
        return self.view(
            x, tuple([i if n > 1 else indices.ZERO for i, n in zip(axes, x.shape, strict=True)]), shape
        )

    def rearranged(self, x: Value, own: Shape, order: Shape, shape: Shape) -> Value:
        """Return `x`, of shape `own`, with its axes put in that order and then reshaped."""
        return self.view(x, windows.place(Window.dense(shape, tuple(range(len(shape)))), own, order), shape)

    def apply(
        self, function: str, operands: Sequence[Value], dtype: DType, shape: Shape, order: Any
    ) -> Value:
        """Return an elementwise function of values that have that shape, or are constants."""
        first, last = operands[0], operands[-1]
        is_backward = self.origin is not None and self.origin.is_backward
        if function == "cast" and first.dtype == dtype:
            return first
        if all(each.function == CONSTANT for each in operands):
            with np.errstate(all="ignore"):
                return self.constant(
                    step_function(function, dtype, CPU)(*[x.detail for x in operands]), dtype
                )
        if first.dtype == last.dtype == dtype and dtype.kind != "b" and len(operands) == 2:
            # Adding 0 turns -0.0 into 0.0. That matters to a forward, and not to a gradient's empty buffer.
            neutral = (_NEUTRAL_IN_BACKWARD if is_backward else _NEUTRAL_OPERAND).get(function)
            if neutral is not None and last.function == CONSTANT and last.detail == neutral:
                return first
            if function in ("add", "multiply") and first.function == CONSTANT and first.detail == neutral:
                return last
        if function == "power" and last.function == CONSTANT and dtype in dtypes.FLOATS:
            halves = 2 * float(last.detail)
            if halves.is_integer() and 0 < abs(halves) <= 2 * _MAX_EXPONENT:
                return self._power(first, int(halves), shape, order)
        if function == "true_divide" and is_backward:
            return self._quotient(first, last, shape, order)
        return self._make(function, operands, dtype, shape, order)

    def _quotient(self, a: Value, b: Value, shape: Shape, order: Shape) -> Value:
        """Return `a / b`, which in float32 may be out by 2 in the last place, and is then twice as quick.

        That is for gradients and powers. A user's own division is exact, since `floor(6 / 3)` must be 2.
        """
        if a.dtype != dtypes.float32:
            return self._make("true_divide", (a, b), a.dtype, shape, order)
        if b.function != CONSTANT:
            return self._make("divide_quickly", (a, b), a.dtype, shape, order)
        # The compiler would round a quick division by a literal otherwise than one by a parameter.
        if 1 / _MAX_DIVISOR < abs(b.detail) < _MAX_DIVISOR:
            return self.apply("multiply", (a, self.constant(1 / b.detail, a.dtype)), a.dtype, shape, order)
        return self._make("true_divide", (a, b), a.dtype, shape, order)

    def _power(self, x: Value, halves: int, shape: Shape, order: Shape) -> Value:
        """Return `x ** (halves / 2)` by squaring, which is far quicker than `pow`."""

        def apply(function: str, *operands: Value) -> Value:
            return self.apply(function, operands, x.dtype, shape, order)

        if halves % 2 and halves != 1:  # as `pow` does, and `sqrt` does not, drop the signs of -0.0 and -inf
            is_usual = self.apply(
                "greater", [x, self.constant(-math.inf, x.dtype)], dtypes.bool_, shape, order
            )
            x = apply("where", is_usual, apply("add", x, self.constant(0, x.dtype)), apply("absolute", x))
        one, square = self.constant(1, x.dtype), x
        product = apply("sqrt", x) if halves % 2 else one
        for bit in reversed(f"{abs(halves) // 2:b}"):
            product = apply("multiply", product, square) if bit == "1" else product
            square = apply("multiply", square, square)
        return product if halves > 0 else self._quotient(one, product, shape, order)

    def update(self, base: Value, part: Value, window: Window, shape: Shape, order: Shape) -> Value:
        """Return `base`, dense in that order, with `part` at a window that has an inverse."""
        inverse = windows.inverse(window, shape, order)
        assert inverse is not None
        if 0 in window.shape or (part is base and base.function == CONSTANT):
            return base
        if not inverse.tests:
            return self.view(part, inverse.at, shape)
        part, more = self._before_reshaping(part, inverse.at)
        y = self._make(UPDATE, [base, part], base.dtype, shape, order, (window, inverse, order))
        y.reshapes = max(base.reshapes, part.reshapes + more)
        return y

    def reduce(self, x: Value, how: str, shape: Shape, order: Shape, axes: Shape) -> Value:
        """Return the "sum", "max" or "min" along `axes`, which are kept. `x` has that shape and order."""
        if 0 in shape:
            return self.constant(0, x.dtype)
        long = [axis for axis in order if shape[axis] > 1]
        inward = itertools.dropwhile(lambda axis: axis not in axes, reversed(long))
        if not (run := list(itertools.takewhile(axes.__contains__, inward))):  # the innermost reduced axes
            return x
        left = tuple([1 if axis in run else n for axis, n in enumerate(shape)])
        rows = math.prod([shape[axis] for axis in run])
        inner = math.prod([shape[axis] for axis in long[long.index(run[0]) + 1 :]])
        whole = math.prod(left) // inner, rows, inner
        if rows <= splits.MAX_UNROLLED:
            along = self.rearranged(x, shape, order, whole)
            outer, _, within = windows.place(Window.dense(left, order), (whole[0], 1, inner), (0, 1, 2))
            terms = [self.view(along, (outer, indices.constant(row), within), left) for row in range(rows)]
            total = functools.reduce(
                lambda a, b: self.apply(_COMBINE[how], (a, b), x.dtype, left, order), terms
            )
        else:
            if self._device == CPU:
                split, parts = splits.choose_for_cpu(whole, shape[long[-1]], shape[run[-1]])
            else:
                split, parts = splits.choose(whole, shape[long[-1]])
            total = self._reduce_rows(self.rearranged(x, shape, order, whole), how, whole, split, parts)
            total = self.view(total, windows.place(Window.dense(left, order), total.shape, (0, 1)), left)
        return self.reduce(total, how, left, order, axes)

    def _reduce_rows(self, x: Value, how: str, shape: Shape, split: splits.Split, parts: int) -> Value:
        """Reduce the middle of three axes. If few totals would leave threads idle, that takes two steps."""
        (outer, rows, inner), plain = shape, (0, 1, 2)
        if parts == 1:
            x = self.copy(x, shape, plain) if x.function == CONSTANT else x
            return self._make(REDUCE, [x], x.dtype, (outer, inner), None, (how, split))
        padded = outer, parts * split.rows, inner
        neutral, window = (
            self.constant(_NEUTRAL[how], x.dtype),
            Window(shape, indices.dense_strides(padded, plain)),
        )
        x = x if padded[1] == rows else self.update(neutral, x, window, padded, plain)
        x = self.rearranged(x, padded, plain, split.shape)
        x = self.copy(x, split.shape, plain) if x.function == CONSTANT else x
        partial = self._make(REDUCE, [x], x.dtype, (outer * parts, inner), None, (how, split))
        shape = outer, parts, inner
        total = self.reduce(self.rearranged(partial, partial.shape, (0, 1), shape), how, shape, plain, (1,))
        return self.rearranged(total, (outer, 1, inner), plain, (outer, inner))
