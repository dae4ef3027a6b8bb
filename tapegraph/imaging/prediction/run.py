"""What all the files of one `msd predict` share: the model, the ranks, the memory, and what went wrong."""

import math
import platform
import zlib
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tapegraph.backend.devices import Shape
from tapegraph.distributed.job import Job
from tapegraph.imaging import memory
from tapegraph.imaging import model as models
from tapegraph.imaging.formats import arrays
from tapegraph.imaging.formats.stack import Stack
from tapegraph.imaging.tiling import geometry, tiles

T = TypeVar("T")

_FLAGS = (
    "dataset",
    "axes",
    "channels",
    "format",
    "float",
    "tile",
    "margin",
)  # that change a result or its tiles
_MIN_CACHE_BYTES = 2**25


class Run:
    def __init__(self, options: Namespace, job: Job | None) -> None:
        self.options, self._job = options, job
        self.rank, self.size = (job.rank, job.size) if job else (0, 1)
        self.model = models.load(options.model, options.slices, options.segment)
        net = self.model.net
        self.device, self.means = net.weight.device, self.model.means()
        self.keeps_values = self.model.keeps_values()
        self._geometry = geometry.of_dense_network(net)
        self._sharers = self.gather(platform.node()).count(platform.node())
        channels = net.in_channels + net.out_channels
        self.max_pixels = min(
            self.gather(tiles.max_pixels(self._geometry, channels, self.device, self._sharers))
        )
        self.identity = [_checksum(self.model), *(getattr(options, name) for name in _FLAGS)]
        self.failures: dict[Path, ValueError] = {}  # one bad file should not stop a night's work
        self.unfamiliar: list[Path] = []  # files whose values are unlike those in training
        self.dtypes_with_missing: set[np.dtype[Any]] = set()  # of the results whose inputs have NaN

    @property
    def reach(self) -> int:
        """How many slices on each side a result depends on."""
        return (self._geometry.axes[0].margin or 0) if self.model.net.ndim == 3 else self.model.slices // 2

    def gather(self, value: T) -> list[T]:
        return [value] if self._job is None else self._job.gather("predict", value)

    def on_first_rank(self, task: Callable[[], T]) -> T:
        """Return to every rank what `task` gives on rank 0, or raise its error."""
        outcome: Any = None
        try:
            outcome = task() if self.rank == 0 else None
        except (OSError, ValueError, MemoryError) as error:
            outcome = error
        if isinstance(outcome := self.gather(outcome)[0], Exception):
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def collect(self) -> None:
        """Wait for the other ranks, and learn what they found."""
        failures, unfamiliar, missing = zip(
            *self.gather((self.failures, self.unfamiliar, self.dtypes_with_missing)), strict=True
        )
        self.failures = {path: error for each in failures for path, error in each.items()}
        self.unfamiliar = list(dict.fromkeys(path for each in unfamiliar for path in each))
        self.dtypes_with_missing = set().union(*missing)

    def tiling(self, size: Shape, cuts: Sequence[Shape] | None = None) -> tiles.Tiling:
        """Return the tiling of a volume (depth, height, width), with these cores and margins if given.

        A 2-D network takes the slices as its batch.
        """
        ndim = self.model.net.ndim
        shape = (1, *size)[-1 - ndim :]
        if cuts is not None:
            return tiles.Tiling(shape, (geometry.Axis(0), *self._geometry.axes), *map(tuple, cuts))
        tile, margin = (None if n is None else (n,) * ndim for n in (self.options.tile, self.options.margin))
        return tiles.plan(shape, self._geometry, tile, margin, self.max_pixels, self.device)

    def size_cache(self, stacks: list[Stack]) -> None:
        """Make room for the chunks under neighbouring tiles, so that each is decoded only once."""
        wanted = _MIN_CACHE_BYTES
        for stack in stacks:
            layout = stack.layout
            depth = layout.in_space(getattr(stack.array, "chunks", (1,) * len(layout.shape)))[0]
            slice_bytes = layout.channels * math.prod(layout.size[1:]) * stack.dtype.itemsize
            wanted = max(wanted, 2 * (depth + 2 * self.reach + 1) * slice_bytes)
        arrays.cache.limit = min(wanted, memory.free_on_host() // self._sharers // 4)


def _checksum(model: models.Model) -> int:
    facts = [model.net.dilations, model.slices, model.dtype, model.classes, model.palette, model.unlabelled]
    facts += [each.numpy() for each in model.net.state_dict().values()]
    return zlib.crc32(b"".join(np.asarray(each).tobytes() for each in facts if each is not None))
