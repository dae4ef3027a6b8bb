"""Checks that the contenders of a workload agree, and then times them."""

import math
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tapegraph as tg

OURS = "tapegraph"
FLOOR = "memory floor"
_COPIED_BYTES = 2**29
_WARM_UP = 3
_SLOW, _SLOW_REPEATS = 0.1, 3  # seconds a call on a GPU

Run = Callable[[], Sequence[Any]]  # does the work once, and returns the arrays to compare


@dataclass(frozen=True)
class Workload:
    """`contenders` each build a run for a device, from the same inputs. One may raise ImportError."""

    name: str
    contenders: dict[str, Callable[[str], Run]]
    unit: str
    units_per_second: float
    tolerance: float = 1e-4
    floor_bytes: Callable[[str], int] | None = None  # the least that it must read and write
    gpu_calls: int = 1  # queued back to back in each timed run, as the ops of a model are


def measure(
    workload: Workload, device: str, repeats: int, skip: Sequence[str] = (), calls: int | None = None
) -> dict[str, float]:
    """The median time of each contender that is installed. They take turns, so that drift hits all alike."""
    runs, ours = {}, []
    for name, build in workload.contenders.items():
        try:
            if name not in skip:
                runs[name] = build(device)
                results = [tg.from_dlpack(x.detach()) for x in runs[name]()]
                ours = ours or results
                if not all(_agree(*pair, workload.tolerance) for pair in zip(ours, results, strict=True)):
                    raise AssertionError(f"{workload.name}: {OURS} and {name} give different results")
        except ImportError as error:
            print(f"{workload.name}: skipping {name} ({error})", file=sys.stderr)
    if workload.floor_bytes and device != "cpu":
        source, target = (tg.rand(_COPIED_BYTES // 4, device=device).data for _ in range(2))
        runs[FLOOR] = lambda: target.data.copy_from_device_async(source.data, _COPIED_BYTES)
    most_calls = 1 if device == "cpu" else calls or workload.gpu_calls
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(_WARM_UP + repeats):
        for name, run in runs.items():
            # Waiting costs nothing beside a slow call, and its time is steady after a few.
            is_slow = device != "cpu" and turn > 0 and min(times[name]) > _SLOW
            if not is_slow or turn < _WARM_UP + _SLOW_REPEATS:
                times[name].append(_seconds_a_call(run, 1 if is_slow or not turn else most_calls, device))
    medians = {
        name: statistics.median(each[_WARM_UP:]) * workload.units_per_second for name, each in times.items()
    }
    if FLOOR in medians:
        medians[FLOOR] *= workload.floor_bytes(device) / (2 * _COPIED_BYTES)
    return medians


def describe_machine(device: str) -> str:
    info = Path("/proc/cpuinfo")
    models = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    parts = [f"{models[0].partition(': ')[2] if models else platform.machine()} ({os.cpu_count()} cores)"]
    if device != "cpu":
        parts.append(sys.modules["cupy"].cuda.runtime.getDeviceProperties(int(device[5:]))["name"].decode())
    parts.append(f"Python {platform.python_version()}")
    names = [name for name in (OURS, "numpy", "cupy", "torch") if name in sys.modules]
    return ", ".join(parts + [f"{name} {sys.modules[name].__version__}" for name in names])


def _seconds_a_call(run: Run, calls: int, device: str) -> float:
    if calls > 1:
        run()  # the last contender has left the host's caches cold
    _synchronise(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    _synchronise(device)
    return (time.perf_counter() - start) / calls


def _synchronise(device: str) -> None:
    if device != "cpu":
        sys.modules["cupy"].cuda.Device(int(device[5:])).synchronize()


def _agree(got: tg.Tensor, expected: tg.Tensor, tolerance: float) -> bool:
    limit = tolerance * abs(expected).max().item()
    return got.shape == expected.shape and abs(got - expected).max().item() <= limit < math.inf
