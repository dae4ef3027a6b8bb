"""Operands as tensors or arrays, promoted to the one device and dtype in which their op runs.

Most ops need only `tensors` or `apply`. The other conversions differ in what a number or a list becomes:

    tensors(a, b, ...)         the dtype that all the operands promote to
    each_as_tensor(a, b, ...)  the same, but a real one stays real beside a complex tensor
    beside(x, operand)         the precision of the tensor `x`, real or complex as it was
    like(x, operand)           as `tensors` gives it, but None stays None, and complex needs a complex `x`
    first_of(x, others...)     `beside` the first tensor among the others
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes, elementwise
from tapegraph.backend.devices import CPU
from tapegraph.backend.dtypes import INEXACT, DType, float32, float64
from tapegraph.compiler import pointwise, symbols
from tapegraph.engine.create import as_tensor, device_among, holds_complex, tensor
from tapegraph.engine.state import library_on, local
from tapegraph.engine.tensor import Operand, Tensor, tensor_on

_specialised: dict[tuple[Any, ...], Callable[..., Any] | None] = {}

# Beside a float tensor, each of these is taken as that Python number.
NUMPY_SCALARS: dict[type, type] = {
    **dict.fromkeys((np.int32, np.int64), int),
    **dict.fromkeys((np.float32, np.float64), float),
    **dict.fromkeys((np.complex64, np.complex128), complex),
}

# Their results soon pass 65,504, the largest float16.
_GROWING = {"exp", "exp2", "expm1", "sinh", "cosh", "power", "square"}


def overflow_safe(dtype: DType) -> DType:
    """Return the dtype for a result that can grow large: under autocast, float32 in place of float16."""
    return float32 if dtype == dtypes.float16 and local.state.precision == "float16" else dtype


def promote(operands: Sequence[Operand]) -> tuple[str, DType, list[Any]]:
    """The device, the dtype, and the operands as raw arrays or Python numbers, not yet cast."""
    device = device_among(operands)
    strong = [x.dtype for x in operands if isinstance(x, Tensor)]
    if any(type(x._array) is symbols.Symbol for x in operands if isinstance(x, Tensor)):
        strong = _without_weak([x._array for x in operands if isinstance(x, Tensor)])
    if not strong:
        device = device or as_tensor(operands[0]).device
        strong = [as_tensor(x, CPU).dtype for x in operands]
    assert device is not None
    dtype = functools.reduce(dtypes.promote, strong)
    is_settled = dtype in INEXACT
    values = []
    for x in operands:
        if isinstance(x, Tensor):
            values.append(x._array)
        elif isinstance(x, int | float | complex | np.generic):
            own = dtypes.resolve(x.dtype) if isinstance(x, np.generic) else None
            if not is_settled:
                dtype = np.result_type(dtype, x) if own is None else dtypes.promote(dtype, own)
            elif isinstance(x, complex | np.complexfloating):
                dtype = dtypes.complex_of(dtype)
            values.append(x.item() if isinstance(x, np.generic) else x)
        elif is_settled:
            dtype = dtypes.complex_of(dtype) if holds_complex(x) else dtype
            values.append(tensor(x, dtype, device)._array)
        else:
            own = tensor(x, device=CPU).dtype
            dtype = dtypes.promote(dtype, dtypes.promote(own, float64) if own in INEXACT else own)
            values.append(tensor(x, dtype, device)._array)
    return device, dtype, values


def _without_weak(given: list[symbols.Symbol]) -> list[DType]:
    """Return the dtypes that decide a promotion in a fused function.

    There a Python number is a *weak* symbol. As in NumPy, it counts only if no array is of its kind or above.
    """
    kinds = {"f" if x.dtype in INEXACT else "i" for x in given if not x.is_weak and x.dtype != dtypes.bool_}
    strong = [x.dtype for x in given if not (x.is_weak and kinds & {"f", x.dtype.kind})]
    return [*strong, dtypes.complex64] if any(x.dtype.kind == "c" for x in given) else strong


def as_arrays(operands: Sequence[Operand]) -> list[devices.Array]:
    """The operands as raw arrays of their promoted dtype."""
    device, dtype, values = promote(operands)
    return [elementwise.cast(v, dtype) if devices.is_array(v) else _number(v, dtype, device) for v in values]


def _number(value: complex, dtype: DType, device: str) -> devices.Array:
    return library_on(device).full((), dtypes.accumulator(dtype).type(value)).astype(dtype, copy=False)


def apply(
    name: str, a: Operand, b: Operand = ..., integers_as: Callable[[DType], DType] | None = None
) -> Tensor:
    """Return the array function `name` of one operand, or of two that broadcast.

    `integers_as` turns the promoted dtype into the one to use, if no tensor is a float.
    """
    # Most calls have only float tensors and Python numbers. Their kinds settle everything but the values.
    key: Any
    if not isinstance(a, Tensor):
        key = (
            (name, b._device, type(y := b._array), type(a), y.dtype)
            if isinstance(b, Tensor)
            else (name, None, None)
        )
        x = a
    elif isinstance(b, Tensor):
        key = name, a._device, type(x := a._array), x.dtype, (y := b._array).dtype
    else:
        key, y = (name, a._device, type(x := a._array), x.dtype, type(b)), b
    try:
        run = _specialised[key]
    except KeyError:
        run = _specialised[key] = _specialise(*key)
    try:
        if run:
            return tensor_on(key[1], run(x) if b is ... else run(x, y))
        operands = [a] if b is ... else [a, b]
        device, dtype, values = promote(operands)
        if integers_as and not any(isinstance(each, Tensor) and each.dtype in INEXACT for each in operands):
            dtype = integers_as(dtype)
        return Tensor(
            pointwise.evaluate(name, device, overflow_safe(dtype) if name in _GROWING else dtype, values)
        )
    except ValueError:
        broadcast_shape([a, b])
        raise


def _specialise(name: str, device: str | None, array_type: Any, *kinds: Any) -> Callable[..., Any] | None:
    """Return the function for operands of these dtypes and types, or None if they need `promote`."""
    kinds = tuple([kind for kind in kinds if kind is not types.EllipsisType])
    if len(kinds) == 2 and not NUMPY_SCALARS.keys().isdisjoint(kinds):
        run = _specialise(name, device, array_type, *[NUMPY_SCALARS.get(kind, kind) for kind in kinds])
        if run is None:
            return None
        if kinds[0] in NUMPY_SCALARS:
            return lambda a, b: run(a.item(), b)
        return lambda a, b: run(a, b.item())
    strong = [kind for kind in kinds if not isinstance(kind, type)]
    numbers = {kind for kind in kinds if isinstance(kind, type)}
    if device is None or issubclass(array_type, devices.VirtualArray):
        return None
    if not INEXACT.issuperset(strong) or not numbers <= {int, float, complex}:
        return None
    if (dtype := functools.reduce(dtypes.promote, strong)) == dtypes.float16 and name in _GROWING:
        return None
    return pointwise.specialise(
        name, device, dtypes.complex_of(dtype) if complex in numbers else dtype, kinds
    )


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
    """`y` in `dtype`, which undoes `wide`. No op is recorded if it has that dtype already."""
    if y.dtype == dtype:
        return y
    dtypes.require_same_field(y.dtype, dtype)
    return y.astype(dtype)


def inexact(x: Operand) -> Tensor:
    """A tensor in a dtype to compute in: float32 for 16 bits, and float64 for integers, as in NumPy."""
    x = as_tensor(x)
    return narrow(x, inexact_dtype(x.dtype))


def inexact_dtype(dtype: DType) -> DType:
    return dtypes.accumulator(dtype) if dtype in INEXACT else float64


def rounded_as(y: Tensor, x: Tensor) -> Tensor:
    """A real result of `inexact(x)`, back in 16 bits if `x` was, unless `overflow_safe` forbids that."""
    return y.astype(x.dtype) if overflow_safe(x.dtype) in dtypes.HALVES and y.dtype == float32 else y


def like(x: Tensor, operand: Operand | None) -> Any:
    """An optional operand as a tensor to use with `x`. It is complex only if `x` is."""
    if operand is None:
        return None
    ready = tensors(x, operand)[1]
    dtypes.require_same_field(ready.dtype, x.dtype)
    return ready


def beside(x: Tensor, operand: Operand) -> Tensor:
    """An operand on the device of `x`. Numbers and lists take its precision, but stay real if they are."""
    if isinstance(operand, Tensor) or devices.is_array(operand):
        return as_tensor(operand, x.device)
    dtype = x.dtype if x.dtype in INEXACT else float64
    return tensor(operand, (dtypes.complex_of if holds_complex(operand) else dtypes.real_of)(dtype), x.device)


def first_of(x: Operand, *others: Operand | None) -> Tensor:
    """`x` as a tensor. A list or a number gets the device and precision of a tensor among the others."""
    device = device_among([x, *others])
    known = next((each for each in others if isinstance(each, Tensor)), None)
    if known is None or hasattr(x, "dtype"):
        return as_tensor(x, device)
    return beside(known, x)


def each_as_tensor(*operands: Operand) -> list[Tensor]:
    """`tensors`, where one complex operand does not make the numbers and lists complex."""
    ready = tensors(*operands)
    return [beside(x, each) if x.dtype.kind == "c" else x for x, each in zip(ready, operands, strict=True)]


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
