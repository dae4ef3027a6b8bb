"""Softmax and its logarithm along one axis."""

from pathlib import Path

import numpy as np

from tapegraph.kernels.common import WARP
from tapegraph.kernels.devices import Array
from tapegraph.kernels.elementwise import widen
from tapegraph.kernels.launcher import Kernel

_BLOCK = 256
_LONGEST_ROW_FOR_A_WARP = 1024


def softmax(x: Array, axis: int, log: bool = False) -> Array:
    rows = x.swapaxes(axis, -1)
    length = rows.shape[-1]
    team = WARP if length <= _LONGEST_ROW_FOR_A_WARP else _BLOCK
    y = _SOFTMAX(rows, length, Log=log, Team=team, size=x.size // max(length, 1) * team, block=_BLOCK)
    return y.swapaxes(axis, -1)


def _softmax_twin(x: Array, length: int, Log: bool, Team: int) -> Array:
    x = widen(x)
    top = x.max(axis=-1, keepdims=True)
    top[top == -np.inf] = 0
    shifted = x - top
    powers = np.exp(shifted)
    total = powers.sum(axis=-1, keepdims=True)
    total[total == 0] = 1
    return shifted - np.log(total) if Log else powers / total


_SOFTMAX = Kernel(Path(__file__).with_suffix(".cu"), twin=_softmax_twin)
