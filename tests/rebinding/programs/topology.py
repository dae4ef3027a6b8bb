"""The compliance of a heat sink, for topology optimisation."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

nx, ny = 4, 3
KE = np.array([[4, -1, -2, -1], [-1, 4, -1, -2], [-2, -1, 4, -1], [-1, -2, -1, 4]]) / 6
H = sp.diags([1.0, 2.0, 1.0], [-1, 0, 1], shape=(nx * ny, nx * ny)).tocsr()
Hs = np.asarray(H.sum(1)).ravel()


def loss(design):
    density = H @ design.flatten(order="F") / Hs
    nodes = np.zeros((nx * ny, 4), dtype=int)
    for ex in range(nx):
        for ey in range(ny):
            first = (ny + 1) * ex + ey
            nodes[ex * ny + ey] = [first, first + 1, first + ny + 2, first + ny + 1]
    rows, columns = np.repeat(nodes, 4, axis=1).ravel(), np.tile(nodes, 4).ravel()
    values = (KE.flatten()[np.newaxis].T * (1e-3 + density**3)).flatten(order="F")
    count = (nx + 1) * (ny + 1)
    K = sp.coo_matrix((values, (rows, columns)), shape=(count, count)).tocsc()
    free = np.setdiff1d(np.arange(count), [1, 2])
    load, u = np.full(count, 0.01), np.zeros(count)
    u[free] = spsolve(K[free, :][:, free], load[free])
    return load @ u


START = 0.3 + 0.5 * np.random.default_rng(0).random((ny, nx))
