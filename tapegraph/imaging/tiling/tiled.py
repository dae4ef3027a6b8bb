"""`predict_tiled`: a convolutional model on images that are too large for it to take whole."""

import math
import numbers
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np

from tapegraph.backend import devices
from tapegraph.backend.devices import Array, Shape
from tapegraph.backend.dtypes import DType
from tapegraph.data.collating import Allocate
from tapegraph.engine.state import Listener, listening
from tapegraph.engine.tensor import Tensor
from tapegraph.imaging import pipeline
from tapegraph.imaging.formats.arrays import fill_missing, shape_of
from tapegraph.imaging.tiling import geometry, tiles
from tapegraph.imaging.tiling.axes import AsImages, as_images, with_channels
from tapegraph.nn.module import Module
from tapegraph.ops import checks
from tapegraph.utils.errors import named
from tapegraph.utils.source import warn

T = TypeVar("T")

_SAMPLED_SIDE = 64  # of the box in which the range of the images' values is found


@named
def predict_tiled(
    model: Callable[[Tensor], Tensor],
    images: Any,
    *,
    axes: str | None = None,
    tile: int | Sequence[int] | None = None,
    margin: int | Sequence[int] | None = None,
    out: Any = None,
    fill: float = 0.0,
    device: str | None = None,
    progress: bool = False,
) -> Any:
    """`model(images)` as a NumPy array, computed a tile at a time, with every layer in evaluation mode.

    `images` is (N, C, H, W) or (N, C, D, H, W). It may be anything that takes slices, such as a memory map,
    an HDF5 data set or a Zarr array. So may `out`, which is then filled and returned. Reading and writing
    overlap with computing.

    `axes` names other arrangements, by N, C, Z, Y and X: "NYX" is a stack of slices for a 2-D model, "ZYX" a
    volume for a 3-D one, and "YXC" a picture. The result has the same axes. If it needs a C that they lack,
    that comes first, or after a leading N.

    `tile` is the side of each piece of the result, and is by default chosen from the free memory. The model
    also sees `margin` pixels on each side, by default its receptive field, with which the result is the whole
    image's. If it is not, there is a warning. Both may be given for each axis, and are rounded up to the
    model's stride. The model may pool, upsample, and change the image's size.

    The model sees `fill` in place of NaN and infinity. A floating result has NaN at those pixels only.

    >>> import numpy as np, tapegraph as tg
    >>> from tapegraph.imaging import predict_tiled
    >>> net = tg.nn.Sequential(tg.nn.Conv2d(1, 4, 3, stride=2, padding=1), tg.nn.ConvTranspose2d(4, 1, 2, 2))
    >>> x = tg.rand(1, 1, 100, 120)
    >>> np.allclose(predict_tiled(net, x, tile=32), net(x).numpy(), atol=1e-6)
    True
    """
    from tqdm import tqdm

    images = images.detach().data if isinstance(images, Tensor) else images
    source = as_images(images, axes)
    shape = source.shape
    if out is not None and _is_same_storage(out, images):
        raise ValueError("expected `out` to be apart from the images, since tiles read each other's pixels")
    cores = _per_axis(tile, len(shape) - 2, "tile", 1)
    margins = _per_axis(margin, len(shape) - 2, "margin", 0)
    weight = next(model.parameters(), None) if isinstance(model, Module) else None
    device = devices.resolve(device or (None if weight is None else weight.device))
    dtype = np.dtype(np.float32 if np.dtype(images.dtype).kind in "biu" else images.dtype).newbyteorder("=")
    dtype = dtype if weight is None else weight.dtype
    limits = _limits(source)
    with _EvaluationMode(model) as mode:
        found = mode.switching(lambda: geometry.measure(model, shape[1:], dtype, device, limits))
        most = tiles.max_pixels(found, 2 * shape[1], device) if tile is None else 0
        tiling = tiles.plan((shape[0], *shape[2:]), found, cores, margins, most, device)
        if shortfall := tiling.shortfall():
            warn(f"predict_tiled: {shortfall}")
        with tqdm(total=tiling.total(), unit="tile", disable=not progress) as bar:
            work = _Work(model, source, out, tiling, dtype, fill, bar.update, threading.Lock())
            pipeline.run((_TileJob(work, each) for each in tiling.tiles()), device)
    return work.out


@dataclass
class _Work:
    model: Callable[[Tensor], Tensor]
    images: AsImages
    out: Any
    tiling: tiles.Tiling
    dtype: DType
    fill: float
    advance: Callable[[], Any]
    lock: threading.Lock  # since two tiles may lie in one chunk of `out`

    def target(self, y: Tensor) -> AsImages:
        """Return where results like `y` go. Only the first of them shows their channels and dtype."""
        batch, *sides = self.tiling.output_shape
        axes, shape = self.images.for_result((batch, y.shape[1], *sides))
        if self.out is None:
            self.out = np.empty(shape, y.dtype)
        if tuple(self.out.shape) != shape:
            raise ValueError(f"expected `out` to have the result's shape {shape}, got {self.out.shape}")
        return AsImages(self.out, axes)


@dataclass
class _TileJob:
    work: _Work
    tile: tiles.Tile
    is_missing: Array | None = None
    target: AsImages = field(init=False)

    def read(self, allocate: Allocate) -> Array:
        batch, *sides = shape_of(self.tile.window)
        x = allocate((batch, self.work.images.shape[1], *sides), self.work.dtype)
        x[...] = self.work.images[self.tile.window]
        self.is_missing = fill_missing(x, self.work.fill)
        return x

    def compute(self, x: Tensor) -> Tensor:
        y = geometry.checked(self.work.model(x), x.ndim)
        self.target = self.work.target(y)
        y = y[with_channels(self.tile.kept)]
        if (y.shape[0], *y.shape[2:]) != shape_of(self.tile.target):
            raise ValueError("the model's output is too small for this margin; leave `margin` out")
        return y

    def write(self, y: Array) -> None:
        if self.is_missing is not None and y.dtype.kind in "fV":
            np.copyto(y, np.nan, casting="unsafe", where=self._missing_in_output(self.is_missing))
        with self.work.lock:
            self.target[self.tile.target] = y
            self.work.advance()

    def _missing_in_output(self, is_missing: Array) -> Array:
        """Return, for each pixel of the result, whether the input's pixel at its centre is missing."""
        is_missing = is_missing.any(1, keepdims=True)
        for number, (axis, kept) in enumerate(
            zip(self.work.tiling.axes[1:], self.tile.kept[1:], strict=True)
        ):
            cropped = math.ceil(-axis.excess / 2)
            places = (
                (np.arange(kept.start, kept.stop) + cropped) * axis.scale.denominator // axis.scale.numerator
            )
            is_missing = is_missing.take(places, 2 + number, mode="clip")
        return is_missing


def _limits(images: AsImages) -> tuple[float, float]:
    """Return the range of the values in the middle of the first image, widened if they are all the same."""
    starts = [(n - min(n, _SAMPLED_SIDE)) // 2 for n in images.shape[2:]]
    middle = [slice(start, n - start) for start, n in zip(starts, images.shape[2:], strict=True)]
    values = images[(slice(0, 1), *middle)].astype(np.float64)
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    return low, high if high > low else low + max(abs(low), 1)


def _is_same_storage(out: Any, images: Any) -> bool:
    """Return whether writing to `out` could change the images, also through another handle on their file."""
    out = out.detach().data if isinstance(out, Tensor) else out
    if _mapped_place(out) is not None and _mapped_place(out) == _mapped_place(images):
        return True
    if isinstance(out, np.ndarray):
        return isinstance(images, np.ndarray) and np.may_share_memory(out, images)
    if type(out) is not type(images):
        return False
    if hasattr(out, "store_path"):  # Zarr
        return str(out.store_path) == str(images.store_path)
    return out is images or (hasattr(out, "id") and bool(out.id == images.id))  # h5py


def _mapped_place(array: Any) -> tuple[str, int] | None:
    """Return the file and offset of a memory map. A slice of one does not know its own."""
    if isinstance(array, np.memmap) and array.filename and not isinstance(array.base, np.ndarray):
        return os.path.realpath(array.filename), array.offset
    return None


def _per_axis(given: Any, count: int, name: str, least: int) -> Shape | None:
    if given is None:
        return None
    values = [given] * count if isinstance(given, numbers.Number) else list(given)
    if len(values) != count:
        raise ValueError(f"expected {name} to be one number or {count}, got {given!r}")
    return tuple(checks.count(each, name, least=least) for each in values)


class _InTrainingModeError(Exception):
    """Stops a run before a layer in training mode acts. Its argument is that layer."""


class _EvaluationMode(Listener):
    """A context that puts a model's layers in evaluation mode, and at its end back as they were.

    A function, such as `lambda x: net(x).softmax(1)`, does not list its layers. So `switching` runs it, and
    starts again each time that it meets one in training mode. Otherwise batch norm would learn from probes.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._before = {each: each.training for each in model.modules()} if isinstance(model, Module) else {}

    def __enter__(self) -> Self:
        if isinstance(self._model, Module):
            self._model.eval()
        return self

    def __exit__(self, *_: object) -> None:
        for module, mode in self._before.items():
            module.training = mode

    def switching(self, run: Callable[[], T]) -> T:
        while True:
            try:
                with listening(self):
                    return run()
            except _InTrainingModeError as met:
                self._before[module := met.args[0]] = True
                module.training = False

    def on_mode(self, module: Any, training: bool) -> None:
        if training and module not in self._before:
            raise _InTrainingModeError(module)
