"""Tensors, the tape and the backward pass. Read in this order: state, tensor, op, record, graph, backward."""
