"""Quantizing a model."""

from afinar.api.load import load
from afinar.api.options import Model, command, options
from afinar.checkpoint import Checkpoint
from afinar.errors import choose
from afinar.quantization import presets


@options
class QuantizeOptions:
    model: Model
    """The model to quantize."""
    type: str
    """A llama.cpp preset, for a .gguf output: q8_0 or q4_0."""

    def __post_init__(self) -> None:
        choose(presets.PRESETS, self.type.lower(), "quantization type")


@command(QuantizeOptions)
def quantize(options: QuantizeOptions) -> Checkpoint:
    """Quantize a model. Nothing is computed until the result is saved or read."""
    return presets.quantize(load(options.model), options.type.lower())
