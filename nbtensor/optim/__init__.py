"""Optimizers with PyTorch's names and arguments. A step makes one fused pass over each parameter."""

from nbtensor.optim import lr_scheduler
from nbtensor.optim._adam import Adam, AdamW
from nbtensor.optim._optimizer import Optimizer
from nbtensor.optim._sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "lr_scheduler"]
