"""The slices of a file or a folder, grouped into volumes, and reading boxes that span several files."""

import fnmatch
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tapegraph.backend.devices import Array
from tapegraph.imaging import names
from tapegraph.imaging.formats.arrays import Box
from tapegraph.imaging.formats.detection import Choice, format_by_name, is_zarr, open_stacks
from tapegraph.imaging.formats.stack import Stack, colours
from tapegraph.imaging.names import counted

_BAND_PIXELS = 2**21


@dataclass(frozen=True, slots=True)
class Slice:
    """One 2-D image of a stack, which has not been read."""

    stack: Stack
    volume: int
    z: int

    def __str__(self) -> str:
        layout = self.stack.layout
        page = self.volume * layout.size[0] + self.z + 1
        return f"{self.stack} (page {page})" if layout.volumes * layout.size[0] > 1 else str(self.stack)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stack.layout.size[1:]

    @property
    def size(self) -> str:
        return "x".join(map(str, self.shape[::-1]))

    @property
    def summary(self) -> str:
        return f"{self.size}, {counted(self.stack.channels, 'channel')}, {self.stack.dtype.name}"

    def read(self, area: Box) -> tuple[Array, Array | None]:
        """Return its stored values (channels, height, width) in a box (y, x), and its alpha."""
        values, alpha = self.stack.read(self.volume, (slice(self.z, self.z + 1), *area))
        return values[:, 0], None if alpha is None else alpha[0]

    def bands(self) -> Iterator[Box]:
        """Yield boxes of whole rows that cover it, each small enough to read."""
        height, width = self.shape
        step = max(_BAND_PIXELS // width, 1)
        return ((slice(top, min(top + step, height)), slice(0, width)) for top in range(0, height, step))


class Place(NamedTuple):
    """A slice, by its position in a volume, which may be spread over files."""

    volume: Sequence[Slice]
    z: int

    @property
    def slice(self) -> Slice:
        return self.volume[self.z]


def find(source: Path, choice: Choice = Choice()) -> list[Path]:  # noqa: B008
    """Return a file, or the images of a folder or a pattern in the order of their numbers.

    Where each channel has a file, the first channel's file stands for the image.
    """
    if not source.exists() and not _is_pattern(source):
        raise FileNotFoundError(f"{source} does not exist")
    paths = _images_in(source) if is_folder(source) else [source]
    if choice.channels:
        firsts = {each[0]: None for path in paths if (each := names.channel_files(path, choice.channels))}
        if not firsts:
            raise ValueError(
                f"{choice.prefix}channels {','.join(choice.channels)} must be parts of the files' names, "
                f"but those are {names.some(paths)}"
            )
        return names.in_order(list(firsts))
    if marks := names.channels_in(paths):
        warnings.warn(
            f"{source} seems to have a file for each channel, but each file is taken as an image of its own. "
            f"To join them, give {choice.prefix}channels {','.join(marks)}",
            stacklevel=1,
        )
    return paths


def is_folder(source: Path) -> bool:
    """Return whether it is a folder of images, or a pattern that picks some from one."""
    return _is_pattern(source) or (source.is_dir() and not is_zarr(source))


def _is_pattern(source: Path) -> bool:
    return not source.exists() and any(each in source.name for each in "*?[")


def _images_in(source: Path) -> list[Path]:
    folder, pattern = (source.parent, source.name) if _is_pattern(source) else (source, "*")
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    visible = [path for path in visible if fnmatch.fnmatch(path.name, pattern)]
    formats = {path: format_by_name(path) for path in visible}
    pictures = [path for path in visible if formats[path] in ("tiff", "png")]
    containers = [path for path in visible if formats[path] in ("hdf5", "zarr")]
    if not pictures and not containers:
        others = f", only {names.some(visible)}" if visible else ""
        raise ValueError(f"{source} has no TIFF, PNG, HDF5 or Zarr files{others}")
    # Slices often lie beside an HDF5 file of their settings, and volumes beside a preview.
    paths, rest = (containers, pictures) if len(containers) > len(pictures) else (pictures, containers)
    if rest:
        warnings.warn(
            f"passing over {names.some(rest)}, of another kind than the rest of {source}", stacklevel=1
        )
    return names.in_order(paths)


def slices_of(stacks: Iterable[Stack]) -> list[Slice]:
    return [
        Slice(stack, volume, z)
        for stack in stacks
        for volume in range(stack.layout.volumes)
        for z in range(stack.layout.size[0])
    ]


def open_slices(paths: Iterable[Path], choice: Choice) -> list[Slice]:
    return slices_of(stack for path in paths for stack in open_stacks(path, choice))


def places_of(slices: list[Slice]) -> list[Place]:
    """Return the place of each slice. Files of one slice each are grouped into volumes by their names."""
    groups = names.volumes(list(lone_files(slices)))
    shared: list[list[Slice]] = [[] for _ in groups]
    shared_by_file = {path: volume for files, volume in zip(groups, shared, strict=True) for path in files}
    places: list[Place] = []
    volume: list[Slice] = []
    for each in slices:
        volume = shared_by_file.get(each.stack.path, volume if each.z > 0 else [])
        places.append(Place(volume, len(volume)))
        volume.append(each)
    return places


def lone_files(slices: list[Slice]) -> dict[Path, None]:
    """Return the files that hold one slice, in order."""
    runs = itertools.groupby(slices, lambda each: each.stack.path)
    return {path: None for path, run in runs if len(list(run)) == 1}


def is_grey(image: Array) -> bool:
    """Return whether an image (channels, ...) has one channel, or three that are the same."""
    return len(image) == 1 or (len(image) == 3 and all(np.array_equal(image[0], c, True) for c in image[1:]))


def fit_channels(image: Array, channels: int, source: object) -> Array:
    """Return an image (channels, ...), with grey repeated as colour, or taken out of it."""
    if len(image) == channels:
        return image
    if channels in (1, 3) and is_grey(image):
        return np.broadcast_to(image[:1], (channels, *image.shape[1:]))
    raise ValueError(f"{source} has {counted(len(image), 'channel')}, instead of {channels}")


def read_input(volume: Sequence[Slice], box: Box, count: int, out: Array) -> None:
    """Fill `out` (count * channels, depth, height, width) with a box (z, y, x) of the network's input.

    Its channels are those of `count` neighbouring slices, in which the ends of the volume are repeated.
    Where a neighbour has no value, it takes the middle slice's.
    """
    depths, reach, channels = box[0], count // 2, len(out) // count
    if not reach:
        return _read_slices(volume[depths], box[1:], out)
    first, stop = max(depths.start - reach, 0), min(depths.stop + reach, len(volume))
    block = np.empty((channels, stop - first, *out.shape[2:]), out.dtype)
    _read_slices(volume[first:stop], box[1:], block)
    middle, is_whole = block[:, depths.start - first : depths.stop - first], np.isfinite(block).all()
    for number in range(count):
        part = out[number * channels : (number + 1) * channels]
        part[...] = block.take(np.arange(depths.start, depths.stop) + number - reach - first, 1, mode="clip")
        if not is_whole:
            np.copyto(part, middle, where=~np.isfinite(part))


def _read_slices(slices: Sequence[Slice], area: Box, out: Array) -> None:
    for each in slices:
        require_same_size(each, slices[0], "neighbouring slices")
    done = 0
    for stack, group in itertools.groupby(slices, lambda each: each.stack):
        run = list(group)
        image, _ = stack.read(run[0].volume, (slice(run[0].z, run[-1].z + 1), *area))
        if stack.is_indexed:
            image = colours(image, stack.palette)
        with np.errstate(over="ignore"):
            out[:, done : done + len(run)] = fit_channels(image, len(out), run[0])
        done += len(run)


def require_same_size(a: Slice, b: Slice, what: str) -> None:
    if a.shape != b.shape:
        raise ValueError(f"{what} must have one size, but {a} is {a.size} and {b} is {b.size}")


def remarks(slices: list[Slice], has_neighbours: bool) -> list[str]:
    """Return what the user should know of how these inputs are read."""
    found = []
    if has_neighbours:
        irregular = names.irregularities(list(lone_files(slices)))
        found += [f"among the neighbouring slices, {each}" for each in irregular]
    for each in itertools.islice((each for each in slices if each.stack.has_alpha), 8):
        if np.ptp(each.read(next(each.bands()))[1]):  # type: ignore[arg-type]
            return [*found, f"{each} marks a channel that varies as alpha, so it is dropped"]
    return found
