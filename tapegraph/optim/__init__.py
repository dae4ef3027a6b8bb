"""Optimizers, and schedules for their rates."""

from tapegraph.optim import lr_scheduler
from tapegraph.optim.optimizer import Optimizer
from tapegraph.optim.rules import SGD, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
