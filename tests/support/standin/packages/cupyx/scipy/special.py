"""`cupyx.scipy.special`: SciPy's functions on the stand-in's arrays."""

import functools

import cupy
import numpy as np
from cupy._array import compute


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    import scipy.special

    real = getattr(scipy.special, name)
    return cupy.ufunc(real) if isinstance(real, np.ufunc) else functools.partial(compute, name, real)
