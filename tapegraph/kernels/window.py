"""The geometry of a sliding window, shared by pooling and convolution in one to three dimensions."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tapegraph.kernels.devices import Shape

PerAxis: TypeAlias = int | Sequence[int]
_Slices: TypeAlias = tuple[Any, ...]

# Keeps every position that a kernel computes, padding included, within its `Index` type.
_SETTING_LIMIT = 2**28
_STRUCT = np.dtype(
    [(name, "i8", 3) for name in ("input", "output")]
    + [(name, "i4", 3) for name in ("kernel", "stride", "padding", "dilation")]
)


def per_axis(name: str, value: Any, ndim: int, least: int = 1) -> Shape:
    """A setting given as one integer, or one for each of `ndim` axes."""
    try:
        values = tuple(map(operator.index, value if np.iterable(value) else [value]))
    except TypeError:
        raise TypeError(f"expected {name} to be an integer or {ndim} integers, got {value!r}") from None
    if len(values) not in (1, ndim) or not least <= min(values) <= max(values) <= _SETTING_LIMIT:
        raise ValueError(f"expected {name} to be one or {ndim} integers from {least} to 2**28, got {value!r}")
    return values * (ndim // len(values))


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each spatial axis. A *tap* is a place in the window, row-major."""

    input: Shape
    output: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @functools.cached_property
    def tap_slices(self) -> list[tuple[int, _Slices, _Slices]]:
        """For each tap that is ever real: the tap, the outputs where it is, and the inputs it reads."""
        steps = [[self._step_slices(axis, k) for k in range(n)] for axis, n in enumerate(self.kernel)]
        return [
            (tap, (..., *(outputs for outputs, _ in pairs)), (..., *(inputs for _, inputs in pairs)))
            for tap, pairs in enumerate(itertools.product(*steps))
            if all(outputs.start < outputs.stop for outputs, _ in pairs)
        ]

    @functools.cached_property
    def has_empty_window(self) -> bool:
        """Whether some window holds only padding."""
        for axis, steps in enumerate(self.kernel):
            covered = 0
            for k in reversed(range(steps)):  # later steps are real in earlier windows
                outputs, _ = self._step_slices(axis, k)
                if outputs.start <= covered:
                    covered = max(covered, outputs.stop)
            if covered < self.output[axis]:
                return True
        return False

    def _step_slices(self, axis: int, k: int) -> tuple[slice, slice]:
        stride, shift = self.stride[axis], k * self.dilation[axis] - self.padding[axis]
        first = max(0, -(shift // stride))
        stop = max(first, min(self.output[axis], (self.input[axis] - 1 - shift) // stride + 1))
        return slice(first, stop), slice(first * stride + shift, (stop - 1) * stride + shift + 1, stride)

    @functools.cached_property
    def _struct(self) -> np.ndarray[Any, Any]:
        lead = 3 - len(self.input)
        fields = [(int(name != "padding"),) * lead + getattr(self, name) for name in _STRUCT.names or ()]
        return np.array([tuple(fields)], _STRUCT)

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray[Any, Any]:
        """The `Window` struct of window.cuh, which is how a kernel receives this."""
        return self._struct


def sliding(
    size: Shape,
    kernel: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool = False,
) -> Window:
    """PyTorch's windows over an input of spatial `size`."""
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
) -> Window:
    output = []
    for n, k, s, p, d in zip(size, kernel, stride, padding, dilation, strict=True):
        count = (n + 2 * p - d * (k - 1) - 1 + (s - 1 if ceil else 0)) // s + 1
        if ceil and (count - 1) * s >= n + p:
            count -= 1  # the last window may overhang the input, but not start beyond it
        output.append(count)
    if min(output) < 1 or min(size) < 1:
        raise ValueError(
            f"expected an input at least as large as the window, got spatial size {size} "
            f"for kernel_size {kernel}, padding {padding} and dilation {dilation}"
        )
    return Window(size, tuple(output), kernel, stride, padding, dilation)
