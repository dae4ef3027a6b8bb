"""The result for an input file: its format, its plan, and the work on each of its tiles."""

import itertools
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend.devices import Array, Shape
from tapegraph.data.collating import Allocate
from tapegraph.engine.tensor import Tensor
from tapegraph.files import require_writable
from tapegraph.imaging import volumes
from tapegraph.imaging.extras import need
from tapegraph.imaging.formats.arrays import fill_missing, shape_of
from tapegraph.imaging.formats.detection import is_zarr
from tapegraph.imaging.formats.stack import Format, Layout, Result, Stack
from tapegraph.imaging.names import counted
from tapegraph.imaging.prediction.run import Run
from tapegraph.imaging.prediction.unfinished import Unfinished
from tapegraph.imaging.tiling.axes import with_channels
from tapegraph.imaging.tiling.tiles import Tile
from tapegraph.imaging.volumes import Place

_SAMPLED_SIDE = 64  # of the pixels from which a tile's brightness is judged
_SLACK = 1.5  # by which a resumed run's tiles may exceed those that it would choose itself


class Plan(NamedTuple):
    """How a result is made. It is saved, so that a resumed run cuts the same tiles."""

    dtype: str
    cuts: list[Any]  # the cores and the margins for each stack
    done: set[int] | None = None  # the finished tiles, if it is resumed


class Output:
    """The result for one input file, which may hold several stacks.

    Rank 0 makes the `plan`, and every rank then `adopt`s it. The `jobs` each `write` a tile, and `finish`
    gives the file its name.
    """

    def __init__(self, run: Run, places: list[Place], work: Path) -> None:
        self.run, self.source, self._work = run, places[0].slice.stack.path, work
        self._places = places
        self._stacks = list(dict.fromkeys(each.slice.stack for each in places))
        self.finals = {each.path: self._destination(each)[1] for each in self._stacks}  # by input file
        self.linked = [path for each in self._stacks for path in each.linked]
        self._starts = self._volumes()
        self._file = self._unfinished()
        self.is_shared = False  # among the ranks
        self.brightness: list[tuple[Array, Array]] = []  # each tile's means and spreads
        self._lock, self._is_open = threading.Lock(), False

    def _volumes(self) -> list[tuple[Shape, list[Place]]]:
        """Return, for each stack, the size of its volumes and the first slice of each."""
        by_stack = itertools.groupby(self._places, lambda each: each.slice.stack)
        return [(stack.layout.size, [p for p in places if p.slice.z == 0]) for stack, places in by_stack]

    def _unfinished(self) -> Unfinished:
        return self._unfinished_for(self._stacks[0])

    def _results(self, dtype: np.dtype[Any]) -> list[Result]:
        pairs = zip(self._stacks, self.tilings, strict=True)
        return [self._result_for(stack, dtype, tiling.cores[-3:]) for stack, tiling in pairs]

    def plan(self) -> Plan | None:
        """Return an earlier run's plan or a new one, or None for a finished result or a bad input."""
        run, sizes = self.run, [size for size, _ in self._starts]
        if run.options.skip_existing and all(each.exists() for each in self.finals.values()):
            return None
        if (saved := self._file.earlier_plan(self._identity)) is not None:
            if not self._file.has_pixels:
                return None
            earlier = Plan(*saved)
            largest = max(each.window_pixels() for each in map(run.tiling, sizes, earlier.cuts))
            if run.options.tile is not None or largest <= _SLACK * run.max_pixels:
                self._require_free(is_resumed=True)
                return earlier._replace(done=self._file.done())
        self._require_free(is_resumed=False)
        try:
            self._require_fit()
            return Plan(self._dtype().name, [(each.cores, each.margins) for each in map(run.tiling, sizes)])
        except ValueError as error:
            self.fail(error)
            return None

    def adopt(self, plan: Plan) -> None:
        self._plan, self.done, self.dtype = plan, plan.done or set(), np.dtype(plan.dtype)
        self.tilings = list(map(self.run.tiling, (size for size, _ in self._starts), plan.cuts))
        totals = (len(starts) * t.total() for (_, starts), t in zip(self._starts, self.tilings, strict=True))
        self.left = sum(totals) - len(self.done)

    def fail(self, error: ValueError) -> None:
        self.run.failures.update(dict.fromkeys(self.finals, error))

    def create(self) -> None:
        if self._plan.done is None:
            self._file.create(self._identity, [self._plan.dtype, self._plan.cuts], self._results(self.dtype))

    def jobs(self, advance: Callable[[], Any]) -> Iterator["_TileJob"]:
        """Yield the work on each tile that is left. It calls `advance` when it is done."""
        numbers = itertools.count()
        for stack, ((_, starts), tiling) in enumerate(zip(self._starts, self.tilings, strict=True)):
            for start in starts:
                for tile in tiling.tiles():
                    if (number := next(numbers)) not in self.done:
                        yield _TileJob(self, number, stack, start, tile, advance)

    def write(self, job: "_TileJob", image: Array) -> None:
        """Write a tile, and after the last one give the file its name, unless other ranks have tiles too."""
        self._open()
        self._file.write(job.number, job.stack, job.start.slice.volume, job.tile.target[-3:], image)
        with self._lock:
            self.left -= 1
            is_last = not self.left and not self.is_shared
            job.advance()
        if is_last:
            self.finish()

    def finish(self) -> None:
        self._open()
        self._file.publish()

    def note_progress(self) -> None:
        self._file.note()

    def is_unfamiliar(self) -> bool:
        if not self.brightness:
            return False
        means, spreads = np.array(self.brightness).transpose(1, 0, 2)
        return self.run.model.is_unfamiliar(means.mean(0), spreads.max(0))

    def _open(self) -> None:
        with self._lock:
            if not self._is_open:
                if not self.is_shared:
                    self.create()
                self._file.open(self._results(self.dtype))
                self._is_open = True

    def _destination(self, stack: Stack) -> tuple[Format, Path]:
        """Return a result's format and path. What the input's format cannot hold goes into a TIFF."""
        options, name = self.run.options, Path(stack.path.absolute().name)
        if options.format == "same" and stack.format.can_hold(
            self.run.model.result_channels, self._usual_dtype
        ):
            return stack.format, options.out / name
        return need("tapegraph.imaging.formats.tiff").PLAIN, options.out / f"{name.stem}.tif"

    def _unfinished_for(self, stack: Stack) -> Unfinished:
        file_format, final = self._destination(stack)
        return Unfinished(self._work / final.name, final, file_format, self.run.rank)

    def _result_for(self, stack: Stack, dtype: np.dtype[Any], tile: Shape) -> Result:
        model = self.run.model
        layout = self._destination(stack)[0].layout_for(stack, model.result_channels)
        keeps_values = self.run.keeps_values and layout.channels == stack.layout.channels == stack.channels
        return Result(stack, layout, dtype, tile, model.palette, keeps_values)

    def _require_free(self, is_resumed: bool) -> None:
        """Refuse to replace a file without --overwrite, or one that is write-protected."""
        for source, final in self.finals.items():
            if final.exists() and not self.run.options.overwrite and not (is_resumed and self._is_own(final)):
                raise ValueError(
                    f"{final} exists; choose another --out, or pass --overwrite or --skip-existing"
                )
            if final.exists() and not (source.is_dir() and is_zarr(final)):
                require_writable(final)

    def _is_own(self, final: Path) -> bool:
        """Return whether the run that is being resumed gave this file its name."""
        return (self._work / final.name).exists() and len(self.finals) > 1

    @cached_property
    def _identity(self) -> list[Any]:
        """What must be unchanged for a run to be resumed: the model, the flags and the inputs."""
        (volume, z), reach = self._places[0], self.run.reach
        # A file of one slice has its neighbours in other files.
        stacks = [*self._stacks, *(each.stack for each in volume[max(z - reach, 0) : z + reach + 1])]
        paths = dict.fromkeys(path for each in stacks for path in (each.path, *each.linked))
        found = [each for path in paths for each in (sorted(path.rglob("*")) if path.is_dir() else [path])]
        stamps = [(each.name, (status := each.stat()).st_size, status.st_mtime_ns) for each in found]
        return [*self.run.identity, str(self.source.resolve()), zlib.crc32(repr(stamps).encode())]

    @property
    def _usual_dtype(self) -> np.dtype[Any]:
        model = self.run.model
        is_float = model.classes is None and (np.dtype(model.dtype).kind == "f" or self.run.options.float)
        return np.dtype("float32" if is_float else model.dtype)

    def _dtype(self) -> np.dtype[Any]:
        """Return the result's dtype. NaN in the input needs floats, even if the targets were integers.

        A dtype that would cost the file its axes and pixel size, as int64 would in ImageJ, is replaced.
        """
        model, usual = self.run.model, self._usual_dtype
        if usual.kind != "f" and model.classes is None:
            for each in volumes.slices_of(stack for stack in self._stacks if stack.dtype.kind == "f"):
                if not all(np.isfinite(each.read(band)[0]).all() for band in each.bands()):
                    return np.dtype("float32")
        allowed = self._destination(self._stacks[0])[0].dtypes_for(self._stacks[0])
        if allowed is None or usual.name in allowed:
            return usual
        return next(filter(model.fits_in, map(np.dtype, allowed)), usual)

    def _require_fit(self) -> None:
        """Refuse an input that cannot fit. Whether colour is really grey shows only as it is read."""
        model = self.run.model
        for stack in self._stacks:
            given = stack.channels
            may_repeat = (given, model.channels) == (1, 3) and model.are_slices_known
            if given == model.channels or (given, model.channels) == (3, 1) or may_repeat:
                continue
            cure = f"It is read as {stack.layout}; if that is wrong, give --axes"
            if len(self._stacks) > 1:
                cure += ", or choose a series with --dataset"
            if not model.are_slices_known and model.channels % given == 0 and model.channels // given % 2:
                cure = "If they are neighbouring slices, say how many with --slices"
            raise ValueError(
                f"the model takes {counted(model.channels, 'channel')}, and {stack} has {given}. {cure}"
            )


class SeriesOutput(Output):
    """The results of a 3-D network for a volume that has a file for each slice.

    Its tiles span many files. So the volume is first written as bare pixels, and then split into them.
    """

    def _volumes(self) -> list[tuple[Shape, list[Place]]]:
        return [((len(self._places), *self._places[0].slice.shape), self._places[:1])]

    def _unfinished(self) -> Unfinished:
        last = self.finals[self._stacks[-1].path]
        return Unfinished(self._work / f"{last.name}.volume", last, Format(), self.run.rank)

    def _results(self, dtype: np.dtype[Any]) -> list[Result]:
        layout = Layout(
            "ZCYX", (len(self._places), self.run.model.result_channels, *self._places[0].slice.shape)
        )
        return [Result(self._stacks[0], layout, dtype, layout.size)]

    def _require_fit(self) -> None:
        super()._require_fit()
        for each in self._places:
            volumes.require_same_size(each.slice, self._places[0].slice, "the slices of a volume")

    def finish(self) -> None:
        self._open()
        self._file.note()
        for z, each in enumerate(place.slice for place in self._places):
            file = self._unfinished_for(each.stack)
            results = [self._result_for(each.stack, self.dtype, (1, *each.shape))]
            file.create(None, None, results)
            file.open(results)
            for number, band in enumerate(each.bands()):
                file.write(number, 0, 0, (slice(0, 1), *band), self._file.read((slice(z, z + 1), *band)))
            file.publish()
        self._file.drop_pixels()


@dataclass
class _TileJob:
    """A tile's boxes end with (z, y, x), whether z is a 2-D network's batch or a 3-D network's depth."""

    output: Output
    number: int
    stack: int
    start: Place  # of its volume
    tile: Tile
    advance: Callable[[], Any]
    is_missing: Array | None = None

    def read(self, allocate: Allocate) -> Array | None:
        run, (volume, first) = self.output.run, self.start
        model, (depths, *area) = run.model, self.tile.window[-3:]
        if self.output.source in run.failures:
            return None
        batch, *sides = shape_of(self.tile.window)
        x = allocate((batch, model.net.in_channels, *sides), np.dtype("float32"))
        box, image = (slice(first + depths.start, first + depths.stop), *area), _as_volume(x)
        try:
            volumes.read_input(volume, box, model.slices, image)
        except ValueError as error:
            self.output.fail(error)
            return None
        self._note_brightness(image)
        if (is_missing := fill_missing(image, run.means[:, None, None, None])) is not None:
            self.is_missing = is_missing[(model.middle, *self.tile.kept[-3:])].any(0)
            run.dtypes_with_missing.add(self.output.dtype)
        return x

    def compute(self, x: Tensor) -> Tensor:
        model = self.output.run.model
        return model.decide(model.net(x)[with_channels(self.tile.kept)])

    def write(self, y: Array) -> None:
        output = self.output
        output.write(self, output.run.model.to_pixels(_as_volume(y), self.is_missing, output.dtype))

    def _note_brightness(self, image: Array) -> None:
        steps = [slice(None, None, -(-n // _SAMPLED_SIDE)) for n in image.shape[2:]]
        sample = image[(slice(None), image.shape[1] // 2, *steps)].reshape(len(image), -1).astype(np.float64)
        if (sample := sample[:, np.isfinite(sample).all(0)]).size:
            self.output.brightness.append((sample.mean(1), sample.std(1)))


def _as_volume(images: Array) -> Array:
    """Return a view (channels, depth, height, width) of the network's input or output."""
    return images[0] if images.ndim == 5 else images.swapaxes(0, 1)
