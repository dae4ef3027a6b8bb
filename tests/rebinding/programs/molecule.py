"""The energy of a charged chain, with bonds, angles and pairs."""

import math

import numpy as np
from scipy.special import erfc

charges = np.array([0.4, -0.4, 0.3, -0.3, 0.0])


def angle(a, b, c):
    u, v = a - b, c - b
    return math.acos(np.dot(u, v) / math.sqrt(np.dot(u, u) * np.dot(v, v)))


def loss(flat):
    x = flat.reshape(-1, 3)
    n, energy = len(x), 0.0
    for i in range(n - 1):
        energy += 50 * (math.hypot(*(x[i + 1] - x[i])) - 1.0) ** 2
    energy += math.fsum(5 * (angle(*x[i : i + 3]) - math.radians(109.5)) ** 2 for i in range(n - 2))
    i, j = np.triu_indices(n, 2)
    r = np.linalg.norm(x[i] - x[j], axis=1)
    per_atom = np.zeros(n)
    np.add.at(per_atom, i, 4 * (r**-12 - r**-6) + charges[i] * charges[j] * erfc(0.3 * r) / r)
    return energy + per_atom.sum()


START = (np.arange(5)[:, None] * [0.8, 0, 0] + 0.6 * np.random.default_rng(1).random((5, 3))).ravel()
