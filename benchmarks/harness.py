"""Checks that the contenders of a workload agree, and then times them."""

import gc
import math
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tapegraph as tg

OURS = "tapegraph"
FLOOR = "memory floor"
COMPILED, JITTED = "torch.compile", "jax.jit"
_COPIED_BYTES = 2**29
_WARM_UP = 3
_SLOW, _SLOW_REPEATS = 0.1, 3  # seconds a call on a GPU

Run = Callable[[], Iterable[Any]]  # does the work once, and returns the arrays to compare


class Unavailable(Exception):
    """A contender cannot run on this device."""


@dataclass(frozen=True)
class Workload:
    """`contenders` each build a run for a device, from the same inputs. One may be missing."""

    name: str
    contenders: dict[str, Callable[[str], Run]]
    unit: str
    units_per_second: float
    tolerance: float = 1e-4
    floor_bytes: Callable[[str], int] | None = None  # the least that it must read and write
    gpu_calls: int = 1  # queued back to back in each timed run, as the ops of a model are
    cpu_calls: int = 1  # more, if it uses threads: those of the last contender spin for a while
    needs_gpu: bool = False
    shows_memory: bool = False


class Measured(NamedTuple):
    times: dict[str, float]
    peaks: dict[str, int]  # bytes of GPU memory


def measure(
    workload: Workload, device: str, repeats: int, skip: Sequence[str] = (), calls: int | None = None
) -> Measured:
    """The median time of each contender that is installed. They take turns, so that drift hits all alike."""
    runs, peaks, ours = {}, {}, []
    for name, build in workload.contenders.items():
        try:
            if name not in skip:
                shows_memory = workload.shows_memory and device != "cpu" and name != JITTED
                if shows_memory:
                    peak = _watch_our_memory() if name.startswith(OURS) else _watch_torch_memory()
                runs[name] = build(device)
                results = [tg.from_dlpack(x if name == JITTED else x.detach()) for x in runs[name]()]
                ours = ours or results
                if not all(_agree(*pair, workload.tolerance) for pair in zip(ours, results, strict=True)):
                    raise AssertionError(f"{workload.name}: {OURS} and {name} give different results")
                if shows_memory:
                    peaks[name] = peak(runs[name])
        except (ImportError, Unavailable) as error:
            print(f"{workload.name}: skipping {name} ({error})", file=sys.stderr)
    if workload.floor_bytes and device != "cpu":
        source, target = (tg.rand(_COPIED_BYTES // 4, device=device).data for _ in range(2))
        runs[FLOOR] = lambda: target.data.copy_from_device_async(source.data, _COPIED_BYTES)
    most_calls = workload.cpu_calls if device == "cpu" else calls or workload.gpu_calls
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(_WARM_UP + repeats):
        for name, run in runs.items():
            # Waiting costs nothing beside a slow call, and its time is steady after a few.
            is_slow = device != "cpu" and turn > 0 and min(times[name]) > _SLOW
            if not is_slow or turn < _WARM_UP + _SLOW_REPEATS:
                times[name].append(seconds_a_call(run, 1 if is_slow or not turn else most_calls, device))
    medians = {
        name: statistics.median(each[_WARM_UP:]) * workload.units_per_second for name, each in times.items()
    }
    if FLOOR in medians:
        medians[FLOOR] *= workload.floor_bytes(device) / (2 * _COPIED_BYTES)
    return Measured(medians, peaks)


def torch_graph(torch: Any, step: Callable[[], Any]) -> Callable[[], Any]:
    """`step` as a CUDA graph. Recording it takes some steps."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
    with torch.cuda.graph(graph, stream=side):
        loss = step()

    def replay() -> Any:
        graph.replay()
        return loss

    replay.keeps = step  # and so the tensors that the graph uses
    return replay


def describe_machine(device: str) -> str:
    info = Path("/proc/cpuinfo")
    models = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    parts = [f"{models[0].partition(': ')[2] if models else platform.machine()} ({os.cpu_count()} cores)"]
    if device != "cpu":
        parts.append(sys.modules["cupy"].cuda.runtime.getDeviceProperties(int(device[5:]))["name"].decode())
    parts.append(f"Python {platform.python_version()}")
    names = [name for name in (OURS, "numpy", "cupy", "torch", "jax") if name in sys.modules]
    return ", ".join(parts + [f"{name} {sys.modules[name].__version__}" for name in names])


def _watch_our_memory() -> Callable[[Run], int]:
    """The most that arrays hold in another run, or all of a captured step's own pool: as for PyTorch."""
    cupy = sys.modules["cupy"]
    shared = cupy.get_default_memory_pool()

    def own_pools() -> int:
        pools = [each for each in gc.get_objects() if type(each) is cupy.cuda.MemoryPool]
        return sum(each.total_bytes() for each in pools if each is not shared)

    class Watch(cupy.cuda.MemoryHook):
        most = 0

        def malloc_postprocess(self, **_: Any) -> None:
            self.most = max(self.most, shared.used_bytes())

    gc.collect()
    before = shared.used_bytes() + own_pools()

    def peak(run: Run) -> int:
        with (watch := Watch()):
            run()
        return max(watch.most, shared.used_bytes()) + own_pools() - before

    return peak


def _watch_torch_memory() -> Callable[[Run], int]:
    """The most that its tensors hold in another run, once cuDNN has tried its algorithms."""
    import torch

    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    reserved = torch.cuda.memory_reserved()

    def peak(run: Run) -> int:
        torch.cuda.empty_cache()
        kept = torch.cuda.memory_reserved() - reserved  # a CUDA graph keeps a pool, and allocates no more
        torch.cuda.reset_peak_memory_stats()
        run()
        return max(torch.cuda.max_memory_allocated() - before, kept)

    return peak


def seconds_a_call(run: Run, calls: int, device: str) -> float:
    if calls > 1:
        _wait_for(run(), device)  # the last contender has left the host's caches cold
    _wait_for((), device)
    start = time.perf_counter()
    for _ in range(calls - 1):
        run()
    _wait_for(run(), device)
    return (time.perf_counter() - start) / calls


def _wait_for(results: Any, device: str) -> None:
    for each in results or ():
        if hasattr(each, "block_until_ready"):  # JAX may not even have queued its work yet
            each.block_until_ready()
    if device != "cpu":
        sys.modules["cupy"].cuda.Device(int(device[5:])).synchronize()


def _agree(got: tg.Tensor, expected: tg.Tensor, tolerance: float) -> bool:
    limit = tolerance * abs(expected).max().item()
    return got.shape == expected.shape and abs(got - expected).max().item() <= limit < math.inf
