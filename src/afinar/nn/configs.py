"""What a transformers config says about how its model can be run."""

import json
import re
from dataclasses import replace
from typing import Any

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.side_files import CONFIG, SideFiles, dump_json
from afinar.nn.loading import load_config

_DROPOUT = re.compile(r"dropout|pdrop|layerdrop")
_FIXED_ROTATIONS = {"default", "linear", "llama3", "yarn", "proportional"}


def has_dropout(config: Any) -> bool:
    return any(_is_dropout(*setting) for setting in vars(config).items())


def without_dropout(model: Checkpoint) -> Checkpoint:
    """Rates that the config leaves to their defaults are set too."""
    config = load_config(model)
    if not has_dropout(config.get_text_config()):
        return model
    settings = json.loads(
        config.to_json_string(use_diff=False),
        object_hook=lambda part: {k: 0.0 if _is_dropout(k, v) else v for k, v in part.items()},
    )
    return replace(model, files=SideFiles({**model.files, CONFIG: dump_json(settings)}))


def _is_dropout(name: str, value: Any) -> bool:
    return bool(_DROPOUT.search(name)) and isinstance(value, float) and value > 0


def has_fixed_rotation(config: Any) -> bool:
    """Whether a token's angles follow from its position alone, and not from its row's length."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    return {each.get("rope_type", "default") for each in by_layer} <= _FIXED_ROTATIONS
