"""Adam's update in one launch, since a dozen would take longer than a small model's whole step."""

import math
from pathlib import Path

from tapegraph.kernels import launcher
from tapegraph.kernels.devices import Array, xp_of
from tapegraph.kernels.launcher import Kernel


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
    xp = xp_of(weight)
    mean += rates[0] * (gradient - mean)
    square *= betas[1]
    square += rates[1] * gradient * gradient
    if largest:
        square = xp.maximum(largest[0], square, out=largest[0])
    weight -= step_size * mean / (xp.sqrt(square) / correction + eps)


_ADAM = Kernel(Path(__file__).with_suffix(".cu"))
