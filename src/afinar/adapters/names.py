"""An adapter names modules as transformers has them once loaded, and files may not."""

import re
from collections.abc import Collection, Container

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.experts import Stack, once_loaded, stacks_of
from afinar.checkpoint.names import head_name, match_prefix

CLASSIFIER_HEAD = re.compile(r"(score|classifier|pre_classifier|classification_head)\b")

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
_BODIES = {"gpt2": "transformer.", "bloom": "transformer.", "opt": "model."}
"""Models published without the prefix that their modules have once loaded."""

_LIKE_LLAVA = ("llava", "gemma3", "mistral3", "paligemma")
_MOVES = (
    ("language_model.model.", "model.language_model."),
    ("language_model.lm_head", "lm_head"),
    ("vision_tower.vision_model.", "model.vision_tower."),
    ("", "model."),
)
"""How those are rearranged: a prefix in the files, and what it becomes."""
_QWEN_VL_MOVE = ("model.", "model.language_model.")
_OF_TEXT_ALONE = (("model.language_model.", "model."), ("language_model.", ""))
"""Some multimodal families' causal class holds only the language model."""


def as_loaded(name: str, model_type: str) -> str:
    """From a stored name, of a tensor or of its module."""
    name = once_loaded(_WRAPPERS.sub("", name), model_type)
    if model_type in _LIKE_LLAVA and not name.startswith(("model.", "lm_head")):
        return next(new + name.removeprefix(old) for old, new in _MOVES if name.startswith(old))
    body = _BODIES.get(model_type, "")
    is_outside = head_name([name, f"{name}.weight"]) or CLASSIFIER_HEAD.match(name)
    return name if is_outside or name.startswith(body) else body + name


def as_stored(name: str, stored: Container[str]) -> str:
    """The name among `stored` that a multimodal model's loaded one stands for, if there is one."""
    moves = (*_MOVES, _QWEN_VL_MOVE, *_OF_TEXT_ALONE)
    others = (old + name.removeprefix(new) for old, new in moves if name.startswith(new))
    return next((other for other in (name, *others) if other in stored), name)


def matched(names: Collection[str], others: Collection[str]) -> dict[str, str]:
    """For each of an adapter's names, the one among `others` that it stands for; else itself."""
    renamed = match_prefix(names, others)
    return {name: renamed.get(name) or as_stored(name, others) for name in names}


def places_in(base: Checkpoint) -> dict[str, str | Stack]:
    """What an adapter may change: each tensor, under any name that it has; and each stack."""
    model_type = base.config.get("model_type") or ""
    places: dict[str, str | Stack] = {once_loaded(name, model_type): name for name in base}
    return places | {name: name for name in base} | stacks_of(base)


def text_alone(name: str) -> str:
    """A name in a whole multimodal model, as it is in the class of its language model."""
    moves = (new + name.removeprefix(old) for old, new in _OF_TEXT_ALONE if name.startswith(old))
    return next(moves, name)
