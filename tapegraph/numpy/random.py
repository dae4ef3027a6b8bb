"""`numpy.random`, whose functions draw NumPy's numbers and give them as tensors."""

import functools

import numpy as np

from tapegraph.numpy.namespace import the_rest_of
from tapegraph.numpy.sampling import RandomState as RandomState
from tapegraph.numpy.sampling import default_rng as default_rng
from tapegraph.numpy.sampling import drawing

__getattr__ = the_rest_of("numpy.random", functools.partial(drawing, np.random))
