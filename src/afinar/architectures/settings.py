"""A config.json as GGUF metadata, and back.

In between stand *settings*: a flat config under Llama's keys, with every default filled in.
"""

import math

import numpy as np

from afinar import limits
from afinar.architectures.families import FAMILIES, Family, Setting, language_config
from afinar.architectures.metadata import Metadata, plain, scalar
from afinar.checkpoint import Json
from afinar.checkpoint.side_files import rope_parameters
from afinar.errors import InputError, refuse_any

_PATTERN = "attention.sliding_window_pattern"
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"


def of_config(config: Json, family: Family) -> Json:
    """The settings with which transformers would run this config."""
    config = language_config(config)
    settings = family.defaults | config
    settings |= {key: config[own] for key, own in family.spellings.items() if own in config}
    rope = rope_parameters(settings)
    if not all(isinstance(rope.get(kind, {}), dict) for kind in (_LOCAL, _GLOBAL)):
        raise InputError(f"config.json's rotary parameters are malformed: {rope!r:.200}.")
    if local := rope.get(_LOCAL):
        if local.get("rope_type", "default") != "default":
            raise InputError(
                "llama.cpp cannot scale the rotary embedding of windowed layers alone."
            )
        settings["rope_local_base_freq"] = local.get("rope_theta", 1e4)
    of_global_layers = {"rope_scaling": rope.get(_GLOBAL, rope), "rope_parameters": None}
    settings["rope_parameters"] = rope_parameters(settings | of_global_layers)
    return _completed(settings, family, "config.json lacks valid settings that GGUF needs")


def _completed(settings: Json, family: Family, heading: str) -> Json:
    width, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
    if isinstance(width, int) and isinstance(heads, int) and heads > 0:
        derived = {"num_key_value_heads": heads, "head_dim": width // heads}
        if "intermediate_size" in family.spellings:
            derived["intermediate_size"] = 4 * width
        given = {row.config_key for row in family.settings if settings.get(row.config_key)}
        settings |= {key: value for key, value in derived.items() if key not in given}
    problems = {
        f"{family.spellings.get(row.config_key, row.config_key)} is {settings.get(row.config_key)}"
        for row in family.settings
        if not _is_valid(settings.get(row.config_key), row)
    }
    refuse_any(sorted(problem.replace("is None", "is missing") for problem in problems), heading)
    limits.LAYERS.check(settings["num_hidden_layers"], "The model")
    return settings


def _is_valid(value: object, row: Setting) -> bool:
    if value is None:
        return row.optional
    if row.stored_as is np.float32:
        return isinstance(value, int | float) and 0 <= value < 1e38
    return type(value) is int and 0 < value < 2**32


def dimensions(settings: Json) -> dict[str, int]:
    """The sizes in which a family's table gives its tensors' shapes, but for the vocabulary."""
    head, inner = settings["head_dim"], settings["intermediate_size"]
    queries, keys = head * settings["num_attention_heads"], head * settings["num_key_value_heads"]
    return {
        "width": settings["hidden_size"],
        "positions": settings["max_position_embeddings"],
        "head": head,
        "queries": queries,
        "keys": keys,
        "queries_keys_values": queries + 2 * keys,
        "inner": inner,
        "gate_and_inner": 2 * inner,
    }


def to_metadata(settings: Json, family: Family) -> Metadata:
    """Keys lack the architecture's prefix."""
    refuse_any(
        _differences(settings, family),
        f"llama.cpp's {family.name} would not compute what this model does",
    )
    metadata = {
        row.gguf_key: row.stored_as(settings[row.config_key])
        for row in family.settings
        if settings.get(row.config_key) is not None
    }
    metadata["context_length"] = np.uint32(exact_context(settings, family))
    if family.global_every:
        metadata[_PATTERN] = np.uint32(_global_every(settings, family) or 0)
    return metadata


def exact_context(settings: Json, family: Family) -> int:
    """How far llama.cpp agrees with the model: for some families it ignores a sliding window."""
    has_window = any(row.config_key == "sliding_window" for row in family.settings)
    ignored = settings.get("sliding_window") if has_window and not family.global_every else None
    return int(min(settings["max_position_embeddings"], ignored or math.inf))


def _differences(settings: Json, family: Family) -> list[str]:
    problems = [
        f"{key} is {settings[key]}, and llama.cpp takes it to be {allowed[0]}"
        for key, allowed in family.assumed.items()
        if settings.get(key) is not None and settings[key] not in allowed
    ]
    width, queries = settings["hidden_size"], dimensions(settings)["queries"]
    if not family.free_head_size and queries != width:
        problems.append(f"the heads add up to {queries}, and llama.cpp needs the width, {width}")
    if family.depth_of_27b:
        given, inferred = settings["query_pre_attn_scalar"], _attention_scalar(settings, family)
        if given != inferred:
            problems.append(
                f"query_pre_attn_scalar is {given}, and from {settings['num_hidden_layers']} "
                f"layers llama.cpp infers {inferred}"
            )
    if family.global_every and not _global_every(settings, family):
        problems.append("layer_types is irregular, and llama.cpp makes every nth layer global")
    return problems


def _attention_scalar(settings: Json, family: Family) -> int:
    if settings["num_hidden_layers"] == family.depth_of_27b:
        return int(settings["hidden_size"] // settings["num_attention_heads"])
    return int(settings["head_dim"])


def _global_every(settings: Json, family: Family) -> int | None:
    """The period of the layers that see the whole context; None if they have none."""
    usual = settings.get("sliding_window_pattern") or family.global_every or 1
    if not (isinstance(usual, int) and 0 < usual < 2**32):
        raise InputError(f"config.json's sliding_window_pattern should be a period, not {usual}.")
    depth = settings["num_hidden_layers"]
    kinds = settings.get("layer_types") or _layer_types(depth, usual)
    return next((n for n in (usual, *range(1, depth + 2)) if kinds == _layer_types(depth, n)), None)


def implied_layer_types(config: Json) -> list[str] | None:
    """Each layer's kind of attention, where the config leaves that to its family's rule."""
    config = language_config(config)
    periods = {family.model_type: family.global_every for family in FAMILIES}
    usual, depth = periods.get(config.get("model_type", "")), config.get("num_hidden_layers")
    if not (usual and depth) or config.get("layer_types"):
        return None
    return _layer_types(depth, config.get("sliding_window_pattern") or usual)


def _layer_types(depth: int, period: int) -> list[str]:
    return [_LOCAL if (layer + 1) % period else _GLOBAL for layer in range(depth)]


def from_metadata(metadata: Metadata, family: Family, tensor_count: int) -> Json:
    """The settings with which llama.cpp would run a file. Keys lack the architecture's prefix."""
    settings = {key: allowed[0] for key, allowed in family.assumed.items()}
    for row in family.settings:
        value = scalar(metadata, row.gguf_key, float if row.stored_as is np.float32 else int)
        if value is None:
            value = family.gguf_defaults.get(row.config_key)
        if settings.get(row.config_key) is None:
            settings[row.config_key] = (value or None) if row.optional else value
    settings = _completed(settings, family, "its metadata lacks valid settings")
    if (depth := settings["num_hidden_layers"]) > tensor_count:
        raise InputError(f"it has {tensor_count} tensors, too few for {depth} layers.")
    if family.depth_of_27b:
        settings["query_pre_attn_scalar"] = _attention_scalar(settings, family)
    if family.global_every:
        settings["layer_types"] = _stored_layer_types(metadata, settings, family.global_every)
        settings["sliding_window"] = (
            settings["sliding_window"] or settings["max_position_embeddings"]
        )
    return settings


def _stored_layer_types(metadata: Metadata, settings: Json, usual: int) -> list[str]:
    depth = settings["num_hidden_layers"]
    if not settings["sliding_window"]:
        return _layer_types(depth, 1)
    if getattr(metadata.get(_PATTERN), "shape", None) == (depth,):
        return [_LOCAL if windowed else _GLOBAL for windowed in plain(metadata[_PATTERN])]
    return _layer_types(depth, scalar(metadata, _PATTERN, int, usual) or depth + 1)


def to_config(settings: Json, family: Family) -> Json:
    config = {"architectures": [family.model_class], "model_type": family.model_type, **settings}
    if family.spellings:
        del config["head_dim"], config["num_key_value_heads"]
    return {family.spellings.get(key, key): value for key, value in config.items()}
