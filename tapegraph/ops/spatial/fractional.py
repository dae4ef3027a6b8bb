"""Fractional max pooling (Graham, 2014)."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.backend.devices import CPU, Array, Shape
from tapegraph.engine.create import as_tensor
from tapegraph.engine.tensor import Operand, Tensor
from tapegraph.kernels.pooling import fractional
from tapegraph.kernels.pooling.fractional import Axis
from tapegraph.kernels.pooling.window import PerAxis, per_axis
from tapegraph.kernels.training import random
from tapegraph.ops import checks
from tapegraph.ops.members import per_member
from tapegraph.ops.spatial.dimensions import Form, in_dimensions
from tapegraph.ops.spatial.pooling import maxima

Ratio = float | Sequence[float]
_NUMBERS = frozenset({int, float, type(None)})
_SLACK = 1 + 1e-14  # 0.29 * 100 is a shade under 29 in float64


@per_member
def _fractional_max_pool(
    form: Form,
    x: Operand,
    kernel_size: PerAxis | None = None,
    output_size: PerAxis | None = None,
    output_ratio: Ratio | None = None,
    *,
    alpha: Ratio | None = None,
    mode: str = "pseudorandom",
    u: Operand | None = None,
    return_indices: bool = False,
) -> Any:
    """Max pooling that shrinks x (N, C, {axes}) or (C, {axes}) by a factor that need not be whole.

    Give one of `output_size`, `output_ratio` and the factor `alpha`. The windows are disjoint, or overlap
    if they have a `kernel_size`. In mode "pseudorandom" they follow from `u` in (0, 1): a number, one for
    each axis, or an array (N, C, axes), drawn afresh if left out. In mode "random" their widths are shuffled.
    """
    x = form.planes(x)
    check_settings(kernel_size, output_size, output_ratio, alpha, mode, u)
    shape, dtype, device = x._array.shape, x._array.dtype, x._device
    planes, settings = shape[: -form.ndim], (kernel_size, output_size, output_ratio, alpha)
    are_numbers = _NUMBERS.issuperset(map(type, settings))
    axes = (_cached_axes if are_numbers else _axes)(shape[-form.ndim :], *settings)
    with devices.use(device):
        if mode == "random":
            windows = fractional.shuffled(axes, math.prod(planes), dtype, device)
        else:
            windows = fractional.pseudorandom(axes, _offsets(u, planes, form.ndim, device), dtype, device)
    return maxima(form, x, windows, return_indices)


fractional_max_pool2d, fractional_max_pool3d = (in_dimensions(_fractional_max_pool, n) for n in (2, 3))


def check_settings(
    kernel_size: object, size: object, ratio: object, alpha: object, mode: str, u: object
) -> None:
    """What can be checked without an input."""
    if (size is None) + (ratio is None) + (alpha is None) != 2:
        settings = {"output_size": size, "output_ratio": ratio, "alpha": alpha}
        given = [name for name, value in settings.items() if value is not None]
        raise ValueError(
            f"expected exactly one of output_size, output_ratio and alpha, "
            f"got {' and '.join(given) or 'none'}"
        )
    if alpha is not None and kernel_size is not None:
        raise ValueError(
            "alpha gives disjoint windows, which have no kernel_size; use output_ratio=1 / alpha with one"
        )
    checks.require_choice(mode, "mode", ("pseudorandom", "random"))
    if mode == "random" and u is not None:
        raise ValueError("expected no u with mode='random', whose windows follow from manual_seed alone")


def _axes(
    size: Shape, kernel: PerAxis | None, output: PerAxis | None, ratio: Ratio | None, alpha: Ratio | None
) -> tuple[Axis, ...]:
    ndim = len(size)
    if alpha is not None:
        factors = _numbers("alpha", alpha, ndim)
        if not all(1 < a <= n for a, n in zip(factors, size, strict=True)):
            raise ValueError(f"expected alpha above 1 and at most the spatial size {size}, got {alpha}")
        return tuple(Axis(n, math.floor(n / a * _SLACK), alpha=a) for n, a in zip(size, factors, strict=True))
    if ratio is not None:
        counts = tuple(
            math.floor(n * r * _SLACK)
            for n, r in zip(size, _numbers("output_ratio", ratio, ndim), strict=True)
        )
    else:
        counts = per_axis("output_size", output, ndim)
    widths = (0,) * ndim if kernel is None else per_axis("kernel_size", kernel, ndim)
    most = tuple(n - max(k, 1) + 1 for n, k in zip(size, widths, strict=True))
    if not all(1 <= m <= limit for m, limit in zip(counts, most, strict=True)):
        raise ValueError(
            f"expected an output size from 1 to {most} for spatial size {size} "
            f"and kernel_size {kernel}, got {counts}"
        )
    return tuple(map(Axis, size, counts, widths))


_cached_axes = functools.lru_cache(maxsize=512, typed=True)(_axes)


def _numbers(name: str, value: Any, ndim: int) -> list[float]:
    values = list(value) if np.iterable(value) else [value]
    if not all(isinstance(each, numbers.Real) for each in values):
        raise TypeError(f"expected {name} to be a number or {ndim} numbers, got {value!r}")
    if len(values) not in (1, ndim) or not all(map(math.isfinite, values)):
        raise ValueError(f"expected {name} to be one or {ndim} finite numbers, got {value!r}")
    # By way of its digits, so that a float32 0.7 is not 0.69999999.
    return [float(str(each) if isinstance(each, np.floating) else each) for each in values] * (
        ndim // len(values)
    )


def _offsets(u: Operand | None, planes: Shape, ndim: int, device: str) -> Array:
    """Return u as (planes, axes), with one row if all planes share it."""
    if u is None:
        return random.uniform((math.prod(planes), ndim), dtypes.float64, device)
    given = as_tensor(u, device).data if isinstance(u, Tensor) or devices.is_gpu_array(u) else np.asarray(u)
    if given.dtype not in dtypes.SUPPORTED:
        raise TypeError(f"expected numbers for u, got {u!r:.80}")
    if given.shape not in ((), (ndim,), (*planes, ndim), (*(1, *planes)[-2:], ndim)):
        raise ValueError(
            f"expected u to be a number, or of shape {(ndim,)} or {(*planes, ndim)}, got {given.shape}"
        )
    if given.dtype != dtypes.float32:
        given = given.astype(np.float64, copy=False)
    # Values that are already on a GPU are only clamped, so that the host need not wait.
    if devices.device_of(given) == CPU and (bad := given[~((given > 0) & (given < 1))]).size:
        raise ValueError(f"expected u between 0 and 1, both excluded, got {bad[0]}")
    return devices.to_device(given.reshape(-1, ndim) if given.ndim else given.repeat(ndim)[None], device)
