"""Adam's update in one launch, since a dozen would take longer than a small model's whole step."""

import math
from pathlib import Path
from typing import Any

from tapegraph.kernels import launcher
from tapegraph.kernels.devices import Array, xp_of
from tapegraph.kernels.launcher import Kernel

_CACHED_ELEMENTS = 2**16


def update(
    weight: Array,
    gradient: Array,
    moments: list[Array],
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
) -> None:
    """Change `weight` and `moments` in place: the mean, the square, and for AMSGrad its maximum."""
    mean, square, *largest = moments
    rates, step_size, correction = (
        (1 - betas[0], 1 - betas[1]),
        lr / (1 - betas[0] ** step),
        math.sqrt(1 - betas[1] ** step),
    )
    out = weight, mean, square, moments[-1]
    if launcher.launches(weight) and all(each.flags.c_contiguous for each in out):
        _ADAM(gradient, *rates, step_size, correction, eps, bool(largest), out=out)
        return
    xp, rows = xp_of(weight), len(weight) if weight.ndim else 1
    many = rows if launcher.launches(weight) else max(1, _CACHED_ELEMENTS * rows // max(weight.size, 1))
    for start in range(0, rows, many or 1):  # in place, and on as much as a CPU's cache holds
        part: Any = slice(start, start + many) if weight.ndim else None
        w, m, s, top, g = (each[part] for each in (*out, gradient))
        work = g - m
        work *= rates[0]
        m += work
        xp.multiply(g, rates[1], out=work)
        work *= g
        s *= betas[1]
        s += work
        xp.sqrt(xp.maximum(top, s, out=top) if largest else s, out=work)
        work += eps * correction
        xp.divide(m, work, out=work)
        work *= step_size * correction
        w -= work


_ADAM = Kernel(Path(__file__).with_suffix(".cu"))
