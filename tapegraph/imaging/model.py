"""A network, with what it takes to apply it to images, and its file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tapegraph import saving
from tapegraph.backend.devices import Array
from tapegraph.engine.tensor import Tensor
from tapegraph.imaging.formats.detection import format_of
from tapegraph.nn.msd import MSDNet

FORMAT = "tapegraph msd example 1"
MODEL, CHECKPOINT = "model.safetensors", "checkpoint.safetensors"
# In standard deviations of the training inputs: means that agree, a mean that is far off, and a flat image.
_NEAR, _FAR, _FLAT = 0.25, 20, 0.01
_SETTINGS = "in_channels", "out_channels", "depth", "width", "dilations", "ndim"


@dataclass
class Model:
    net: MSDNet
    slices: int  # the neighbouring slices that it sees as channels
    classes: Array | None  # each class's pixel value, (classes, channels); None for regression
    dtype: str  # of the targets, and so of the results
    palette: Array | None = None  # of the labels
    unlabelled: Array | None = None  # the pixel value that stood for no class, (channels,)
    are_slices_known: bool = True

    def state(self) -> dict[str, Any]:
        settings = {name: getattr(self.net, name) for name in _SETTINGS}
        rest = {name: getattr(self, name) for name in ("slices", "classes", "dtype", "palette", "unlabelled")}
        return {"format": FORMAT, "settings": settings, "weights": self.net.state_dict(), **rest}

    @property
    def channels(self) -> int:
        """The channels of each input slice."""
        return self.net.in_channels // self.slices

    @property
    def result_channels(self) -> int:
        return self.net.out_channels if self.classes is None else int(self.classes.shape[1])

    def keeps_values(self) -> bool:
        """Return whether it is a denoiser, whose targets had its inputs' channels and brightness."""
        if self.classes is not None or self.net.out_channels != self.channels:
            return False
        scale, shift = (each[self.middle] for each in self._scaling())
        return bool(shift.any() and abs(self.net.out_shift.numpy() * scale + shift).max() < _NEAR)

    @property
    def middle(self) -> slice:
        """The input channels of the slice that a result is for."""
        start = self.slices // 2 * self.channels
        return slice(start, start + self.channels)

    def _scaling(self) -> tuple[Array, Array]:
        return self.net.in_scale.numpy(), self.net.in_shift.numpy()

    def means(self) -> Array:
        """Return the mean of each input channel in training, which the network sees in place of NaN."""
        scale, shift = self._scaling()
        return np.divide(-shift, scale, out=np.zeros_like(shift), where=scale != 0)

    def is_unfamiliar(self, means: Array, spreads: Array) -> bool:
        """Return whether an input is much brighter or flatter than in training, as at another bit depth."""
        scale, shift = self._scaling()
        if (scale == 1).all() and not shift.any():  # never normalised
            return False
        return bool(abs(means * scale + shift).max() > _FAR or 0 < (spreads * scale).max() < _FLAT)

    def decide(self, y: Tensor) -> Tensor:
        """Return the network's output, or for segmentation the number of the likeliest class."""
        return y if self.classes is None else y.argmax(1, keepdims=True).astype("uint8")

    def fits_in(self, dtype: np.dtype[Any]) -> bool:
        """Return whether results may have this dtype in place of the targets'."""
        if self.classes is None:
            return dtype == "float32"
        labels = self.classes if self.unlabelled is None else np.vstack([self.classes, self.unlabelled])
        return (dtype.kind == "f" or np.dtype(self.dtype).kind != "f") and (
            labels.astype(dtype) == labels
        ).all()

    def to_pixels(self, y: Array, is_missing: Array | None, dtype: np.dtype[Any]) -> Array:
        """Return what `decide` gave, (channels, ...), as an image like the targets."""
        if self.classes is not None:
            if is_missing is not None:
                y = np.where(is_missing, np.uint16(len(self.classes)), y)
            values = np.vstack([self.classes, self.no_class(dtype)]).astype(dtype)
            return values.T.take(y[0], axis=1, mode="clip")
        if dtype.kind == "f":
            if is_missing is not None:
                np.copyto(y, np.nan, where=is_missing)
            return y
        limits, wide = np.iinfo(dtype), y if dtype.itemsize <= 2 else y.astype(np.float64)
        return wide.round().clip(limits.min, limits.max).astype(dtype)

    def no_class(self, dtype: np.dtype[Any]) -> Array:
        """Return the label where the input is NaN: NaN, that of --unlabelled, or the largest unused one."""
        assert self.classes is not None
        if dtype.kind == "f":
            return np.full(self.result_channels, np.nan)
        if self.unlabelled is not None:
            return self.unlabelled
        largest = min(np.iinfo(dtype).max, 2**31 - 1)
        unused = (n for n in range(largest, 0, -1) if not (self.classes == n).all(1).any())
        return np.full(self.result_channels, next(unused, 0))


def load(path: Path, slices: int | None = None, segment: bool = False) -> Model:
    """Return a model that `train` saved, or one of the msdnet package, which needs the last two."""
    path = path / MODEL if path.is_dir() else path
    if not path.exists():
        raise ValueError(f"there is no model {path}; `train` writes one at its first validation")
    if format_of(path) == "hdf5":
        net = MSDNet.from_msdnet(path)
        if net.in_channels % (slices or 1) or (segment and not 2 <= net.out_channels <= 256):
            raise ValueError(
                f"--slices or --segment does not suit {path}, "
                f"which maps {net.in_channels} channels to {net.out_channels}"
            )
        classes = np.arange(net.out_channels)[:, None] if segment else None
        dtype = "uint8" if segment else "float32"
        return Model(net, slices or 1, classes, dtype, are_slices_known=slices is not None)
    saved = load_tree(path)
    if slices not in (None, saved["slices"]) or (segment and saved["classes"] is None):
        raise ValueError(
            f"{path} was trained with other options; --slices and --segment are for msdnet files"
        )
    net = MSDNet(**saved["settings"])
    net.load_state_dict(saved["weights"])
    optional = saved.get("palette"), saved.get("unlabelled")
    return Model(net, saved["slices"], saved["classes"], saved["dtype"], *optional)


def load_tree(path: Path) -> dict[str, Any]:
    saved = saving.load(path)
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f"{path} was not saved by `msd train`")
    return saved
