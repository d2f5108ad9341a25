"""The rules that split text before byte-level BPE, under llama.cpp's names for them.

A rule is recognised from its definition, so a retrained vocabulary with a known rule is accepted.
"""

from dataclasses import dataclass

from afinar.checkpoint import Json
from afinar.errors import InputError


@dataclass(frozen=True)
class Pretokenizer:
    steps: tuple[Json, ...]
    ignore_merges: bool = False
    """Whether a piece that is in the vocabulary skips BPE."""


def _byte_level(use_regex: bool) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def _split(digits: str) -> tuple[Json, ...]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return step, _byte_level(use_regex=False)


PRETOKENIZERS = {
    "gpt-2": Pretokenizer((_byte_level(use_regex=True),)),
    "smollm": Pretokenizer(
        ({"type": "Digits", "individual_digits": True}, _byte_level(use_regex=True))
    ),
    "llama-bpe": Pretokenizer(_split(r"\p{N}{1,3}"), ignore_merges=True),
    "qwen2": Pretokenizer(_split(r"\p{N}")),
}


def recognise(definition: Json) -> str:
    """llama.cpp's name for the rule in a parsed tokenizer.json."""
    model, splitter = definition.get("model", {}), definition.get("pre_tokenizer") or {}
    steps = [
        # Offsets do not affect ids, and old files leave the regex on by default.
        {"use_regex": True, **step, "trim_offsets": True}
        if step.get("type") == "ByteLevel"
        else step
        for step in splitter.get("pretokenizers", [splitter])
    ]
    found = Pretokenizer(tuple(steps), bool(model.get("ignore_merges")))
    for name, known in PRETOKENIZERS.items():
        if known == found and "merges" in model:
            return name
    raise InputError(
        "llama.cpp would split text differently from this tokenizer, whose pre_tokenizer is "
        f"{splitter or None}. Byte-level BPE with these rules is known: {', '.join(PRETOKENIZERS)}."
    )
