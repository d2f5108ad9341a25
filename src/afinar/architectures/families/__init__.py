"""The model families that can be written to GGUF and read from it: a file for each, or for kin."""

from afinar.architectures.families import (
    bert,
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    olmo,
    phi,
    qwen,
    qwen35,
)
from afinar.architectures.family import Family
from afinar.architectures.metadata import Metadata, scalar
from afinar.checkpoint import Json
from afinar.errors import InputError

_FILES = (
    *(llama, qwen, qwen35, gemma, gemma4, gpt_oss, granite),
    *(olmo, lfm2, glm, deepseek, phi, gpt2, bert),
)
FAMILIES: tuple[Family, ...] = tuple(family for file in _FILES for family in file.FAMILIES)

MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
"""Models that keep a language model beside other towers, with its usual type."""


def language_config(config: Json) -> Json:
    """The config of the language model, which is all of it unless the model is multimodal."""
    text, kind = config.get("text_config"), str(config.get("model_type"))
    if isinstance(text, dict) and kind in MULTIMODAL:
        tie = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
        text = {**text, "model_type": text.get("model_type") or MULTIMODAL[kind], **tie}
    else:
        text = config
    return qwen.without_vision(text, config.get("vision_config"))


def family_of(config: Json) -> Family:
    if not config:
        raise InputError("A GGUF file needs the model's config.json, and this model has none.")
    text = language_config(config)
    kin = [family for family in FAMILIES if family.model_type == text.get("model_type")]
    if not kin:
        known = dict.fromkeys([*(family.model_type for family in FAMILIES), *MULTIMODAL])
        raise InputError(
            f"Models of type '{text.get('model_type')}' cannot be written as GGUF. "
            f"These can: {', '.join(known)}."
        )
    return next((f for f in kin if f.config_marker and text.get(f.config_marker)), kin[0])


def family_in(metadata: Metadata) -> Family:
    """The family as which a file is read."""
    name = scalar(metadata, "general.architecture", str)
    if not (kin := [family for family in FAMILIES if family.name == name]):
        known = ", ".join(dict.fromkeys(family.name for family in FAMILIES))
        raise InputError(f"GGUF architecture '{name}' cannot be read. These can: {known}.")
    marked = (f for f in kin if f.gguf_marker and scalar(metadata, f"{name}.{f.gguf_marker}", int))
    return next(marked, kin[0])
