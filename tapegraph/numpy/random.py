"""`numpy.random`, whose functions draw NumPy's numbers and give them as tensors."""

from tapegraph.numpy.namespace import the_rest_of

__getattr__ = the_rest_of("numpy.random")
