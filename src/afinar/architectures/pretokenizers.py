"""The rules that split text before byte-level BPE, under llama.cpp's names for them.

A rule is recognised from its definition, so a retrained vocabulary with a known rule is accepted.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from afinar.checkpoint import Json
from afinar.errors import InputError


@dataclass(frozen=True)
class Pretokenizer:
    patterns: tuple[str, ...]
    """Regular expressions that split the text, one after another."""
    ignore_merges: bool = False
    """Whether a piece that is in the vocabulary skips BPE."""
    adds_bos: bool = field(default=False, compare=False)
    """What llama.cpp does if a file does not say."""
    aliases: tuple[str, ...] = field(default=(), compare=False)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_CONTRACTION, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",  # Chinese characters, hiragana and katakana
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)


def _by_words(digits: str, marks: str = "") -> tuple[str]:
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    symbols = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return (rf"{_CONTRACTION}|{_LEAD}{letter}+|{digits}|{symbols}|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


PRETOKENIZERS = {
    "gpt-2": Pretokenizer((_GPT2,), aliases=("phi-2", "mpt", "olmo")),
    "smollm": Pretokenizer((_DIGIT, _GPT2), aliases=("starcoder", "refact", "minerva-7b")),
    "llama-bpe": Pretokenizer(
        _by_words(_DIGITS), True, True, ("llama3", "llama-v3", "falcon3", "lfm2")
    ),
    "glm4": Pretokenizer(_by_words(_DIGITS), True),  # written as the above, which is its equal
    "dbrx": Pretokenizer(_by_words(_DIGITS), aliases=("smaug-bpe", "chatglm-bpe")),
    "qwen2": Pretokenizer(_by_words(_DIGIT), aliases=("deepseek-r1-qwen", "stablelm2")),
    "qwen35": Pretokenizer(_by_words(_DIGIT, r"\p{M}")),
    "deepseek-v3": Pretokenizer(_DEEPSEEK),
    "tekken": Pretokenizer(_by_case(_DIGIT), True, True, ("pixtral",)),
    "gpt-4o": Pretokenizer(_by_case(_DIGITS, f"{_CONTRACTION}?")),
}

_LONGEST_TOKEN = 1024
"""That `merges_make` will try, since its time is quadratic."""

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}


def recognise(
    steps: list[Json], ignore_merges: bool, merges_suffice: Callable[[], bool] = lambda: False
) -> str:
    """llama.cpp's name for the rule that these steps of a tokenizer.json make up.

    `ignore_merges` changes nothing if the merges make every token, which is slow to find out.
    """
    patterns = (pattern for step in steps for pattern in _patterns(step))
    found = tuple(pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in patterns)
    alike = {name: rule for name, rule in PRETOKENIZERS.items() if rule.patterns == found}
    if alike and steps[-1]["type"] == "ByteLevel":
        equal = [name for name, rule in alike.items() if rule.ignore_merges == ignore_merges]
        if equal or merges_suffice():
            return (equal or list(alike))[0]
    raise InputError(
        "llama.cpp would split text differently from this tokenizer, whose pre_tokenizer is "
        f"{steps}, with ignore_merges {str(ignore_merges).lower()}. "
        f"Byte-level BPE with these rules is known: {', '.join(PRETOKENIZERS)}."
    )


def merges_make(tokens: Iterable[str], merges: Iterable[str]) -> bool:
    """Whether BPE joins the characters of each of these tokens into that token."""
    ranks = {merge: rank for rank, merge in enumerate(merges)}
    for token in tokens:
        pieces = list(token)
        while len(pieces) > 1:
            pairs = [ranks.get(f"{a} {b}", math.inf) for a, b in itertools.pairwise(pieces)]
            if (rank := min(pairs)) == math.inf or len(pieces) > _LONGEST_TOKEN:
                return False
            place = pairs.index(rank)
            pieces[place : place + 2] = [pieces[place] + pieces[place + 1]]
    return True


def _patterns(step: Json) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return [pattern]
        # Keeping only the matches is the same, for a pattern that matches everything.
        case {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True} if (
            pattern.endswith(_SPACES)
        ):
            return [pattern]
    return ["unknown"]


def named(name: str | None) -> Pretokenizer | None:
    rules = PRETOKENIZERS.items()
    return next((rule for own, rule in rules if name in (own, *rule.aliases)), None)


def definition(rule: Pretokenizer) -> Json:
    """The pre_tokenizer of a tokenizer.json."""
    built_in = rule.patterns[-1] == _GPT2
    steps = [
        {"type": "Digits", "individual_digits": True}
        if pattern == _DIGIT
        else {
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": "Isolated",
            "invert": False,
        }
        for pattern in rule.patterns[: -1 if built_in else None]
    ]
    return {"type": "Sequence", "pretokenizers": [*steps, BYTE_LEVEL | {"use_regex": built_in}]}
