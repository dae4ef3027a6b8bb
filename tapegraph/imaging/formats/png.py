"""PNG, whose frames can only be decoded whole. Pillow keeps a palette, and imagecodecs keeps all 16 bits."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image, PngImagePlugin

from tapegraph.backend.devices import Array
from tapegraph.imaging.formats.arrays import Box, ChunkedArray
from tapegraph.imaging.formats.stack import Format, Layout, Result, Stack

_DEPTH, _COLOUR_TYPE = 24, 25  # their places in a file
_COLOUR, _ALPHA = 2, 4  # the bits of a colour type
_MAX_BYTES = 2**32
_LEVEL = 1  # of compression. The default takes several times as long, for a slightly smaller file.


class Png(Format):
    """The frames of an animated PNG are the slices of a volume."""

    def open(self, path: Path, dataset: str | None) -> list[Stack]:
        with path.open("rb") as file:
            header = file.read(_COLOUR_TYPE + 1)
        with PngImagePlugin.PngImageFile(path) as picture:
            frames, (width, height) = picture.n_frames, picture.size
            metadata = {"dpi": picture.info["dpi"]} if "dpi" in picture.info else {}
            has_alpha = bool(header[_COLOUR_TYPE] & _ALPHA) or "transparency" in picture.info
            palette = None
            if picture.mode == "P" and picture.palette is not None:
                palette = np.frombuffer(bytes(picture.palette.palette), np.uint8).reshape(-1, 3)
        channels = (3 if header[_COLOUR_TYPE] & _COLOUR and palette is None else 1) + has_alpha
        shape, dtype = (frames, height, width, channels), np.dtype("u2" if header[_DEPTH] == 16 else "u1")
        if math.prod(shape) * dtype.itemsize > _MAX_BYTES:
            raise ValueError("a PNG is decoded whole, and this one has over 4 GiB. Save it as TIFF")

        def load(_: Box) -> Array:
            pixels = _decode(path) if palette is None else _decode_indices(path, has_alpha)
            if pixels.size != math.prod(shape):
                raise ValueError(f"its {frames} frames do not decode to one size. Save them as TIFF")
            return pixels.reshape(shape)

        array = ChunkedArray(shape, dtype, shape, load)
        stack = Stack(path, self, array, Layout("IYXS", shape), has_alpha=has_alpha, metadata=metadata)
        return [stack if palette is None else replace(stack, palette=palette, is_indexed=True)]

    def can_hold(self, channels: int, dtype: np.dtype[Any]) -> bool:
        return channels in (1, 3) and dtype.name in ("uint8", "uint16")

    def finish(self, path: Path, results: list[Result]) -> Path:
        """Encode the bare pixels that the tiles were written into."""
        (result,) = results
        layout, dtype = result.layout, result.dtype
        frames, encoded = np.fromfile(path, dtype).reshape(layout.shape), path.with_name("encoded")
        palette = result.palette if layout.channels == 1 and dtype == "u1" else None
        if len(frames) > 1:  # Pillow would merge frames that are alike
            frames = frames if palette is None else palette.take(frames[..., 0], axis=0, mode="clip")
            kind = _COLOUR if frames.shape[-1] == 3 else 0
            encoded.write_bytes(
                imagecodecs.apng_encode(frames if kind else frames[..., 0], photometric=kind, level=_LEVEL)
            )
        elif layout.channels == 3 and dtype == "u2":
            encoded.write_bytes(imagecodecs.png_encode(frames[0], level=_LEVEL))
        else:
            picture = Image.fromarray(frames[0, ..., 0] if layout.channels == 1 else frames[0])
            if palette is not None:
                picture.putpalette(palette.tobytes().ljust(3 * 256, b"\0")[: 3 * 256])
            picture.save(encoded, "PNG", compress_level=_LEVEL, **result.source.metadata)
        return encoded


FORMAT = Png()


def _decode(path: Path) -> Array:
    """Return every frame. A value or colour that is marked as transparent gives an alpha channel."""
    data = path.read_bytes()
    with PngImagePlugin.PngImageFile(path) as picture:
        is_animated = picture.n_frames > 1
        if is_animated and data[_DEPTH] != 16:  # Pillow lays each frame over the ones before
            mode = "RGB" if data[_COLOUR_TYPE] & _COLOUR else "L"
            mode += "A" if picture.has_transparency_data else ""
            return np.stack([np.asarray(each.convert(mode)) for each in _frames(picture)])
    return imagecodecs.apng_decode(data) if is_animated else imagecodecs.png_decode(data)


def _decode_indices(path: Path, has_alpha: bool) -> Array:
    with PngImagePlugin.PngImageFile(path) as picture:
        return np.stack(
            [
                np.dstack([each, each.convert("RGBA").getchannel("A")] if has_alpha else [each])
                for each in _frames(picture)
            ]
        )


def _frames(picture: Any) -> Any:
    for number in range(picture.n_frames):
        picture.seek(number)
        yield picture
