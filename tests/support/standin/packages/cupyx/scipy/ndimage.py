"""`cupyx.scipy.ndimage`: SciPy's functions on the stand-in's arrays, each as one launch."""

import functools

from cupy._array import compute


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    import scipy.ndimage

    return functools.partial(compute, name, getattr(scipy.ndimage, name))
