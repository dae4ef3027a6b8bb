"""Finds, reads, pairs and writes the images of msd.py. An image is an array (channels, height, width)."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

SUFFIXES = {".tif", ".tiff", ".png"}
_PNG, _PNG_DEPTH = b"\x89PNG", 24
_ALPHA = {tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA}


@dataclass(frozen=True)
class Slice:
    """One page of a file."""

    path: Path
    page: int | None  # None if it is the only one
    image: np.ndarray

    def __str__(self) -> str:
        return str(self.path) if self.page is None else f"{self.path} (page {self.page + 1})"


def find(source: Path) -> list[Path]:
    """A file, or a folder's images in the order of their numbers."""
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    if not source.is_dir():
        return [source]
    visible = [path for path in source.iterdir() if not path.name.startswith(".")]
    paths = [path for path in visible if path.suffix.lower() in SUFFIXES and not path.is_dir()]
    if not paths:
        raise ValueError(
            f"{source} has no TIFF or PNG files" + f", only {_some(sorted(visible))}" * bool(visible)
        )
    counts = Counter(map(_words, paths))
    if twins := [path for path in paths if counts[_words(path)] > 1]:
        raise ValueError(
            f"in {source}, these files have the same name and number: {_some(sorted(twins, key=_words))}"
        )
    return sorted(paths, key=_words)


def read(path: Path, as_labels: bool = False) -> list[Slice]:
    """The pages of a file, without alpha. Colour that is all grey becomes grey."""
    try:
        with path.open("rb") as file:
            header = file.read(_PNG_DEPTH + 1)
        images = [_read_png(path, header[-1], as_labels)] if header.startswith(_PNG) else _read_tiff(path)
    except Exception as error:  # each decoder has errors of its own
        raise ValueError(f"cannot read {path} as TIFF or PNG: {error}") from error
    if not images or any(image.dtype.kind not in "biuf" or not image.size for image in images):
        raise ValueError(f"{path} holds no image of real numbers")
    images = [image[:1] if len(image) == 3 and (image == image[0]).all() else image for image in images]
    images = [image.astype(np.uint8) if image.dtype == bool else image for image in images]
    return [Slice(path, None if len(images) == 1 else page, image) for page, image in enumerate(images)]


def _read_png(path: Path, bits: int, as_labels: bool) -> np.ndarray:
    with Image.open(path) as picture:
        if bits == 16 and not picture.mode.startswith("I"):  # Pillow would keep only 8 of them
            import imagecodecs

            pixels = imagecodecs.png_decode(path.read_bytes())
        else:
            pixels = np.asarray(picture.convert("RGBA") if picture.mode == "P" and not as_labels else picture)
    channels = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    return channels[: 3 if len(channels) >= 3 else 1]


def _read_tiff(path: Path) -> list[np.ndarray]:
    with tifffile.TiffFile(path) as file:
        is_part = any(series.is_multifile for series in file.series)  # then it would read the others too
    images = []
    with tifffile.TiffFile(path, **({"is_ome": False} if is_part else {})) as file:
        for series in [each for each in file.series if not each.keyframe.is_reduced] or file.series:
            pixels, axes = series.asarray(), series.axes
            if set(series.keyframe.extrasamples) & _ALPHA:
                pixels = np.delete(pixels, -1, axes.index("S"))
            channels = [axes.index(name) for name in "CS" if name in axes]
            last = [*channels, axes.index("Y"), axes.index("X")]
            count = np.prod([pixels.shape[axis] for axis in channels], dtype=int)
            pixels = np.moveaxis(pixels, last, range(-len(last), 0))
            images += list(pixels.reshape(-1, count, *pixels.shape[-2:]))
    return images


def write(path: Path, images: list[np.ndarray]) -> None:
    """One TIFF file, which appears only when it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    with tifffile.TiffWriter(partial, bigtiff=sum(image.nbytes for image in images) > 2**31) as file:
        for image in images:
            layout = {"planarconfig": "contig"} if len(image) > 1 else {}
            pixels = np.moveaxis(image, 0, -1) if layout else image[0]
            file.write(
                pixels, photometric="rgb" if len(image) == 3 else "minisblack", metadata=None, **layout
            )
    partial.replace(path)


def with_channels(each: Slice, channels: int) -> np.ndarray:
    """Its image, with grey repeated if colour is wanted."""
    if len(each.image) != channels and (len(each.image), channels) != (1, 3):
        raise ValueError(f"{each} has {len(each.image)} channels, where {channels} are expected")
    return np.broadcast_to(each.image, (channels, *each.image.shape[1:]))


def neighbours(slices: list[Slice], index: int, count: int) -> list[Slice]:
    """`count` slices around one, repeating those at the ends. A multi-page file is a volume of its own."""
    middle, found = slices[index], [slices[index]]
    for step in range(1, count // 2 + 1):
        for side, other in (0, index - step), (-1, index + step):
            near = slices[other] if 0 <= other < len(slices) else None
            is_joined = near is not None and (near.path == middle.path or near.page is middle.page is None)
            found.insert(len(found) if side else 0, near if is_joined else found[side])
    for each in found:
        require_same_size(each, middle, "neighbouring slices")
    return found


def require_same_size(a: Slice, b: Slice, what: str) -> None:
    if a.image.shape[1:] != b.image.shape[1:]:
        sizes = ["x".join(map(str, each.image.shape[:0:-1])) for each in (a, b)]
        raise ValueError(f"{what} must have one size, but {a} is {sizes[0]} and {b} is {sizes[1]}")


def read_pairs(
    inputs: Path, targets: Path, as_labels: bool, sparse: bool
) -> tuple[list[Slice], dict[int, Slice]]:
    """All the input slices, and the target of each by its position. If `sparse`, some may have none."""
    paths = find(inputs), find(targets)
    # A single file is a stack, whose pages pair in order.
    partners = None if not (inputs.is_dir() and targets.is_dir()) else _match(*paths, sparse)
    groups = [paths] if partners is None else [([path], partners.get(path, [])) for path in paths[0]]
    slices, paired = [], {}
    for input_paths, target_paths in groups:
        own = [each for path in input_paths for each in read(path)]
        theirs = [each for path in target_paths for each in read(path, as_labels)]
        if theirs and len(own) != len(theirs):
            names = (inputs, targets) if partners is None else (own[0].path, theirs[0].path)
            raise ValueError(f"{names[0]} has {len(own)} images, but {names[1]} has {len(theirs)}")
        for index, target in enumerate(theirs):
            require_same_size(own[index], target, "an input and its target")
            paired[len(slices) + index] = target
        slices += own
    return slices, paired


def _match(inputs: list[Path], targets: list[Path], sparse: bool) -> dict[Path, list[Path]]:
    """By name, else by what differs among each folder's names, else by the numbers in them."""
    best: dict[Path, list[Path]] = {}
    for keys_of in (lambda paths: list(map(_words, paths))), _differences, _numbers:
        own, theirs = (dict(zip(keys_of(paths), paths, strict=True)) for paths in (inputs, targets))
        if (len(own), len(theirs)) == (len(inputs), len(targets)):
            best = max(best, {own[key]: [theirs[key]] for key in own if key in theirs}, key=len)
    taken = {path for (path,) in best.values()}
    alone = {
        "inputs with no target": [path for path in inputs if path not in best and not sparse],
        "targets with no input": [path for path in targets if path not in taken],
    }
    if any(alone.values()):
        lines = [
            f"\n  {what}, in {paths[0].parent}: {_some(paths)}" for what, paths in alone.items() if paths
        ]
        hint = "\n  (if only some inputs have targets, pass --sparse)" * (len(taken) == len(targets))
        raise ValueError("the inputs and targets do not pair up:" + "".join(lines) + hint)
    return best


def _words(path: Path) -> tuple[tuple[str, int], ...]:
    """A name's words and numbers, in a form that sorts."""
    parts = re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFC", path.stem).casefold())
    return tuple(("", int(part)) if part.isdecimal() else (part, 0) for part in parts)


def _differences(paths: list[Path]) -> list[tuple]:
    names = list(map(_words, paths))
    for _ in "start", "end":
        while all(names) and len({name[0] for name in names}) == 1:
            names = [name[1:] for name in names]
        names = [name[::-1] for name in names]
    return names


def _numbers(paths: list[Path]) -> list[tuple]:
    return [tuple(number for word, number in _words(path) if not word) or _words(path) for path in paths]


def _some(paths: list[Path], most: int = 8) -> str:
    return ", ".join(path.name for path in paths[:most]) + f" and {len(paths) - most} more" * (
        len(paths) > most
    )
