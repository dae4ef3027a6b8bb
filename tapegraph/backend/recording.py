"""The backend's side of `capture`: what a replay needs besides the CUDA graph itself.

A CUDA graph freezes its kernels' arguments, but a learning rate or a random seed changes with each call. Such
a *runtime scalar* goes through one small device array, which the host fills before each replay:

    values, on_device = runtime_scalars(lambda: [rate], 1, np.float64)
    kernel(values[0], on_device, ...)  # it reads `on_device` unless that is None
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapegraph.utils.contexts import Body, restoring

Fill = Callable[[], Sequence[Any]]


class Recording:
    """The backend's record of one run of a captured step.

    A warm-up run does its work at once, and only notes what a replay would need.
    """

    def __init__(self, device: str) -> None:
        self.device = device
        self.guards: list[Callable[[], bool]] = []  # a replay is valid only while these hold
        self.effects: list[Callable[[], object]] = []  # these run on the host after each replay
        self.kept: dict[object, Any] = {}  # memory that the graph uses
        self.used: list[weakref.ref[Any]] = []  # memory that it reads
        self.devices: set[str] = set()  # of its ops and draws
        self.scalar_count = 0
        # Only while a GPU's stream is captured:
        self.stream: Any = None
        self.host_scalars: Any = None  # the runtime scalars, as 64-bit words
        self.device_scalars: Any = None  # the copy that the kernels read
        self.fills: list[tuple[Any, Fill]] = []
        self.allocator: Any = None  # CuPy's allocator from before the capture

    def last_work(self) -> list[int] | None:
        """Return the handles of the graph's newest nodes, or None if the driver cannot be asked."""
        try:
            from cuda.bindings import driver

            status, _, _, _, nodes, *_ = driver.cuStreamGetCaptureInfo(self.stream.ptr)
        except (ImportError, RuntimeError):
            return None
        return None if status else [int(node) for node in nodes]

    def upload(self, array: Any, xp: Any) -> Any:
        """Return a host constant on the GPU. Each replay copies it from where `stage` has put it."""
        return self.stage(array, xp).copy()

    def stage(self, array: Any, xp: Any) -> Any:
        """Upload a host constant now, outside the capture, into memory that must not be written."""
        with xp.cuda.using_allocator(self.allocator), xp.cuda.Stream(non_blocking=True) as side:
            staged = self.kept[object()] = xp.array(array, order="C")
            side.synchronize()
        return staged


class _Local(threading.local):
    step: Recording | None = None


local = _Local()


@restoring
def activate(step: Recording | None) -> Body:
    """Make `step` this thread's recording in the context."""
    before, local.step = local.step, step
    try:
        yield
    finally:
        local.step = before


def capturing() -> Recording | None:
    """Return the recording whose GPU work is being captured rather than run, or None."""
    step = local.step
    return step if step is not None and step.stream is not None else None


def runtime_scalars(fill: Fill, count: int, dtype: Any) -> tuple[Sequence[Any], Any]:
    """Return `fill()` and None: `count` 64-bit numbers that a kernel needs afresh in each call of a step.

    While capturing, return zeros, and the device array into which each replay first puts `fill()`.
    """
    if (step := local.step) is None:
        return fill(), None
    place = slice(step.scalar_count, step.scalar_count + count)
    step.scalar_count += count
    if step.stream is None:
        return fill(), None
    if step.scalar_count > len(step.host_scalars):
        raise RuntimeError("the step made more random draws or optimizer steps than in its first call")
    step.fills.append((step.host_scalars[place].view(dtype), fill))
    return np.zeros(count, dtype).tolist(), step.device_scalars[place].view(dtype)


def refuse(what: str, remedy: str) -> None:
    """Raise that `what` cannot be replayed, if a captured step is running or warming up."""
    if local.step is not None:
        raise RuntimeError(f"capture: {what} cannot be replayed. {remedy}")
