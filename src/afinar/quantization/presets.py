"""llama.cpp's presets: which block type each tensor of a model gets."""

from dataclasses import dataclass

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.dtypes import FLOAT16, FLOAT32
from afinar.checkpoint.mapping import derive
from afinar.checkpoint.names import embedding_name, head_name
from afinar.codecs import ggml
from afinar.errors import choose


@dataclass(frozen=True)
class Preset:
    body: str
    head: str
    """For the output projection, or the embedding that doubles as one: errors there cost most."""


PRESETS = {"q8_0": Preset("q8_0", "q8_0"), "q4_0": Preset("q4_0", "q8_0")}


def quantize(model: Checkpoint, preset_name: str) -> Checkpoint:
    preset = choose(PRESETS, preset_name, "quantization type")
    head = head_name(model) or embedding_name(model)
    tensors, warnings = {}, []
    for name, tensor in model.items():
        kind = ggml.BLOCK_TYPES[preset.head if name == head else preset.body]
        if len(tensor.shape) < 2:
            tensors[name] = tensor.astype(FLOAT32)
        elif tensor.width % kind.length:
            tensors[name] = tensor.astype(FLOAT16)
            warnings.append(
                f"{name} is stored as float16: its rows of {tensor.width} are not a multiple of "
                f"{kind.name}'s block of {kind.length}."
            )
        else:
            tensors[name] = ggml.encode(tensor, kind)
    if any(tensor.encoding for tensor in model.values()):
        warnings.append(f"{model.name} is already quantized, and the two errors will add up.")
    return derive(
        "quantize",
        [model],
        {"type": preset_name},
        tensors=tensors,
        files=model.files,
        name=f"{model.name} as {preset_name}",
        warnings=warnings,
    )
