"""The parts of `optics`, in a module of their own."""

from functools import lru_cache
from math import cos, pi, sin

from numpy import array, exp, linspace, meshgrid, zeros
from numpy.fft import fft2, fftfreq, ifft2


@lru_cache
def grid(n):
    return meshgrid(linspace(-1, 1, n), linspace(-1, 1, n))


def aperture(n):
    x, y = grid(n)
    mask = zeros((n, n), dtype=complex)
    mask[x**2 + y**2 < 0.8] = 1
    return mask


def propagate(field, distance):
    f = fftfreq(len(field))
    return ifft2(fft2(field) * exp(-1j * pi * distance * (f[:, None] ** 2 + f**2)))


def rotation(angle):
    return array([[cos(angle), -sin(angle)], [sin(angle), cos(angle)]])
