"""A tilted, astigmatic lens: code across several modules."""

import numpy

from tests.rebinding.programs import elements
from tests.rebinding.programs.elements import aperture, propagate


def loss(p):
    from numpy import array

    focus, astigmatism, angle, distance = p
    x, y = elements.grid(8)
    u, v = numpy.tensordot(elements.rotation(angle), array([x, y]), 1)
    field = aperture(8)
    field *= numpy.exp(1j * (focus * (u**2 + v**2) + astigmatism * (u**2 - v**2)))
    image = abs(propagate(field, distance)) ** 2
    return numpy.sum([image[3:5, 3:5].sum(), -image[2, 5]])


START = numpy.array([1.2, 0.7, 0.3, 2.0])
