"""llama.cpp's presets: the type that llama-quantize gives each tensor of a model."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from afinar.checkpoint import Json
from afinar.checkpoint.side_files import text_config

_IN_LAYER = re.compile(r"blk\.(\d+)\.(\w+)\.weight")
_LAYERS_OF_70B = 80


@dataclass(frozen=True)
class Site:
    """What a rule may ask about a tensor and its model."""

    layer: int
    layers: int
    queries_per_key: int
    has_importance: bool

    @property
    def is_early(self) -> bool:
        return self.layer < self.layers // 8

    @property
    def is_favoured(self) -> bool:
        """The first and last eighths of the layers, and every third between them."""
        is_late = self.layer >= 7 * self.layers // 8
        return self.is_early or is_late or (self.layer - self.layers // 8) % 3 == 2


Rule = Callable[[Site], str]


@dataclass(frozen=True)
class Preset:
    body: str
    head: str = "q6_k"
    """For the output projection, or the embedding that doubles as one: errors there cost most."""
    rules: Mapping[str, Rule] = field(default_factory=dict)
    """By the tensor's role in its layer."""


def _always(kind: str) -> Rule:
    return lambda site: kind


def _medium(body: str) -> Preset:
    def rule(site: Site) -> str:
        return "q6_k" if site.is_favoured else body

    return Preset(body, rules={"attn_v": rule, "ffn_down": rule})


def _without_offsets(body: str, with_offsets: str) -> Preset:
    def rule(site: Site) -> str:
        return with_offsets if site.has_importance and site.is_early else body

    return Preset(body, rules={"ffn_down": rule})


PRESETS = {
    "f32": Preset("f32", head="f32"),
    "f16": Preset("f16", head="f16"),
    "bf16": Preset("bf16", head="bf16"),
    "q8_0": Preset("q8_0", head="q8_0"),
    "q6_k": Preset("q6_k"),
    "q5_k_m": _medium("q5_k"),
    "q5_k_s": Preset("q5_k"),
    "q5_1": Preset("q5_1"),
    "q5_0": _without_offsets("q5_0", "q5_1"),
    "q4_k_m": _medium("q4_k"),
    "q4_k_s": Preset(
        "q4_k",
        rules={
            "attn_v": lambda site: "q5_k" if site.layer < 4 else "q4_k",
            "ffn_down": lambda site: "q5_k" if site.is_early else "q4_k",
        },
    ),
    "q4_1": Preset("q4_1"),
    "q4_0": _without_offsets("q4_0", "q4_1"),
    "q3_k_l": Preset(
        "q3_k", rules=dict.fromkeys(("attn_v", "attn_output", "ffn_down"), _always("q5_k"))
    ),
    "q3_k_m": Preset(
        "q3_k",
        rules={
            "attn_v": lambda site: "q5_k" if site.layer < 2 else "q4_k",
            "attn_output": _always("q4_k"),
            "ffn_down": lambda site: "q5_k" if site.layer < site.layers // 16 else "q4_k",
        },
    ),
    "q3_k_s": Preset("q3_k"),
    "q2_k": Preset(
        "q2_k",
        rules={
            "attn_v": lambda site: "q4_k" if site.queries_per_key >= 4 else "q3_k",
            "attn_output": _always("q3_k"),
            "ffn_down": _always("q3_k"),
        },
    ),
}


def types_of(
    preset: Preset, gguf_names: list[str], config: Json, has_importance: bool
) -> dict[str, str]:
    """The type of each of a model's matrices, by their GGUF names, before any fallback."""
    head = "output.weight" if "output.weight" in gguf_names else "token_embd.weight"
    in_layers = list(filter(None, map(_IN_LAYER.fullmatch, gguf_names)))
    layers = len({match[1] for match in in_layers})
    config = text_config(config)
    heads = config.get("num_attention_heads", 1)
    sharing = heads // (config.get("num_key_value_heads") or heads)
    # Eight heads share a 70B model's values, so more bits for them cost next to nothing.
    is_70b = layers == _LAYERS_OF_70B and (sharing > 1 or config.get("model_type") == "qwen2")

    types = {name: preset.head if name == head else preset.body for name in gguf_names}
    for match in in_layers:
        role = "attn_v" if match[2] == "attn_qkv" else match[2]
        site = Site(int(match[1]), layers, sharing, has_importance)
        kind = preset.rules[role](site) if role in preset.rules else preset.body
        is_raised = is_70b and role == "attn_v" and kind in ("q3_k", "q4_k")
        types[match[0]] = "q5_k" if is_raised else kind
    return types
