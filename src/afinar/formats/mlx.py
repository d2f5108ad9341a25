"""mlx-lm's adapters, read as the PEFT adapters that compute the same."""

import re
from dataclasses import replace

from afinar.adapters.folding import KEY_PREFIX
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.names import embedding_name
from afinar.checkpoint.side_files import ADAPTER_CONFIG, dump_json
from afinar.checkpoint.views import transposed
from afinar.errors import InputError

_KEY = re.compile(r"(.+)\.(lora_a|lora_b|m)")
_OF_LINEAR = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
_OF_EMBEDDING = {"lora_a": "lora_embedding_A", "lora_b": "lora_embedding_B"}


def as_peft(model: Checkpoint) -> Checkpoint:
    """Any other model is returned as it is. mlx-lm keeps each factor transposed."""
    if b'"lora_parameters"' not in model.files.get(ADAPTER_CONFIG, b""):
        return model
    theirs = model.files.json(ADAPTER_CONFIG)
    match theirs["lora_parameters"]:
        case {"rank": int(rank), "scale": int(scale) | float(scale)}:
            pass
        case other:
            raise InputError(f"mlx-lm's lora_parameters need a rank and a scale: {other!r:.80}.")
    tensors, modules = {}, set()
    for name, tensor in model.items():
        if found := _KEY.fullmatch(name):
            modules.add(module := found[1])
            roles = _OF_EMBEDDING if embedding_name([f"{module}.weight"]) else _OF_LINEAR
            if found[2] not in roles or len(tensor.shape) > 2:
                raise InputError(f"afinar cannot fold {name}: experts, or DoRA on an embedding.")
            name = f"{module}.{roles[found[2]]}"
            tensor = transposed(tensor) if len(tensor.shape) == 2 else tensor
        tensors[KEY_PREFIX + name] = tensor
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": theirs.get("model"),
        "r": rank,
        "lora_alpha": scale * rank,
        "use_dora": theirs.get("fine_tune_type") == "dora" or bool(theirs.get("use_dora")),
        "target_modules": sorted(modules),
        # Where the embedding is also the head, mlx-lm's adapter changes both.
        "ensure_weight_tying": bool(
            embedding_name(name.replace("lora_a", "weight") for name in model)
        ),
    }
    files = model.files.replacing({ADAPTER_CONFIG: dump_json(config)})
    return replace(model, tensors=tensors, files=files)
