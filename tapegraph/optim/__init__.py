"""Optimizers."""

from tapegraph.optim.optimizer import Optimizer
from tapegraph.optim.rules import SGD, Adam

__all__ = ["SGD", "Adam", "Optimizer"]
