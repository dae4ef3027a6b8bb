"""`scipy.spatial` on tensors. Only `distance` is differentiated."""

from tapegraph.numpy.namespace import the_rest_of
from tapegraph.scipy.spatial import distance as distance

__getattr__ = the_rest_of("scipy.spatial")
