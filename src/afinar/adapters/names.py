"""An adapter names modules as transformers has them once loaded, and files may not."""

import re
from collections.abc import Container

from afinar.checkpoint.names import head_name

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


def as_loaded(name: str, model_type: str) -> str:
    """From a stored name, of a tensor or of its module."""
    name = _WRAPPERS.sub("", name)
    if model_type in _LIKE_LLAVA and not name.startswith(("model.", "lm_head")):
        return next(new + name.removeprefix(old) for old, new in _MOVES if name.startswith(old))
    body = _BODIES.get(model_type, "")
    is_outside = head_name([name, f"{name}.weight"]) or CLASSIFIER_HEAD.match(name)
    return name if is_outside or name.startswith(body) else body + name


def as_stored(name: str, stored: Container[str]) -> str:
    """The name among `stored` that a multimodal model's loaded one stands for, if there is one."""
    moves = (*_MOVES, _QWEN_VL_MOVE)
    others = (old + name.removeprefix(new) for old, new in moves if name.startswith(new))
    return next((other for other in (name, *others) if other in stored), name)
