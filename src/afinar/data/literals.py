"""Tokenizing text in which a row's own words never become control tokens.

A template's output does not tell its own <|im_end|> from one that a row spells. So the row's are
broken in two by a mark before the template sees them, and the parts are tokenized one by one.
"""

import re
import secrets
from collections.abc import Collection, Sequence
from typing import Any

_BREAK = f"x{secrets.token_hex(8)}x"  # no row can know it, and no filter of a template changes it


def pattern_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each. There may be thousands, with few first characters."""
    rests: dict[str, list[str]] = {}
    for token in tokens:
        if len(token) > 1 and token.strip():
            rests.setdefault(token[0], []).append(re.escape(token[1:]))
    choices = (f"{re.escape(first)}(?={'|'.join(each)})" for first, each in rests.items())
    return re.compile("|".join(choices) or "(?!)")


def broken(value: Any, tokens: re.Pattern[str]) -> Any:
    """A string, or JSON's lists and objects, with a mark in each of the tokens that it spells."""
    if isinstance(value, str):
        return tokens.sub(rf"\g<0>{_BREAK}", value)
    if isinstance(value, dict):
        return {broken(key, tokens): broken(each, tokens) for key, each in value.items()}
    return [broken(each, tokens) for each in value] if isinstance(value, list) else value


def is_broken(text: str) -> bool:
    return _BREAK in text


def mended(text: str) -> str:
    return text.replace(_BREAK, "")


def tokenize(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """With no special tokens added."""
    pieces = [text.split(_BREAK) for text in texts]
    found = _encode(tokenizer, [first for first, *_ in pieces])
    for tokens, (_, *others) in zip(found, pieces, strict=True):
        for piece in others:
            tokens += _in_the_middle(tokenizer, piece)
    return found


def tokenize_following(tokenizer: Any, text: str) -> list[int]:
    """For a text that goes on from tokens which are settled."""
    return [token for piece in text.split(_BREAK) for token in _in_the_middle(tokenizer, piece)]


def _in_the_middle(tokenizer: Any, text: str) -> list[int]:
    """Some tokenizers put a space before a text, so it is tokenized after something else."""
    for lead in "\na":
        alone, both = _encode(tokenizer, [lead, lead + text])
        if alone and both[: len(alone)] == alone:
            return both[len(alone) :]
    return _encode(tokenizer, [text])[0]


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    found = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return list(found["input_ids"])
