"""An Ollama Modelfile for a GGUF file."""

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.side_files import GENERATION_CONFIG

_SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}


def modelfile(model: Checkpoint, gguf_file_name: str) -> bytes:
    """The text of a Modelfile that lies beside the GGUF file."""
    generation = model.files.json(GENERATION_CONFIG)
    lines = [f"FROM ./{gguf_file_name}"]
    lines += [
        f"PARAMETER {name} {generation[key]}"
        for key, name in _SAMPLING.items()
        if generation.get(key) is not None
    ]
    return "".join(f"{line}\n" for line in lines).encode()
