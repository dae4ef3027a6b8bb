"""Array programs, written as for NumPy. Each is a loss of its first array, and gets its library as `xp`.

`xp.loop` and `xp.add_inside` stand for what the libraries spell differently: JAX scans, and PyTorch compiles
one step of a loop.
"""

from typing import Any

import numpy as np

Arrays = list[np.ndarray]


def tv(xp: Any, u: Any, noisy: Any) -> Any:
    across, down = u[:-1, 1:] - u[:-1, :-1], u[1:, :-1] - u[:-1, :-1]
    return xp.sum((u - noisy) ** 2) + 0.1 * xp.sum(xp.sqrt(across**2 + down**2 + 1e-4))


def tv_inputs(rng: np.random.Generator, is_small: bool) -> Arrays:
    side = 2048 if is_small else 4096
    return list(rng.random((2, side, side)))


def pairs(xp: Any, points: Any, charges: Any) -> Any:
    squares = xp.sum((points[:, None, :] - points[None, :, :]) ** 2, -1) + 0.5
    sixth = squares**-3
    return xp.sum(4 * (sixth**2 - sixth) + charges[:, None] * charges[None, :] / xp.sqrt(squares))


def pairs_inputs(rng: np.random.Generator, is_small: bool) -> Arrays:
    count = 2048 if is_small else 8192
    return [rng.uniform(0, 20, (count, 3)), rng.uniform(-1, 1, count)]


def wave(xp: Any, speed: Any, start: Any) -> Any:
    def step(before: Any, u: Any, factor: Any) -> Any:
        laplacian = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u
        return u, 2 * u - before + factor * laplacian

    return xp.sum(xp.loop(200, step, (start, start), 0.25 * speed**2)[1] ** 2)


def wave_inputs(rng: np.random.Generator, is_small: bool) -> Arrays:
    """The speeds, and a pulse."""
    side = 256 if is_small else 1024
    line = np.exp(-(np.linspace(-12, 12, side) ** 2))
    return [rng.uniform(0.9, 1.1, (side, side)), np.outer(line, line)]


def heat(xp: Any, k: Any, start: Any) -> Any:
    def step(u: Any, k: Any) -> Any:
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return (xp.add_inside(u, k * (around - 4 * u[1:-1, 1:-1])),)

    return xp.sum(xp.loop(100, step, (start * 1.0,), k)[0] ** 2)


def heat_inputs(rng: np.random.Generator, is_small: bool) -> Arrays:
    side = 256 if is_small else 1024
    return [rng.uniform(0.1, 0.2, (side - 2, side - 2)), rng.random((side, side))]


def softfit(xp: Any, weights: Any, features: Any, labels: Any) -> Any:
    scores = features @ weights
    powers = xp.exp(scores - xp.amax(scores, 1, keepdims=True))
    return -xp.mean(xp.sum(labels * xp.log(powers / xp.sum(powers, 1, keepdims=True)), 1))


def softfit_inputs(rng: np.random.Generator, is_small: bool) -> Arrays:
    """The weights, the features and one-hot labels."""
    rows = 10**5 if is_small else 10**6
    return [rng.normal(0, 0.1, (32, 10)), rng.standard_normal((rows, 32)), np.eye(10)[rng.integers(10, size=rows)]]


def phase(xp: Any, angles: Any, amplitude: Any, target: Any) -> Any:
    return xp.sum((xp.abs(xp.fft.fft2(amplitude * xp.exp(1j * angles))) ** 2 - target) ** 2)


def phase_inputs(rng: np.random.Generator, is_small: bool) -> Arrays:
    side = 512 if is_small else 2048
    amplitude, target, angles = rng.random((3, side, side))
    return [2 * np.pi * angles, amplitude / side, target]
