"""A model's tensors under GGUF's names and in its layout, and back."""

from collections.abc import Mapping

import numpy as np

from afinar.architectures.families import Family
from afinar.architectures.settings import completed
from afinar.checkpoint import Json, Tensor
from afinar.checkpoint.views import take_rows
from afinar.errors import InputError, refuse_any

_RECOMPUTED = "rotary_emb.inv_freq"  # a buffer in old checkpoints that no runtime reads
_ROTATED = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}


def to_gguf(tensors: Mapping[str, Tensor], config: Json, family: Family) -> dict[str, Tensor]:
    names = _names(config, family)
    kept = [name for name in tensors if not name.endswith(_RECOMPUTED)]
    problems = [f"{name} has no place in it" for name in kept if name not in names]
    needed = [name for name in names if name.endswith(".weight")]
    if config.get("tie_word_embeddings", True):
        needed.remove("lm_head.weight")
    problems += [f"{name} is missing" for name in needed if name not in tensors]
    refuse_any(problems, f"The model does not fit GGUF's {family.name} architecture")
    return {
        new: _reorder(new, tensors[old], config, family, interleave=True)
        for old, new in names.items()
        if old in tensors
    }


def from_gguf(tensors: Mapping[str, Tensor], config: Json, family: Family) -> dict[str, Tensor]:
    names = {new: old for old, new in _names(config, family).items()}
    refuse_any(
        [name for name in tensors if name not in names],
        f"The file has tensors that are not part of the {family.name} architecture",
    )
    return {
        names[name]: _reorder(name, tensor, config, family, interleave=False)
        for name, tensor in tensors.items()
    }


def _names(config: Json, family: Family) -> dict[str, str]:
    """transformers' tensor names to GGUF's."""
    return {
        f"{old.format(layer)}.{kind}": f"{new.format(layer)}.{kind}"
        for layer in range(config.get("num_hidden_layers", 0))
        for old, new in family.modules.items()
        for kind in ("weight", "bias")
    }


def _reorder(name: str, tensor: Tensor, config: Json, family: Family, interleave: bool) -> Tensor:
    """Within each Q and K head of size d, GGUF's rows 2j and 2j + 1 are rows j and j + d/2."""
    heads_key = _ROTATED.get(name.split(".")[-2])
    if not (family.interleaved_rotary and heads_key):
        return tensor
    config = completed(config)
    heads, size = config[heads_key], config["head_dim"]
    if tensor.shape[:1] != (heads * size,):
        raise InputError(f"{tensor.label} is {list(tensor.shape)}, not {heads} heads of {size}.")
    order = np.arange(heads * size).reshape(heads, 2, size // 2).transpose(0, 2, 1).ravel()
    return take_rows(tensor, order if interleave else np.argsort(order))
