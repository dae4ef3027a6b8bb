"""Advection and diffusion on a lattice, written for CuPy alone."""

import cupy as cp
import numpy as np
from cupyx.scipy.ndimage import uniform_filter


class Lattice:
    def __init__(self, shape, xp=cp):
        self.xp, self.directions = xp, [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)]
        self.weights = xp.array([1 / 3] + [1 / 6] * 4)
        self.f = xp.zeros((5, *shape))

    def step(self, velocity, tau):
        density = self.f.sum(axis=0)
        for k, (dy, dx) in enumerate(self.directions):
            equilibrium = self.weights[k] * density * (1 + 3 * (dy * velocity[0] + dx * velocity[1]))
            self.f[k] = self.xp.roll(self.f[k] + (equilibrium - self.f[k]) / tau, (dy, dx), axis=(0, 1))


def loss(velocity):
    velocity = cp.asarray(velocity)
    lattice = Lattice(velocity.shape[1:])
    lattice.f[:, 2, 2] = lattice.weights
    for _ in range(3):
        lattice.step(velocity, 0.8)
    return cp.sum(uniform_filter(lattice.f.sum(axis=0), 3) ** 2 * cp.linspace(0, 1, 5))


START = 0.1 * np.random.default_rng(0).random((2, 5, 5))
