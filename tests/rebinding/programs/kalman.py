"""The likelihood of a constant-velocity track, by a Kalman filter."""

import numpy as np
from scipy import linalg, stats

measurements = np.cumsum(np.random.default_rng(0).normal(0.5, 0.3, (8, 1)), axis=0)


def loss(params):
    q, r, drag = params
    dt = 0.5
    F = linalg.expm(np.array([[0, 1], [0, -drag]]) * dt)
    Q = q * np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]])
    H, R = np.array([[1.0, 0.0]]), np.diag([r**2])
    x, P = np.zeros(2), np.eye(2)
    log_likelihoods = np.empty(len(measurements))
    for k, z in enumerate(measurements):
        x, P = F.dot(x), F @ P @ F.T + Q
        S = H.dot(P).dot(H.T) + R
        log_likelihoods[k] = stats.multivariate_normal.logpdf(z, mean=H @ x, cov=S)
        K = P @ H.T @ linalg.inv(S)
        x += K @ (z - H @ x)
        P -= K @ H @ P
    return -log_likelihoods.sum()


START = np.array([0.4, 0.3, 0.2])
