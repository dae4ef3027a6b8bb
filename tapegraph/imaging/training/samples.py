"""Pairing slices with their targets, and one pass over them that finds the labelled pixels.

Only a summary of each slice stays in memory, so the stacks may be of any size.
"""

import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from tapegraph.backend.devices import Array
from tapegraph.imaging import names, volumes
from tapegraph.imaging.formats.arrays import Box, shape_of
from tapegraph.imaging.formats.detection import Choice
from tapegraph.imaging.names import counted
from tapegraph.imaging.training.targets import MAX_CLASSES, Targets, Value, count_channels
from tapegraph.imaging.volumes import Place, Slice

_HELD_OUT = 10  # one in this many is for validation
_MAX_ANCHORS, _ALL_ANCHORS = 10_000, 2**22  # of one slice, and of them all


class Pairs(NamedTuple):
    """All the input slices, and the target of each by its position. Without targets, it is its own."""

    inputs: list[Slice]
    targets: dict[int, Slice]


@dataclass(frozen=True, eq=False)
class Sample:
    """A slice with labelled pixels. If it has `cuts`, only a part of those count."""

    place: Place
    target: Slice
    counts: Array  # of each class's labelled pixels
    anchors: Array | None = None  # flat positions of labelled pixels to put patches on; None if all are
    cuts: Array | None = None  # for each class, the flat position from which it is held out
    is_held_out: bool = False

    def labels(self, targets: Targets, area: Box) -> tuple[Array, Array]:
        """Return the target (channels, height, width) in a box, and which of its pixels count."""
        image, is_labelled = targets.read(self.target, area)
        target = targets.number(image, is_labelled)
        if self.cuts is not None:
            rows, columns = np.ogrid[area]
            cuts = self.cuts[target[0]] if targets.segment else self.cuts[0]
            is_labelled &= (rows * self.target.shape[1] + columns >= cuts) == self.is_held_out
        return target, is_labelled


@dataclass(frozen=True, eq=False)
class Part:
    """The samples for training, or those for validation."""

    samples: list[Sample]
    targets: Targets

    @cached_property
    def by_slice(self) -> dict[Slice, Sample]:
        return {each.place.slice: each for each in self.samples}


@dataclass(frozen=True)
class Data:
    training: Part
    validation: Part
    channels: int  # of an input slice
    checksum: int

    @property
    def targets(self) -> Targets:
        return self.training.targets

    @property
    def classes(self) -> Array | None:
        return np.array(list(self.targets.classes)) if self.targets.segment else None


def open_pairs(inputs: Path, targets: Path | None, choices: tuple[Choice, Choice], sparse: bool) -> Pairs:
    """Pair two folders by the files' names, and anything else in order. If `sparse`, some may stay alone."""
    paths = volumes.find(inputs, choices[0])
    if targets is None:
        slices = volumes.open_slices(paths, choices[0])
        return Pairs(slices, dict(enumerate(slices)))
    target_paths = volumes.find(targets, choices[1])
    if choices[0].dataset == choices[1].dataset and (others := set(paths) - set(target_paths)):
        paths = [each for each in paths if each in others]  # the targets may lie among the inputs
    groups = [(paths, target_paths)]
    by_name = volumes.is_folder(inputs) and volumes.is_folder(targets)
    if by_name:
        partners = names.match(paths, target_paths, sparse)
        groups = [([path], [partners[path]] if path in partners else []) for path in paths]
    pairs = Pairs([], {})
    for group in groups:
        own, theirs = map(volumes.open_slices, group, choices)
        if theirs and len(own) != len(theirs):
            first, second = (own[0].stack, theirs[0].stack) if by_name else (inputs, targets)
            raise ValueError(
                f"{first} has {counted(len(own), 'image')} ({own[0].summary}), "
                f"but {second} has {len(theirs)} ({theirs[0].summary})"
            )
        for index, target in enumerate(theirs):
            volumes.require_same_size(own[index], target, "an input and its target")
            pairs.targets[len(pairs.inputs) + index] = target
        pairs.inputs.extend(own)
    return pairs


def survey(sets: list[Pairs], segment: bool, unlabelled: Value | None) -> Data:
    """Read and check the data. `sets` is the training pairs, and then any validation pairs."""
    inputs = [each for pairs in sets for each in pairs.inputs]
    all_targets = [each for pairs in sets for each in pairs.targets.values()]
    for group in [inputs] if segment else [inputs, all_targets]:
        _require_one_range(group)
    targets = Targets(all_targets, segment, unlabelled)
    surveyor = _Surveyor(targets, count_channels(inputs), len(all_targets))
    with tqdm(desc="reading", total=len(all_targets), unit="slice", delay=2, leave=False) as bar:
        groups = [list(surveyor.samples(pairs, bar.update)) for pairs in sets]
    if unlabelled is not None and not targets.has_met_unlabelled:
        warnings.warn("no pixel of the targets has the value of --unlabelled", stacklevel=1)
    for pairs, samples in zip(sets, groups, strict=True):
        if not samples:
            first = next(iter(pairs.targets.values()))
            if first is pairs.inputs[0] and unlabelled is None:
                raise ValueError(f"{first} and the images beside it hold nothing but NaN or infinity")
            raise ValueError(
                f"no pixel is labelled in {first} or the targets beside it, where the input has a value"
            )
    targets.require_one_encoding()
    if segment and len(targets.classes) < 2:
        hint = (
            ". Transparent pixels count as unlabelled" if any(s.stack.has_alpha for s in all_targets) else ""
        )
        raise ValueError(
            "segmentation needs two classes or more, "
            f"but every labelled pixel is {list(*targets.classes)}{hint}"
        )
    checksum = surveyor.checksum
    training, validation = groups if len(groups) == 2 else surveyor.hold_out(groups[0])
    return Data(Part(training, targets), Part(validation, targets), surveyor.channels, checksum)


def _require_one_range(slices: list[Slice]) -> None:
    kinds = {}
    for each in slices:
        dtype = np.dtype("u1") if each.stack.is_indexed else each.stack.dtype
        kinds["float" if dtype.kind == "f" else dtype.name] = each
    if len(kinds) > 1:
        found = " and ".join(f"{each} is {kind}" for kind, each in kinds.items())
        raise ValueError(
            f"{found}. Values are used as they are, so convert the files to one type, "
            "or pick some with a pattern, such as 'data/scan_0*.tif'"
        )


class _Surveyor:
    """Reads each pair to count its labelled pixels, and keeps a checksum of all that it reads."""

    def __init__(self, targets: Targets, channels: int, slices: int) -> None:
        self.channels, self.checksum, self._targets = channels, 0, targets
        self._anchors = int(np.clip(_ALL_ANCHORS // slices, 100, _MAX_ANCHORS))

    def samples(self, pairs: Pairs, advance: Callable[[], object]) -> Iterator[Sample]:
        places = volumes.places_of(pairs.inputs)
        for index, target in pairs.targets.items():
            sample = self._measured(Sample(places[index], target, np.zeros(0)))
            self._targets.note(target, sample.counts)
            advance()
            if sample.counts.any():
                yield sample

    def hold_out(self, samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
        """Split the samples into those for training and those for validation.

        One slice in ten is held out. If there are too few, or training would lose a class, the last tenth of
        each class's pixels in each slice is held out instead.
        """
        if len(samples) >= _HELD_OUT:
            held = range(_HELD_OUT // 2, len(samples), _HELD_OUT)
            kept = [each for i, each in enumerate(samples) if i not in held]
            if np.count_nonzero(sum(each.counts for each in kept)) == max(len(self._targets.classes), 1):
                return kept, [samples[i] for i in held]
        parts: tuple[list[Sample], list[Sample]] = [], []
        for each in samples:
            cuts = self._cuts(each)
            for part, is_held_out in zip(parts, (False, True), strict=True):
                if (half := self._measured(replace(each, cuts=cuts, is_held_out=is_held_out))).counts.any():
                    part.append(half)
        if not parts[1]:
            raise ValueError("too few pixels are labelled to keep some for validation")
        return parts

    def _pixels(self, sample: Sample) -> Iterator[tuple[Array, Array]]:
        """Yield, a band at a time, the flat positions and the classes of the pixels that count."""
        volume, z = sample.place
        for band in sample.target.bands():
            x = np.empty((self.channels, 1, *shape_of(band)), np.float32)
            volumes.read_input(volume, (slice(z, z + 1), *band), 1, x)
            target, is_labelled = sample.labels(self._targets, band)
            for array in x, target, is_labelled:
                self.checksum = zlib.crc32(np.ascontiguousarray(array).data, self.checksum)
            positions = np.flatnonzero(is_labelled & np.isfinite(x).all((0, 1)))
            classes = (
                target.ravel()[positions] if self._targets.segment else np.zeros(len(positions), np.uint8)
            )
            yield positions + band[0].start * band[1].stop, classes

    def _measured(self, sample: Sample) -> Sample:
        """Return the sample with its `counts` and `anchors`."""
        counts, anchors = np.zeros(MAX_CLASSES + 1, np.int64), []
        for positions, classes in self._pixels(sample):
            counts += np.bincount(classes, minlength=len(counts))
            if len(positions):
                anchors.append((_spread(positions, self._anchors), len(positions)))
        if (total := counts.sum()) in (0, np.prod(sample.target.shape)):
            return replace(sample, counts=counts, anchors=None)
        chosen = [_spread(each, -(-self._anchors * n // total)) for each, n in anchors]
        return replace(sample, counts=counts, anchors=np.concatenate(chosen))

    def _cuts(self, sample: Sample) -> Array:
        """Return, for each class, the flat position at which the last tenth of its pixels begins."""
        cuts = np.full(len(sample.counts), np.prod(sample.target.shape))
        to_keep = sample.counts - sample.counts // _HELD_OUT
        for positions, classes in self._pixels(sample):
            for number in np.flatnonzero(sample.counts):
                own = positions[classes == number]
                if 0 <= to_keep[number] < len(own):
                    cuts[number] = own[to_keep[number]]
                to_keep[number] -= len(own)
        return cuts


def _spread(values: Array, most: int) -> Array:
    return values[np.linspace(0, len(values) - 1, min(len(values), most), dtype=int)]


def released_checksum(data: Data, slices: int) -> int:
    """Return the checksum that version 0.1 kept in a checkpoint. It held whole images in memory."""
    code = zlib.crc32(repr(data.classes).encode())
    for part in data.training, data.validation:
        for sample in part.samples:
            (volume, z), stack = sample.place, sample.place.slice.stack
            area = tuple(slice(0, n) for n in sample.target.shape)
            x = np.empty(
                (slices * data.channels, 1, *sample.target.shape), "u1" if stack.is_indexed else stack.dtype
            )
            volumes.read_input(volume, (slice(z, z + 1), *area), slices, x)
            for array in x, *sample.labels(data.targets, area):
                code = zlib.crc32(np.ascontiguousarray(array).data, code)
    return code
