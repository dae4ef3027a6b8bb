"""The optimizers' rules. On a GPU one launch serves many tensors, since each would cost more than its work.

A rule's settings begin with the gradient's sign, the weight decay that is added to it, and the rate.
"""

import array
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tapegraph.kernels import copying, devices, launcher, recording
from tapegraph.kernels.binding import Struct
from tapegraph.kernels.common import address
from tapegraph.kernels.devices import Array
from tapegraph.kernels.elementwise import widen
from tapegraph.kernels.launcher import Kernel

SGD, ADAM, RMSPROP = range(3)

_MOST_TENSORS, _MOST_STATES, _SETTINGS, _BLOCK, _IN_FLIGHT = 64, 3, 8, 256, 4
_NEVER = struct.pack("q", 2**62)  # as a first block
_CACHED_ELEMENTS = 2**16


class Job(NamedTuple):
    weight: Array
    gradient: Array
    states: Sequence[Array | None]  # row-major, in the dtype of the weight's arithmetic; None if not kept


def update(rule: int, jobs: list[Job], advance: recording.Fill) -> None:
    """Change weights of one dtype and device, and their states. `advance` gives this step's settings."""

    def padded() -> Sequence[float]:
        return [*advance(), *[0.0] * _SETTINGS][:_SETTINGS]

    settings, live = recording.live(padded, _SETTINGS, np.float64)
    if not launcher.launches(jobs[0].weight):
        for job in jobs:
            _update_on_host(rule, job, settings)
        return
    fixed, none = (
        Struct.of_bytes(struct.pack(f"{_SETTINGS}d", *settings)),
        devices.xp_of(jobs[0].weight).empty(0, jobs[0].weight.dtype),
    )
    for start in range(0, len(jobs), _MOST_TENSORS):
        given = jobs[start : start + _MOST_TENSORS]
        packed: list[Any] = [
            (copying.packed(job.weight), copying.packed(job.gradient), *job.states) for job in given
        ]
        table, blocks = array.array("Q"), array.array("Q", [0])
        for row in packed:
            table.extend([0 if x is None else address(x) for x in row])
            table.extend([0] * (2 + _MOST_STATES - len(row)) + [row[0].size])
            blocks.append(blocks[-1] - (-row[0].size // (_BLOCK * _IN_FLIGHT)))
        size, spare = blocks.pop() * _BLOCK, _MOST_TENSORS - len(given)
        tensors = Struct.of_bytes(
            table.tobytes() + bytes(8 * (3 + _MOST_STATES) * spare) + blocks.tobytes() + _NEVER * spare
        )
        _UPDATE(tensors, fixed, live, out=none, size=size, block=_BLOCK, Rule=rule)
        for job, (weight, *_) in zip(given, packed, strict=True):
            if weight is not job.weight:
                job.weight[...] = weight


def _update_on_host(rule: int, job: Job, settings: Sequence[float]) -> None:
    """In place, and on as much at a time as a CPU's cache holds."""
    sign, decay, rate, *rest = settings
    weight, gradient = np.atleast_1d(job.weight, job.gradient)
    states = [x if x is None else np.atleast_1d(x) for x in job.states]
    many = max(1, _CACHED_ELEMENTS * len(weight) // max(weight.size, 1))
    for start in range(0, len(weight), many):
        part = slice(start, start + many)
        w, g = widen(own := weight[part]), widen(gradient[part])
        g = g if sign > 0 else -g
        _RULES[rule](
            w, g + decay * w if decay else g, [x if x is None else x[part] for x in states], rate, *rest
        )
        if w is not own:
            own[...] = w


def _sgd(w: Array, g: Array, states: list[Array], rate: float, *settings: float) -> None:
    momentum, gain, is_nesterov, *_ = settings
    if (velocity := states[0]) is not None:
        velocity *= momentum
        velocity += gain * g
        g = g + momentum * velocity if is_nesterov else velocity
    w -= rate * g


def _adam(w: Array, g: Array, states: list[Array], rate: float, *settings: float) -> None:
    """`rate` and `eps` hold the corrections for the moments' start at 0."""
    (mean_rate, square_rate, eps, shrink, *_), (mean, square, largest) = settings, states
    work = g - mean
    work *= mean_rate
    mean += work
    np.multiply(g, square_rate, out=work)
    work *= g
    square *= 1 - square_rate
    square += work
    np.sqrt(square if largest is None else np.maximum(largest, square, out=largest), out=work)
    work += eps
    np.divide(mean, work, out=work)
    work *= rate
    if shrink != 1:
        w *= shrink
    w -= work


def _rmsprop(w: Array, g: Array, states: list[Array], rate: float, *settings: float) -> None:
    (square_rate, eps, momentum, *_), (square, mean, velocity) = settings, states
    square *= 1 - square_rate
    square += square_rate * g * g
    if mean is not None:
        mean += square_rate * (g - mean)
        square = np.maximum(square - mean * mean, 0)  # rounding can take a steady gradient's below 0
    g = g / (np.sqrt(square) + eps)
    if velocity is not None:
        velocity *= momentum
        velocity += g
    w -= rate * (g if velocity is None else velocity)


_RULES = _sgd, _adam, _rmsprop
_UPDATE = Kernel(Path(__file__).with_suffix(".cu"))
