"""Pooling and layout ops: forward plus backward in float32, with the gradient made contiguous."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import tapegraph as tg
from benchmarks.harness import COMPILED, OURS, Run, Workload

_CPU_BATCH = 2


class _Row:
    """One op. `ours` and `theirs` take the input and `extra`, such as labels; `theirs` takes torch first."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        ours: Callable[..., tg.Tensor],
        theirs: Callable[..., Any],
        extra: Callable[[tuple[int, ...]], np.ndarray] | None = None,
        segments: int | None = None,
        batch_axis: int = 0,
    ) -> None:
        self.name, self._shape, self._ours, self._theirs = name, shape, ours, theirs
        self._extra, self._segments, self._batch_axis = extra, segments, batch_axis

    def workload(self) -> Workload:
        contenders = {OURS: self._run_ours}
        if self._segments:
            contenders[f"{OURS}, Segments"] = functools.partial(self._run_ours, is_indexed=True)
        contenders["PyTorch"] = self._run_theirs
        contenders[COMPILED] = functools.partial(self._run_theirs, is_compiled=True)
        return Workload(self.name, contenders, "ms", 1e3, floor_bytes=self._floor_bytes, gpu_calls=10)

    def _floor_bytes(self, device: str) -> int:
        x, gy, _ = _inputs(self, device)
        return 2 * (x.nbytes + gy.nbytes)

    def _run_ours(self, device: str, is_indexed: bool = False) -> Run:
        x, gy, extra = _inputs(self, device)
        x = tg.asarray(x.data, requires_grad=True)
        given = [tg.Segments(*extra, self._segments)] if is_indexed else extra

        def run() -> list[Any]:
            x.grad = None
            with tg.Graph() as g:
                y = self._ours(x, *given)
            g.backward(y, gy)
            return [y, x.grad]

        return run

    def _run_theirs(self, device: str, is_compiled: bool = False) -> Run:
        import torch

        x, gy, extra = _inputs(self, device)
        x, gy, *extra = (torch.from_dlpack(each) for each in (x, gy, *extra))
        x.requires_grad = True
        f = functools.partial(self._theirs, torch)
        if is_compiled:
            torch.compiler.reset()
            f = torch.compile(f, dynamic=False, fullgraph=True)

        def run() -> list[Any]:
            y = f(x, *extra)
            return [y, torch.autograd.grad(y, x, gy)[0].contiguous()]

        return run


@functools.lru_cache(maxsize=1)
def _inputs(row: _Row, device: str) -> tuple[tg.Tensor, tg.Tensor, list[tg.Tensor]]:
    """No two values in a plane are equal, because PyTorch's segment maximum shares a tie's gradient."""
    shape = list(row._shape)
    if device == "cpu":
        shape[row._batch_axis] = _CPU_BATCH
    tg.manual_seed(0)
    planes, pixels = math.prod(shape[:2]), math.prod(shape[2:])
    ranks = tg.randperm(pixels, device).astype("int32") + tg.randint(0, pixels, (planes, 1), "int32", device)
    x = ((ranks % pixels + 1) / pixels).reshape(shape)
    x = x.flatten(0, 1) if row._batch_axis else x
    extra = [tg.tensor(row._extra(tuple(shape)), device=device)] if row._extra else []
    return x, tg.randn(row._ours(x, *extra).shape, device=device), extra


def cells(count: int, shape: tuple[int, ...]) -> np.ndarray:
    """About `count` compact cells with wavy borders in each image, as SLIC makes them."""
    rng, size = np.random.default_rng(0), shape[2:]
    side = math.floor(count ** (1 / len(size)) + 1e-9)
    grid = np.ogrid[tuple(slice(0, n) for n in size)]
    labels = np.zeros((shape[0], *size), np.int64)
    for image in labels:
        for axis, n in enumerate(size):
            cell = n / side
            others = [position for other, position in enumerate(grid) if other != axis]
            wave = sum(np.sin(position * rng.uniform(2, 5) / cell + rng.uniform(0, 7)) for position in others)
            image *= side
            image += np.clip((grid[axis] + 0.25 * cell * wave) // cell, 0, side - 1).astype(np.int64)
    return labels


def _scattered(count: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).integers(0, count, (shape[0], *shape[2:]))


def _segment_row(name: str, shape: tuple[int, ...], reduce: str, count: int, labels: Any = cells) -> _Row:
    def theirs(torch: Any, x: Any, labels: Any) -> Any:
        x, index = x.flatten(2), labels.flatten(1)[:, None]
        zeros = x.new_zeros((*x.shape[:2], count))
        if reduce == "max":
            return zeros.scatter_reduce(2, index.expand_as(x), x, "amax", include_self=False)
        sizes = x.new_zeros((len(x), 1, count)).scatter_add(2, index, x.new_ones(()).expand_as(index))
        return zeros.scatter_add(2, index.expand_as(x), x) / sizes.clamp(min=1)

    def ours(x: tg.Tensor, labels: Any) -> tg.Tensor:
        return tg.segment_pool(x, labels, reduce, count)

    return _Row(name, shape, ours, theirs, functools.partial(labels, count), count)


def _offsets(shape: tuple[int, ...]) -> np.ndarray:
    """Kept off the values where PyTorch's float32 would round a window's start the other way."""
    u = (np.random.default_rng(0).integers(0, 47, (*shape[:2], 1)) + 0.5) / 47
    return u.repeat(2, axis=2).astype(np.float32)


_IMAGES = (8, 64, 512, 512)
_STEPS = 512
_ROWS = [
    _Row(
        "permute",
        (64, 256, 56, 56),
        lambda x: x.permute(0, 2, 3, 1).as_contiguous(),
        lambda torch, x: x.permute(0, 2, 3, 1).contiguous(),
    ),
    _Row(
        "transpose_batch",
        (_STEPS, 64, 1024),
        lambda x: tg.transpose_batch(x, len(x) // _STEPS),
        lambda torch, x: x.view(_STEPS, -1, 1024).transpose(0, 1).reshape(x.shape),
        batch_axis=1,
    ),
    _Row(
        "max_pool2d",
        (128, 64, 112, 112),
        lambda x: tg.max_pool2d(x, 3, 2, 1),
        lambda torch, x: torch.nn.functional.max_pool2d(x, 3, 2, 1),
    ),
    _Row(
        "avg_pool2d",
        (128, 64, 112, 112),
        lambda x: tg.avg_pool2d(x, 2),
        lambda torch, x: torch.nn.functional.avg_pool2d(x, 2),
    ),
    _Row(
        "max_pool3d",
        (4, 32, 96, 96, 96),
        lambda x: tg.max_pool3d(x, 2),
        lambda torch, x: torch.nn.functional.max_pool3d(x, 2),
    ),
    _Row(
        "fractional",
        (128, 64, 96, 96),
        lambda x, u: tg.fractional_max_pool2d(x, 2, 67, u=u),
        lambda torch, x, u: torch.nn.functional.fractional_max_pool2d(x, 2, 67, _random_samples=u),
        _offsets,
    ),
    _segment_row("segment_mean", _IMAGES, "mean", 1024),
    _segment_row("segment_max", _IMAGES, "max", 1024),
    _segment_row("supervoxel_max", (2, 32, 128, 128, 128), "max", 4096),
    *(
        _segment_row(f"{name}_{reduce}", _IMAGES, reduce, count, labels)
        for name, count, labels in [
            ("giant", 1, cells),
            ("many", 100_000, cells),
            ("scattered", 1024, _scattered),
        ]
        for reduce in ("mean", "max")
    ),
]
WORKLOADS = [row.workload() for row in _ROWS]
