"""Checks that the contenders of a workload agree, and then times them."""

import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tapegraph as tg

OURS = "tapegraph"
_WARM_UP = 3

Run = Callable[[], Sequence[Any]]  # does the work once, and returns the arrays to compare


@dataclass(frozen=True)
class Workload:
    """`contenders` each build a run for a device, from the same inputs. One may raise ImportError."""

    name: str
    contenders: dict[str, Callable[[str], Run]]
    unit: str
    units_per_second: float
    tolerance: float = 1e-4


def measure(workload: Workload, device: str, repeats: int) -> dict[str, float]:
    """The median time of each contender that is installed. They take turns, so that drift hits all alike."""
    runs = {}
    for name, build in workload.contenders.items():
        try:
            runs[name] = build(device)
        except ImportError as error:
            print(f"{workload.name}: skipping {name} ({error})", file=sys.stderr)
    ours = [_to_host(x) for x in runs[OURS]()]
    for name, run in runs.items():
        for got, expected in zip(ours, map(_to_host, run()), strict=True):
            limit = workload.tolerance * np.abs(expected).max()
            if got.shape != expected.shape or not np.abs(got - expected).max() <= limit < np.inf:
                raise AssertionError(f"{workload.name}: {OURS} and {name} give different results")
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_WARM_UP + repeats):
        for name, run in runs.items():
            _synchronise(device)
            start = time.perf_counter()
            run()
            _synchronise(device)
            times[name].append(time.perf_counter() - start)
    return {
        name: statistics.median(each[_WARM_UP:]) * workload.units_per_second for name, each in times.items()
    }


def describe_machine(device: str) -> str:
    info = Path("/proc/cpuinfo")
    models = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    parts = [f"{models[0].partition(': ')[2] if models else platform.machine()} ({os.cpu_count()} cores)"]
    if device != "cpu":
        parts.append(sys.modules["cupy"].cuda.runtime.getDeviceProperties(int(device[5:]))["name"].decode())
    parts.append(f"Python {platform.python_version()}")
    names = [name for name in (OURS, "numpy", "cupy", "torch") if name in sys.modules]
    return ", ".join(parts + [f"{name} {sys.modules[name].__version__}" for name in names])


def _synchronise(device: str) -> None:
    if device != "cpu":
        sys.modules["cupy"].cuda.Device(int(device[5:])).synchronize()


def _to_host(x: Any) -> np.ndarray:
    return x.astype("float64").numpy() if isinstance(x, tg.Tensor) else x.detach().double().cpu().numpy()
