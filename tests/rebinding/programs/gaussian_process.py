"""The negative log marginal likelihood of a Gaussian process."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist

rng = np.random.default_rng(0)
X = rng.random((12, 2))
y = np.sin(3 * X[:, 0]) + X[:, 1]


def matern(a, b, lengths):
    r = np.sqrt(3) * cdist(a / lengths, b / lengths)
    return (1 + r) * np.exp(-r)


def loss(theta):
    theta = np.exp(np.asarray(theta))
    K = theta[0] * matern(X, X, theta[1:3])
    K[np.diag_indices_from(K)] += theta[3]
    L, lower = cho_factor(K, lower=True)
    return 0.5 * y @ cho_solve((L, lower), y) + np.log(np.diag(L)).sum() + len(y) / 2 * np.log(2 * np.pi)


START = np.array([0.1, -0.5, -0.2, -3.0])
