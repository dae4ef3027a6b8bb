"""Runs one kernel of a schedule on a CPU, with a call to NumPy for each value."""

import collections

import numpy as np

from tapegraph.backend import dtypes
from tapegraph.backend.devices import CPU, Array, Shape
from tapegraph.backend.regions import Layout, restrided
from tapegraph.compiler import indices, windows
from tapegraph.compiler.programs import step_function
from tapegraph.compiler.schedule import Kernel, pending_before
from tapegraph.compiler.values import BARRIER, CONSTANT, REDUCE, UPDATE, VIEW, Origin, Value, allocate


@np.errstate(all="ignore")  # as on a GPU; the op that a warning would be about has long returned
def run(kernel: Kernel) -> tuple[list[Array], list[Origin]]:
    """Return the outputs, each dense in memory of its own, and the kernel's ops."""
    pending = pending_before(kernel.outputs)
    readers = collections.Counter([*kernel.outputs, *(each for value in pending for each in value.operands)])
    arrays = {each: each.detail if each.function == CONSTANT else each.array for each in readers}
    for value in pending:
        arrays[value] = _evaluate(value, [arrays[each] for each in value.operands])
        for each in value.operands:
            readers[each] -= 1
            if not readers[each]:
                del arrays[each]
    outputs = [_dense(arrays[each], each, is_new=True) for each in kernel.outputs]
    return outputs, list(dict.fromkeys([each.origin for each in pending if each.origin]))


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
