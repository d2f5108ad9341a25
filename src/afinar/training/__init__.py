"""One training loop, for language models and for any other `torch.nn.Module`."""

from afinar.objectives.protocol import Loss
from afinar.training.checkpoints import Checkpoints
from afinar.training.history import History
from afinar.training.loop import Validation, fit

__all__ = ["Checkpoints", "History", "Loss", "Validation", "fit"]
