"""The NumPy twins of msd.cu. They shift one axis at a time, by slices."""

import functools
from typing import Any

import numpy as np

from tapegraph.kernels import planes
from tapegraph.kernels.devices import Array, Shape
from tapegraph.kernels.elementwise import keep
from tapegraph.kernels.msd_plan import Architecture, Run


def grow(
    net: Architecture, images: Shape, run: Run, matrix: Array, biases: Array, mixed: Array, stack: Array
) -> None:
    for member, channel in enumerate(run.channels):
        taps, near = slice(member * net.taps, (member + 1) * net.taps), slice(run.far, net.reads(channel))
        if near.stop > near.start:
            planes.combine(matrix[near, taps].T, stack[near], mixed[taps], adds=run.far > 0)
        sums = mixed[taps].reshape(*[3] * net.ndim, *images)
        for axis in range(-net.ndim, 0):
            for side, pixels, sources in _pieces(
                net.shift(channel, images[axis]), images[axis], axis, net.padding
            ):
                sums[1][pixels] += sums[side][sources]
            sums = sums[1]
        sums += biases[member]
        np.maximum(sums.reshape(-1), 0, out=stack[channel])


def shrink(
    net: Architecture, images: Shape, run: Run, matrix: Array, stack: Array, gradients: Array, unmixed: Array
) -> None:
    for member, channel in reversed(list(enumerate(run.channels))):
        taps, near = slice(member * net.taps, (member + 1) * net.taps), slice(run.far, net.reads(channel))
        unmixed[taps] = 0
        unmixed[taps][net.taps // 2] = gradients[channel] = keep(gradients[channel], stack[channel] != 0)
        for axis in range(-1, -net.ndim - 1, -1):
            sums = unmixed[taps].reshape(*[3] * net.ndim, *images)[(1,) * (net.ndim + axis)]
            for side, pixels, sources in _pieces(
                net.shift(channel, images[axis]), images[axis], axis, net.padding
            ):
                sums[side][sources] += sums[1][pixels]
        if near.stop > near.start:
            planes.combine(matrix[near, taps], unmixed[taps], gradients[near], adds=True)


@functools.lru_cache(maxsize=1024)
def _pieces(shift: int, length: int, axis: int, padding: str) -> list[tuple[int, Any, Any]]:
    """For the taps on each side along an axis: stretches of pixels, and the ones that they read."""
    reach, edge = abs(shift), int(padding == "reflect")
    back, ahead = (0, 2) if shift > 0 else (2, 0)
    pieces = [
        (back, slice(reach, length), slice(length - reach)),
        (ahead, slice(length - reach), slice(reach, length)),
    ]
    if reach and padding != "zeros":
        pieces += [
            (back, slice(reach - 1, None, -1), slice(edge, edge + reach)),
            (ahead, slice(None, -reach - 1, -1), slice(length - edge - reach, length - edge)),
        ]
    after = (slice(None),) * (-1 - axis)
    return [(side, (..., pixels, *after), (..., sources, *after)) for side, pixels, sources in pieces]
