"""Ptychography in CuPy's `xp` style, for either kind of array."""

import cupy as cp
import numpy as np

positions = [(0, 0), (0, 2), (2, 0), (2, 2)]
measured = np.random.default_rng(0).random((4, 4, 4))


def forward(sample, probe):
    xp = cp.get_array_module(sample)
    waves = xp.empty((len(positions), *probe.shape), dtype=xp.complex128)
    for k, (row, column) in enumerate(positions):
        xp.multiply(sample[row : row + 4, column : column + 4], probe, out=waves[k])
    return xp.fft.fft2(waves, norm="ortho")


def loss(phase):
    xp = cp.get_array_module(phase)
    assert isinstance(phase, xp.ndarray)
    r = xp.arange(4) - 1.3
    probe = xp.exp(-(r[:, None] ** 2 + r**2) / 4)
    return xp.sum((xp.abs(forward(xp.exp(1j * phase), probe)) - xp.asarray(measured)) ** 2)


START = np.random.default_rng(1).random((6, 6))
