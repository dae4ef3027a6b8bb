"""Acoustic waves in a layered medium: a class with buffers."""

import numpy as np


class Solver:
    def __init__(self, speed, dx=10.0, dt=1e-3):
        self.courant = (np.asarray(speed, dtype=np.float64) * dt / dx) ** 2
        self.now, self.old = np.zeros(speed.shape), np.zeros(speed.shape)
        self.lap = np.empty_like(self.now)
        self.damping = np.ones(speed.shape)
        for i in np.arange(3):
            self.damping[-1 - i] *= np.exp(-((0.1 * (3 - i)) ** 2))

    def step(self, source):
        u, lap = self.now, self.lap
        lap.fill(0.0)
        lap[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        self.old *= -1
        self.old += 2 * u + self.courant * lap
        self.old[2, 4] += source
        self.old *= self.damping
        self.now, self.old = self.old, self.now


def ricker(times, frequency):
    if not isinstance(times, np.ndarray):
        raise TypeError("times must be an array")
    a = (np.pi * frequency * (times - 1 / frequency)) ** 2
    return (1 - 2 * a) * np.exp(-a)


def loss(speed):
    solver, steps = Solver(speed * 1000), 12
    wavelet, traces = ricker(np.arange(steps) * 1e-3, 200.0), np.zeros((steps, speed.shape[1]))
    for t in range(steps):
        solver.step(wavelet[t])
        traces[t] = solver.now[1]
    return 0.5 * np.linalg.norm(traces - 0.01) ** 2


START = 3 + np.random.default_rng(0).random((8, 9))
