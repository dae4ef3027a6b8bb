"""Fitting the Lotka-Volterra equations."""

import numpy as np
from scipy.integrate import solve_ivp

times = np.linspace(0, 2, 5)
counts = np.array([[1.0, 1.3, 1.6, 1.9, 1.8], [0.5, 0.6, 0.7, 1.0, 1.5]])


def rates(t, state, alpha, beta, gamma):
    prey, predators = state
    return [alpha * prey - beta * prey * predators, prey * predators - gamma * predators]


def loss(p):
    solution = solve_ivp(rates, (0, 2), [p[3], 0.5], args=tuple(p[:3]), t_eval=times, rtol=1e-9, atol=1e-11)
    return np.mean((solution.y - counts) ** 2)


START = np.array([1.1, 0.9, 1.0, 1.05])
