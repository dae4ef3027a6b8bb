"""Fitting a line that an instrument has broadened, on a sloping background."""

import numpy as np
from scipy import fft, integrate, signal


def loss(p):
    energy = np.linspace(-3, 3, 21)
    line = np.vectorize(lambda e: p[1] / ((e - p[0]) ** 2 + p[1] ** 2))(energy)
    offsets = np.arange(-3, 4) / 3
    offsets /= p[2]
    response = np.exp(-(offsets**2))
    model = signal.fftconvolve(line, response / response.sum(), mode="same")
    model += np.c_[np.ones(21), energy] @ p[3:]
    residual = model - np.exp(-(energy**2))
    return integrate.simpson(residual**2, x=energy) + np.sum(fft.dct(residual, norm="ortho")[8:] ** 2)


START = np.array([0.2, 0.7, 0.6, 0.05, -0.02])
