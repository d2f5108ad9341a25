"""The config for layers that get new numbers, when slices are stacked or layers dropped."""

from collections.abc import Sequence
from dataclasses import replace

from afinar.architectures.family import GLOBAL
from afinar.architectures.settings import implied_layer_types
from afinar.checkpoint import Checkpoint, Json, SideFiles
from afinar.checkpoint.layers import restacked, stated_depth
from afinar.checkpoint.side_files import CONFIG, text_config, with_setting
from afinar.errors import InputError, refuse_any

LEADING_COUNTS = {
    "max_window_layers": "use_sliding_window",
    "first_k_dense_replace": "n_routed_experts",
    "num_dense_layers": "num_experts",
}
"""Settings that say how many of the first layers are of another kind, if a second one is set."""

PER_LAYER_INPUT = "hidden_size_per_layer_input"
"""Set if tensors outside the stack have a slice for each layer, as Gemma's small models do."""

_BY_POSITION = (
    *("scale_attn_by_inverse_layer_idx", PER_LAYER_INPUT, "cross_attention_layers"),
    *("mlp_only_layers", "moe_layers", "attention_types", "attn_layer_period"),
    *("hybrid_layer_ids", "attn_layer_indices", "index_layers"),
    "ple_layer_ids",
)
"""Settings by which a layer's number decides what it does."""

_LISTS = ("full_attn_idxs", "local_layer_ids")
_PERIODS = ("sliding_window_pattern", "full_attention_interval", "global_attn_every_n_layers")
"""More of them, which `layer_types` overrules."""

BORROWING, _OVERRIDES = "num_kv_shared_layers", "per_layer_config"


def renumbered(files: SideFiles, origins: Sequence[tuple[Checkpoint, int]], name: str) -> SideFiles:
    """`files` for these layers, each given as a model and its number there. Refuses an order in
    which some layer would compute something else. `name` is that of the files' model."""
    numbers = [number for _, number in origins]
    if numbers == list(range(stated_depth(files.json(CONFIG)) or 0)):
        return restacked(files, origins)

    files = _with_layer_types(files)
    config = text_config(files.json(CONFIG))
    is_listed = "layer_types" in config
    broken = [key for key in _BY_POSITION if config.get(key)]
    if not is_listed:
        broken += [key for key in _LISTS if config.get(key)]
        broken += [key for key in _PERIODS if not _in_phase(numbers, config.get(key))]
    for key, switch in LEADING_COUNTS.items():
        if isinstance(count := config.get(key), int) and config.get(switch):
            leading = [number < count for number in numbers]
            files = with_setting(files, key, sum(leading))
            if not (all(leading[: sum(leading)]) or (is_listed and key == "max_window_layers")):
                broken.append(key)
    problems = [f"{key}: {config[key]}" for key in broken]
    if config.get(BORROWING):
        lenders = (stated_depth(config) or 0) - config[BORROWING]
        files = with_setting(files, BORROWING, sum(number >= lenders for number in numbers))
        problems += _without_keys(config, numbers, lenders)
    if config.get("model_type") == "gemma4_text" and config["layer_types"][numbers[-1]] != GLOBAL:
        problems.append(f"layer {numbers[-1]} would be last, and the last must be {GLOBAL}")
    if config.get(_OVERRIDES):
        files = with_setting(files, _OVERRIDES, _overrides(origins))
    refuse_any(
        problems,
        f"Layers of {name} depend on their numbers, so they cannot get new ones",
    )
    stated = {m: replace(m, files=_with_layer_types(m.files)) for m in dict(origins)}
    return restacked(files, [(stated[model], number) for model, number in origins])


def _without_keys(config: Json, numbers: Sequence[int], lenders: int) -> list[str]:
    """The layers after the first `lenders` use the keys of the last of those that is their kind."""
    kinds, own = config.get("layer_types"), [number for number in numbers if number < lenders]
    if not kinds or own != list(numbers[: len(own)]):
        return [f"{BORROWING}: {config[BORROWING]}"]
    before, after = ({kinds[number]: number for number in each} for each in (range(lenders), own))
    return [
        f"layer {number} uses the keys and values of layer {before.get(kinds[number])}"
        for number in numbers[len(own) :]
        if after.get(kinds[number]) != before.get(kinds[number])
    ]


def _overrides(origins: Sequence[tuple[Checkpoint, int]]) -> Json:
    """Each layer's own settings, under its new number."""
    stated = {model: text_config(model.config).get(_OVERRIDES) or {} for model in dict(origins)}
    if not all(isinstance(own, dict) and all(map(str.isdecimal, own)) for own in stated.values()):
        raise InputError(f"config.json's {_OVERRIDES} should map layers' numbers to settings.")
    by_number = {model: {int(key): own[key] for key in own} for model, own in stated.items()}
    found = (by_number[model].get(number) for model, number in origins)
    return {str(new): own for new, own in enumerate(found) if own}


def _with_layer_types(files: SideFiles) -> SideFiles:
    kinds = implied_layer_types(files.json(CONFIG))
    return with_setting(files, "layer_types", kinds) if kinds else files


def _in_phase(numbers: Sequence[int], period: object) -> bool:
    """Whether every layer moves by whole periods."""
    return not period or (
        isinstance(period, int) and not any((old - new) % period for new, old in enumerate(numbers))
    )
