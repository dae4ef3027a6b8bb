"""`numpy.linalg`, on tensors."""

from tapegraph.numpy.names import dispatching
from tapegraph.numpy.namespace import the_rest_of

__getattr__ = the_rest_of("numpy.linalg", dispatching)
