"""Rigid registration of two pictures."""

import numpy as np
import scipy.ndimage as ndi

rows, columns = np.mgrid[:14, :14]
fixed = np.exp(-((rows - 6.0) ** 2 / 12 + (columns - 7.0) ** 2 / 5))
moving = np.exp(-((rows - 7.0) ** 2 / 9 + (columns - 6.0) ** 2 / 6))


def loss(p):
    c, s = np.cos(p[0]), np.sin(p[0])
    transform = np.eye(3)
    transform[:2, :2] = [[c, -s], [s, c]]
    transform[:2, 2] = p[1:]
    points = np.r_[np.indices(fixed.shape).reshape(2, -1) - 6.5, np.ones((1, fixed.size))]
    coordinates = (transform @ points)[:2] + 6.5
    warped = ndi.map_coordinates(moving, coordinates, mode="nearest").reshape(fixed.shape)
    warped = ndi.gaussian_filter(warped, 1.0)
    return -np.corrcoef(warped.ravel(), fixed.ravel())[0, 1]


START = np.array([0.13, 0.41, -0.27])
