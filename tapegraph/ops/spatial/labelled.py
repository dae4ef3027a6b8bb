"""Label images, prepared once for pooling over their segments.

`Labelled` says how a tensor's axes line up with its labels'.
"""

import math

import numpy as np

from tapegraph.backend import copying, devices, dtypes
from tapegraph.backend.common import narrowest_signed
from tapegraph.backend.devices import CPU, Array, Shape
from tapegraph.engine.create import as_tensor
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.indexing import bounds
from tapegraph.kernels.segments import grouping
from tapegraph.kernels.segments.grouping import Partition
from tapegraph.ops import checks
from tapegraph.utils.errors import BAD_INPUT, name_error

_MAX_INFERRED = 2**20  # segments, unless there are more pixels than that


class Segments:
    """Labels (N, *spatial), or (E,) for rows, checked and indexed once, to be given wherever `labels` are.

    It keeps a copy. `num_segments` defaults to the largest label plus one, and pixels labelled
    `ignore_index` are in no segment. Made from a NumPy array or a list, it serves any device.
    """

    def __init__(self, labels: Operand, num_segments: int | None = None, ignore_index: int = -1) -> None:
        try:
            given = as_tensor(labels, None if isinstance(labels, Tensor) or devices.is_array(labels) else CPU)
            self._shape, self._ignore_index = given.shape, checks.integer(ignore_index, "ignore_index")
            self._follows = given.device == CPU and not isinstance(labels, Tensor)
            with devices.use(given.device):
                self._partition = partition_of(given, num_segments, self._ignore_index)
        except BAD_INPUT as error:
            name_error(error, "Segments")
            raise
        self._partitions = {given.device: self._partition}

    @property
    def shape(self) -> Shape:
        """The labels' shape."""
        return self._shape

    @property
    def num_segments(self) -> int:
        """How many segments each image has, empty ones included."""
        return self._partition.count

    @property
    def ignore_index(self) -> int:
        """The label of the pixels that are in no segment."""
        return self._ignore_index

    def __repr__(self) -> str:
        return f"<Segments: {self.num_segments} in labels of shape {self.shape}>"

    def _on(self, device: str) -> Partition:
        if device not in self._partitions:
            if not self._follows:
                raise devices.mixing_error(device, devices.device_of(self._partition.ids))
            self._partitions[device] = self._partition.to(device)
        return self._partitions[device]


def segments_of(labels: Operand | Segments, count: int | None, ignore_index: int) -> Segments:
    if not isinstance(labels, Segments):
        return Segments(labels, count, ignore_index)
    if count is not None and count != labels.num_segments:
        raise ValueError(
            f"expected the {labels.num_segments} segments that the Segments were made with, got {count}"
        )
    if ignore_index not in (-1, labels.ignore_index):
        raise ValueError(
            f"expected the Segments' own ignore_index, {labels.ignore_index}, got {ignore_index}"
        )
    return labels


def require_labels(labels: Tensor) -> None:
    if labels.dtype not in dtypes.INTEGERS | {dtypes.bool_}:
        raise TypeError(f"expected integer labels, got {labels.dtype}; convert them with astype('int64')")
    if not labels.ndim:
        raise ValueError("expected labels (N, *spatial), or (E,) for rows, got a single one")


def checked_count(count: int) -> int:
    if not 0 <= checks.integer(count, "num_segments") <= grouping.LIMIT:
        raise ValueError(f"expected num_segments from 0 to {grouping.LIMIT}, got {count}")
    return int(count)


def partition_of(labels: Tensor, count: int | None, ignore_index: int) -> Partition:
    require_labels(labels)
    are_rows = labels.ndim == 1
    images, pixels = (1, labels.size) if are_rows else (len(labels), math.prod(labels.shape[1:]))
    if pixels > grouping.LIMIT:
        raise ValueError(f"expected at most {grouping.LIMIT} pixels in an image, got {pixels}")
    array = labels.data.view(np.uint8) if labels.dtype == dtypes.bool_ else labels.data
    count = checked_count(_inferred_count(array, ignore_index) if count is None else count)
    ids = bounds.check_labels(array, count, ignore_index, bounds.SEGMENT, narrowest_signed(count))
    return Partition(ids.reshape(images, pixels), count, are_rows, labels.shape[-1] if labels.ndim > 2 else 1)


def _inferred_count(labels: Array, ignore_index: int) -> int:
    largest = int(labels.max()) if labels.size else -1
    if largest == ignore_index >= 0:
        others = labels[labels != ignore_index]
        largest = int(others.max()) if others.size else -1
    if largest >= max(_MAX_INFERRED, labels.size):
        raise checks.RangeError(
            f"label {largest} is far more than {labels.size} pixels need. If it marks pixels to leave out, "
            "pass it as ignore_index; if there are that many segments, pass num_segments"
        )
    return max(largest, -1) + 1


class Labelled:
    """The shapes of a tensor under labels. Kernels see (label images, channels, pixels)."""

    __slots__ = ("_length", "_planes", "count", "pixels", "pooled")

    def __init__(self, shape: Shape, labels: Shape, count: int = 0) -> None:
        lead = shape[: len(shape) - len(labels) + 1]
        if (
            len(shape) - len(labels) not in (0, 1)
            or shape[len(lead) :] != labels[1:]
            or labels[0] not in (1, shape[0])
        ):
            raise ValueError(
                f"expected labels (N or 1, *spatial) for pixels (N, C, *spatial) or (N, *spatial), "
                f"got labels {labels} for {shape}"
            )
        self.pixels, self.pooled = shape, (*lead, count)
        self._planes = (1, math.prod(lead)) if labels[0] == 1 else (labels[0], math.prod(lead[1:]))
        self._length, self.count = math.prod(labels[1:]), count

    def as_rows(self, x: Array, *lead: int) -> Array:
        return copying.reshape(x, (*lead, *self._planes, self._length))

    def as_segments(self, y: Array) -> Array:
        return copying.reshape(y, (*self._planes, self.count))

    def as_counts(self, sizes: Array) -> Array:
        """Return a partition's `sizes` for each image of the batch."""
        return sizes if len(sizes) == self.pixels[0] else sizes.repeat(self.pixels[0], axis=0)

    def against_pooled(self, sizes: Array) -> Array:
        """Return a partition's `sizes` in a shape that broadcasts to the pooled one."""
        return sizes.reshape(len(sizes), *[1] * (len(self.pooled) - 2), self.count)


class LabelledRows(Labelled):
    """The same for x (E, *features) with a label for each row. Kernels see (1, E, features)."""

    __slots__ = ("_features",)

    def __init__(self, shape: Shape, labels: Shape, count: int) -> None:
        if shape[:1] != labels:
            raise ValueError(
                f"expected one label for each row, got labels {labels} for {shape}; for labels along the "
                "last axis, labels[None] adds a batch axis"
            )
        self.pixels, self.pooled = shape, (count, *shape[1:])
        self.count, self._features = count, math.prod(shape[1:])

    def as_rows(self, x: Array, *lead: int) -> Array:
        return copying.reshape(x, (*lead, 1, self.pixels[0], self._features))

    def as_segments(self, y: Array) -> Array:
        return copying.reshape(y, (1, self.count, self._features))

    def as_counts(self, sizes: Array) -> Array:
        return sizes[0]

    def against_pooled(self, sizes: Array) -> Array:
        return sizes.reshape(self.count, *[1] * (len(self.pooled) - 1))


def shapes_of(shape: Shape, labels: Shape, count: int) -> Labelled:
    return (LabelledRows if len(labels) == 1 else Labelled)(shape, labels, count)
