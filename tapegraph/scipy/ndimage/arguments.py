"""The arguments that the functions of `ndimage` share: `input`, `output`, `mode` and settings by axis."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.backend.dtypes import DType
from tapegraph.engine.create import asarray
from tapegraph.engine.state import is_tracked
from tapegraph.engine.tensor import Tensor
from tapegraph.numpy.namespace import Lacking, as_array, device_for
from tapegraph.ops.arrays.creation import ones
from tapegraph.ops.arrays.joining import pad
from tapegraph.ops.arrays.layout import as_contiguous
from tapegraph.ops.elementwise.compare import where

# What `pad` calls each of SciPy's modes, as the filters understand them.
PAD_MODES = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "grid-wrap": "wrap",
    "constant": "constant",
    "grid-constant": "constant",
}


class Output(NamedTuple):
    """Where a result goes, and in which dtype."""

    given: Any
    dtype: DType
    image: Tensor

    def of(self, y: Tensor) -> Any:
        """Return `y` as the caller asked for it."""
        if not is_array(self.given):
            return as_contiguous(y.astype(self.dtype, copy=y is self.image))
        if self.given.shape != y.shape:
            raise RuntimeError(f"expected an output of shape {y.shape}, got {self.given.shape}")
        if not isinstance(self.given, Tensor) and is_tracked(y):
            raise TypeError("a raw array as output would drop the gradient. Pass a tensor, or use the result")
        target = asarray(self.given)
        target[...] = y.to(target.device)
        return self.given


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or devices.is_array(value)


def image_and_output(input: Any, output: Any, *others: Any) -> tuple[Tensor, Output]:
    """Return the image in the dtype to compute in, on the device that it shares with `others`."""
    x = as_array(input, device_for((input, output, others)))
    dtype = x.dtype if output is None else dtypes.resolve(output.dtype if is_array(output) else output)
    if dtype not in dtypes.INEXACT:
        raise Lacking(f"a result of dtype {dtype} (pass a float image, or output=float)")
    if x.dtype.kind == "c" and not is_array(output):
        dtype = dtypes.complex_of(dtype)
    dtypes.require_same_field(x.dtype, dtype)
    x = x.astype(dtypes.accumulator(dtypes.promote(x.dtype, dtypes.real_of(dtype))), copy=False)
    return x, Output(output, dtype, x)


def real_array(value: Any, dtype: DType, device: str) -> Tensor:
    x = as_array(value, device)
    dtypes.require_real(x.dtype)
    return x.astype(dtype, copy=False)


def per_axis(value: Any, count: int, what: str) -> list[Any]:
    """Return a setting for each of `count` axes, from one or from that many."""
    is_one = value.ndim == 0 if is_array(value) else isinstance(value, str) or not np.iterable(value)
    values = [value] * count if is_one else list(value)
    if len(values) != count:
        raise RuntimeError(f"expected one value or {count} for {what}, got {len(values)}")
    return values


def on_host(value: Any) -> float:
    """Return a number on which a shape depends. A shape has no gradient, so none is lost."""
    return float(value.detach() if isinstance(value, Tensor) else value)


def require_mode(mode: Any) -> None:
    if not isinstance(mode, str) or mode not in PAD_MODES:
        raise RuntimeError(f"expected mode to be one of {', '.join(PAD_MODES)}, got {mode!r}")


def is_zero(cval: Any) -> bool:
    """Return whether it is known to be 0 without reading an array."""
    return not isinstance(cval, Tensor) and np.isscalar(cval) and bool(cval == 0)


def filled(x: Tensor, is_inside: Tensor, cval: Any) -> Tensor:
    """Return `x` where the mask holds, and `cval` elsewhere."""
    fill = as_array(cval, x.device)
    dtypes.require_same_field(fill.dtype, x.dtype)
    return where(is_inside, x, fill.reshape(()).astype(x.dtype, copy=False))


def extended(x: Tensor, widths: Sequence[tuple[int, int]], mode: str, cval: Any) -> Tensor:
    """Pad `x` as the filters do in that mode."""
    if PAD_MODES[mode] != "constant" or is_zero(cval):
        return pad(x, widths, PAD_MODES[mode])
    return filled(pad(x, widths), pad(ones(x.shape, dtypes.bool_, x.device), widths), cval)


def by_parts(linear: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a linear function of real tensors to one that may be complex."""
    return linear(x.real) + 1j * linear(x.imag) if x.dtype.kind == "c" else linear(x)
