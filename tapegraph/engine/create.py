"""Turning arrays, lists and numbers into tensors."""

from typing import Any

import numpy as np

from tapegraph.backend import devices, dlpack, dtypes
from tapegraph.backend.devices import CPU, Array
from tapegraph.backend.dtypes import DTypeLike
from tapegraph.compiler import pointwise
from tapegraph.engine.state import local
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.utils.errors import named

_NEW_LEAF = "Use x.copy(), x.astype() or x.to() to keep it, or x.detach() for the values alone"


@named
def tensor(
    data: Operand,
    dtype: DTypeLike = None,
    device: str | None = None,
    requires_grad: bool = False,
    name: str | None = None,
) -> Tensor:
    """A copy of `data` on `device`. Arrays keep their dtype, and Python's become float32 or complex64.

    >>> import tapegraph as tg
    >>> tg.tensor([1.0, 2.0], device="cpu")
    Tensor([1., 2.], dtype=float32)
    """
    device = devices.resolve(device)
    array: Array = data._untracked("making a new tensor", _NEW_LEAF) if isinstance(data, Tensor) else data
    dtype = None if dtype is None else dtypes.resolve(dtype)
    if _is_foreign(array):
        array = dlpack.borrow(array)
    if not devices.is_array(array):
        array = _from_python(array, dtype)
    elif not isinstance(data, Tensor):
        _announce(array)
    own = checked_dtype(array)
    dtype = own if dtype is None else dtype
    dtypes.require_same_field(own, dtype)
    with devices.use(devices.device_of(array)):
        moves = devices.device_of(array) != device
        array = array.astype(dtype, order="C", copy=not moves)
    tracer = local.state.tracer
    x = Tensor(devices.to_device(array, device) if tracer is None else tracer.from_host(array, device))
    x.requires_grad, x.name = requires_grad, name
    return x


@named
def asarray(array: Operand, requires_grad: bool = False) -> Tensor:
    """A tensor that shares the memory of `array`, on its device. Lists and numbers go to `tensor`."""
    if isinstance(array, Tensor):
        if array.requires_grad or not requires_grad:
            return array
        array = array.data
    if isinstance(array, np.generic):
        array = np.asarray(array)
    if _is_foreign(array):
        array = dlpack.borrow(array)
    if not devices.is_array(array):
        return tensor(array, requires_grad=requires_grad)
    _announce(array)
    x = Tensor(_native(array))
    if requires_grad:
        x.requires_grad = True
    return x


@named
def from_dlpack(x: Any) -> Tensor:
    """A tensor that shares the memory of another library's array, on its device."""
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"expected an array with a __dlpack__ method, got {type(x).__name__}")
    if isinstance(x, Tensor):
        return Tensor(x._untracked("exporting by DLPack", _NEW_LEAF))
    return asarray(x)


def _is_foreign(value: object) -> bool:
    is_shared = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return is_shared and not devices.is_array(value)


def as_tensor(value: Operand, device: str | None = None) -> Tensor:
    """An operand as a tensor, to be used with tensors on `device`. Only host data follows them there."""
    if isinstance(value, Tensor):
        x = value
    elif not devices.is_array(value):
        return tensor(value, device=CPU if device is None and isinstance(value, np.generic) else device)
    elif device not in (None, CPU) and isinstance(value, np.ndarray):
        x = tensor(value, device=device)
        if (tracer := local.state.tracer) is not None:
            tracer.note_raw([x], [])
    else:
        x = from_array(value, True)
    if device is not None and x._device != device:
        raise devices.mixing_error(device, x._device)
    return x


def from_array(array: Array, may_be_kept: bool) -> Tensor:
    """Return a raw operand as a tensor.

    It is copied if a closure may keep it, since we would not see the caller write into it afterwards.
    """
    _announce(array)
    array, state = _native(array), local.state
    if state.tracer is not None:
        x = Tensor(state.tracer.operand(array, may_be_kept and bool(state.graphs)))
        state.tracer.note_raw([x], [])
        return x
    return Tensor(pointwise.copy(array) if may_be_kept and state.graphs else array)


def device_among(values: Any) -> str | None:
    """The device that an op on `values` runs on: a tensor's, else a GPU array's, else a host array's."""
    device = None
    for value in values:
        if isinstance(value, Tensor):
            return value._device
        if device in (None, CPU) and devices.is_array(value):
            device = devices.device_of(value)
    return device


def _announce(array: Array) -> None:
    """Tell the listeners that a raw array is becoming a tensor."""
    for listener in local.state.listeners:
        listener.on_array(array)


def checked_dtype(array: Array) -> dtypes.DType:
    if type(array).__name__ == "MaskedArray":
        raise TypeError("a masked array would lose its mask; pass array.filled(value)")
    return dtypes.resolve(array.dtype)


def _native(array: Array) -> Array:
    if type(array) is devices.gpu_array and array.dtype in dtypes.SUPPORTED:
        return array
    dtype = checked_dtype(array)
    array = devices.without_subclass(array)
    return array if array.dtype == dtype else array.astype(dtype)


def _from_python(data: Any, dtype: dtypes.DType | None) -> Array:
    array = np.asarray(_on_host(data))
    if array.dtype.kind in "OSU":
        raise TypeError(f"expected numbers, an array or a tensor, got {data!r:.80}")
    if dtype in dtypes.INTEGERS and array.dtype.kind == "i":
        return np.asarray(_on_host(data), dtype)  # refuses a number that does not fit
    if dtype is None and array.dtype in dtypes.SINGLE and not _holds_doubles(data):
        return array.astype(dtypes.SINGLE[array.dtype])
    return array


def holds_complex(data: Any) -> bool:
    return bool(np.iscomplexobj(_on_host(data)))


def _on_host(data: Any) -> Any:
    """Nested lists with NumPy arrays in place of the tensors and GPU arrays in them."""
    if isinstance(data, list | tuple):
        return data if set(map(type, data)) <= {float, int} else [_on_host(each) for each in data]
    if hasattr(data, "__cuda_array_interface__") and _is_foreign(data):
        data = dlpack.borrow(data)
    if devices.is_gpu_array(data):
        return devices.to_host(data)
    return np.asarray(data) if isinstance(data, Tensor) else data


def _holds_doubles(data: Any) -> bool:
    """Whether double precision came from an array in `data`, and not just from Python's numbers."""
    if isinstance(data, list | tuple):
        return not set(map(type, data)) <= {float, int} and any(map(_holds_doubles, data))
    return type(data) not in (float, int, bool, complex) and np.asarray(_on_host(data)).dtype in dtypes.SINGLE
