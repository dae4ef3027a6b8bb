"""Sends NumPy's own functions, called on tensors, to our ops."""

from tapegraph.dispatch import protocols as protocols
