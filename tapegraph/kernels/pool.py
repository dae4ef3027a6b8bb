"""Max pooling over the last axes of an array. A window's *winner* is the tap of its largest element."""

from pathlib import Path

import numpy as np

from tapegraph.kernels import dtypes
from tapegraph.kernels.devices import Array, Shape, xp_of
from tapegraph.kernels.elementwise import keep, widen
from tapegraph.kernels.launcher import Kernel
from tapegraph.kernels.window import Window


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    """Each window's maximum, and its winner in the narrowest dtype that holds every tap."""
    y, winners = _MAX_POOL(x, window, shape=_resized(x, window.output), Tap=np.min_scalar_type(window.taps))
    return y, winners


def to_winners(y: Array, winners: Array, window: Window) -> Array:
    """An array of the input's shape, with each window's value added at its winner."""
    return _TO_WINNERS(y, winners, window, shape=_resized(y, window.input))


def from_winners(x: Array, winners: Array, window: Window) -> Array:
    """The element of `x` at each window's winner: the adjoint of `to_winners`."""
    return _FROM_WINNERS(x, winners, window, shape=winners.shape)


def flat_indices(winners: Array, window: Window) -> Array:
    """Each winner's row-major position in its input plane."""
    xp, taps = xp_of(winners), winners.astype(np.int64)
    flat, step = xp.zeros_like(taps), 1
    for axis in range(-1, -len(window.input) - 1, -1):
        starts = xp.arange(window.output[axis]) * window.stride[axis] - window.padding[axis]
        starts = starts.reshape(-1, *[1] * (-1 - axis))
        flat += (starts + taps % window.kernel[axis] * window.dilation[axis]) * step
        taps //= window.kernel[axis]
        step *= window.input[axis]
    return flat


def _resized(array: Array, spatial: Shape) -> Shape:
    return (*array.shape[: -len(spatial)], *spatial)


def _max_pool_twin(x: Array, window: Window) -> tuple[Array, Array]:
    x = widen(x)
    y = np.full(_resized(x, window.output), -np.inf, x.dtype)
    for _, outputs, inputs in window.tap_slices:
        np.maximum(y[outputs], x[inputs], out=y[outputs])
    has_nan = np.isnan(y).any()
    # Earlier taps score higher, so a running maximum finds the first match without a branch.
    score = np.zeros(y.shape, np.min_scalar_type(window.taps))
    for tap, outputs, inputs in window.tap_slices:
        matches = x[inputs] == y[outputs]
        if has_nan:
            matches |= np.isnan(x[inputs])
        np.maximum(score[outputs], matches * score.dtype.type(window.taps - tap), out=score[outputs])
    return y, window.taps - score


def _to_winners_twin(y: Array, winners: Array, window: Window) -> Array:
    x = np.zeros(_resized(y, window.input), dtypes.accumulator(y.dtype))
    for tap, outputs, inputs in window.tap_slices:
        x[inputs] += widen(keep(y[outputs], winners[outputs] == tap))
    return x


def _from_winners_twin(x: Array, winners: Array, window: Window) -> Array:
    y = np.empty(winners.shape, x.dtype)
    for tap, outputs, inputs in window.tap_slices:
        np.copyto(y[outputs], x[inputs], where=winners[outputs] == tap)
    return y


_SOURCE = Path(__file__).with_suffix(".cu")
_MAX_POOL = Kernel(_SOURCE, "max_pool", twin=_max_pool_twin)
_TO_WINNERS = Kernel(_SOURCE, "to_winners", twin=_to_winners_twin)
_FROM_WINNERS = Kernel(_SOURCE, "from_winners", twin=_from_winners_twin)
