"""Checks that indices and labels are in range, without making the host wait for a GPU."""

import functools
from pathlib import Path

import numpy as np

from tapegraph.kernels import devices, launcher
from tapegraph.kernels.devices import Array

INDEX = "index {index} is out of range for an axis of length {length}"
LABEL = "label {index} is out of range for {length} classes"
_MESSAGES = (INDEX, LABEL)

_CHECK_RANGE = launcher.Kernel(Path(__file__).with_suffix(".cu"))
_faults: dict[str, Array] = {}


def as_int64(indices: Array) -> Array:
    """A copy in int64, in which a huge unsigned index stays out of range instead of turning negative."""
    if indices.dtype == np.uint64:
        indices = devices.xp_of(indices).minimum(indices, np.uint64(2**63 - 1))
    return devices.xp_of(indices).array(indices, dtype=np.int64)


def check_range(indices: Array, least: int, length: int, message: str) -> None:
    """Raise IndexError unless `least <= indices < length`: on a GPU, at the host's next read.

    Until then the caller must keep bad indices from reaching memory.
    """
    if launcher.launches(indices) and length:
        device = devices.device_of(indices)
        if device not in _faults:
            _faults[device] = devices.xp_of(indices).zeros(3, np.int64)
        code = _MESSAGES.index(message) + 1
        _CHECK_RANGE(indices, least, length, code, out=_faults[device], size=indices.size)
        devices.pending_checks[device] = functools.partial(_raise_fault, device)
    elif indices.size:
        for index in int(indices.min()), int(indices.max()):
            if not least <= index < length:
                raise IndexError(message.format(index=index, length=length))


def wait(device: str) -> None:
    """Raise now what the checks on `device` have found."""
    if check := devices.pending_checks.pop(device, None):
        check()


def _raise_fault(device: str) -> None:
    code, index, length = _faults[device].tolist()
    if code:
        del _faults[device]
        message = _MESSAGES[code - 1].format(index=index, length=length)
        raise IndexError(f"{message} (found on {device} by an earlier op; on the CPU the op itself raises)")
