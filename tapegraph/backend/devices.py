"""Devices, and moving arrays between them. CuPy is imported only when a GPU is asked about."""

import contextlib
import functools
import os
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import numpy as np

from tapegraph.backend import cards, recording
from tapegraph.utils import source

Array: TypeAlias = Any  # a NumPy or a CuPy array; CuPy ships no type information
Shape: TypeAlias = tuple[int, ...]

CPU = "cpu"

_INSTALL_CUDA = 'pip install "tapegraph[cuda13]", or "tapegraph[cuda12]" for a CUDA 12 driver'
_ON_HOST = (np.ndarray, np.generic)
_ARRAY_PROTOCOLS = "__array__", "__array_interface__", "__cuda_array_interface__", "__dlpack__"
_NO_CHANGE = contextlib.nullcontext()
_chosen_default: str | None = None

# CuPy's array type and the devices' names, once they have been counted. They spare every op some lookups.
gpu_array: Any = None
gpu_names: list[str] = []

# Checks that a GPU is running on its own, by device. The next read by the host collects them.
pending_checks: dict[str, Callable[[], None]] = {}


# By the id of an array, the one that is to count as its owner, where `base` cannot say so.
_owners: dict[int, Callable[[], Array]] = {}


class VirtualArray:
    """The base of arrays that hold no values: a fused function's symbols, and a compiled one's lazy arrays.

    Its `namespace` is the module of its array functions, as `numpy` is for an `ndarray`.
    """

    __slots__ = ()
    device_name: ClassVar[str]
    namespace: Any


# The namespace of each device whose arrays are virtual. Its `MIXING_ERROR` is the message for an op that gets
# a real array too.
virtual_devices: dict[str, Any] = {}

_NOT_ON_A_GPU = (np.ndarray, VirtualArray)


@functools.cache
def gpu_problem() -> str | None:
    """Return the reason why no GPU can be used, or None if one can."""
    try:
        import cupy
    except ImportError as error:
        return "CuPy is not installed" if error.name == "cupy" else f"CuPy fails to import ({error})"
    try:
        (cupy.zeros(1) + 1).get()  # needs the driver, a card and the compiler
    except Exception as error:
        if "out of memory" in str(error).lower():
            return "the GPU is full"
        return f"CuPy cannot run a kernel ({str(error).strip()})"
    return None


def what_to_install() -> str:
    """Return the command for the extra that suits this machine's card, or for each extra."""
    return next((card.install() for card in cards.present()), _INSTALL_CUDA)


@functools.cache
def _fall_back() -> str:
    """Return the CPU's name, after a warning if the machine has a card."""
    for card in cards.present()[:1]:
        source.warn(
            f"tapegraph runs on the CPU, because it cannot use {card}: {gpu_problem()}. For that "
            f"card: {card.install()}. To choose the CPU without this warning, set TAPEGRAPH_DEVICE=cpu"
        )
    return CPU


@functools.cache
def gpu_count() -> int:
    global gpu_array
    if gpu_problem():
        return 0
    count = int(sys.modules["cupy"].cuda.runtime.getDeviceCount())
    gpu_names[:], gpu_array = [f"cuda:{number}" for number in range(count)], sys.modules["cupy"].ndarray
    return count


@functools.cache
def multiprocessors(device: str) -> int:
    """Return the number of streaming multiprocessors on a GPU, or of cores on the CPU."""
    if device == CPU:
        return os.cpu_count() or 1
    return int(xp_on(device).cuda.Device(int(device[5:])).attributes["MultiProcessorCount"])


def card_of(array: Array) -> cards.Card:
    """Return the card that holds a GPU array."""
    return _card(array.data.device_id)


_card = functools.cache(cards.from_cupy)


def resolve(device: str | None) -> str:
    """Return `"cpu"` or `"cuda:N"`, or raise if the device does not exist. None is the default device."""
    if device is None:
        return get_default_device()
    if not isinstance(device, str):
        raise TypeError(f"expected a device name ('cpu', 'cuda' or 'cuda:N'), got {device!r}")
    if device == CPU or device in gpu_names or device in virtual_devices:
        return CPU if device == CPU else device
    match = re.fullmatch(r"cuda(?::([0-9]+))?", device)
    if match is None:
        remedy = "; astype changes the dtype" if device in np.sctypeDict else ""
        raise ValueError(f"expected the device 'cpu', 'cuda' or 'cuda:N', got {device!r}{remedy}")
    if problem := gpu_problem():
        raise RuntimeError(
            f"device {device!r} is not available: {problem}. "
            f"It needs an NVIDIA GPU, its driver and CuPy: {what_to_install()}"
        )
    number = int(match[1]) if match[1] else sys.modules["cupy"].cuda.runtime.getDevice()
    if number >= gpu_count():
        raise RuntimeError(f"device {device!r} is not available: the last GPU is 'cuda:{gpu_count() - 1}'")
    return f"cuda:{number}"


def get_default_device() -> str:
    """Where new tensors go: `set_default_device`, else `TAPEGRAPH_DEVICE`, else a GPU if one works."""
    if _chosen_default is not None:
        return _chosen_default
    if named := os.environ.get("TAPEGRAPH_DEVICE"):
        try:
            return resolve(named)
        except (ValueError, RuntimeError) as error:
            raise type(error)(f"TAPEGRAPH_DEVICE: {error}") from None
    return _fall_back() if not gpu_count() else gpu_names[0] if len(gpu_names) == 1 else resolve("cuda")


def set_default_device(device: str | None) -> None:
    """Choose where new tensors go, for the whole process. None restores the automatic choice."""
    global _chosen_default
    _chosen_default = None if device is None else resolve(device)


def is_gpu_array(value: object) -> bool:
    if type(value) is gpu_array:
        return True
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))  # a thread may be importing it


def without_subclass(array: Array) -> Array:
    """Return an instance of a subclass, such as a matrix, as a plain array in the same memory."""
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    plain = sys.modules["cupy"].ndarray if is_gpu_array(array) else type(array)
    return array if type(array) is plain else array.view(type=plain)


def is_array(value: object) -> bool:
    return type(value) is gpu_array or isinstance(value, _NOT_ON_A_GPU) or is_gpu_array(value)


def is_array_like(value: object) -> bool:
    """Return whether it has one of the protocols by which libraries exchange arrays."""
    return any(hasattr(value, name) for name in _ARRAY_PROTOCOLS)


def device_of(array: Array) -> str:
    if type(array) is gpu_array:
        return gpu_names[int(array.data.device_id)]
    if isinstance(array, _ON_HOST):
        return CPU
    return array.device_name if isinstance(array, VirtualArray) else f"cuda:{array.data.device_id}"


def xp_of(array: Array) -> Any:
    """Return the module, NumPy or CuPy, that `array` belongs to."""
    if isinstance(array, _ON_HOST):
        return np
    return array.namespace if isinstance(array, VirtualArray) else sys.modules["cupy"]


def xp_on(device: str) -> Any:
    return np if device == CPU else virtual_devices.get(device) or sys.modules["cupy"]


def mixing_error(first: str, second: str) -> Exception:
    """Return the error for an op whose operands are on these two devices."""
    if library := virtual_devices.get(first) or virtual_devices.get(second):
        return TypeError(library.MIXING_ERROR)
    return ValueError(f"expected operands on one device, got {first} and {second}; move one with .to(device)")


def is_current(device: str) -> bool:
    """Return whether new arrays and launches go to `device` without `use`."""
    if len(gpu_names) == 1 or device == CPU or device in virtual_devices:
        return True
    return bool(int(device[5:]) == sys.modules["cupy"].cuda.runtime.getDevice())


def make_current(turn: int) -> None:
    """Make GPU number `turn`, modulo their count, current in this thread, without starting any other."""
    with contextlib.suppress(ImportError, RuntimeError):  # `gpu_problem` says why
        import cupy

        cupy.cuda.Device(turn % cupy.cuda.runtime.getDeviceCount()).use()


def bus_id(device: str) -> str:
    """Return the GPU's PCI bus id. Unlike its number, that is the same in every process."""
    return str(xp_on(device).cuda.Device(int(device[5:])).pci_bus_id)


def use(device: str) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which new arrays and launches go to `device`."""
    if is_current(device):
        return _NO_CHANGE
    context: contextlib.AbstractContextManager[Any] = xp_on(device).cuda.Device(int(device[5:]))
    return context


def to_host(array: Array) -> np.ndarray[Any, Any]:
    """Return `array` as a NumPy array, copied only from a GPU. Raise what the GPU's checks have found."""
    if recording.capturing() and not isinstance(array, np.ndarray):
        recording.refuse("a copy to the host", "Return the tensor from the step instead")
    if pending_checks and (check := pending_checks.pop(device_of(array), None)):
        check()
    host: np.ndarray[Any, Any] = array if isinstance(array, np.ndarray) else array.get()
    return host


def to_device(array: Array, device: str) -> Array:
    """Return `array` on `device`, copied only if it is elsewhere."""
    if device_of(array) == device:
        return array
    if device == CPU:
        return to_host(array)
    with use(device):
        if (step := recording.capturing()) and device == step.device and isinstance(array, np.ndarray):
            return step.upload(array, xp_on(device))
        return xp_on(device).array(array, order="C")


def owns_memory(array: Any) -> bool:
    """Return whether `array` allocated its own memory, rather than borrowing another object's."""
    if isinstance(array, np.ndarray):
        return array.flags.owndata
    return is_gpu_array(array) and array.base is None and type(array.data.mem).__name__ == "PooledMemory"


def owner_of(array: Array, is_real: bool = False) -> Array:
    """Return the array that owns the memory which `array` views. With `is_real`, stop at a virtual one."""
    owner, link = array, array.base
    while link is not None:
        if type(link) is type(array) or is_array(link):  # stride tricks put other objects into the chain
            owner = link
        link = getattr(link, "base", None)
    if _owners and (find := _owners.get(id(owner))) and (other := find()) is not None:
        return owner if is_real and isinstance(other, VirtualArray) else owner_of(other, is_real)
    return owner


def note_owner(array: Array, owner: Array, keeps: bool = True) -> None:
    """Make `owner_of` go on from `array` to `owner`. With `keeps`, that keeps the owner alive."""
    key = id(array)
    _owners[key] = (lambda: owner) if keeps else weakref.ref(owner)
    weakref.finalize(array, _owners.pop, key, None)


def is_packed(array: Array) -> bool:
    """Return whether it is row-major and writable. CuPy's `flags` would take ten times as long."""
    if type(array) is gpu_array:
        return array._c_contiguous  # type: ignore[no-any-return]
    return array.flags.c_contiguous and getattr(array.flags, "writeable", True)


def require_writable(array: Array) -> None:
    if is_packed(array):
        return
    repeats = (
        0 in array.strides
        and array.size
        and any(s == 0 and n > 1 for s, n in zip(array.strides, array.shape, strict=True))
    )
    if repeats or not getattr(array.flags, "writeable", True):
        raise ValueError("cannot write to a read-only or broadcast array; write to a copy")
