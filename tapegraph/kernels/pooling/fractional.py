"""The windows of fractional max pooling (Graham, 2014). docs/pooling.md gives the formulas."""

import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tapegraph.backend import devices, dtypes, launcher
from tapegraph.backend.binding import Struct
from tapegraph.backend.common import DIVIDER, divider
from tapegraph.backend.devices import CPU, Array
from tapegraph.backend.dtypes import DType
from tapegraph.backend.launcher import Kernel
from tapegraph.backend.plans import Operands, planned
from tapegraph.kernels.pooling import bands
from tapegraph.kernels.pooling.window import ROUNDING, Layout, Tabled, Windows
from tapegraph.kernels.training import random

_AXIS = np.dtype(
    [("ratio", "f8")]
    + [(name, "i4") for name in ("input", "output", "width", "is_by_alpha", "table_at", "first_window")]
)
_PLAN = np.dtype(
    [("axes", _AXIS, 3), ("windows", DIVIDER), ("count", "i4"), ("table_width", "i4"), ("has_lasts", "i8")]
)


class Axis(NamedTuple):
    """`output` windows over `input` elements: `width` wide, or disjoint if that is 0."""

    input: int
    output: int
    width: int = 0
    alpha: float | None = None

    @property
    def steps_between(self) -> int:
        """How many steps from one start to the next add up to `input - width`."""
        return self.output - bool(self.width)

    @property
    def ratio(self) -> float:
        return self.alpha or (self.input - self.width) / max(self.steps_between, 1)

    def tabled(self, is_random: bool) -> Tabled:
        mean = (self.input - self.width) / max(self.steps_between, 1)
        spacing = max(1.0, math.floor(mean) if is_random else self.ratio)
        # Even a whole ratio can give a wider window, where rounding takes one start down and not the next.
        widest = math.ceil(mean) if is_random else math.floor(self.ratio + ROUNDING) + 1
        if self.alpha and not is_random:  # the last window also takes what is left over
            widest = max(widest, self.input - math.ceil(self.alpha * max(self.output - 2, 0) - ROUNDING))
        steps = self.width or min(widest, self.input)
        stride = math.ceil(mean) if is_random else self.ratio
        return Tabled(self.input, self.output, steps, spacing, stride, None if self.width else 0)


class _Plan(Struct):
    def __init__(
        self, axes: tuple[Axis, ...], is_random: bool, is_shared: bool, dtype: DType, device: str
    ) -> None:
        self.axes, tabled = axes, [axis.tabled(is_random) for axis in axes]
        # Only pool.cu's `unpool` needs the last window over each element. Bands and the CPU do without.
        gathers = device != CPU and not bands.can_take(Layout(tabled), dtype)
        self.layout = Layout(tabled, is_shared, has_lasts=gathers)
        *firsts, self.windows = itertools.accumulate([0, *self.layout.output])
        fields = [
            (a.ratio, a.input, a.output, a.width, a.alpha is not None, at, first)
            for a, at, first in zip(axes, self.layout.table_at, firsts, strict=True)
        ]
        fields += [(0, 0, 0, 0, False, 0, self.windows)] * (3 - len(axes))
        super().__init__(_PLAN, fields, divider(self.windows), len(axes), self.layout.table_width, gathers)

    def table(self, starts: list[Array]) -> Array:
        """Return the window table from each axis's starts. Disjoint windows have one more, for the end."""
        bounds = [(s,) if a.width else (s[:, :-1], s[:, 1:]) for a, s in zip(self.axes, starts, strict=True)]
        return self.layout.tabulate(dict(enumerate(bounds)))


_plan = functools.lru_cache(maxsize=512)(_Plan)


def pseudorandom(axes: tuple[Axis, ...], u: Array, dtype: DType, device: str) -> Windows:
    """Return the windows over an input of `dtype`, for offsets u (planes, axes), or one row for all."""
    return _pseudorandom((u,), _plan(axes, False, len(u) == 1, dtype, device))


@planned
def _pseudorandom(operands: Operands, plan: _Plan) -> Callable[[Operands], Windows]:
    (u,), layout = operands, plan.layout
    shape, size = (len(u), layout.table_width), len(u) * plan.windows
    if not (size and launcher.launches(u) and u.flags.c_contiguous):
        return lambda given: Windows(layout, _TABULATE(*given, plan, shape=shape, size=size))
    tabulate = _TABULATE.function.plan(operands, (u, plan), shape=shape, size=size)
    return lambda given: Windows(layout, *tabulate(given))


def shuffled(axes: tuple[Axis, ...], planes: int, dtype: DType, device: str) -> Windows:
    """Return windows whose steps are a random order of two neighbouring lengths."""
    xp, starts = devices.xp_on(device), []
    for axis in axes:
        count, total = axis.steps_between, axis.input - axis.width
        edges = xp.full((planes, count + 1), 0 if count else total, np.int64)
        if count and planes:
            ranks = random.uniform((planes, count), dtypes.float64, device).argsort(axis=1, kind="stable")
            edges[:, 1:] = (total // count + (ranks < total % count)).cumsum(axis=1)
        starts.append(edges)
    plan = _plan(axes, True, False, dtype, device)
    return Windows(plan.layout, plan.table(starts))


def _tabulate_twin(u: Array, plan: _Plan) -> Array:
    starts = []
    for axis, offsets in zip(
        plan.axes, np.clip(u.astype(np.float64), 2.0**-53, 1 - 2.0**-24).T[:, :, None], strict=True
    ):
        i = np.arange(axis.steps_between + 1)
        if axis.alpha:
            edges = np.ceil(axis.ratio * (i - 1 + offsets)) * (i > 0)
        else:
            edges = np.floor((i + offsets) * axis.ratio) - np.floor(offsets * axis.ratio)
        edges[:, -1] = axis.input - axis.width
        starts.append(edges.astype(np.int64))
    return plan.table(starts)


_TABULATE = Kernel(Path(__file__).with_suffix(".cu"), twin=_tabulate_twin)
