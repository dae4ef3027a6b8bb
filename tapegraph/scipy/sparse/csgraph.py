"""`scipy.sparse.csgraph`. Nothing here is differentiated, but it takes our matrices if they are untracked."""

from tapegraph.numpy.namespace import the_rest_of

__getattr__ = the_rest_of("scipy.sparse.csgraph")
