"""BERT's WordPiece. It marks the pieces inside a word with ##, and llama.cpp the first with ▁."""

from collections.abc import Sequence

import numpy as np

from afinar.architectures.metadata import Metadata, scalar
from afinar.architectures.vocabulary import SPACE, WORDPIECE, TokenType
from afinar.checkpoint import Json
from afinar.errors import InputError

VOCABULARY_FILE = "vocab.txt"
USUAL_IDS = {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103}
"""What llama.cpp takes if a file does not say."""

_INSIDE, _LOWERCASE, _STRIPS = "##", "normalizer.lowercase", "normalizer.strip_accents"
_NORMALIZER = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
_SPLITTER = {"type": "BertPreTokenizer"}
_SPECIAL = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}


def definition_of(listing: bytes, settings: Json) -> Json:
    """The tokenizer.json that transformers makes of a vocab.txt and a tokenizer_config.json."""
    lines = listing.decode().removesuffix("\n").split("\n")
    ids = {line.removesuffix("\r"): index for index, line in enumerate(lines)}
    special = {role: settings.get(f"{role}_token") or text for role, text in _SPECIAL.items()}
    special = {role: t["content"] if isinstance(t, dict) else t for role, t in special.items()}
    casing = {"lowercase": settings.get("do_lower_case", True)}
    casing["strip_accents"] = settings.get("strip_accents")
    casing["handle_chinese_chars"] = settings.get("tokenize_chinese_chars", True)
    ends = {role: [special[role], ids[special[role]]] for role in ("cls", "sep")}
    return {
        "added_tokens": [
            {"id": ids[text], "content": text, "special": True}
            for text in special.values()
            if text in ids
        ],
        "normalizer": _NORMALIZER | casing,
        "pre_tokenizer": _SPLITTER,
        "post_processor": {"type": "BertProcessing", **ends},
        "model": {"type": "WordPiece", "vocab": ids, "unk_token": special["unk"]},
    }


def rules(definition: Json) -> Metadata:
    model, normalizer = definition["model"], definition.get("normalizer") or {}
    if (
        any(normalizer.get(key) != value for key, value in _NORMALIZER.items())
        or definition.get("pre_tokenizer") != _SPLITTER
        or model.get("continuing_subword_prefix", _INSIDE) != _INSIDE
    ):
        raise InputError(
            "llama.cpp splits text for WordPiece as BERT does, and this tokenizer does not: its "
            f"normalizer is {normalizer}, and its pre_tokenizer {definition.get('pre_tokenizer')}."
        )
    lowercase, strips = bool(normalizer["lowercase"]), normalizer.get("strip_accents")
    return {
        "model": WORDPIECE,
        "pre": "default",
        "unknown_token_id": np.uint32(model["vocab"][model["unk_token"]]),
        _LOWERCASE: np.bool_(lowercase),
        _STRIPS: np.bool_(lowercase if strips is None else strips),
    }


def framed(values: Metadata) -> Metadata:
    """llama.cpp always puts a token before a text, and its separator after."""
    if not (values["add_bos_token"] and values["add_eos_token"]):
        raise InputError("llama.cpp puts [CLS] and [SEP] around a text, unlike this WordPiece.")
    return values | {"seperator_token_id": values["eos_token_id"]}


def warnings(values: Metadata) -> list[str]:
    if values[_LOWERCASE] and values[_STRIPS]:
        return []
    return ["The tokenizer keeps case or accents, so the file needs a llama.cpp newer than 9222."]


def stored(token: str, kind: int) -> str:
    if kind != TokenType.NORMAL:  # these are sought in the raw text
        return token
    return token[2:] if token.startswith(_INSIDE) and token != _INSIDE else SPACE + token


def restored(token: str, kind: int) -> str:
    if token.startswith(SPACE) and token != SPACE:
        return token[1:]
    return _INSIDE + token if kind == TokenType.NORMAL else token


def casing(values: Metadata) -> tuple[bool, bool]:
    """Whether text is put in lower case, and whether it loses its accents."""
    lowercase = scalar(values, _LOWERCASE, bool, True)
    return lowercase, scalar(values, _STRIPS, bool, lowercase)


def stages(values: Metadata, tokens: Sequence[str], ids: dict[str, int]) -> Json:
    """Those of a tokenizer.json, but for the vocabulary. `ids` are the special tokens', by role."""
    if missing := [role for role in ("unk", "bos", "sep") if role not in ids]:
        raise InputError(f"its WordPiece tokenizer has no {missing[0]} token.")
    lowercase, strips = casing(values)
    ends = {own: [tokens[ids[role]], ids[role]] for own, role in (("cls", "bos"), ("sep", "sep"))}
    return {
        "normalizer": _NORMALIZER | {"lowercase": lowercase, "strip_accents": strips},
        "pre_tokenizer": _SPLITTER,
        "post_processor": {"type": "BertProcessing", **ends},
        "decoder": {"type": "WordPiece", "prefix": _INSIDE, "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": tokens[ids["unk"]],
            "continuing_subword_prefix": _INSIDE,
            "max_input_chars_per_word": 100,
        },
    }
