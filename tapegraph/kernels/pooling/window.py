"""Where windows start and end, for pooling and convolution in one to three dimensions. See window.cuh."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tapegraph.backend import devices
from tapegraph.backend.binding import CType, Struct
from tapegraph.backend.common import DIVIDER, divider, power_of_two
from tapegraph.backend.devices import Array, Shape

PerAxis: TypeAlias = int | Sequence[int]

# These keep every position and tap that a kernel computes within its type.
_SETTING_LIMIT = 2**28
_MAX_TAPS = _MAX_TABLED_LENGTH = 2**30
_SIZES = np.dtype(
    [("input", DIVIDER, 3), ("output", DIVIDER, 3), ("table_at", "i8", 3), ("table_stride", "i8")]
)
ROUNDING = 1e-6  # more than the error of any position computed in float64


def per_axis(name: str, value: Any, ndim: int, least: int = 1) -> Shape:
    """Check a setting that is one integer or one for each of `ndim` axes, and return it as a tuple."""
    if type(value) is int and least <= value <= _SETTING_LIMIT:
        return (value,) * ndim
    is_plain = type(value) is tuple and len(value) == ndim and set(map(type, value)) == {int}
    if is_plain and least <= min(value) <= max(value) <= _SETTING_LIMIT:
        return value  # type: ignore[no-any-return]
    try:
        values = tuple(map(operator.index, value if np.iterable(value) else [value]))
    except TypeError:
        raise TypeError(f"expected {name} to be an integer or {ndim} integers, got {value!r}") from None
    if len(values) not in (1, ndim) or not least <= min(values) <= max(values) <= _SETTING_LIMIT:
        raise ValueError(f"expected {name} to be one or {ndim} integers from {least} to 2**28, got {value!r}")
    return values * (ndim // len(values))


@dataclass(frozen=True)
class Sliding:
    """An axis with evenly spaced windows of `steps` elements."""

    input: int
    output: int
    steps: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return self.dilation * (self.steps - 1) + 1

    @property
    def overhang(self) -> int:
        """How far the last window goes past the input."""
        return max(0, (self.output - 1) * self.stride - self.padding + self.span - self.input)

    def step_slices(self, k: int) -> tuple[slice, slice]:
        """Return the windows whose step `k` is not in the padding, and the elements that it reads."""
        stride, shift = self.stride, k * self.dilation - self.padding
        first = max(0, -(shift // stride))
        stop = max(first, min(self.output, (self.input - 1 - shift) // stride + 1))
        return slice(first, stop), slice(
            first * stride + shift, stop * stride + shift if stop > first else 0, stride
        )

    @property
    def has_empty_window(self) -> bool:
        """Whether some window holds only padding."""
        if self.dilation <= self.input:  # then no window can step over the input
            return self.padding >= self.span or self.overhang >= self.span
        covered = 0
        for k in reversed(range(self.steps)):  # later steps are real in earlier windows
            outputs, _ = self.step_slices(k)
            if outputs.start <= covered:
                covered = max(covered, outputs.stop)
        return covered < self.output

    def reach(self, width: int) -> int:
        """Return the most windows that overlap `width` neighbours, which start at a multiple of `width`."""
        beyond_last_start = (width - 1 + self.padding) % self.stride if width % self.stride == 0 else 0
        return max(1, (width + self.span - 2 - beyond_last_start) // self.stride + 1)

    def c_type(self, width: int) -> str:
        reach = self.reach(width)
        overhangs = str(bool(self.padding or self.overhang)).lower()
        return f"Sliding<{self.steps}, {self.stride}, {self.padding}, {self.dilation}, {overhangs}, {reach}>"


@dataclass(frozen=True)
class Tabled:
    """An axis whose windows a table lists. They have at most `steps` elements, and no padding.

    Their starts are whole parts of numbers at least `spacing` apart, and at most `stride`. Each ends at most
    `overlap` past the next one's start, or has exactly `steps` elements if that is None.
    """

    input: int
    output: int
    steps: int
    spacing: float
    stride: float
    overlap: int | None
    dilation = 1

    def __post_init__(self) -> None:
        if max(self.input, self.output) > _MAX_TABLED_LENGTH:
            raise ValueError(f"expected axes of at most 2**30 elements, got {max(self.input, self.output)}")

    @property
    def bounds(self) -> int:
        """How many starts and stops the table lists. Windows of one width need no stops."""
        return self.output * (1 if self.overlap is None else 2)

    def reach(self, width: int) -> int:
        """Return the most windows that overlap `width` neighbouring elements."""
        places = width - 1 + (self.steps if self.overlap is None else self.overlap)
        starts = math.floor(places / self.spacing + ROUNDING) + 1 if places else 0
        return min(self.output, starts + (self.overlap is not None))

    def c_type(self, width: int) -> str:
        return f"Tabled<{self.steps}, {str(self.overlap is None).lower()}, {self.reach(width)}>"


class Layout(Struct):
    """The windows' shape along each axis, which a kernel receives as `Sizes`. Calls share one.

    If it `has_lasts`, its table also lists the last window over each element, for an adjoint that gathers.
    """

    def __init__(
        self, axes: Sequence[Sliding | Tabled], is_table_shared: bool = True, has_lasts: bool = True
    ) -> None:
        self.axes, self.has_lasts = tuple(axes), has_lasts
        self.input: Shape = tuple(axis.input for axis in axes)
        self.output: Shape = tuple(axis.output for axis in axes)
        self.kernel: Shape = tuple(axis.steps for axis in axes)
        self.taps = math.prod(self.kernel)
        if self.taps > _MAX_TAPS:
            raise ValueError(f"expected windows of at most 2**30 elements, got {self.kernel}")
        widths = [a.bounds + has_lasts * a.input if isinstance(a, Tabled) else 0 for a in axes]
        *self.table_at, self.table_width = itertools.accumulate([0, *widths])
        lead = 3 - len(axes)
        dividers = [list(map(divider, (1,) * lead + lengths)) for lengths in (self.input, self.output)]
        stride = 0 if is_table_shared else self.table_width
        super().__init__(_SIZES, *dividers, [0] * lead + self.table_at, stride)
        self.has_empty_window = any(isinstance(axis, Sliding) and axis.has_empty_window for axis in axes)
        self.is_global = all(  # one window, which holds the whole plane
            axis.output == axis.dilation == 1 and axis.steps >= axis.input + getattr(axis, "padding", 0)
            for axis in axes
        )
        self._c_types: dict[int, CType] = {}

    def _as_settings(self) -> dict[str, Any]:
        return self._settings

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        names = {"kernel_size": "steps", "stride": "stride", "padding": "padding", "dilation": "dilation"}
        if not all(isinstance(axis, Sliding) for axis in self.axes):
            names = {"output_size": "output"}
        settings = {name: tuple(getattr(axis, own) for axis in self.axes) for name, own in names.items()}
        return {name: values if len(set(values)) > 1 else values[0] for name, values in settings.items()}

    def reach(self, width: int) -> int:
        return math.prod([axis.reach(1) for axis in self.axes[:-1]]) * self.axes[-1].reach(width)

    def c_type(self, width: int = 1) -> CType:
        """Return the C++ `Geometry` for a kernel whose threads own `width` elements of an input row."""
        if width not in self._c_types:
            *outer, last = self.axes
            names = ["Unit"] * (2 - len(outer)) + [axis.c_type(1) for axis in outer] + [last.c_type(width)]
            self._c_types[width] = CType(f"Geometry<{len(self.axes)}, {', '.join(names)}>")
        return self._c_types[width]

    def columns(self, table: Array, index: int) -> tuple[Array, Array, Array]:
        """Return a tabled axis's starts and stops, and for each element the last window to start by then."""
        at, axis = self.table_at[index], self.axes[index]
        assert isinstance(axis, Tabled)
        starts, end = table[:, at : at + axis.output], at + axis.bounds
        stops = starts + axis.steps if axis.overlap is None else table[:, at + axis.output : end]
        return starts, stops, table[:, end : end + axis.input] if self.has_lasts else None

    def tabulate(self, bounds: dict[int, tuple[Array, ...]]) -> Array:
        """Build the table from each tabled axis's starts, and any stops, which are (planes, windows)."""
        parts = []
        for index, (starts, *stops) in bounds.items():
            xp, length = devices.xp_of(starts), self.axes[index].input
            parts += [starts, *stops]
            if self.has_lasts:
                flat = (starts + length * xp.arange(len(starts))[:, None]).ravel()
                begun = xp.searchsorted(flat, xp.arange(len(starts) * length), side="right")
                parts.append((begun.reshape(-1, length) - 1) % starts.shape[1])
        return xp.concatenate(parts, axis=1).astype(np.int32)


@dataclass(frozen=True, eq=False)
class Windows:
    """A layout, and the table of its tabled axes: a row for each plane, or one for all."""

    layout: Layout
    table: Array | None = None

    def _as_settings(self) -> dict[str, Any]:
        return self.layout._as_settings()


def sliding(
    size: Shape,
    kernel: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool = False,
) -> Windows:
    """Return PyTorch's pooling or convolution windows over an input of spatial `size`."""
    ndim = len(size)
    return _sliding(
        size,
        per_axis("kernel_size", kernel, ndim),
        per_axis("stride", stride, ndim),
        per_axis("padding", padding, ndim, least=0),
        per_axis("dilation", dilation, ndim),
        bool(ceil_mode),
    )


@functools.lru_cache(maxsize=512)
def _sliding(
    size: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil: bool
) -> Windows:
    axes = []
    for n, k, s, p, d in zip(size, kernel, stride, padding, dilation, strict=True):
        count = (n + 2 * p - d * (k - 1) - 1 + (s - 1 if ceil else 0)) // s + 1
        if ceil and (count - 1) * s >= n + p:
            count -= 1  # the last window may overhang the input, but not start beyond it
        if count < 1 or n < 1:
            raise ValueError(
                f"expected an input at least as large as the window, got spatial size {size} "
                f"for kernel_size {kernel}, padding {padding} and dilation {dilation}"
            )
        axes.append(Sliding(n, count, k, s, p, d))
    return Windows(Layout(axes))


@functools.lru_cache(maxsize=512)
def transposed(
    size: Shape, kernel: Shape, stride: Shape, padding: Shape, extra: Shape, dilation: Shape
) -> Layout:
    """Return the layout of a transposed convolution.

    It has `size` windows, over the least input that they cover and `extra` more elements.
    """
    axes = [
        Sliding((n - 1) * s + d * (k - 1) + 1 + e - 2 * p, n, k, s, p, d)
        for n, k, s, p, e, d in zip(size, kernel, stride, padding, extra, dilation, strict=True)
    ]
    if min(*size, *(axis.input for axis in axes)) < 1:
        raise ValueError(
            f"expected an input large enough to leave some output, got spatial size {size} "
            f"for kernel_size {kernel}, stride {stride}, padding {padding} and dilation {dilation}"
        )
    return Layout(axes)


@functools.lru_cache(maxsize=128)
def adaptive(size: Shape, output: Shape, device: str) -> Windows:
    """Return the windows of adaptive pooling.

    Window i of m, along an axis of length n, is floor(i n / m) up to ceil((i + 1) n / m).
    """
    axes: list[Sliding | Tabled] = []
    bounds: dict[int, tuple[Array, ...]] = {}
    for index, (n, m) in enumerate(zip(size, output, strict=True)):
        starts, stops = np.arange(m) * n // m, -(np.arange(1, m + 1) * n // -m)
        widest = int((stops - starts).max())
        # Rounding up to a power of two lets inputs of many sizes share a compiled kernel.
        steps = widest if widest <= 4 else power_of_two(widest)
        if n % m == 0 and widest == steps:
            axes.append(Sliding(n, m, widest, widest))
        else:
            axes.append(Tabled(n, m, steps, n / m, n / m, overlap=int(n % m > 0)))
            bounds[index] = starts[None], stops[None]
    layout = Layout(axes)
    return Windows(layout, devices.to_device(layout.tabulate(bounds), device) if bounds else None)
