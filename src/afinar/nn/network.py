"""Choosing how a model is run."""

from collections.abc import Callable
from typing import Any

from afinar.autograd.loss import Scores
from afinar.checkpoint import Checkpoint
from afinar.nn import llama
from afinar.nn.generic import Generic
from afinar.nn.lora import Lora
from afinar.nn.pack import Pack
from afinar.nn.precision import Precision

Network = Callable[[Pack], Scores]


def build_network(model: Checkpoint, skeleton: Any, lora: Lora, precision: Precision) -> Network:
    """Our own decoder where it is known to be equal, and the model's own code elsewhere."""
    if llama.fits(model, skeleton):
        return llama.Llama(model, skeleton, lora, precision)
    return Generic(model, lora, precision)
