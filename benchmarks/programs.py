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
    return [
        rng.normal(0, 0.1, (32, 10)),
        rng.standard_normal((rows, 32)),
        np.eye(10)[rng.integers(10, size=rows)],
    ]


def phase(xp: Any, angles: Any, amplitude: Any, target: Any) -> Any:
    return xp.sum((xp.abs(xp.fft.fft2(amplitude * xp.exp(1j * angles))) ** 2 - target) ** 2)


def phase_inputs(rng: np.random.Generator, is_small: bool) -> Arrays:
    side = 512 if is_small else 2048
    amplitude, target, angles = rng.random((3, side, side))
    return [2 * np.pi * angles, amplitude / side, target]


def mixture(xp: Any, parameters: Any, samples: Any) -> Any:
    """The negative log-likelihood of Gaussians. A row has one's means, log deviations and log weight."""
    means, spreads, weights = parameters[:, :8], parameters[:, 8:16], parameters[:, 16]
    scaled = (samples[:, None, :] - means) * xp.exp(-spreads)
    logs = weights - xp.sum(spreads, 1) - 0.5 * xp.sum(scaled**2, 2)
    top = xp.amax(logs, 1, keepdims=True)
    return xp.log(xp.sum(xp.exp(weights))) - xp.mean(top[:, 0] + xp.log(xp.sum(xp.exp(logs - top), 1)))


def mixture_inputs(rng: np.random.Generator, is_small: bool) -> Arrays:
    return [rng.normal(0, 0.5, (32, 17)), rng.standard_normal((20_000 if is_small else 500_000, 8))]


def option(xp: Any, volatilities: Any, draws: Any) -> Any:
    """The price of an Asian call, by Monte Carlo, under a volatility that varies with time and price."""

    def step(price: Any, total: Any, volatility: Any, draw: Any) -> Any:
        local = volatility * price**-0.5
        price = price * xp.exp((0.03 - 0.5 * local**2) / 50 + local * draw / 50**0.5)
        return price, total + price

    start = 1 + 0 * draws[0], 0 * draws[0]
    return xp.mean(xp.clip(xp.loop(50, step, start, each=(volatilities, draws))[1] / 50 - 1, 0, None))


def option_inputs(rng: np.random.Generator, is_small: bool) -> Arrays:
    return [rng.uniform(0.15, 0.25, 50), rng.standard_normal((50, 2**15 if is_small else 2**20))]


def splat(xp: Any, blobs: Any, grid: Any, target: Any) -> Any:
    """The error of a picture that is a sum of blobs. A row has one's place, log width and colour."""
    across, down = grid[None, :, None] - blobs[:, 0], grid[:, None, None] - blobs[:, 1]
    weights = xp.exp(-(across**2 + down**2) * xp.exp(-2 * blobs[:, 2]))
    return xp.mean((weights @ blobs[:, 3:] - target) ** 2)


def splat_inputs(rng: np.random.Generator, is_small: bool) -> Arrays:
    side, count = (128, 200) if is_small else (512, 1000)
    blobs = np.column_stack([rng.random((count, 2)), rng.uniform(-4, -3, count), rng.random((count, 3))])
    return [blobs, np.linspace(0, 1, side), rng.random((side, side, 3))]
