"""`Memory`: what a lazy array and its views share.

It begins as a name for a `Value`, and a write gives it a new value. Once real memory is needed for good, as
for `x.data`, it is *pinned*: it takes an array of its own, and from then on writes happen at once.
"""

import functools
import math
import sys

from tapegraph.backend import copying, devices
from tapegraph.backend.common import ALIGNMENT, address
from tapegraph.backend.devices import CPU, Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.regions import Layout
from tapegraph.compiler import indices, windows
from tapegraph.compiler.reads import Read
from tapegraph.compiler.trace import Trace
from tapegraph.compiler.values import CONSTANT, STORED, VIEW, Value, allocate
from tapegraph.compiler.windows import Window

# A fused write costs the whole array. So a large one is pinned after this many small writes in a row.
_MAX_SMALL_WRITES, _SMALL_SHARE, _LARGE = 12, 8, 2**14


class Memory:
    """Dense elements of that shape, with their axes in that order. It has either a `value` or a `real` array.

    With `may_lend`, an op may get the very array that the value was read from, in place of a copy.
    """

    def __init__(self, trace: Trace, shape: Shape, dtype: DType, order: Shape) -> None:
        self.trace, self.shape, self.dtype, self.order = trace, shape, dtype, order
        self.value: Value | None = None
        self.real: Array = None
        self.start = (
            ALIGNMENT  # the address that its arrays count from, which is made up unless it began real
        )
        self.may_lend, self._small_writes = False, 0
        trace.memories.add(self)

    def __del__(self) -> None:
        self.hold(None)

    def hold(self, value: Value | None) -> None:
        if self.value is not None:
            self.value.users -= 1
        self.value = value
        if value is not None:
            value.users += 1
            self.trace.note(value)

    def read(self, window: Window) -> Value:
        assert self.value is not None
        if 0 in window.shape:
            return self.trace.builder.constant(0, self.dtype)
        return self.trace.builder.view(
            self.value, windows.place(window, self.shape, self.order), window.shape
        )

    def write(self, window: Window, part: Value) -> bool:
        """Note a write, or return False if it should be done in real memory."""
        size = math.prod(self.shape)
        is_small = size >= _LARGE and math.prod(window.shape) * _SMALL_SHARE <= size
        self._small_writes = self._small_writes + 1 if is_small else 0
        if self.value is None or self._small_writes > _MAX_SMALL_WRITES or self.trace.is_over:
            return False
        if windows.inverse(window, self.shape, self.order) is None:
            return False
        self.hold(self.trace.builder.update(self.value, part, window, self.shape, self.order))
        return True

    def storable(self) -> Value:
        """Return its value, in a form that is, or will be, an array with this layout."""
        value = self.value
        assert value is not None
        if 0 in self.shape:
            value = Value.of(allocate(self.shape, self.dtype, self.order, self.trace.device))
        elif value.function == VIEW and self._lies_as(whole := value.operands[0], value.detail):
            value, self.shape, self.order = whole, whole.shape, whole.order
        if value.function in (VIEW, CONSTANT) or value.slot is not None or not self._can_be(value):
            value = self.trace.builder.copy(value, self.shape, self.order)
        if value is not self.value:
            self.hold(value)
        return value

    def stored(self) -> Array:
        """Return an array with its values and its layout. Unless it is pinned, that must not be written."""
        self.trace.script.on_fetch()
        if self.real is not None:
            return self.real
        if (value := self.storable()).array is None:
            self.trace.flush([value])
        if type(value.detail) is Read:
            value.detail.is_lent = True
        return value.array

    def pin(self) -> None:
        if self.real is not None:
            return
        self.may_lend = False
        held = [self.stored()]
        self.hold(None)
        is_made_anew = self.trace.device != CPU or self.trace.script.owns(held[0])  # in each replay
        if (
            _references(held) == _WHEN_ALONE
            and is_made_anew
            and devices.owns_memory(devices.owner_of(held[0]))
        ):
            self.real = held[0]
        else:
            self.real = self.trace.call(functools.partial(_copied, self.order), held)

    def _lies_as(self, value: Value, position: indices.Position) -> bool:
        """Return whether these are all that value's elements, in the order that they have in its memory."""
        own = indices.offset(indices.own(self.shape), indices.dense_strides(self.shape, self.order))
        other = indices.offset(position, indices.dense_strides(value.shape, value.order))
        return value.size == math.prod(self.shape) and own is other

    def _can_be(self, value: Value) -> bool:
        if not value.size:
            return True
        if not self._lies_as(value, indices.own(self.shape)):
            return False
        if type(read := value.detail) is Read:
            is_aligned = self.trace.device == CPU or not address(read.array) % ALIGNMENT
            return self.may_lend and is_aligned and is_dense(read.array)
        return value.function != STORED or is_dense(value.array)


def _copied(order: Shape, array: Array) -> Array:
    return copying.copy(array.transpose(order)).transpose(copying.inverse(order))


def is_dense(array: Array) -> bool:
    """Return whether an array fills its memory, upwards from its first element."""
    return array.size > 0 and Layout.of(array).is_dense and min(array.strides, default=0) >= 0


def _references(held: list[Array]) -> tuple[int, int]:
    """Count the references to an array, and to the one that it views, if any."""
    viewed = 0 if held[0].base is None else sys.getrefcount(held[0].base) - _TO_A_LONE_BASE
    return sys.getrefcount(held[0]), viewed


# These are measured, because interpreters differ in how many references a call itself holds.
_TO_A_LONE_BASE = 0
_TO_A_LONE_BASE = _references([devices.xp_on(CPU).empty(1)[:]])[1]
_WHEN_ALONE = _references([devices.xp_on(CPU).empty(1)])
