"""The config for layers that get new numbers, when slices are stacked or layers dropped."""

from collections.abc import Sequence
from dataclasses import replace

from afinar.architectures.settings import implied_layer_types
from afinar.checkpoint import Checkpoint, SideFiles
from afinar.checkpoint.layers import restacked, stated_depth
from afinar.checkpoint.side_files import CONFIG, text_config, with_setting
from afinar.errors import refuse_any

LEADING_COUNTS = {
    "max_window_layers": "use_sliding_window",
    "first_k_dense_replace": "n_routed_experts",
    "num_dense_layers": "num_experts",
}
"""Settings that say how many of the first layers are of another kind, if a second one is set."""

_BY_POSITION = (
    *("scale_attn_by_inverse_layer_idx", "num_kv_shared_layers", "cross_attention_layers"),
    *("mlp_only_layers", "moe_layers", "attention_types", "attn_layer_period"),
    *("per_layer_config", "hybrid_layer_ids", "attn_layer_indices", "index_layers"),
    "ple_layer_ids",
)
"""Settings by which a layer's number decides what it does."""

_LISTS = ("full_attn_idxs", "local_layer_ids")
_PERIODS = ("sliding_window_pattern", "full_attention_interval", "global_attn_every_n_layers")
"""More of them, which `layer_types` overrules."""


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
    refuse_any(
        [f"{key}: {config[key]}" for key in broken],
        f"Layers of {name} depend on their numbers, so they cannot get new ones",
    )
    stated = {m: replace(m, files=_with_layer_types(m.files)) for m in dict(origins)}
    return restacked(files, [(stated[model], number) for model, number in origins])


def _with_layer_types(files: SideFiles) -> SideFiles:
    kinds = implied_layer_types(files.json(CONFIG))
    return with_setting(files, "layer_types", kinds) if kinds else files


def _in_phase(numbers: Sequence[int], period: object) -> bool:
    """Whether every layer moves by whole periods."""
    return not period or (
        isinstance(period, int) and not any((old - new) % period for new, old in enumerate(numbers))
    )
