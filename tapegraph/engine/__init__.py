"""Tensors, the tape and the backward pass.

Read in this order: node, tensor, op, record, graph, backward. docs/architecture.md follows one op through
them, and explains the terms.
"""
