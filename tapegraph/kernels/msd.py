"""A mixed-scale dense stack and the 1x1 layer that reads it, forward and backward.

Shifting an image commutes with mixing channels. So for a *run* of channels, one matrix product mixes
all the earlier, *far* channels for every tap. Each channel of the run then adds up its shifted planes,
and correlates directly only the few *near* channels, which the run itself made. Backward is the mirror
image: it shifts each channel's gradient back for every tap, and two products give the gradients of the
far channels and of the filters.
"""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapegraph.kernels import copying, devices, launcher, msd_plan, msd_twins, places, planes
from tapegraph.kernels.binding import Struct
from tapegraph.kernels.common import DIVIDER, divider
from tapegraph.kernels.devices import Array, Shape, xp_of
from tapegraph.kernels.launcher import Kernel
from tapegraph.kernels.msd_plan import PADDINGS, Architecture, Plan, Run

_THREADS, _LONGEST_RUN = 256, 8
# By the number of axes. A longer run reads the stack less often, but has more near channels.
_RUN_LENGTH, _PIXELS_A_THREAD = {2: _LONGEST_RUN, 3: 4}, {2: 2, 3: 1}
_RUN = np.dtype(
    [
        ("lengths", DIVIDER, 3),
        *((name, "i8") for name in ("pixels", "pitch")),
        *((name, "i4") for name in ("number", "first", "count", "far")),
        ("channels", "i4", (_LONGEST_RUN, 4)),
    ]
)


class Stack(NamedTuple):
    """What the forward leaves for the backward. `images` is (N, *spatial)."""

    net: Architecture
    images: Shape
    plan: Plan
    matrices: Array
    planes: Array


def forward(
    net: Architecture, x: Array, filters: Array, biases: Array, weight: Array, bias: Array
) -> tuple[Array, Stack]:
    plan = msd_plan.plan(net, _RUN_LENGTH[net.ndim], devices.device_of(x))
    matrices = places.take(filters.reshape(-1), plan.sources)
    stack = Stack(net, (len(x), *x.shape[2:]), plan, matrices, _as_planes(x, net.channels))
    scratch, done = _workspace(stack)
    for number, run in enumerate(plan.runs):
        matrix, mixed = _matrix(matrices, run), scratch[: run.shape[1]]
        own_biases = biases[run.channels.start - net.inputs : run.channels.stop - net.inputs]
        if run.far:
            planes.combine(matrix[: run.far].T, stack.planes[: run.far], mixed)
        if launcher.launches(x):
            _launch(_GROW, stack, number, (matrix, own_biases, mixed), (stack.planes, done))
        else:
            msd_twins.grow(net, stack.images, run, matrix, own_biases, mixed, stack.planes)
    y = planes.empty(len(weight), math.prod(stack.images), x)
    planes.combine(weight, stack.planes, y)
    return copying.packed(_as_images(y, stack.images) + bias.reshape(-1, *[1] * net.ndim)), stack


def backward(gy: Array, weight: Array, stack: Stack, trains: bool) -> tuple[Array | None, ...]:
    """The gradients of the forward's arrays. Unless it `trains`, only the first is computed."""
    xp, net = xp_of(gy), stack.net
    outputs, gradients = _as_planes(gy, len(weight)), xp.empty_like(stack.planes)
    planes.combine(weight.T, outputs, gradients)
    scratch, done = _workspace(stack)
    to_matrices = xp.empty_like(stack.matrices)
    for number, run in reversed(list(enumerate(stack.plan.runs))):
        matrix, unmixed = _matrix(stack.matrices, run), scratch[: run.shape[1]]
        if launcher.launches(gy):
            _launch(_SHRINK, stack, number, (matrix, stack.planes), (gradients, unmixed, done))
        else:
            msd_twins.shrink(net, stack.images, run, matrix, stack.planes, gradients, unmixed)
        if trains:
            planes.dot(stack.planes[: len(matrix)], unmixed, _matrix(to_matrices, run))
        if run.far:
            planes.combine(matrix[: run.far], unmixed, gradients[: run.far], adds=True)
    gx = copying.copy(_as_images(gradients[: net.inputs], stack.images))
    if not trains:
        return gx, None, None, None, None
    to_weight = xp.empty(weight.shape, weight.dtype)
    planes.dot(outputs, stack.planes, to_weight)
    to_filters = places.take(to_matrices, stack.plan.targets).reshape(-1, *[3] * net.ndim)
    return gx, to_filters, planes.totals(gradients[net.inputs :]), to_weight, planes.totals(outputs)


def _as_planes(x: Array, rows: int) -> Array:
    """New planes, the first of which hold the channels of x (N, C, *spatial)."""
    images = (len(x), *x.shape[2:])
    result = planes.empty(rows, math.prod(images), x)
    _as_images(result[: x.shape[1]], images)[...] = x
    return result


def _as_images(rows: Array, images: Shape) -> Array:
    return rows[:, : math.prod(images)].reshape(len(rows), *images).swapaxes(0, 1)


def _matrix(matrices: Array, run: Run) -> Array:
    return matrices[run.span].reshape(run.shape)


def _workspace(stack: Stack) -> tuple[Array, Array]:
    """A plane for each tap of a run, and a count for each run of the blocks that have finished it."""
    taps = max((run.shape[1] for run in stack.plan.runs), default=0)
    done = xp_of(stack.planes).zeros(len(stack.plan.runs), np.uint32)
    return planes.empty(taps, math.prod(stack.images), stack.planes), done


def _launch(
    kernel: Kernel, stack: Stack, number: int, inputs: tuple[Any, ...], out: tuple[Array, ...]
) -> None:
    net, run = stack.net, stack.plan.runs[number]
    many = _PIXELS_A_THREAD[net.ndim]
    tiles = -(-math.prod(stack.images) // (_THREADS * many))
    kernel(
        _describe(net, stack.images, stack.planes.shape[1], number, run.channels, run.far),
        tiles,
        *inputs,
        out=out,
        size=(len(run.channels) + (kernel is _SHRINK)) * tiles * _THREADS,
        block=_THREADS,
        Axes=net.ndim,
        Padding=PADDINGS.index(net.padding),
        Many=many,
    )


@functools.lru_cache(maxsize=4096)
def _describe(net: Architecture, images: Shape, pitch: int, number: int, channels: range, far: int) -> Struct:
    lengths = (*images[:0:-1], 1)[:3]
    members = [(net.reads(c), *(net.shift(c, n) for n in lengths)) for c in channels]
    members += members[-1:] * (_LONGEST_RUN - len(members))
    sizes = (math.prod(images), pitch, number, channels.start, len(channels), far)
    return Struct(_RUN, [divider(n) for n in lengths], *sizes, members)


_SOURCE = Path(__file__).with_suffix(".cu")
_GROW = Kernel(_SOURCE, "grow")
_SHRINK = Kernel(_SOURCE, "shrink")
