"""Reading random squares and cubes from the files."""

from typing import NamedTuple

import numpy as np

from tapegraph.backend.devices import Array
from tapegraph.imaging import volumes
from tapegraph.imaging.training.samples import Part, Sample


class Patches(NamedTuple):
    x: Array  # (N, channels, *spatial), with NaN where the files have it
    target: Array  # likewise, or for segmentation the numbers of the classes, in one channel
    counts: Array  # (N, 1, *spatial): whether a pixel is labelled and has an input


class Sampler(NamedTuple):
    """Draws `batch` patches that each hold a labelled pixel. They are smaller than `side` if an image is."""

    channels: int  # of an input slice
    slices: int
    ndim: int
    side: int
    batch: int
    augment: bool

    def draw(self, part: Part, rng: np.random.Generator) -> Patches:
        chosen = [part.samples[number] for number in rng.integers(len(part.samples), size=self.batch)]
        side = min(self.side, *(min(each.target.shape) for each in chosen))
        depth = min(self.side, *(len(each.place.volume) for each in chosen)) if self.ndim == 3 else 1
        patches = [self._turned(self._read(part, each, depth, side, rng), rng) for each in chosen]
        stacked = map(np.stack, zip(*patches, strict=True))
        return Patches(*(each if self.ndim == 3 else each[:, :, 0] for each in stacked))

    def _read(
        self, part: Part, sample: Sample, depth: int, side: int, rng: np.random.Generator
    ) -> list[Array]:
        (volume, z), shape = sample.place, sample.target.shape
        position = rng.integers(shape[0] * shape[1]) if sample.anchors is None else rng.choice(sample.anchors)
        anchor, sides = np.array([z, *divmod(position, shape[1])]), np.array([depth, side, side])
        corner = (anchor - rng.integers(sides)).clip(0, np.array([len(volume), *shape]) - sides)
        box = tuple(map(slice, corner.tolist(), (corner + sides).tolist()))
        x = np.empty((self.slices * self.channels, *sides), np.float32)
        volumes.read_input(volume, box, self.slices, x)
        is_classes = part.targets.segment
        target = np.zeros((1 if is_classes else part.targets.channels, *sides), "i2" if is_classes else "f4")
        counts = np.zeros((1, *sides), bool)
        for number, each in enumerate(volume[box[0]]):
            if (labelled := part.by_slice.get(each)) is not None:
                target[:, number], counts[0, number] = labelled.labels(part.targets, box[1:])
        middle = self.slices // 2 * self.channels
        counts &= np.isfinite(x[middle : middle + self.channels]).all(0)
        return [x, np.where(counts, target, target.dtype.type(0)), counts]

    def _turned(self, arrays: list[Array], rng: np.random.Generator) -> list[Array]:
        """Flip and rotate within the slices. Depth is only flipped, since its spacing often differs."""
        if not self.augment:
            return arrays
        turns, (mirror, upside) = int(rng.integers(4)), rng.choice([1, -1], 2)
        return [np.rot90(each, turns, (-2, -1))[:, ::upside, :, ::mirror] for each in arrays]
