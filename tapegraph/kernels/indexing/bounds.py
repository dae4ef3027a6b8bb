"""Checks that indices and labels are in range, without making the host wait for a GPU."""

import functools
from pathlib import Path

import numpy as np

from tapegraph.backend import devices, dtypes, launcher, recording
from tapegraph.backend.devices import Array
from tapegraph.backend.dtypes import DType

INDEX = "index {index} is out of range for an axis of length {length}"
LABEL = "label {index} is out of range for {length} classes"
SEGMENT = "label {index} is out of range for {length} segments"
_MESSAGES = (INDEX, LABEL, SEGMENT)

_SOURCE = Path(__file__).with_suffix(".cu")
_CHECK_RANGE = launcher.Kernel(_SOURCE, "check_range")
_FROM_START = launcher.Kernel(_SOURCE, "from_start")
_CHECK_LABELS = launcher.Kernel(_SOURCE, "check_labels")
_LIMITS = {dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in dtypes.INTEGERS}
_faults: dict[str, Array] = {}


def as_int64(indices: Array) -> Array:
    """Return an int64 copy, in which a huge unsigned index stays out of range and does not turn negative."""
    if indices.dtype == np.uint64:
        indices = devices.xp_of(indices).minimum(indices, np.uint64(2**63 - 1))
    return devices.xp_of(indices).array(indices, dtype=np.int64)


def check_range(indices: Array, least: int, length: int) -> None:
    """Raise IndexError unless `least <= indices < length`: on a GPU, at the host's next read.

    Until then the caller must keep bad indices from reaching memory.
    """
    if launcher.launches(indices) and length:
        _CHECK_RANGE(indices, least, length, code_of(INDEX), out=fault_for(indices), size=indices.size)
    else:
        _check_now(indices, least, length, INDEX)


def from_start(indices: Array, length: int) -> Array:
    """Return an int64 copy without negative indices. It has `check_range`'s check, and is safe to use."""
    if launcher.launches(indices) and length:
        outputs = devices.xp_of(indices).ndarray(indices.shape, np.int64), fault_for(indices)
        return _FROM_START(indices, length, code_of(INDEX), out=outputs)[0]
    places = as_int64(indices)
    _check_now(places, -length, length, INDEX)
    places %= max(length, 1)
    return places


def check_labels(labels: Array, count: int, ignore_index: int, message: str, dtype: DType) -> Array:
    """Return a signed copy, with -1 for `ignore_index`. Any other label must be from 0 up to `count`.

    On a GPU, one that is not counts as ignored until the host's next read raises IndexError.
    """
    least, most = _LIMITS[labels.dtype]
    ignores = least <= ignore_index <= most
    if launcher.launches(labels):
        outputs = devices.xp_of(labels).empty(labels.shape, dtype), fault_for(labels)
        return _CHECK_LABELS(labels, count, ignores, ignore_index * ignores, code_of(message), out=outputs)[0]
    ids = labels.astype(dtype, order="C")
    if ignores and (is_ignored := labels == ignore_index).any():
        labels, ids[is_ignored] = labels[~is_ignored], -1
    _check_now(labels, 0, count, message)
    return ids


def _check_now(indices: Array, least: int, length: int, message: str) -> None:
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not least <= index < length:
            raise IndexError(message.format(index=index, length=length))


def code_of(message: str) -> int:
    """Return the number by which a kernel says which message a bad index is to have."""
    return _MESSAGES.index(message) + 1


def fault_for(indices: Array) -> Array:
    """Return the array in which a kernel notes a bad index, and have the host's next read look there."""
    device = devices.device_of(indices)
    if device not in _faults:
        _faults[device] = devices.xp_of(indices).zeros(3, np.int64)
    fault = _faults[device]
    expect = functools.partial(
        devices.pending_checks.__setitem__, device, functools.partial(_raise_fault, fault)
    )
    if step := recording.capturing():
        if "faults" not in step.kept:
            step.effects.append(expect)
        step.kept["faults"] = fault
    else:
        expect()
    return fault


def wait(device: str) -> None:
    """Raise now what the checks on `device` have found."""
    if not recording.capturing() and (check := devices.pending_checks.pop(device, None)):
        check()


def _raise_fault(fault: Array) -> None:
    code, index, length = fault.tolist()
    if code:
        with devices.use(device := devices.device_of(fault)):
            fault.fill(0)
        message = _MESSAGES[abs(code) - 1].format(index=index % 2**64 if code < 0 else index, length=length)
        raise IndexError(f"{message} (found on {device} by an earlier op; on the CPU the op itself raises)")
