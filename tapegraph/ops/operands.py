"""Promotion: the one device and dtype in which an op on several operands runs."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapegraph.engine.create import as_tensor, device_among, tensor
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels import devices, dtypes, elementwise, fused, symbols
from tapegraph.kernels.devices import CPU
from tapegraph.kernels.dtypes import FLOATS, DType, float32, float64

# `with_first(f, a)` is `lambda gy: f(a, gy)`, but cheaper to make and to collect.
with_first = types.MethodType

_FOUND, _FULL = elementwise.found, (float32, float64)


def promote(operands: Sequence[Operand]) -> tuple[str, DType, list[Any]]:
    """The device, the dtype, and the operands as raw arrays or Python numbers, not yet cast."""
    device = device_among(operands)
    strong = [x.dtype for x in operands if isinstance(x, Tensor)]
    if device is symbols.DEVICE:
        strong = _without_weak([x._data for x in operands if isinstance(x, Tensor)])
    if not strong:
        device = device or as_tensor(operands[0]).device
        strong = [as_tensor(x, CPU).dtype for x in operands]
    assert device is not None
    dtype = functools.reduce(dtypes.promote, strong)
    is_settled = dtype in FLOATS
    values = []
    for x in operands:
        if isinstance(x, Tensor):
            values.append(x._data)
        elif isinstance(x, int | float | np.generic):
            own = dtypes.resolve(x.dtype) if isinstance(x, np.generic) else None
            if not is_settled:
                dtype = np.result_type(dtype, x) if own is None else dtypes.promote(dtype, own)
            values.append(x.item() if isinstance(x, np.generic) else x)
        elif is_settled:
            values.append(tensor(x, dtype, device)._data)
        else:
            own = tensor(x, device=CPU).dtype
            dtype = dtypes.promote(dtype, float64 if own in FLOATS else own)
            values.append(tensor(x, dtype, device)._data)
    return device, dtype, values


def _without_weak(given: list[symbols.Symbol]) -> list[DType]:
    """In a fused function a number is a weak symbol. It counts only if none is of its kind or above."""
    kinds = {"f" if x.dtype in FLOATS else "i" for x in given if not x.is_weak and x.dtype != dtypes.bool_}
    return [x.dtype for x in given if not (x.is_weak and kinds & {"f", x.dtype.kind})]


def as_arrays(operands: Sequence[Operand]) -> list[devices.Array]:
    """The operands as raw arrays of their promoted dtype."""
    device, dtype, values = promote(operands)
    return [elementwise.cast(v, dtype) if devices.is_array(v) else _number(v, dtype, device) for v in values]


def _number(value: float, dtype: DType, device: str) -> devices.Array:
    return devices.xp_on(device).full((), dtypes.accumulator(dtype).type(value)).astype(dtype, copy=False)


def apply(
    name: str, a: Operand, b: Operand = ..., integers_as: Callable[[DType], DType] | None = None
) -> Tensor:
    """The array function `name` of one operand, or of two that broadcast.

    `integers_as` turns the promoted dtype into the one to use, if no tensor is a float.
    """
    # Most calls have one full float dtype, and nothing to convert.
    try:
        if isinstance(a, Tensor):
            array = a._data
            if ((dtype := array.dtype) is float32 or dtype is float64) and (
                a._device is CPU or not fused.suits(array)
            ):
                function = _FOUND[a._device].get(name) or elementwise.function(name, a._device)
                if b is ...:
                    return Tensor(function(array))
                if isinstance(b, Tensor):
                    if b._data.dtype is dtype:
                        return Tensor(function(array, b._data))
                elif type(b) is float:
                    return Tensor(function(array, b))
                elif type(b) is int:
                    return Tensor(function(array, float(b)))  # CuPy refuses a huge one
            elif dtype in FLOATS and a._device is not CPU and fused.suits(array):
                if b is ... or type(b) is float or type(b) is int:
                    return Tensor(fused.evaluate(name, dtype, [array] if b is ... else [array, float(b)]))
                if isinstance(b, Tensor) and b._data.dtype is dtype:
                    return Tensor(fused.evaluate(name, dtype, [array, b._data]))
        elif (
            (type(a) is float or type(a) is int)
            and isinstance(b, Tensor)
            and b.dtype in _FULL
            and not fused.suits(b._data)
        ):
            return Tensor(elementwise.function(name, b._device)(float(a), b._data))
        operands = [a] if b is ... else [a, b]
        device, dtype, values = promote(operands)
        if integers_as and not any(isinstance(each, Tensor) and each.dtype in FLOATS for each in operands):
            dtype = integers_as(dtype)
        if dtype in FLOATS and device != CPU and any(map(fused.suits, values)):
            return Tensor(fused.evaluate(name, dtype, values))
        return Tensor(elementwise.evaluate(name, device, dtype, values))
    except ValueError:
        broadcast_shape([a, b])
        raise


def broadcast_shape(values: Sequence[Any]) -> devices.Shape:
    shapes = [value.shape if hasattr(value, "shape") else np.shape(value) for value in values]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"expected shapes that broadcast together, got {' and '.join(map(str, shapes))}"
        ) from None


def wide(x: Tensor) -> Tensor:
    """`x` in the dtype that its arithmetic is done in."""
    return x.astype(float32) if x.dtype in dtypes.HALVES else x


def narrow(y: Tensor, dtype: DType) -> Tensor:
    """Back from `wide`, with no record if nothing changes."""
    return y if y.dtype == dtype else y.astype(dtype)


def like(x: Tensor, operand: Operand | None) -> Any:
    """An optional operand as a tensor to use with `x`."""
    return None if operand is None else tensors(x, operand)[1]


def layer_tensors(x: Operand, weight: Operand, bias: Operand | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """`tensors`, for a layer's operands."""
    are_ready = isinstance(x, Tensor) and isinstance(weight, Tensor) and x._device == weight._device
    if are_ready and (bias is None or (isinstance(bias, Tensor) and bias._device == x._device)):  # type: ignore[union-attr]
        return x, weight, bias  # type: ignore[return-value]
    x, weight = tensors(x, weight)
    return x, weight, like(weight, bias)


def tensors(*operands: Operand) -> list[Tensor]:
    """Tensors as they are, and the other operands as constants of the promoted dtype."""
    if len(operands) == 2 and isinstance(a := operands[0], Tensor) and isinstance(b := operands[1], Tensor):
        return [a, as_tensor(b, a._device)]
    device = device_among(operands)
    operands = tuple(as_tensor(x, device) if devices.is_array(x) else x for x in operands)
    if all(isinstance(x, Tensor) for x in operands):
        return [as_tensor(x, device) for x in operands]
    device, dtype, _ = promote(operands)
    return [as_tensor(x, device) if isinstance(x, Tensor) else tensor(x, dtype, device) for x in operands]
