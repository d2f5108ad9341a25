"""Checkpoints that other tools stored quantized, as codes beside their scales."""

from afinar.checkpoint import Checkpoint
from afinar.errors import InputError


def regroup(model: Checkpoint) -> Checkpoint:
    """The model with one logical tensor for each weight. Codes must never pass for weights."""
    if scheme := model.config.get("quantization_config"):
        method = scheme.get("quant_method", "an unnamed scheme")
        raise InputError(f"The model is quantized with {method}, which afinar cannot decode.")
    return model
