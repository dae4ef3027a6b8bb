"""Files and models for the tests of imaging."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import tapegraph as tg
from tapegraph.imaging import volumes
from tapegraph.imaging.formats.detection import Choice
from tapegraph.imaging.model import Model

SMALL = "--depth 4 --dilations 2 --patch 16 --batch 4 --lr 0.03 --validate-every 20"
RNG = np.random.default_rng


def save(name, pixels, **options):
    Path(name).parent.mkdir(exist_ok=True)
    if name.lower().endswith(".png"):
        Image.fromarray(pixels).save(name, **options)
    else:
        tifffile.imwrite(name, pixels, **{"photometric": "minisblack", **options})


def save_all(pattern, stack):
    for number, pixels in enumerate(stack):
        save(pattern.format(number), pixels)


def save_indexed(name, indices, palette, **options):
    Path(name).parent.mkdir(exist_ok=True)
    picture = Image.fromarray(indices)
    picture.putpalette(np.ravel(palette).tolist())
    picture.save(name, **options)


def noise(*shape, dtype="uint8"):
    return RNG(0).integers(0, 250, shape).astype(dtype)


def inputs_of(name, slices=1, area=None, **choice):
    """What a network is given for each slice of a file or folder, (slices, channels, height, width)."""
    found = []
    choice = Choice(**choice)
    for volume, z in volumes.places_of(volumes.open_slices(volumes.find(Path(name), choice), choice)):
        box = area or tuple(slice(0, n) for n in volume[z].shape)
        x = np.empty((slices * volume[z].stack.channels, 1, *(s.stop - s.start for s in box)))
        volumes.read_input(volume, (slice(z, z + 1), *box), slices, x)
        found.append(x[:, 0])
    return np.array(found)


def new_model(inputs=1, outputs=1, ndim=2, slices=1, classes=None, dtype="float32", dilations=(1, 2), **rest):
    """Save a model with random weights as "net", and give its network as a function of arrays."""
    tg.manual_seed(0)
    net = tg.nn.MSDNet(inputs * slices, outputs, 3, 1, dilations, ndim)
    net.weight.assign(tg.randn(net.weight.shape))
    net.in_scale.assign(1 / 70), net.in_shift.assign(-125 / 70)
    net.out_scale.assign(30), net.out_shift.assign(125)
    tg.save("net", Model(net, slices, classes, dtype, **rest).state())
    return lambda x: net(tg.tensor(np.asarray(x, "float32"))).numpy()
