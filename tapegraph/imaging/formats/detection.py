"""Telling a file's format, and opening it as stacks."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tapegraph.imaging import names
from tapegraph.imaging.extras import need
from tapegraph.imaging.formats.stack import Format, Layout, Stack, UnclearError, reading

_SIGNATURES = {b"\x89PNG": "png", b"\x89HDF": "hdf5", b"II*\0": "tiff", b"MM\0*": "tiff"}
_SIGNATURES |= {b"II+\0": "tiff", b"MM\0+": "tiff"}  # BigTIFF
_SUFFIXES = {
    **dict.fromkeys([".tif", ".tiff", ".btf", ".tf8"], "tiff"),
    **dict.fromkeys([".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nx"], "hdf5"),
    ".png": "png",
}
_ZARR_FILES = "zarr.json", ".zarray", ".zgroup"
_MAX_SLICES, _MAX_SIDE = 10**6, 10**6
_MAX_CHANNELS, _NARROWEST = 8, 24  # an array (24, 24, 8) without named axes is not 24 strips


class Choice(NamedTuple):
    """What the user said about some files. `prefix` begins the flags that say it."""

    dataset: str | None = None
    axes: str | None = None
    channels: tuple[str, ...] = ()  # what marks each channel's files in their names
    prefix: str = "--"


def format_named(name: str) -> Format:
    found: Format = need(f"tapegraph.imaging.formats.{name}").FORMAT
    return found


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in _ZARR_FILES)


def format_by_name(path: Path) -> str | None:
    """Return the format that a member of a folder seems to have, without opening it."""
    if path.is_dir():
        return "zarr" if is_zarr(path) else None
    return _SUFFIXES.get(path.suffix.lower())


def format_of(path: Path) -> str | None:
    """Return the name of a file's format, by its first bytes or else its suffix."""
    if path.is_dir():
        return "zarr"
    with path.open("rb") as file:
        return _SIGNATURES.get(file.read(4)) or _SUFFIXES.get(path.suffix.lower())


def open_stacks(path: Path, choice: Choice = Choice()) -> list[Stack]:  # noqa: B008
    """Return a file's stacks, with every axis named, and the channels that other files hold.

    Only metadata is read.
    """
    paths = names.channel_files(path, choice.channels) or [path]
    files = [_open_file(each, choice) for each in paths]
    if len(files) == 1:
        return files[0]
    forms = [", ".join(f"{each.dtype} {each.layout}" for each in stacks) for stacks in files]
    for other, form in zip(paths, forms, strict=True):
        if form != forms[0]:
            raise ValueError(
                f"an image's channels must be alike, but {path} is {forms[0]} and {other} is {form}"
            )
    return [first.joined_with(rest) for first, *rest in zip(*files, strict=True)]


def _open_file(path: Path, choice: Choice) -> list[Stack]:
    with reading(path):
        if (name := format_of(path)) is None:
            raise ValueError("it is not a TIFF, PNG, HDF5 or Zarr file")
    file_format = format_named(name)
    with reading(path), _advice(choice):
        stacks = file_format.open(path, choice.dataset)
    if not stacks or any(each.array.dtype.kind not in "biuf" or 0 in each.array.shape for each in stacks):
        raise ValueError(f"{path} holds no image of real numbers")
    stacks = [_with_axes(each, choice) for each in stacks]
    for each in stacks:
        layout = each.layout
        if layout.volumes * layout.size[0] > _MAX_SLICES or max(layout.size[1:]) > _MAX_SIDE:
            raise ValueError(
                f"{each} has the axes {layout}, but the limits are {_MAX_SLICES:,} "
                f"slices and {_MAX_SIDE:,} pixels a side"
            )
    return stacks


@contextlib.contextmanager
def _advice(choice: Choice) -> Iterator[None]:
    try:
        yield
    except UnclearError as error:
        raise UnclearError(f"{error}\nSay which with {choice.prefix}dataset NAME") from None


def _with_axes(stack: Stack, choice: Choice) -> Stack:
    shape, axes = stack.layout.shape, stack.layout.axes
    if choice.axes is not None:
        if len(choice.axes) != len(shape):
            raise UnclearError(
                f"{choice.prefix}axes {choice.axes} names {len(choice.axes)} axes, but {stack} has the shape "
                f"{shape}"
            )
        is_same = choice.axes.replace("S", "C") == axes.replace("S", "C")
        return stack if is_same else dataclasses.replace(stack, layout=Layout(choice.axes, shape))
    if not set(axes) & set("YX") and axes.endswith("QQ") and axes.count("Q") <= 3:
        axes = f"{axes[:-2]}YX"
    if axes.count("Y") != 1 or axes.count("X") != 1:
        example = "ZYX" if len(shape) == 3 else "TCZYX"[-len(shape) :]
        raise UnclearError(
            f"{stack} has the shape {shape}, and does not say which axes are y and x. Name them with "
            f"{choice.prefix}axes, such as {choice.prefix}axes {example}"
        )
    if axes == "QYX" and shape[2] <= _MAX_CHANNELS and min(shape[:2]) >= _NARROWEST:
        axes = "YXS"
    return dataclasses.replace(stack, layout=Layout(axes, shape))
