"""A mixed-scale dense network, forward and backward.

Shifting an image commutes with mixing channels. So for a *run* of channels, one matrix product mixes
all the earlier, *far* channels for every tap. Each channel of the run then adds up its shifted planes,
and correlates directly only the few *near* channels, which the run itself made. Backward is the mirror
image: it shifts each channel's gradient back for every tap, and two products give the gradients of the
far channels and of the filters.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import devices, driver, launcher
from tapegraph.backend.binding import Struct
from tapegraph.backend.common import DIVIDER, WIDEST_ACCESS, divider
from tapegraph.backend.devices import Array, Shape, xp_of
from tapegraph.backend.plans import Operands, planned
from tapegraph.kernels.indexing import places
from tapegraph.kernels.msd import msd_plan, msd_twins, planes
from tapegraph.kernels.msd.msd_plan import PADDINGS, Architecture, Plan, Run
from tapegraph.kernels.msd.planes import NO_ALIASES, Aliases, Matrix, Step
from tapegraph.kernels.msd.rescaling import to_images, to_planes
from tapegraph.kernels.reductions.reduce import reduce

_THREADS, _MAX_RUN, _MAX_ZONES, _COUNTERS_APART = 128, 8, 64, 32  # as in msd.cu
# By the number of axes. A longer run reads the stack less often, but has more near channels and more taps.
_RUN_LENGTH, _PIXELS_PER_THREAD = {2: _MAX_RUN, 3: 4}, {2: 2, 3: 1}
_RUN = np.dtype(
    [
        ("lengths", DIVIDER, 3),
        ("tiles", DIVIDER),
        ("zone", DIVIDER),
        ("interior", planes.INTERIOR),
        *((name, "i8") for name in ("pixels", "pitch", "matrix")),
        *((name, "i4") for name in ("number", "inputs", "first", "count", "far", "padding")),
        ("channels", "i4", (_MAX_RUN, 4)),
    ]
)


class Weights(NamedTuple):
    """The parameters and then the buffers of an `nn.MSDNet`."""

    filters: Array
    biases: Array
    weight: Array
    bias: Array
    in_scale: Array
    in_shift: Array
    out_scale: Array
    out_shift: Array


class Stack(NamedTuple):
    """What the forward leaves for the backward. `images` is (N, *spatial)."""

    net: Architecture
    images: Shape
    tf32: bool
    plan: Plan
    matrices: Array
    planes: Array


def forward(x: Array, net: Architecture, w: Weights, tf32: bool = False) -> tuple[Array, Stack]:
    xp, plan, images = xp_of(x), _plan_for(net, x), (len(x), *x.shape[2:])
    matrices = places.take(w.filters.reshape(-1), plan.sources)
    stack = Stack(net, images, tf32, plan, matrices, to_planes(x, net.channels, w.in_scale, w.in_shift))
    outputs = planes.empty(len(w.weight), math.prod(images), x)
    weight, biases = xp.ascontiguousarray(w.weight), xp.ascontiguousarray(w.biases)
    _grow_stack((matrices, biases, weight, stack.planes, outputs, *_workspace(stack)), net, images, tf32)
    return to_images(outputs, images, w.out_scale, w.out_shift, w.bias), stack


def backward(gy: Array, stack: Stack, w: Weights, trains: bool) -> tuple[Array | None, ...]:
    """Return the gradients of the input and the parameters. Unless `trains`, only the first is computed."""
    xp, net, weight = xp_of(gy), stack.net, xp_of(gy).ascontiguousarray(w.weight)
    outputs, gradients = to_planes(gy, len(weight), w.out_scale), xp.empty_like(stack.planes)
    to_matrices, to_weight = (xp.empty_like(each) if trains else None for each in (stack.matrices, weight))
    arrays = stack.matrices, weight, stack.planes, outputs, gradients, to_matrices, to_weight
    _shrink_stack((*arrays, *_workspace(stack)), net, stack.images, stack.tf32)
    gx = to_images(gradients, stack.images, w.in_scale)
    if not trains:
        return gx, None, None, None, None
    to_filters = places.take(to_matrices, stack.plan.targets).reshape(w.filters.shape)
    return (
        gx,
        to_filters,
        reduce(gradients[net.inputs :], "sum", (1,)),
        to_weight,
        reduce(outputs, "sum", (1,)),
    )


# Each pass is planned whole, because the host would otherwise take longer over its launches than the GPU.
@planned
def _grow_stack(operands: Operands, net: Architecture, images: Shape, tf32: bool) -> Step:
    matrices, biases, weight, stack, outputs, mixed, counters = operands
    steps = _Steps(operands)
    for number, run in enumerate(_plan_for(net, stack).runs):
        if run.far:
            far = run.matrix._replace(rows=run.far).transposed()
            steps.add(planes.plan_products, (matrices, stack, mixed, None, None), far, far.rows, False, tf32)
        steps.add(_plan_run, (matrices, biases, mixed, stack, counters), _GROW, net, images, number, run)
    last = Matrix(len(weight), net.channels, net.channels, 1)
    steps.add(planes.plan_products, (weight, stack, outputs, None, None), last, last.rows, False, tf32)
    return steps.plan()


@planned
def _shrink_stack(operands: Operands, net: Architecture, images: Shape, tf32: bool) -> Step:
    matrices, weight, stack, outputs, gradients, to_matrices, to_weight, unmixed, counters = operands
    steps, last = _Steps(operands), Matrix(len(weight), net.channels, net.channels, 1).transposed()
    steps.add(
        planes.plan_products, (weight, outputs, gradients, stack, to_weight), last, last.rows, False, tf32
    )
    for number, run in reversed(list(enumerate(_plan_for(net, stack).runs))):
        aliases = _aliases(net, images, run, unmixed, tf32)
        to_shrink = matrices, stack, gradients, unmixed, counters
        steps.add(_plan_run, to_shrink, _SHRINK, net, images, number, run, aliases)
        to_multiply = matrices, unmixed, gradients, stack, to_matrices
        steps.add(planes.plan_products, to_multiply, run.matrix, run.far, True, tf32, aliases)
    return steps.plan()


def _aliases(net: Architecture, images: Shape, run: Run, unmixed: Array, tf32: bool) -> Aliases:
    """Return where the products find the taps that `shrink` need not store.

    Away from an image's first and last rows, a tap to one side along the outermost axis has the same plane
    as the tap in the middle, moved by the dilation. So in 2-D with a dilation of d, taps 0 to 2 are taps 3
    to 5 read d rows later, and taps 6 to 8 are those read d rows earlier.
    """
    row, pitch, third = math.prod(images[2:]), unmixed.shape[1], net.taps // 3
    if row * unmixed.itemsize % WIDEST_ACCESS or not planes.uses_tensor_cores(unmixed, tf32):
        return NO_ALIASES
    shifts = [net.shift(c, images[1]) * row for c in run.channels]
    starts = [
        (member * net.taps + third + tap) * pitch - side * shift
        for member, shift in enumerate(shifts)
        for side in (-1, 0, 1)
        for tap in range(third)
    ]
    return Aliases(images[1] * row, math.prod(images), max(map(abs, shifts)) + row, tuple(starts))


class _Steps:
    """Collects plans that each work on some of a pass's operands."""

    def __init__(self, operands: Operands) -> None:
        self._positions = {id(each): i for i, each in enumerate(operands)}
        self._calls: list[tuple[Callable[..., Step], Operands, tuple[Any, ...]]] = []

    def add(self, planner: Callable[..., Step], arrays: Operands, *settings: Any) -> None:
        self._calls.append((planner, arrays, settings))

    def plan(self) -> Step:
        # A deep stack needs some twenty instances of the products.
        steps = driver.plan_together(lambda: [planner(x, *settings) for planner, x, settings in self._calls])
        places = [[None if x is None else self._positions[id(x)] for x in call[1]] for call in self._calls]

        def run(given: Operands) -> None:
            for step, positions in zip(steps, places, strict=True):
                step([None if i is None else given[i] for i in positions])

        return run


def _plan_for(net: Architecture, x: Array) -> Plan:
    return msd_plan.plan(net, _RUN_LENGTH[net.ndim], devices.device_of(x))


def _workspace(stack: Stack) -> tuple[Array, Array]:
    """Return a plane for each tap of a run, and for each run the counters of msd.cu's `Job`."""
    runs = stack.plan.runs
    counters = xp_of(stack.planes).zeros((len(runs), 1 + _MAX_ZONES, _COUNTERS_APART), np.uint32)
    taps = max((run.matrix.terms for run in runs), default=0)
    return planes.empty(taps, math.prod(stack.images), stack.planes), counters


def _plan_run(
    operands: Operands,
    kernel: driver.Function,
    net: Architecture,
    images: Shape,
    number: int,
    run: Run,
    aliases: Aliases = NO_ALIASES,
) -> Step:
    """Plan `grow` or `shrink` for one run. The operands are the kernel's arrays."""
    if not launcher.launches(operands[0]):
        twin = msd_twins.grow if kernel is _GROW else msd_twins.shrink
        return lambda given: twin(net, images, run, run.matrix.view(given[0]), *given[1:-1])
    pixels, many, lengths = math.prod(images), _PIXELS_PER_THREAD[net.ndim], (*images[:0:-1], 1)[:3]
    tiles = -(-pixels // (_THREADS * many))
    shifts = [[net.shift(c, n) for n in lengths] for c in run.channels]
    reach = max(
        sum(abs(each[axis]) * math.prod(lengths[:axis]) for axis in range(net.ndim)) for each in shifts
    )
    zone = max(-(-reach // (_THREADS * many)), -(-tiles // _MAX_ZONES), 1)
    members = [(net.reads(c), *each) for c, each in zip(run.channels, shifts, strict=True)]
    members += members[-1:] * (_MAX_RUN - len(members))
    sizes = pixels, operands[3].shape[1], run.matrix.at, number, net.inputs
    described = Struct(
        _RUN,
        [divider(n) for n in lengths],
        divider(tiles),
        divider(zone),
        aliases.interior(),
        *sizes,
        run.channels.start,
        len(run.channels),
        run.far,
        0,
        members,
    )
    outs = len(kernel.signature.outputs)
    return kernel.plan(
        operands,
        (*operands[:-outs], described),
        size=max(1, (len(run.channels) + (kernel is _SHRINK)) * tiles) * _THREADS,
        block=_THREADS,
        template={"Axes": net.ndim, "Padding": PADDINGS.index(net.padding), "Many": many},
        outs=outs,
    )


_SOURCE = driver.read(Path(__file__).with_suffix(".cu"))
_GROW = driver.Function(_SOURCE, "grow")
_SHRINK = driver.Function(_SOURCE, "shrink")
