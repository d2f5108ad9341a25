"""Which of a model's layers are quantized, by the names that transformers has for them.

Its loader expects codes in every linear layer that the config does not set aside. That includes a
tied head, which no file holds, and layers that it has renamed.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from afinar.adapters.names import as_loaded
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.names import natural_order

_FAMILIAR = {"llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt2"}
_OTHER_HEADS = (
    *("lm_head", "lm_head.out_proj", "decoder", "vocab_projector", "proj_out", "pred_layer.proj"),
    *("output_projection", "unembedding_projection", "embed_out", "lm_loss", "head", "output"),
)
"""How the names of tied heads end."""


@dataclass(frozen=True)
class Layers:
    quantized: list[str]
    plain: list[str]
    tied: str | None
    """A regular expression for a head that is not stored, and may not be called `lm_head`."""
    model_type: str

    def names(self, modules: Iterable[str]) -> list[str]:
        """Each as it is stored, which is what vLLM goes by, and as transformers has it."""
        both = {name for module in modules for name in (module, as_loaded(module, self.model_type))}
        return sorted(both, key=natural_order)


def of(model: Checkpoint) -> Layers:
    model_type = model.config.get("model_type") or ""
    matrices = {
        name.removesuffix(".weight"): tensor
        for name, tensor in model.items()
        if len(tensor.shape) == 2 and name.endswith(".weight")
    }
    quantized = [module for module, tensor in matrices.items() if tensor.encoding]
    plain = [module for module, tensor in matrices.items() if not tensor.encoding]
    heads = [head for head in _OTHER_HEADS if not any(name.endswith(head) for name in quantized)]
    tied = f".*({'|'.join(map(re.escape, heads))})$"
    return Layers(quantized, [*plain, "lm_head"], None if is_familiar(model) else tied, model_type)


def is_familiar(model: Checkpoint) -> bool:
    """Whether it is a plain language model of a family whose folders are known to load."""
    kinds = model.config.get("architectures") or ()
    return (
        model.config.get("model_type") in _FAMILIAR
        and "vision_config" not in model.config
        and all(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in kinds)
    )
