"""A config.json as GGUF metadata, and back."""

from afinar.architectures.families import Family
from afinar.architectures.metadata import Metadata, plain
from afinar.checkpoint import Json
from afinar.errors import InputError, refuse_any


def to_metadata(config: Json, family: Family) -> Metadata:
    config = completed(config)
    refuse_any(
        sorted({row.config_key for row in family.settings if row.config_key not in config}),
        "config.json lacks settings that GGUF needs",
    )
    rope = _rope_parameters(config)
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise InputError(f"Rotary scaling '{scaling}' cannot be written as GGUF.")
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise InputError(
            f"llama.cpp runs {family.name} with SiLU, and this model has {activation}."
        )
    return {
        f"{family.name}.{row.gguf_key}": row.stored_as(config[row.config_key])
        for row in family.settings
    }


def from_metadata(metadata: Metadata, family: Family) -> Json:
    config = {"architectures": [family.model_class], "model_type": family.model_types[0]}
    for row in family.settings:
        if (key := f"{family.name}.{row.gguf_key}") in metadata:
            config.setdefault(row.config_key, plain(metadata[key]))
    return completed(config)


def completed(config: Json) -> Json:
    """The config with the defaults that transformers would fill in."""
    given = {key: value for key, value in config.items() if value is not None}
    defaults: Json = {"rope_theta": _rope_parameters(config).get("rope_theta", 10000.0)}
    if heads := given.get("num_attention_heads"):
        defaults |= {"num_key_value_heads": heads, "head_dim": given.get("hidden_size", 0) // heads}
    return defaults | given


def _rope_parameters(config: Json) -> Json:
    return config.get("rope_parameters") or config.get("rope_scaling") or {}
