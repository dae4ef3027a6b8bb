"""What the pixels of the targets mean: which of them count, and which class each one is."""

from typing import Any

import numpy as np

from tapegraph.backend.devices import Array
from tapegraph.imaging.formats.arrays import Box
from tapegraph.imaging.formats.stack import colours
from tapegraph.imaging.volumes import Slice, fit_channels, is_grey

MAX_CLASSES = 100

Value = tuple[float, ...]  # of a pixel, with a number for each channel


class Targets:
    """Reads targets. For segmentation it numbers the classes in the order in which it meets them."""

    def __init__(self, slices: list[Slice], segment: bool, unlabelled: Value | None) -> None:
        self.segment, self.unlabelled = segment, unlabelled
        stacks = list(dict.fromkeys(each.stack for each in slices))
        # A palette's indices are the labels, unless other files give the colours themselves.
        has_colours = any(each.channels == 3 and not each.is_indexed for each in stacks)
        self._keeps_indices = segment and not has_colours
        self.channels = count_channels(
            [s for s in slices if not (s.stack.is_indexed and self._keeps_indices)]
        )
        self.dtype = np.result_type(*{"u1" if self._is_coloured(s) else s.stack.dtype for s in slices})
        self.classes: dict[Value, int] = {}
        self.has_met_unlabelled = False
        self._unlabelled_value: Array | None = None  # as it is stored
        self._colours: dict[int, tuple[list[int], Slice]] = {}  # of each index, and where that was seen
        self._encodings: dict[Any, dict[Value, Slice]] = {}  # the values met in each kind of file
        self._palette = next((each.palette for each in stacks if each.palette is not None), None)

    def read(self, source: Slice, area: Box) -> tuple[Array, Array]:
        """Return the values (channels, height, width) in a box, and which pixels are labelled."""
        stored, alpha = source.read(area)
        image = colours(stored, source.stack.palette) if self._is_coloured(source) else stored
        image = fit_channels(image, self.channels, source)
        is_labelled = np.isfinite(image).all(0)
        if alpha is not None:
            is_labelled &= alpha != 0
        if self.unlabelled is not None:
            if len(self.unlabelled) > 1 and source.stack.is_indexed:
                is_out = _equals(colours(stored, source.stack.palette), self.unlabelled)
            else:
                is_out = _equals(image, self.unlabelled)
            if not self.has_met_unlabelled and is_out.any():
                self.has_met_unlabelled, self._unlabelled_value = True, _first(image, is_out).copy()
            is_labelled &= ~is_out
        return image, is_labelled

    def number(self, image: Array, is_labelled: Array) -> Array:
        """Return each pixel's class, (1, height, width). For regression, return the image."""
        if not self.segment:
            return image
        numbers, left = np.zeros((1, *is_labelled.shape), np.uint8), is_labelled.copy()
        while left.any() and len(self.classes) <= MAX_CLASSES:
            value = _first(image, left)
            found = (image == value[:, None, None]).all(0)
            numbers[0, found] = self.classes.setdefault(tuple(value.tolist()), len(self.classes))
            left &= ~found
        return numbers

    def note(self, source: Slice, counts: Array) -> None:
        """Check a target, given how many pixels of each class it has, against those before it."""
        if len(self.classes) > MAX_CLASSES:
            raise ValueError(
                f"with {source} ({source.summary}) the targets have over {MAX_CLASSES} values, "
                "too many for classes"
            )
        stack = source.stack
        encoding = stack.is_indexed, stack.channels, stack.array.dtype.name
        for value in (value for value, number in self.classes.items() if counts[number]):
            self._encodings.setdefault(encoding, {}).setdefault(value, source)
            if stack.is_indexed and stack.palette is not None and self._keeps_indices:
                colour = stack.palette.take(int(value[0]), axis=0, mode="clip").tolist()
                first, seen_in = self._colours.setdefault(int(value[0]), (colour, source))
                if colour != first:  # some programs number the colours afresh in each file
                    raise ValueError(
                        f"label {value[0]} has the colour {first} in {seen_in}, but {colour} in {source}. "
                        "Save the labels as RGB, or with one palette"
                    )

    def require_one_encoding(self) -> None:
        """Refuse labels that look like one class stored in two ways, such as 1 here and 255 there."""
        for a in self._encodings.values():
            for b in self._encodings.values():
                if (only_a := a.keys() - b.keys()) and (only_b := b.keys() - a.keys()):
                    x, y = min(only_a), min(only_b)
                    raise ValueError(
                        f"{a[x]} has the label {_shown(x)} and {b[y]} has {_shown(y)}, but they store their "
                        "pixels in different ways, so those may be one class. Save all the labels alike"
                    )

    def palette(self) -> Array | None:
        """Return the labels' palette, with the colour that each class had in its own files."""
        if self._palette is None or not self._keeps_indices:
            return None
        palette = np.zeros((max(len(self._palette), max(self._colours, default=0) + 1), 3), np.uint8)
        palette[: len(self._palette)] = self._palette
        for index, (colour, _) in self._colours.items():
            palette[index] = colour
        return palette

    def unlabelled_value(self) -> Array | None:
        return self._unlabelled_value if self.segment else None

    def _is_coloured(self, source: Slice) -> bool:
        return source.stack.is_indexed and not self._keeps_indices


def count_channels(slices: list[Slice]) -> int:
    """Return the most channels that a slice has. Grey that is stored as colour counts as one."""
    counts = {each.stack.channels for each in slices} or {1}
    if max(counts) != 3 or 2 in counts:
        return max(counts)
    for each in (each for each in slices if each.stack.channels == 3):
        for band in each.bands():
            image = each.read(band)[0]
            if not is_grey(colours(image, each.stack.palette) if each.stack.is_indexed else image):
                return 3
    return 1


def _first(image: Array, is_wanted: Array) -> Array:
    return image[(slice(None), *np.unravel_index(is_wanted.argmax(), is_wanted.shape))]


def _equals(image: Array, value: Value) -> Array:
    if len(value) != 1 and len(image) not in (1, len(value)):
        raise ValueError(f"--unlabelled is a colour, but the targets have {len(image)} channels")
    return (image == np.array(value, image.dtype if image.dtype.kind == "f" else float)[:, None, None]).all(0)


def _shown(value: Value) -> object:
    return value[0] if len(value) == 1 else list(value)
