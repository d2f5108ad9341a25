"""llama.cpp's presets: the type that llama-quantize gives each tensor of a model."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from afinar.architectures.families import family_of
from afinar.architectures.settings import of_config
from afinar.checkpoint import Json

_IN_LAYER = re.compile(r"blk\.(\d+)\.(\w+)\.weight")
_LAYERS_OF_70B = 80
_EMBEDDINGS = ["token_embd.weight", "per_layer_token_embd.weight"]
_ROLES = {"attn_qkv": "attn_v", "attn_kv_b": "attn_v"}
_ROLES |= {"ffn_down_exps": "ffn_down", "ffn_down_shexp": "ffn_down"}
_COARSE = ("q2_k", "q3_k", "q4_k")


@dataclass(frozen=True)
class Site:
    """What a rule may ask about a tensor and its model."""

    layer: int
    layers: int
    """For values, these two count only the layers that have any."""
    queries_per_key: int
    has_importance: bool
    experts: int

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
    embedding: str | None = None
    """For one that is not the head, if it is not to be like the body."""
    experts: str | None = None
    """For a mixture's routed experts. A preset that has this is for mixtures alone."""

    @property
    def bulk(self) -> str:
        """The type that most of the weights get."""
        return self.experts or self.body

    @property
    def is_iq2(self) -> bool:
        """llama-quantize has other rules for these in 70B models and in mixtures."""
        return self.body.startswith("iq2")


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


def _if_shared(shared: str, otherwise: str) -> Rule:
    """Values that four or more query heads share are few, and worth more bits."""
    return lambda site: shared if site.queries_per_key >= 4 else otherwise


def _if_early(early: str, otherwise: str) -> Rule:
    return lambda site: early if site.is_early else otherwise


def _iq4(body: str) -> Preset:
    def down(site: Site) -> str:
        return "q5_k" if site.is_early and not site.has_importance else body

    return Preset(body, rules={"attn_v": _if_shared("q5_k", body), "ffn_down": down})


def _iq3_m() -> Preset:
    def down(site: Site) -> str:
        return "q4_k" if site.is_early or (site.experts == 8 and site.is_favoured) else "iq3_s"

    rules = {"attn_v": _always("q4_k"), "attn_output": _always("q4_k"), "ffn_down": down}
    return Preset("iq3_s", rules=rules)


def _iq3_xxs() -> Preset:
    def values(site: Site) -> str:
        return _if_shared("q4_k", "iq3_xxs" if site.has_importance else "iq3_s")(site)

    def down(site: Site) -> str:
        return "iq3_xxs" if site.has_importance else _if_early("q4_k", "q3_k")(site)

    rules = {"attn_v": values, "attn_output": _always("iq3_s"), "ffn_down": down}
    rules |= dict.fromkeys(("attn_q", "attn_k"), _always("iq2_s"))
    return Preset("iq3_xxs", "q5_k", rules, embedding="iq3_s")


def _iq2(body: str, raised: str, output: str) -> Preset:
    rules: dict[str, Rule] = {
        "attn_v": lambda site: "q4_k" if site.experts >= 4 else _if_shared("q4_k", raised)(site),
        "attn_output": _always(output),
        "ffn_down": _if_early(raised, body),
    }
    return Preset(body, "q5_k", rules, embedding=raised)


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
            "ffn_down": _if_early("q5_k", "q4_k"),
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
            "attn_v": _if_shared("q4_k", "q3_k"),
            "attn_output": _always("q3_k"),
            "ffn_down": _always("q3_k"),
        },
    ),
    "mxfp4_moe": Preset("q8_0", head="q8_0", experts="mxfp4"),
    "iq4_nl": _iq4("iq4_nl"),
    "iq4_xs": _iq4("iq4_xs"),
    "iq3_m": _iq3_m(),
    "iq3_s": Preset("iq3_s", rules={"attn_v": _if_shared("q4_k", "iq3_s")}),
    "iq3_xxs": _iq3_xxs(),
    "iq2_m": _iq2("iq2_s", raised="iq3_s", output="iq3_s"),
    "iq2_s": _iq2("iq2_xs", raised="iq3_s", output="iq3_s"),
    "iq2_xs": _iq2("iq2_xs", raised="q2_k", output="iq2_xs"),
    "iq2_xxs": _iq2("iq2_xxs", raised="q2_k", output="iq2_xxs"),
}


def types_of(
    preset: Preset, gguf_names: list[str], config: Json, has_importance: bool
) -> dict[str, str]:
    """The type of each of a model's matrices, by their GGUF names, before any fallback."""
    heads = ["output.weight"] if "output.weight" in gguf_names else _EMBEDDINGS
    family = family_of(config)
    settings = of_config(config, family)
    layers, experts = settings["num_hidden_layers"], settings.get("num_experts") or 0
    in_layers = filter(None, map(_IN_LAYER.fullmatch, gguf_names))
    roles = {match[0]: (int(match[1]), _ROLES.get(match[2], match[2])) for match in in_layers}
    values, downs = (_turns(roles, role) for role in ("attn_v", "ffn_down"))
    sharing = settings["num_attention_heads"] // settings["num_key_value_heads"]
    sharing *= (0, "attn_v") in roles.values()  # llama-quantize asks the first layer
    # Eight heads share a 70B model's values, so more bits for them cost next to nothing.
    has_70b = family.name == "qwen2" or (family.name == "llama" and sharing > 1)
    is_70b = has_70b and layers == _LAYERS_OF_70B and not preset.is_iq2

    types = {name: preset.head if name in heads else preset.body for name in gguf_names}
    types |= {n: preset.embedding or preset.body for n in _EMBEDDINGS if n in types.keys() - heads}
    for name, (layer, role) in roles.items():
        site = Site(layer, layers, sharing, has_importance, experts)
        if name in values:
            site = replace(site, layer=values[name], layers=len(values))
        elif name in downs and preset.is_iq2:  # there, a shared expert counts as a further layer
            site = replace(site, layer=downs[name])
        kind = preset.rules[role](site) if role in preset.rules else preset.body
        if preset.experts and name.endswith("_exps.weight"):
            kind = preset.experts
        if is_70b and role == "attn_v" and kind in ("q3_k", "q4_k"):
            kind = "q5_k"
        types[name] = _with_eight_experts(preset, role, kind) if experts == 8 else kind
    return types


def _turns(roles: Mapping[str, tuple[int, str]], role: str) -> dict[str, int]:
    """The tensors of one role, numbered in the order in which llama-quantize meets them."""
    ordered = sorted((layer, name) for name, (layer, own) in roles.items() if own == role)
    return {name: turn for turn, (_, name) in enumerate(ordered)}


def _with_eight_experts(preset: Preset, role: str, kind: str) -> str:
    """Beside Mixtral's experts, more bits for attention cost next to nothing."""
    if role in ("attn_k", "attn_v") and preset.body not in ("f32", "f16", "bf16"):
        return "q4_k" if preset.is_iq2 else "q8_0"
    if role != "attn_output" or not (preset.body in _COARSE or preset.body.startswith("iq")):
        return kind
    return preset.body if preset is PRESETS["q3_k_l"] else "q5_k"  # llama-quantize forgets that one
