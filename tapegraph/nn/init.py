"""PyTorch's ways to fill a weight. Each writes in place and returns it, and `manual_seed` governs all."""

import functools
import math
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import numpy as np

from tapegraph.backend import devices, dtypes
from tapegraph.engine.create import asarray
from tapegraph.engine.tensor import Tensor
from tapegraph.ops import checks
from tapegraph.ops.arrays import random
from tapegraph.utils.errors import named

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

P = ParamSpec("P")

_LINEAR = ["linear", "sigmoid", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))]
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def _filling(fill: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Decorate an initialiser, so that it also takes `weight.data`, as PyTorch's code often passes."""

    @functools.wraps(fill)
    def call(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        if not (isinstance(x, Tensor) or devices.is_array(x)):
            raise TypeError(f"expected a tensor to fill, got {type(x).__name__}")
        return fill(asarray(x), *args, **kwargs)

    return named(call)


@_filling
def constant_(x: Tensor, /, val: float) -> Tensor:
    """Fill with `val`."""
    return x.assign(val)


@_filling
def zeros_(x: Tensor, /) -> Tensor:
    """Fill with 0."""
    return x.assign(0)


@_filling
def ones_(x: Tensor, /) -> Tensor:
    """Fill with 1."""
    return x.assign(1)


@_filling
def eye_(x: Tensor, /) -> Tensor:
    """Fill a matrix with the identity, so that a linear layer passes on as many features as it can."""
    if x.ndim != 2:
        raise ValueError(f"expected a matrix, got shape {x.shape}")
    return x.assign(np.eye(len(x), x.shape[1]))


@_filling
def dirac_(x: Tensor, /, groups: int = 1) -> Tensor:
    """Fill a convolution's weight so that each of its `groups` passes on as many channels as it can."""
    if x.ndim < 3 or len(x) % checks.count(groups, "groups"):
        raise ValueError(f"expected a weight (O, C, *kernel) with O a multiple of {groups}, got {x.shape}")
    weight = np.zeros(x.shape)
    centre: tuple[Any, ...] = ..., *[n // 2 for n in x.shape[2:]]
    weight[centre] = np.tile(np.eye(len(x) // groups, x.shape[1]), (groups, 1))
    return x.assign(weight)


@_filling
def uniform_(x: Tensor, /, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Fill with uniform numbers from `a` up to `b`."""
    return x.assign(random.rand(x.shape, dtype=dtypes.accumulator(x.dtype), device=x.device) * (b - a) + a)


@_filling
def normal_(x: Tensor, /, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Fill with normal numbers of that `mean` and standard deviation."""
    return x.assign(random.randn(x.shape, dtype=dtypes.accumulator(x.dtype), device=x.device) * std + mean)


@_filling
def trunc_normal_(
    x: Tensor, /, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Tensor:
    """Normal, given that the value is from `a` to `b`. Those are values, not multiples of `std`."""
    from scipy import stats

    if not (a < b and std > 0):
        raise ValueError(f"expected a < b and std > 0, got {a}, {b} and {std}")
    shares = random.rand(x.shape, dtype=dtypes.float64, device="cpu").data
    return x.assign(np.asarray(stats.truncnorm.ppf(shares, (a - mean) / std, (b - mean) / std, mean, std)))


@_filling
def xavier_uniform_(x: Tensor, /, gain: float = 1.0) -> Tensor:
    """Uniform, with a variance of `gain**2` over the mean of the fans (Glorot and Bengio, 2010)."""
    bound = gain * math.sqrt(6 / (sum(_fans(x)) or 1))
    return uniform_(x, -bound, bound)


@_filling
def xavier_normal_(x: Tensor, /, gain: float = 1.0) -> Tensor:
    """Normal, with the variance of `xavier_uniform_`."""
    return normal_(x, std=gain * math.sqrt(2 / (sum(_fans(x)) or 1)))


@_filling
def kaiming_uniform_(
    x: Tensor, /, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Uniform, with a variance of the squared gain over a fan (He et al., 2015). `a` is the leak."""
    bound = math.sqrt(3) * _kaiming_deviation(x, a, mode, nonlinearity)
    return uniform_(x, -bound, bound)


@_filling
def kaiming_normal_(
    x: Tensor, /, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Normal, with the variance of `kaiming_uniform_`."""
    return normal_(x, std=_kaiming_deviation(x, a, mode, nonlinearity))


@_filling
def orthogonal_(x: Tensor, /, gain: float = 1.0) -> Tensor:
    """`gain` times a random matrix with orthonormal rows, or columns if those are fewer. Later axes merge."""
    rows, columns = len(x), _fans(x)[0]
    q, r = np.linalg.qr(
        random.randn(max(rows, columns), min(rows, columns), dtype="float64", device="cpu").data
    )
    q *= gain * np.sign(np.diag(r))  # QR's own choice of signs is not uniform
    return x.assign((q.T if rows < columns else q).reshape(x.shape))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps a signal's size through that activation. `param` is a leaky ReLU's slope."""
    gains = _GAINS | {"leaky_relu": math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))}
    checks.require_choice(nonlinearity, "nonlinearity", gains)
    return gains[nonlinearity]


def _fans(x: Tensor) -> tuple[int, int]:
    if x.ndim < 2:
        raise ValueError(f"expected a weight with at least two axes, got shape {x.shape}")
    return math.prod(x.shape[1:]), x.shape[0] * math.prod(x.shape[2:])


_calculate_fan_in_and_fan_out = _fans  # PyTorch's name, which models call although it is private


def _kaiming_deviation(x: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    checks.require_choice(mode, "mode", ("fan_in", "fan_out"))
    return calculate_gain(nonlinearity, a) / math.sqrt(_fans(x)[mode == "fan_out"] or 1)
