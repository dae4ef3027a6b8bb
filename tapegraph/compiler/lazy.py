"""`LazyArray`: an array that only notes what is done to it. Inside `compile`, ops run on these.

It has NumPy's views and writes, with the same strides, so the engine treats it as any other array.
Elementwise work and reductions become values of the trace. Anything else is done on real memory.
"""

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapegraph.backend import copying, devices, dtypes
from tapegraph.backend.common import address
from tapegraph.backend.devices import CPU, Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.backend.regions import Footprint, Layout, restrided
from tapegraph.compiler import indices, symbols
from tapegraph.compiler.memory import Memory, is_dense
from tapegraph.compiler.programs import Program
from tapegraph.compiler.symbols import Symbol
from tapegraph.compiler.trace import Trace
from tapegraph.compiler.values import Slot, Value
from tapegraph.compiler.windows import Window
from tapegraph.utils.trees import map_leaves

_PARTS = "real", "imag"
_MAX_DECIMALS = 30  # for which float32 can scale
_BASIC = int, slice, type(None), type(...)


class LazyArray(devices.VirtualArray):
    """A window on a `Memory`, or with `part` the real or imaginary parts there."""

    __slots__ = ("__weakref__", "base", "dtype", "memory", "part", "shape", "window")

    def __init__(self, memory: Memory, window: Window, base: Array = None, part: str | None = None) -> None:
        self.memory, self.window, self.base, self.part = memory, window, base, part
        self.shape, self.dtype = window.shape, dtypes.real_of(memory.dtype) if part else memory.dtype

    @property
    def device_name(self) -> str:  # type: ignore[override]
        return self.memory.trace.device

    @property
    def namespace(self) -> "Namespace":
        return Namespace(self.memory.trace)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        return tuple([stride * self.memory.dtype.itemsize for stride in self.window.strides])

    @property
    def order(self) -> Shape:
        return copying.order_of(self.shape, self.window.strides)

    @property
    def address(self) -> int:
        """Where it starts, to compare with other arrays in its memory. Pinning does not change it."""
        return self._offset + self.memory.start

    @property
    def flags(self) -> Any:
        is_writable = not isinstance(real := self.memory.real, np.ndarray) or real.flags.writeable
        is_packed = self.window.is_row_major and (self.part is None or self.size <= 1)
        return types.SimpleNamespace(c_contiguous=is_packed, writeable=is_writable)

    @property
    def _offset(self) -> int:
        return self.window.offset * self.memory.dtype.itemsize + (self.part == "imag") * self.dtype.itemsize

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    # Views

    def _view(self, window: Window, part: str | None) -> "LazyArray":
        return LazyArray(self.memory, window, self if self.base is None else self.base, part)

    def __getitem__(self, index: Any) -> Array:
        items = index if isinstance(index, tuple) else (index,)
        if all(type(each) in _BASIC for each in items):
            return self._view(self.window.indexed(items), self.part)
        return self.concrete()[map_leaves(concrete, index)]

    def transpose(self, *order: Any) -> "LazyArray":
        axes: Any = order[0] if len(order) == 1 and np.iterable(order[0]) else order
        return self._view(self.window.transposed(axes or range(self.ndim)[::-1]), self.part)

    T = property(transpose)

    def swapaxes(self, first: int, second: int) -> "LazyArray":
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def reshape(self, *shape: Any) -> Array:
        shape = np.broadcast_to(0, self.shape).reshape(*shape).shape
        window = self.window.reshaped(shape)
        return self.copy().reshape(shape) if window is None else self._view(window, self.part)

    def squeeze(self, axes: Shape) -> Array:
        return self.reshape([n for axis, n in enumerate(self.shape) if axis not in axes])

    def diagonal(self, offset: int, first: int, second: int) -> "LazyArray":
        moved = self.transpose(
            [*(axis for axis in range(self.ndim) if axis not in (first, second)), first, second]
        )
        shape, strides, start = moved[..., max(-offset, 0) :, max(offset, 0) :].window
        return self._view(
            Window((*shape[:-2], min(shape[-2:])), (*strides[:-2], sum(strides[-2:])), start), self.part
        )

    @property
    def real(self) -> "LazyArray":
        return self._view(self.window, "real") if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Array:
        return (
            self._view(self.window, "imag")
            if self.dtype.kind == "c"
            else self.namespace.zeros(self.shape, self.dtype)
        )

    def restrided(self, offset: int, layout: Layout, dtype: DType) -> "LazyArray":
        """Do `regions.restrided`."""
        size = self.memory.dtype.itemsize
        start, rest = divmod(self._offset + offset, size)
        window = Window(layout.shape, tuple([stride // size for stride in layout.strides]), start)
        return self._view(window, None if dtype == self.memory.dtype else _PARTS[rest > 0])

    # Values

    def read(self) -> Value:
        """Return its present values."""
        memory = self.memory
        if memory.real is not None:
            with memory.trace.script.fetching():
                return memory.trace.read(self.concrete())
        value = memory.read(self.window)
        if self.part is None:
            return value
        return memory.trace.builder.apply(self.part, [value], self.dtype, self.shape, self.order)

    def copy(self, order: str = "C") -> Array:
        trace, memory = self.memory.trace, self.memory
        axes = self.order if order == "K" else tuple(range(self.ndim))
        y = wrapped(trace, self.read(), self.shape, axes)
        if type(y) is LazyArray:
            y.memory.may_lend = memory.may_lend
        return y

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> Array:
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self.copy(order) if copy or (order == "C" and not self.flags.c_contiguous) else self
        y = apply([self], _cast, dtype)[0]
        return y.copy() if order == "C" else y

    def round(self, decimals: int) -> Array:
        if self.dtype not in dtypes.FLOATS or abs(decimals) > _MAX_DECIMALS:
            return through(self.memory.trace, lambda x: x.round(decimals), self)
        return apply([self], _round, decimals)[0]

    def rolled(self, shifts: Sequence[int]) -> Array:
        """Return a copy that is rolled along each axis by its shift."""
        axes = zip(indices.own(self.shape), shifts, self.shape, strict=True)
        position = tuple([(index - shift) % max(length, 1) for index, shift, length in axes])
        trace = self.memory.trace
        return wrapped(trace, trace.builder.view(self.read(), position, self.shape), self.shape, self.order)

    def gathered(self, arrays: Sequence[Array]) -> Array:
        """Return `self[arrays]`, for real arrays of one shape whose indices are from 0 up and in range."""
        picks, rest = arrays[0].shape, self.shape[len(arrays) :]
        shape, tables, trace = picks + rest, [Value.of(each) for each in arrays], self.memory.trace
        own, position = indices.own(shape), []
        for table, length in zip(tables, self.shape, strict=False):
            strides = tuple([stride // table.dtype.itemsize for stride in table.array.strides])
            position.append(
                indices.lookup(table.as_table(), indices.offset(own[: len(picks)], strides), length)
            )
        value = trace.builder.view(self.read(), (*position, *own[len(picks) :]), shape, tuple(tables))
        return wrapped(trace, value, shape, tuple(range(len(shape))))

    def __setitem__(self, index: Any, values: Any) -> None:
        if not all(type(each) in _BASIC for each in (index if isinstance(index, tuple) else (index,))):
            index, values = map_leaves(concrete, (index, values))
            self.pinned()[index] = values
            return
        target, trace = self[index], self.memory.trace
        values = adopted(trace, values, self.dtype).astype(self.dtype, copy=False)
        spread = Namespace.broadcast_to(values, target.shape)
        if not target.size:
            return
        if self.memory.real is None and not trace.is_over:
            if self.part is not None:
                whole = target._view(target.window, None)
                pair = (spread, whole.imag) if self.part == "real" else (whole.real, spread)
                spread = apply(pair, complex_of)[0]
            if self.memory.write(target.window, spread.read()):
                return
        in_place(copying.write, target, values)

    def __iadd__(self, other: Any) -> "LazyArray":
        self[...] = self + other
        return self

    # Real memory

    def concrete(self) -> Array:
        """Return a real array with its values and strides, which is only to be read."""
        whole = self.memory.stored()
        layout = Layout.from_strides(self.shape, self.strides, self.itemsize)
        if self._offset == 0 and self.part is None and layout == Layout.of(whole):
            return whole
        view = restrided(whole, self._offset, layout, self.dtype)
        if isinstance(view, np.ndarray):
            view.flags.writeable = whole.flags.writeable
        else:
            devices.note_owner(devices.owner_of(view), whole)
        return view[...]

    def pinned(self) -> Array:
        """Return the real array that it is from now on. The caller may write there at once."""
        root = devices.owner_of(self)
        if self.memory.real is None:
            self.memory.pin()
            devices.note_owner(devices.owner_of(self.memory.real), root, keeps=False)
            whole: Array = self.memory.real
            self.memory.real = whole[...]  # only a view is asked for its owner
        array = self.concrete()
        self.memory.trace.reads.before_write(array)
        return array

    def get(self) -> Array:
        return devices.to_host(self.pinned())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in LazyArray.__slots__:
            raise AttributeError(name)
        return getattr(self.pinned(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.pinned(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map_leaves(pinned, args), **map_leaves(pinned, options))

    def __cupy_get_ndarray__(self) -> Array:
        return self.pinned()

    def __dlpack_device__(self) -> Any:
        return self.pinned().__dlpack_device__()

    def __reduce__(self) -> Any:
        return self.pinned().__reduce__()

    def __repr__(self) -> str:
        return f"<lazy {self.dtype} array of shape {self.shape}>"

    def __bool__(self) -> bool:
        return bool(self.pinned())

    def __eq__(self, other: Any) -> Array:
        return call("equal", self, other)

    def __ne__(self, other: Any) -> Array:
        return call("not_equal", self, other)

    def __add__(self, other: Any) -> Array:
        return call("add", self, other)

    def __sub__(self, other: Any) -> Array:
        return call("subtract", self, other)

    def __mul__(self, other: Any) -> Array:
        return call("multiply", self, other)

    def __truediv__(self, other: Any) -> Array:
        return call("true_divide", self, other)


class Namespace:
    """The array functions of lazy arrays, as `numpy` has those of an `ndarray`."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def full(self, shape: Any, number: Any, dtype: Any = None) -> Array:
        lengths, value = np.broadcast_to(0, shape).shape, np.asarray(number, dtype)
        constant = self.trace.builder.constant(value, value.dtype)
        return wrapped(self.trace, constant, lengths, tuple(range(len(lengths))))

    def zeros(self, shape: Any, dtype: Any) -> Array:
        return self.full(shape, 0, dtype)

    def ones(self, shape: Any, dtype: Any) -> Array:
        return self.full(shape, 1, dtype)

    empty = ndarray = zeros

    @staticmethod
    def broadcast_to(x: Array, shape: Shape) -> Array:
        if type(x) is not LazyArray:
            return devices.xp_of(x).broadcast_to(x, shape)
        return x._view(x.window.broadcast(tuple(shape)), x.part)

    def where(self, mask: Array, a: Array, b: Any) -> Array:
        return apply([mask, a, b if devices.is_array(b) else self.full((), b, a.dtype)], symbols.where)[0]

    def on_real(self, function: Callable[..., Array], *arrays: Array) -> Array:
        return through(self.trace, function, *arrays)

    def __getattr__(self, name: str) -> Any:
        if isinstance(getattr(np, name), np.ufunc):
            return functools.partial(call, name)
        function = getattr(devices.xp_on(self.trace.device), name)
        return lambda *args, **options: function(*map_leaves(pinned, args), **map_leaves(pinned, options))


def among(operands: Sequence[Any]) -> bool:
    return LazyArray in map(type, operands)


def footprint_of(array: Array) -> Footprint:
    """Return an array's footprint. A real one in pinned memory gets an address as the lazy ones do."""
    found, owner = Footprint.of(array), devices.owner_of(array)
    if type(owner) is not LazyArray or type(array) is LazyArray:
        return found
    return found._replace(start=found.start - address(owner.memory.real) + owner.memory.start)


def concrete(x: Any) -> Any:
    return x.concrete() if type(x) is LazyArray else x


def pinned(x: Any) -> Any:
    return x.pinned() if type(x) is LazyArray else x


def store(arrays: Sequence[Any]) -> None:
    """Have these arrays' values stored in one flush, so that they can share kernels."""
    if wanted := storable(arrays):
        trace_among(arrays).flush(wanted)


def storable(arrays: Sequence[Any]) -> list[Value]:
    """Return the values that a flush must store, for these arrays to be in memory."""
    memories = [x.memory for x in arrays if type(x) is LazyArray and x.memory.real is None]
    return [value for each in memories if (value := each.storable()).array is None]


def through(trace: Trace, function: Callable[..., Array], *arrays: Array) -> Array:
    """Return the new array that a function of real arrays gives."""
    store(arrays)
    trace.note_opaque()
    with trace.reads.own_work(), trace.script.fetching():
        return owning(trace, trace.call(function, list(map(concrete, arrays))))


def in_place(function: Callable[..., object], target: LazyArray, *sources: Array) -> None:
    """Let a function of real arrays write into the first."""
    with (trace := target.memory.trace).script.fetching():
        given = list(map(concrete, sources))
        trace.call(function, [target.pinned(), *given], is_write=True)


def repeat(function: Callable[[Array], object], x: LazyArray) -> None:
    """Give a host array's values to a function now, and in each replay."""
    with (script := x.memory.trace.script).fetching():
        script.repeat(function, [x.concrete()])


def to_check(x: Any) -> Any:
    """Return real values, for a check that a replay leaves out."""
    if type(x) is not LazyArray:
        return x
    with x.memory.trace.script.fetching():
        return x.concrete()


def wrapped(trace: Trace, value: Value, shape: Shape, order: Shape) -> Array:
    """Return a new array of those values. After the trace has ended, that is a real one."""
    memory = Memory(trace, shape, value.dtype, order)
    memory.hold(value)
    y = LazyArray(memory, Window.dense(shape, order))
    return y.pinned() if trace.is_over else y


def owning(trace: Trace, array: Array) -> Array:
    """Return a lazy array for a real one that nothing will write into, or that one if it has gaps."""
    array = np.asarray(array) if isinstance(array, np.generic) else array
    if not is_dense(array) or trace.is_over:
        return array
    return wrapped(trace, value := Value.of(array), array.shape, value.order)


def viewing(trace: Trace, array: Array) -> LazyArray:
    """Return a lazy array in the same memory as a real one."""
    if math.gcd(address(array), *array.strides) % array.itemsize:  # as in a field of a structured array
        array = array.copy()
    memory = Memory(trace, array.shape, array.dtype, ())
    memory.real, memory.start = array, address(array)
    return LazyArray(memory, Window(array.shape, tuple([n // array.itemsize for n in array.strides])), array)


def adopted(trace: Trace, x: Any, dtype: DType | None = None) -> Array:
    """Return any array, or a number in that dtype, as a lazy array."""
    if type(x) is LazyArray:
        return x
    return viewing(trace, x) if devices.is_array(x) else Namespace(trace).full((), x, dtype)


def argument(trace: Trace, array: Array, slot: Slot | None) -> Array:
    """Return a copy of a row-major array, whose address a replay finds in that slot."""
    if slot is None:  # on a CPU, where the copy stands for an argument that may share memory with anything
        trace.script.arguments.append(trace.script.new(array := array.copy()))
        trace.arguments.append(array)
        return wrapped(trace, Value.of(array), array.shape, tuple(range(array.ndim)))
    value = trace.read(array) if slot.address is None else Value.of(array)
    if array.size:
        value.slot = slot
    return wrapped(trace, value, array.shape, tuple(range(array.ndim)))


# Elementwise work


def call(name: str, *operands: Any) -> Array:
    """Return NumPy's elementwise function of that name."""
    return apply(operands, symbols.call, name)[0]


def apply(operands: Sequence[Any], function: Callable[..., Any], *settings: Any) -> list[Array]:
    """Return `function(*settings, *operands)`, which gets symbols for the arrays, and numbers as they are."""
    arrays = [x for x in operands if devices.is_array(x)]
    kinds = [(x.dtype,) if devices.is_array(x) else (None, x, repr(x)) for x in operands]
    program = _traced(function, settings, *kinds)
    shape, trace = functools.reduce(_joint_shape, [x.shape for x in arrays]), trace_among(arrays)
    return run(trace, program, [arrays[place] for place in program.used], shape)


@functools.lru_cache(maxsize=4096)
def _traced(function: Callable[..., Any], settings: Any, *kinds: Any) -> Program:
    given = [number[0] if number else Symbol("input", (), dtype, ()) for dtype, *number in kinds]
    results = function(*settings, *given)
    return Program([x for x in given if type(x) is Symbol], results if type(results) is tuple else [results])


def trace_among(operands: Sequence[Any]) -> Trace:
    return next(x.memory.trace for x in operands if type(x) is LazyArray)


def run(trace: Trace, program: Program, operands: Sequence[Any], shape: Shape) -> list[Array]:
    """Return a program's results, given the arrays and numbers that it uses."""
    if trace.device != CPU and not program.has_c_form:
        store(operands)
        results = program.run_by_steps(list(map(concrete, operands)), shape, trace.device)
        return [owning(trace, y) for y in results]
    builder, plain = trace.builder, tuple(range(len(shape)))
    orders = (_order_if_whole(shape, x.strides) for x in operands if getattr(x, "shape", None) == shape)
    order = next(filter(None, orders), plain)
    # Each step has the least shape that it can, so what is broadcast is computed only once.
    steps: list[tuple[Value, Shape]] = []
    for name, places, dtype, detail in program.steps:
        x = operands[detail] if name == "input" else detail
        if places:
            own = functools.reduce(_joint_shape, [steps[each][1] for each in places])
            given = [builder.broadcast(steps[each][0], own) for each in places]
            steps.append((builder.apply(name, given, dtype, own, order if own == shape else None), own))
        elif devices.is_array(x):
            steps.append(_without_repeats(adopted(trace, x, dtype)))
        else:
            steps.append((builder.constant(x, dtype), ()))
    return [
        wrapped(trace, builder.broadcast(steps[each][0], shape), shape, order) for each in program.results
    ]


@functools.lru_cache(maxsize=1024)
def _order_if_whole(shape: Shape, strides: Shape) -> Shape | None:
    return None if Layout.from_strides(shape, strides, 1).repeated_axes else copying.order_of(shape, strides)


def _without_repeats(x: LazyArray) -> tuple[Value, Shape]:
    shape, strides, offset = x.window
    if 0 in strides:
        x = x._view(Window(tuple(map(_once, shape, strides)), strides, offset), x.part)
    return x.read(), x.shape


def _once(length: int, stride: int) -> int:
    return length if stride else min(length, 1)


@functools.lru_cache(maxsize=1024)
def _joint_shape(first: Shape, second: Shape) -> Shape:
    return np.broadcast_shapes(first, second)


def _cast(dtype: DType, x: Symbol) -> Symbol:
    return (symbols.call("not_equal", x, 0) if dtype.kind == "b" else x).astype(dtype)


def _round(decimals: int, x: Symbol) -> Symbol:
    return x.round(decimals)


def complex_of(real: Symbol, imag: Symbol) -> Symbol:
    return Symbol("complex", (real, imag), dtypes.complex_of(real.dtype), ())
