"""A multiple-choice question as a prompt and an answer."""

from typing import Any

from afinar.data.layouts import LETTERS
from afinar.data.values import as_json, filled, is_blank, parsed, shown
from afinar.errors import InputError


def with_choices(parts: dict[str, Any]) -> dict[str, Any]:
    """The choices go below the prompt, lettered. An answer that is an index becomes its letter."""
    listed = parts.get("choices")  # a text that is not JSON lists them in a way of its own
    if choices := choices_of(parts):
        parts = parts | {"completion": _answer(parts["completion"], choices, listed)}
        listed = "\n".join(f"{letter}. {choice}" for letter, choice in choices.items())
    elif is_blank(listed) or not isinstance(parsed(listed), str):
        return parts
    if not isinstance(parts["prompt"], str):
        raise InputError("it has choices, and its prompt is not a text to put them below")
    filled(parts.get("input") or parts["prompt"], "the prompt")
    given = [text for text in (parts.get("input"), listed) if not is_blank(text)]
    return parts | {"input": "\n\n".join(filled(text, "the input") for text in given)}


def choices_of(parts: dict[str, Any]) -> dict[str, str]:
    """From a column for each letter, or from one that has a list, or an object by letter."""
    given = parsed(parts.get("choices"))
    if given is None or isinstance(given, str):
        given = {letter: parts[letter] for letter in LETTERS if not is_blank(parts.get(letter))}
    elif not isinstance(given, dict):
        texts = as_json(given, list, "the choices")
        if len(texts) > len(LETTERS):
            raise InputError(f"it has {len(texts)} choices, and there are only 26 letters")
        given = dict(zip(LETTERS, texts, strict=False))
    elif given.keys() == {"label", "text"}:  # as ARC and CommonsenseQA have them
        labels, texts = (as_json(given[key], list, "the choices") for key in ("label", "text"))
        given = dict(zip(map(str, labels), texts, strict=False))
    return {str(letter): filled(text, f"choice {letter}") for letter, text in given.items()}


def _answer(value: Any, choices: dict[str, str], listed: Any) -> str:
    """In a list of strings, as MMLU has it, an answer that is an integer can only be an index."""
    answer = "" if is_blank(value) else filled(value, "the answer")
    index = answer.strip().removesuffix(".0")
    if not (index.isascii() and index.isdigit()) or index in choices:
        return answer
    letters = dict(zip(map(str, range(len(choices))), choices, strict=True))
    is_index = type(value) is int and isinstance(listed, list) and str in map(type, listed)
    if index in choices.values() and not (is_index and index in letters):
        if index in letters and choices[letters[index]] != index:
            raise InputError(f"the answer {index} is both a choice and an index. Give its letter")
        return answer
    if index not in letters:
        raise InputError(
            f"the answer {shown(value)} is no index of {len(choices)} choices, which count from 0. "
            "Give its letter, or rename the columns if they are no choices"
        )
    return letters[index]
