"""Runs one kernel of a schedule with a call to NumPy for each value, where no loops can be compiled."""

import collections

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.devices import CPU, Array, Shape
from tapegraph.backend.regions import Layout, restrided
from tapegraph.compiler import indices, windows
from tapegraph.compiler.programs import step_function
from tapegraph.compiler.schedule import Kernel, pending_before
from tapegraph.compiler.values import BARRIER, CONSTANT, REDUCE, STORED, UPDATE, VIEW, Origin, Value, allocate


class Steps:
    """A kernel's work, as a function of its input arrays. Each output owns its dense memory."""

    def __init__(self, kernel: Kernel) -> None:
        pending = pending_before(kernel.outputs)
        self.origins: list[Origin] = list(dict.fromkeys([each.origin for each in pending if each.origin]))
        # The kernel's own values drop their operands once they are stored, so it works on copies.
        own: dict[Value, Value] = {}
        for x in [each for value in pending for each in value.operands if not each.operands] + pending:
            if x not in own:
                detail = None if x.function == STORED else x.detail
                own[x] = Value(
                    x.function, tuple(map(own.__getitem__, x.operands)), x.dtype, x.shape, x.order, detail
                )
        self._given = [x for x in own if x.function == STORED]
        self._inputs, self._pending, self._outputs = (
            [own[x] for x in each] for each in (self._given, pending, kernel.outputs)
        )
        self._constants = {x: x.detail for x in own.values() if x.function == CONSTANT}
        self._readers = collections.Counter(
            [*self._outputs, *(x for value in self._pending for x in value.operands)]
        )
        self.outline = [(x.function, x.shape, repr(x.detail)) for x in own.values()]

    def take_inputs(self) -> list[Value]:
        """Return the kernel's stored values that it reads, and keep them no longer."""
        given, self._given = self._given, []
        return given

    @np.errstate(all="ignore")  # as on a GPU; the op that a warning would be about has long returned
    def __call__(self, *given: Array) -> list[Array]:
        arrays, readers = self._constants | dict(zip(self._inputs, given, strict=True)), dict(self._readers)
        for value in self._pending:
            arrays[value] = _evaluate(value, [arrays[each] for each in value.operands])
            for each in value.operands:
                readers[each] -= 1
                if not readers[each]:
                    del arrays[each]
        outputs: dict[int, Array] = {}
        for each in self._outputs:
            y = _dense(arrays[each], each, is_new=True)
            y = (
                y.copy("K")
                if id(y) in outputs or any(y is x for x in (*given, *self._constants.values()))
                else y
            )
            outputs[id(y)] = y
        return list(outputs.values())


def _evaluate(value: Value, operands: list[Array]) -> Array:
    if value.function == VIEW:
        return _view(value, operands[0])
    if value.function == BARRIER:
        return operands[0].copy()
    if value.function == REDUCE:
        x, how = np.ascontiguousarray(operands[0]), value.detail[0]
        options = {"dtype": dtypes.float64} if how == "sum" and x.dtype == dtypes.float32 else {}
        return getattr(x, how)(1, **options).astype(value.dtype)
    if value.function == UPDATE:
        (window, _, order), size = value.detail, value.dtype.itemsize
        y = allocate(value.shape, value.dtype, order, CPU)
        y[...] = operands[0]
        _strided(y, window.offset * size, window.shape, tuple([size * n for n in window.strides]))[...] = (
            operands[1]
        )
        return y
    y = np.asarray(step_function(value.function, value.dtype, CPU)(*operands)).astype(value.dtype, copy=False)
    return y if y.shape == value.shape else np.broadcast_to(y, value.shape)


def _view(value: Value, x: Array) -> Array:
    offset = indices.offset(value.detail, x.strides)
    if not offset.is_linear:
        x = _dense(x, value.operands[0], is_new=False)
        offset = indices.offset(value.detail, x.strides)
    if (strides := windows.linear_strides(offset, len(value.shape))) is not None:
        return _strided(x, offset.constant, value.shape, strides)
    grids = {indices.axis_name(axis): each for axis, each in enumerate(np.indices(value.shape, sparse=True))}
    places = indices.offset(value.detail, tuple([n // x.itemsize for n in x.strides])).evaluate(grids)
    return np.broadcast_to(x.ravel("K").take(places), value.shape)


def _strided(x: Array, offset: int, shape: Shape, strides: Shape) -> Array:
    return restrided(x, offset, Layout(shape, strides, x.itemsize), x.dtype)


def _dense(x: Array, value: Value, is_new: bool) -> Array:
    """Return the value's array with its axes in the value's order. `is_new` asks for memory of its own."""
    if x.transpose(value.order).flags.c_contiguous and (x.base is None or not is_new):
        return x
    y = allocate(value.shape, value.dtype, value.order, CPU)
    y[...] = x
    return y
