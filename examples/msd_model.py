"""A network with what it takes to apply it to images, for msd.py."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tapegraph as tg
from msd_images import Slice, counted, neighbours, with_channels
from tapegraph import nn

FORMAT = "tapegraph msd example 1"
_FAR, _FLAT = 20, 0.01  # in standard deviations of the training inputs
_HDF5 = b"\x89HDF"


@dataclass
class Model:
    net: nn.MSDNet
    slices: int  # the neighbouring slices that it sees as channels
    classes: np.ndarray | None  # each class's pixel value, (classes, channels); None for regression
    dtype: str  # of the targets, and so of the results
    are_slices_known: bool = True

    def state(self) -> dict:
        settings = {
            name: getattr(self.net, name)
            for name in ("in_channels", "out_channels", "depth", "width", "dilations")
        }
        rest = {"slices": self.slices, "classes": self.classes, "dtype": self.dtype}
        return {"format": FORMAT, "settings": settings, "weights": self.net.state_dict(), **rest}

    def input_for(self, slices: list[Slice], index: int) -> np.ndarray:
        channels, given = self.net.in_channels // self.slices, len(slices[index].image)
        if given != channels and not self.are_slices_known:
            raise ValueError(
                f"the model takes {channels} channels, and {slices[index]} has {given}. "
                + (
                    "If they are neighbouring slices, say how many with --slices"
                    if channels % given == 0 and channels // given % 2
                    else "Give it images with that many"
                )
            )
        return np.stack(input_planes(slices, index, self.slices, channels), dtype=np.float32)

    def is_unfamiliar(self, x: np.ndarray) -> bool:
        """Whether it is much brighter than the training inputs, or much flatter, as at another bit depth."""
        scale, shift = self.net.in_scale.numpy(), self.net.in_shift.numpy()
        if (scale == 1).all() and not shift.any():  # never normalised
            return False
        means, spread = x.mean((1, 2)) * scale + shift, (x.std((1, 2)) * scale).max()
        return bool(abs(means).max() > _FAR or 0 < spread < _FLAT)

    def apply(self, x: np.ndarray) -> np.ndarray:
        """The result for one input, as an image like the targets."""
        y = self.net(tg.tensor(x, "float32"))
        if self.classes is not None:
            return self.classes.T[:, y.argmax(0).numpy()].astype(self.dtype)
        if np.dtype(self.dtype).kind == "f":
            return y.numpy()
        limits = np.iinfo(self.dtype)
        return y.numpy().astype(float).round().clip(limits.min, limits.max).astype(self.dtype)


def load(path: Path, slices: int | None, segment: bool) -> Model:
    """A model that `train` saved, or one of the msdnet package, whose files leave the last two to be said."""
    with path.open("rb") as file:
        is_msdnet = file.read(len(_HDF5)) == _HDF5 or path.suffix.lower() in (".h5", ".hdf5")
    if is_msdnet:
        net = nn.MSDNet.from_msdnet(path)
        if net.in_channels % (slices or 1) or (segment and not 2 <= net.out_channels <= 256):
            raise ValueError(
                f"--slices or --segment does not suit {path}, "
                f"which maps {net.in_channels} channels to {net.out_channels}"
            )
        classes = np.arange(net.out_channels)[:, None] if segment else None
        return Model(net, slices or 1, classes, "uint8" if segment else "float32", slices is not None)
    saved = load_tree(path)
    if slices not in (None, saved["slices"]) or (segment and saved["classes"] is None):
        raise ValueError(
            f"{path} was trained with other options; --slices and --segment are for msdnet files"
        )
    net = nn.MSDNet(**saved["settings"])
    net.load_state_dict(saved["weights"])
    return Model(net, saved["slices"], saved["classes"], saved["dtype"])


def load_tree(path: Path) -> dict:
    saved = tg.load(path)
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f"{path} was not saved by `msd.py train`")
    return saved


def input_planes(slices: list[Slice], index: int, count: int, channels: int) -> list[np.ndarray]:
    """The channels of the network's input for one slice, as views."""
    around = neighbours(slices, index, count)
    for each in around:
        if each.image.dtype.kind == "f" and not np.isfinite(each.image).all():
            raise ValueError(
                f"{each} holds NaN or infinity in {counted(int((~np.isfinite(each.image)).sum()), 'pixel')}; "
                "an input needs a value everywhere, so fill them in first"
            )
    return [plane for each in around for plane in with_channels(each, channels)]
