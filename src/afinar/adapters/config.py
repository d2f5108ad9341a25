"""PEFT's adapter_config.json: the options that decide what an adapter's tensors mean."""

import math
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from afinar.checkpoint import Checkpoint, Json
from afinar.checkpoint.side_files import ADAPTER_CONFIG
from afinar.errors import InputError, refuse_any

_READ = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("fan_in_fan_out", "trainable_token_indices", "init_lora_weights", "ensure_weight_tying"),
    "target_parameters",
}
# These act only in training, or say what the tensors' own names say again.
_HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "target_modules", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "bias", "lora_bias", "use_dora", "eva_config"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
}
# The other initialisers also rewrite the base, so their adapters do not fit the published one.
_PLAIN_INITIALISERS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class LoraConfig:
    rank: int
    alpha: float
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    rank_stabilised: bool
    fan_in_fan_out: bool
    trainable_tokens: Sequence[int] | Mapping[str, Sequence[int]]
    keeps_tie: bool
    classifies: bool
    target_parameters: Sequence[str] = ()

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters)

    def key_of(self, name: str) -> str:
        """What the patterns below are matched with, for a tensor: its module, as a rule."""
        return name if self.targets_parameter(name) else name.rpartition(".")[0]

    def rank_of(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.rank))

    def scale_of(self, module: str) -> float:
        rank, alpha = self.rank_of(module), _by_pattern(self.alpha_pattern, module, self.alpha)
        return float(alpha / (math.sqrt(rank) if self.rank_stabilised else rank))

    def tokens_of(self, module: str) -> Sequence[int]:
        tokens = self.trainable_tokens
        return _by_pattern(tokens, module, []) if isinstance(tokens, Mapping) else tokens


def is_adapter(model: Checkpoint) -> bool:
    return ADAPTER_CONFIG in model.files


def read_config(adapter: Checkpoint) -> LoraConfig:
    if not is_adapter(adapter):
        raise InputError(f"{adapter.name} is not an adapter: it has no {ADAPTER_CONFIG}.")
    config = adapter.files.json(ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA":
        raise InputError(f"{adapter.name} is a {config.get('peft_type')} adapter, not a LoRA one.")
    unknown = [f"{key}: {config[key]}" for key in config if config[key] and not _is_known(key)]
    if (initialiser := config.get("init_lora_weights", True)) not in _PLAIN_INITIALISERS:
        unknown.append(f"init_lora_weights: {initialiser}")
    refuse_any(unknown, f"{adapter.name} uses options that afinar cannot fold")
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    if rank is None or alpha is None:
        raise InputError(f"{adapter.name}'s r and lora_alpha should be numbers: {rank}, {alpha}.")
    return LoraConfig(
        rank=rank,
        alpha=alpha,
        rank_pattern=config.get("rank_pattern") or {},
        alpha_pattern=config.get("alpha_pattern") or {},
        rank_stabilised=bool(config.get("use_rslora")),
        fan_in_fan_out=bool(config.get("fan_in_fan_out")),
        trainable_tokens=config.get("trainable_token_indices") or [],
        keeps_tie=bool(config.get("ensure_weight_tying")),
        classifies=config.get("task_type") == "SEQ_CLS",
        target_parameters=config.get("target_parameters") or (),
    )


def new_config(
    *,
    rank: int,
    alpha: float,
    targets: set[str],
    modules: set[str],
    fan_in_fan_out: bool,
    parameters: Set[str] = frozenset(),
    mixture: Set[str] = frozenset(),
) -> Json:
    """The config of a plain LoRA adapter on `targets`, among all of a causal language model's
    `modules`; and on `parameters`, among the experts and routers of its `mixture`.

    `origin.with_base` fills in its base.
    """
    # In a mixture, PEFT takes these words to mean the experts too.
    modules = modules | ({"gate", "gate_proj", "up_proj", "down_proj"} if mixture else set())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None,
        "revision": None,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": fan_in_fan_out,
        "target_modules": _shortest(targets, modules),
    }
    if parameters:
        config["target_parameters"] = _shortest(parameters, mixture, words=2)
    return config


def _shortest(targets: Set[str], names: Set[str], words: int = 1) -> list[str]:
    """PEFT matches the ends of names: the last words do, unless another name shares them."""

    def end(name: str) -> str:
        return ".".join(name.split(".")[-words:])

    taken = set(map(end, names - targets))
    return sorted({target if end(target) in taken else end(target) for target in targets})


def _is_known(key: str) -> bool:
    """Unsloth notes how it trained, under keys of its own."""
    return key in _READ or key in _HARMLESS or key.startswith("unsloth")


def _by_pattern(patterns: Mapping[str, Any], module: str, default: Any) -> Any:
    """The value of the first pattern that matches the end of the module's name, as in PEFT."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"{ADAPTER_CONFIG} has a bad pattern '{pattern}': {error}.") from None
    return default
