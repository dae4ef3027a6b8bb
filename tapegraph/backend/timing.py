"""Times work on a device. On a GPU that takes CUDA events, and the host waits only when a time is read."""

import time
from collections.abc import Callable
from typing import Any

from tapegraph.backend import devices
from tapegraph.backend.devices import CPU


class Span:
    """The work that a device is given between making this and `stop`."""

    __slots__ = ("_start", "_stop", "device", "queued")

    def __init__(self, device: str) -> None:
        self.device, self.queued = device, time.perf_counter()
        self._start = self._stop = self._mark()

    def stop(self) -> "Span":
        self._stop = self._mark()
        return self

    @property
    def seconds(self) -> float:
        return self._between(self._start, self._stop)

    def since(self, earlier: "Span") -> float:
        """Return the seconds from the start of another span on this device to the start of this one."""
        return self._between(earlier._start, self._start)

    def _mark(self) -> Any:
        if self.device == CPU:
            return time.perf_counter()
        with devices.use(self.device):
            event = devices.xp_on(self.device).cuda.Event()
            event.record()
        return event

    def _between(self, first: Any, second: Any) -> float:
        if self.device == CPU:
            return float(second - first)
        first.synchronize()
        second.synchronize()
        return float(devices.xp_on(self.device).cuda.get_elapsed_time(first, second)) / 1e3


def seconds_in_a_graph(work: Callable[[], object], device: str, count: int) -> float:
    """Return the time of a GPU's work, from a CUDA graph of `count` repeats, so without the host's."""
    cuda = devices.xp_on(device).cuda
    work()
    cuda.get_current_stream().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for _ in range(count):
            work()
        graph = stream.end_capture()
        graph.launch()
        span = Span(device)
        graph.launch()
        return span.stop().seconds / count
