"""What the formats have in common: arrays with named axes, which are read and written a box at a time.

Axes have tifffile's letters: Z, Y and X for space, T for time, C for channels, S for the colours within a
pixel, and Q or I for a sequence without a name. Whatever their order in a file, the rest of the package sees
*volumes* of (channels, depth, height, width). For the axes TZCYX, each time point is a volume.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from tapegraph.backend.devices import Array, Shape
from tapegraph.imaging.formats.arrays import Box, RawArray

_LETTERS = {
    **dict.fromkeys(["x", "width", "col", "cols", "column", "columns", "lon", "longitude"], "X"),
    **dict.fromkeys(["y", "height", "row", "rows", "lat", "latitude"], "Y"),
    **dict.fromkeys(["z", "depth", "slice", "slices", "plane"], "Z"),
    **dict.fromkeys(["t", "time", "frame", "frames"], "T"),
    **dict.fromkeys(["c", "ch", "channel", "channels", "band", "rgb"], "C"),
    **dict.fromkeys(["p", "position", "series", "scene", "tile", "well"], "R"),
}
_MAX_LISTED = 20
_MAX_VECTOR, _MAX_MATRIX = 10**6, 36  # elements, as of coordinates and of a sample's orientation
# Attributes that describe an input's values, and would be false of a result.
_OF_THE_VALUES = (
    *("_FillValue", "missing_value", "min", "max", "palette"),
    *("valid_min", "valid_max", "valid_range", "actual_range", "IMAGE_MINMAXRANGE"),
)
_CALIBRATION = "scale_factor", "add_offset"


class UnclearError(ValueError):
    """A file can be read in several ways, and the user must choose."""


class Pixels(Protocol):
    shape: Shape
    dtype: np.dtype[Any]

    def __getitem__(self, box: Box) -> Array: ...


@dataclass(frozen=True)
class Layout:
    """The names and lengths of an array's axes, in the file's order."""

    axes: str
    shape: Shape

    def __str__(self) -> str:
        """Return the axes as they are used, in the letters of --axes, and the shape."""
        _, channels, space = self._order
        names = [
            "C" if i in channels else "Z" if i in space and a in "QI" else a for i, a in enumerate(self.axes)
        ]
        kept = [i for i, length in enumerate(self.shape) if length > 1 or self.axes[i] not in "IS"]
        return f"{''.join(names[i] for i in kept)} {tuple(self.shape[i] for i in kept)}"

    @cached_property
    def _order(self) -> tuple[list[int], list[int], list[int]]:
        """The axes that number the volumes, those of the channels, and those of space."""
        channels = [i for name in "CS" for i, each in enumerate(self.axes) if each == name]
        long = [i for i, length in enumerate(self.shape) if length > 1]
        depths = [i for i in long if self.axes[i] == "Z"] or [i for i in long if self.axes[i] in "TQI"]
        space = [*depths[-1:], self.axes.index("Y"), self.axes.index("X")]
        return [i for i in range(len(self.axes)) if i not in channels + space], channels, space

    @property
    def volumes(self) -> int:
        return math.prod(self.shape[i] for i in self._order[0])

    @property
    def channels(self) -> int:
        return math.prod(self.shape[i] for i in self._order[1])

    @cached_property
    def size(self) -> Shape:
        """The depth, height and width of each volume."""
        return self.in_space(self.shape)

    def in_space(self, lengths: Shape) -> Shape:
        """Return those of `lengths`, which has one for each axis, that are along depth, height and width."""
        return (1, *(lengths[i] for i in self._order[2]))[-3:]

    def from_space(self, lengths: Shape) -> Shape:
        """Return the shape in the file of a box of these lengths, which holds all the channels."""
        return tuple(part.stop - part.start for part in self.locate(0, tuple(slice(0, n) for n in lengths)))

    def locate(self, volume: int, box: Box) -> Box:
        """Return where in the file a box (z, y, x) of a volume is."""
        outer, _, space = self._order
        parts = [slice(0, length) for length in self.shape]
        for axis in reversed(outer):
            volume, index = divmod(volume, self.shape[axis])
            parts[axis] = slice(index, index + 1)
        for axis, part in zip(space, box[-len(space) :], strict=True):
            parts[axis] = part
        return tuple(parts)

    def from_file(self, block: Array) -> Array:
        """Return what `locate` points to as (channels, depth, height, width)."""
        outer, channels, space = self._order
        return block.transpose(*outer, *channels, *space).reshape(-1, *self.in_space(block.shape))

    def to_file(self, image: Array) -> Array:
        """The reverse of `from_file`."""
        order, shape = [i for part in self._order for i in part], self.from_space(image.shape[1:])
        return image.reshape([shape[i] for i in order]).transpose(np.argsort(order))

    def with_channels(self, count: int, name: str | None, place: int) -> "Layout":
        """Return it with one channel axis, at `place` among the others, or with none if `name` is None."""
        parts = [pair for pair in zip(self.axes, self.shape, strict=True) if pair[0] not in "CS"]
        if name is not None:
            parts.insert(place, (name, count))
        return Layout("".join(axis for axis, _ in parts), tuple(length for _, length in parts))


@dataclass(frozen=True, eq=False)
class Stack:
    """One array of a file."""

    path: Path
    format: "Format"
    array: Pixels
    layout: Layout
    name: str | None = None  # within the file: a data set's path, or a series
    has_alpha: bool = False  # as the last channel
    palette: Array | None = None  # the colours of the values, (values, 3)
    is_indexed: bool = False  # whether values only stand for those colours. In ImageJ they are measured.
    metadata: Mapping[str, Any] = field(default_factory=dict)  # what its format copies to a result
    linked: tuple[Path, ...] = ()  # the other files that hold its pixels
    joined: tuple["Stack", ...] = ()  # whose channels follow its own, where each channel has a file

    def __str__(self) -> str:
        return str(self.path) if self.name is None else f"{self.path} ({self.name})"

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype that `read` gives."""
        return np.dtype("u1") if self.array.dtype == bool else self.array.dtype.newbyteorder("=")

    @property
    def channels(self) -> int:
        """How many channels it has as an input, for which a palette is applied and alpha is dropped."""
        if self.is_indexed:
            return 3
        return sum(each.layout.channels - each.has_alpha for each in (self, *self.joined))

    def joined_with(self, others: Sequence["Stack"]) -> "Stack":
        """Return it with their channels after its own. A palette then only says how to show a channel."""
        linked = (*self.linked, *(path for each in others for path in (each.path, *each.linked)))
        return replace(self, joined=tuple(others), linked=linked, is_indexed=False, palette=None)

    def read(self, volume: int, box: Box) -> tuple[Array, Array | None]:
        """Return the values (channels, depth, height, width) and the alpha. Bits become 0 and 255."""
        with reading(self.path):
            image = self.layout.from_file(self.array[self.layout.locate(volume, box)])
        image = image * np.uint8(255) if image.dtype == bool else image.astype(self.dtype, copy=False)
        image, alpha = (image[:-1], image[-1]) if self.has_alpha else (image, None)
        if self.joined:
            image = np.concatenate([image, *(each.read(volume, box)[0] for each in self.joined)])
        return image, alpha


class Result(NamedTuple):
    """An array that is to be written for a stack. Tiles begin at multiples of `tile`, (z, y, x)."""

    source: Stack
    layout: Layout
    dtype: np.dtype[Any]
    tile: Shape
    palette: Array | None = None  # of the labels
    keeps_values: bool = False  # whether its channels and values mean what the source's do, as if denoised

    @property
    def stale_attributes(self) -> tuple[str, ...]:
        """The attributes of the source's array that it must not copy."""
        return _OF_THE_VALUES if self.keeps_values else (*_OF_THE_VALUES, *_CALIBRATION)


class Format:
    """A kind of file.

    A result is first made whole but empty. Its pixels are then plain bytes at a known offset, so threads and
    ranks can write tiles side by side, and a kill cannot damage the file's structure.
    """

    def open(self, path: Path, dataset: str | None) -> list[Stack]:
        raise NotImplementedError

    def can_hold(self, channels: int, dtype: np.dtype[Any]) -> bool:
        return True

    def dtypes_for(self, source: Stack) -> tuple[str, ...] | None:
        """Return the dtypes with which a result keeps its source's metadata, narrowest first. None is any."""
        return None

    def layout_for(self, source: Stack, channels: int) -> Layout:
        """Return the layout of a result. By default a channel axis stays, and a new one precedes space."""
        axes = source.layout.axes
        if own := [i for i, name in enumerate(axes) if name in "CS"]:
            return source.layout.with_channels(channels, axes[own[0]], own[0])
        place = min(i for i, name in enumerate(axes) if name in "ZYX")
        return source.layout.with_channels(channels, "C" if channels > 1 else None, place)

    def create(self, path: Path, results: list[Result]) -> list[int]:
        """Make a file with room for the results, and return their offsets. By default it has no header."""
        (result,) = results
        with path.open("wb") as file:
            file.truncate(math.prod(result.layout.shape) * result.dtype.itemsize)
        return [0]

    def target(self, path: Path, result: Result, offset: int) -> Any:
        """Return an array that writes into what `create` made."""
        return RawArray(path, offset, result.layout.shape, result.dtype)

    def finish(self, path: Path, results: list[Result]) -> Path:
        """Return the finished file, once every tile has been written."""
        return path


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the errors of a file's decoder, each of which has its own kinds, into one that names the file."""
    try:
        yield
    except (UnclearError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"cannot read {path}: {error or type(error).__name__}") from error


def letters(names: Iterable[str | None]) -> str:
    """Return the letters of axes that a file names in words."""
    return "".join(_LETTERS.get((name or "").strip().lower(), "Q") for name in names)


def is_metadata(shape: Shape) -> bool:
    """Return whether an array is a scalar, a vector or a small matrix, all of which a result keeps."""
    return math.prod(shape) <= (_MAX_VECTOR if len(shape) < 2 else _MAX_MATRIX)


def choose(path: Path, arrays: Mapping[str, Any], wanted: str | None) -> str:
    """Return the name of the array to read: the only image, in the group `wanted` if that is given."""
    if not arrays:
        raise ValueError("it holds no array of numbers with two axes or more")
    images = {name: each for name, each in arrays.items() if not is_metadata(each.shape)} or arrays
    group = (wanted or "").strip("/")
    within = [name for name in images if not group or f"{name}/".startswith(f"{group}/")]
    if len(within) == 1:
        return within[0]
    fault = "holds several data sets" if within else f"has no data set {wanted!r}, only"
    listed = {name: f"{images[name].shape} {images[name].dtype}" for name in within or images}
    raise unclear(f"{path} {fault}", listed)


def unclear(problem: str, choices: Mapping[str, str]) -> UnclearError:
    """Return an error that lists the user's choices, each with its description."""
    lines = [f"\n  {name}: {about}" for name, about in choices.items()]
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"\n  and {len(lines) - _MAX_LISTED} more"]
    return UnclearError(f"{problem}:{''.join(lines)}")


def colours(indices: Array, palette: Array) -> Array:
    """Return the colours (3, ...) of a palette's indices (1, ...)."""
    return palette.T.take(indices[0], axis=1, mode="clip")
