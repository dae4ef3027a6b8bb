"""What a result keeps of an OME-TIFF's metadata, in the form in which tifffile writes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tifffile

from tapegraph.imaging.formats.stack import Layout, Result

# The beginnings of the attributes' names, which also cover their units.
_SIZES = "PhysicalSize", "TimeIncrement"
_OF_CHANNELS = "Name", "Color", "Fluor", "EmissionWavelength", "ExcitationWavelength"
_OF_PLANES = "Position", "DeltaT"

Attributes = dict[str, Any]


class Image(NamedTuple):
    sizes: Attributes
    name: str = ""
    channels: Sequence[Attributes] = ()
    planes: Sequence[Attributes] = ()
    is_spread: bool = False  # over several files


def images(file: Any) -> list[Image]:
    if not file.is_ome:
        return []
    found = []
    for image in _listed(tifffile.xml2dict(file.ome_metadata)["OME"].get("Image")):
        pixels = image["Pixels"]
        channels, planes = _listed(pixels.get("Channel")), _listed(pixels.get("Plane"))
        files = {str(each.get("UUID")) for each in _listed(pixels.get("TiffData"))}
        found.append(
            Image(_picked(pixels, _SIZES), str(image.get("Name", "")), channels, planes, len(files) > 1)
        )
    return found


def for_result(image: Image, result: Result) -> Attributes:
    kept, count = dict(image.sizes), result.layout.channels
    if image.name:
        kept["Name"] = image.name
    if len(image.channels) == count and ("C" in result.layout.axes or result.keeps_values):
        kept["Channel"] = [_picked(each, _OF_CHANNELS) for each in image.channels]
    if planes := _planes(image.planes, result.layout):
        kept["Plane"] = planes
    return kept


def _planes(planes: Sequence[Attributes], layout: Layout) -> list[Attributes]:
    """Return the time and stage position of each page of a result, or nothing unless all are known."""
    known = {(each.get("TheT", 0), each.get("TheZ", 0)): each for each in reversed(planes)}
    axes, found = layout.axes[: layout.axes.index("Y")].replace("S", ""), []
    if not known or not set(axes) <= set("TZC"):
        return []
    for index in np.ndindex(layout.shape[: len(axes)]):
        place = dict(zip(axes, index, strict=True))
        if (plane := known.get((place.get("T", 0), place.get("Z", 0)))) is None:
            return []
        found.append(_picked(plane, _OF_PLANES))
    return found


def _picked(attributes: Attributes, beginnings: tuple[str, ...]) -> Attributes:
    return {key: value for key, value in attributes.items() if key.startswith(beginnings)}


def _listed(elements: Any) -> list[Attributes]:
    return [] if elements is None else elements if isinstance(elements, list) else [elements]
