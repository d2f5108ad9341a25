"""A byte-level BPE tokenizer as GGUF metadata, and back."""

from enum import IntEnum
from typing import Any

import numpy as np

from afinar.architectures.metadata import Metadata, plain
from afinar.architectures.pretokenizers import PRETOKENIZERS, recognise
from afinar.checkpoint import Json, SideFiles
from afinar.checkpoint.side_files import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Content,
    dump_json,
)
from afinar.errors import InputError

_PREFIX = "tokenizer.ggml."
_TEMPLATE_KEY = "tokenizer.chat_template"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_FURTHER_STOPS = ("eot_token_id", "eom_token_id")


class TokenType(IntEnum):
    NORMAL = 1
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


def to_metadata(files: SideFiles, vocabulary_size: int) -> Metadata:
    if TOKENIZER not in files:
        raise InputError(f"A GGUF file needs the model's {TOKENIZER}, and this model has none.")
    definition = files.json(TOKENIZER)
    pretokenizer = recognise(definition)
    tokens, types = _vocabulary(definition, vocabulary_size)
    merges = definition["model"]["merges"]
    values = {
        "model": "gpt2",
        "pre": pretokenizer,
        "tokens": tokens,
        "token_type": types,
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        "add_bos_token": np.bool_(_adds_bos(definition.get("post_processor"))),
        **{key: np.uint32(index) for key, index in _special_ids(files, tokens).items()},
    }
    metadata = {_PREFIX + key: value for key, value in values.items()}
    if template := files.chat_template:
        metadata[_TEMPLATE_KEY] = template
    return metadata


def _vocabulary(definition: Json, size: int) -> tuple[list[str], Any]:
    entries = {i: (token, TokenType.NORMAL) for token, i in definition["model"]["vocab"].items()}
    for added in definition.get("added_tokens", []):
        text = added["content"]
        control = added["special"] or (text.startswith("<|") and text.endswith("|>"))
        entries[added["id"]] = (text, TokenType.CONTROL if control else TokenType.USER_DEFINED)
    if max(entries) >= size:
        raise InputError(f"The tokenizer has {max(entries) + 1} ids, the embedding {size} rows.")
    rows = [entries.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in range(size)]
    return [token for token, _ in rows], np.array([kind for _, kind in rows], np.int32)


def _special_ids(files: SideFiles, tokens: list[str]) -> dict[str, int]:
    settings, config = files.json(TOKENIZER_CONFIG), files.json(CONFIG)
    ids = {}
    for role, gguf_role in _ROLES.items():
        token = settings.get(f"{role}_token")
        token = token["content"] if isinstance(token, dict) else token
        index = tokens.index(token) if token in tokens else config.get(f"{role}_token_id")
        if isinstance(index, int) and 0 <= index < len(tokens):
            ids[f"{gguf_role}_token_id"] = index
    stops = [index for index in files.stop_tokens if index != ids.get("eos_token_id")]
    return ids | dict(zip(_FURTHER_STOPS, stops, strict=False))


def _adds_bos(processor: Json | None) -> bool:
    if not processor:
        return False
    if processor["type"] == "Sequence":
        return any(map(_adds_bos, processor["processors"]))
    return processor["type"] == "TemplateProcessing" and "SpecialToken" in processor["single"][0]


def from_metadata(metadata: Metadata) -> dict[str, Content]:
    """The side files that transformers needs. The large one is made only if it is used."""
    values = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if _PREFIX in key}
    if "tokens" not in values:
        return {}
    ids = {
        role: int(values[f"{gguf_role}_token_id"])
        for role, gguf_role in _ROLES.items()
        if f"{gguf_role}_token_id" in values
    }
    settings = {f"{role}_token": values["tokens"][index] for role, index in ids.items()}
    generation: Json = {f"{role}_token_id": i for role, i in ids.items() if role != "unk"}
    stops = [int(values[key]) for key in ("eos_token_id", *_FURTHER_STOPS) if key in values]
    if len(stops) > 1:
        generation["eos_token_id"] = stops
    files: dict[str, Content] = {
        TOKENIZER: lambda: dump_json(_definition(values)),
        TOKENIZER_CONFIG: dump_json({"tokenizer_class": "PreTrainedTokenizerFast", **settings}),
        GENERATION_CONFIG: dump_json(generation),
    }
    if _TEMPLATE_KEY in metadata:
        files[CHAT_TEMPLATE] = metadata[_TEMPLATE_KEY].encode()
    return files


def _definition(values: Metadata) -> Json:
    if values.get("model") != "gpt2" or values.get("pre") not in PRETOKENIZERS:
        raise InputError(
            f"The file's tokenizer ({values.get('model')}, {values.get('pre')}) cannot be read. "
            f"Byte-level BPE with these split rules can: {', '.join(PRETOKENIZERS)}."
        )
    rule = PRETOKENIZERS[values["pre"]]
    entries = list(enumerate(zip(values["tokens"], plain(values["token_type"]), strict=True)))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, **flags, "special": kind == TokenType.CONTROL}
            for index, (token, kind) in entries
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": list(rule.steps)},
        "post_processor": _bos_processor(values) if values.get("add_bos_token") else None,
        "decoder": rule.steps[-1],
        "model": {
            "type": "BPE",
            "ignore_merges": rule.ignore_merges,
            "vocab": {token: index for index, (token, kind) in entries if kind != TokenType.UNUSED},
            "merges": values["merges"],
        },
    }


def _bos_processor(values: Metadata) -> Json:
    index = int(values["bos_token_id"])
    token = values["tokens"][index]
    bos = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }
