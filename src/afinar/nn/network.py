"""Choosing how a model is run."""

from afinar.checkpoint import Checkpoint
from afinar.nn import decoder
from afinar.nn.base import Network
from afinar.nn.generic import own_code
from afinar.nn.loading import skeleton_of
from afinar.nn.lora import Lora
from afinar.nn.precision import Compute

__all__ = ["Network", "build_network"]


def build_network(model: Checkpoint, compute: Compute, lora: Lora | None = None) -> Network:
    """Our own decoder where it is known to be equal, and the model's own code elsewhere.

    The network starts in evaluation mode.
    """
    skeleton = skeleton_of(model)
    if decoder.fits(model, skeleton):
        return decoder.Decoder(model, skeleton, compute, lora or {}).eval()
    return own_code(model, compute, lora or {})
