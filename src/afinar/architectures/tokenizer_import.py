"""GGUF metadata as the tokenizer files that transformers needs."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from afinar.architectures import pretokenizers, sentencepiece, wordpiece
from afinar.architectures.metadata import LazyStrings, Metadata, scalar
from afinar.architectures.vocabulary import (
    BYTE_LEVEL_BPE,
    FURTHER_STOPS,
    GEMMA4,
    GEMMA4_MARKERS,
    PHI3_NAME,
    PHI3_UNSTRIPPED,
    PREFIX,
    ROLES,
    SAMPLING,
    SENTENCEPIECE,
    SPACE,
    TEMPLATE_KEY,
    WORDPIECE,
    TokenType,
)
from afinar.checkpoint import Json
from afinar.checkpoint.side_files import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Content,
    dump_json,
)
from afinar.errors import InputError
from afinar.wording import counted

_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|end|>")
"""llama.cpp stops at these whether or not a file says so."""
_HARMONY_ENDS = ("<|return|>", "<|call|>")
"""gpt-oss's, in whose answers <|end|> only closes a thought."""
_USUAL_IDS = {SENTENCEPIECE: {"unk": 0, "bos": 1, "eos": 2}, WORDPIECE: wordpiece.USUAL_IDS}
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED = (*_SPECIAL, TokenType.USER_DEFINED)


@dataclass(frozen=True, eq=False)
class StoredTokenizer:
    """A file's tokenizer. Called, it gives tokenizer.json; another GGUF file can take it as is."""

    values: Metadata
    """By keys that lack the prefix."""
    strips_spaces: bool
    """Whether added tokens swallow the white space after them."""
    where: str

    def __call__(self) -> bytes:
        try:
            return json.dumps(_definition(self), ensure_ascii=False).encode()
        except InputError as error:
            raise InputError(f"{self.where}: {error}") from None


def from_metadata(metadata: Metadata, size: int, where: str) -> tuple[Json, dict[str, Content]]:
    """The config's token ids, and side files. Those that need the vocabulary are made on demand."""
    values = {key.removeprefix(PREFIX): metadata[key] for key in metadata if key.startswith(PREFIX)}
    if "tokens" not in values:
        return dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")), {}
    _check_lists(values, size)
    ids = _special_ids(values)
    token_ids = {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}
    template = scalar(metadata, TEMPLATE_KEY, str, "")
    templates = {
        key.removeprefix(f"{TEMPLATE_KEY}."): scalar(metadata, key, str)
        for key in metadata
        if key.startswith(f"{TEMPLATE_KEY}.")
    }
    sampling = {
        key: scalar(metadata, gguf_key, int if key == "top_k" else float)
        for key, gguf_key in SAMPLING.items()
        if gguf_key in metadata
    }
    stops = [ids.get("eos"), *(scalar(values, key, int) for key in FURTHER_STOPS)]

    def tokenizer_config() -> bytes:
        config: Json = {"tokenizer_class": "PreTrainedTokenizerFast"}
        config |= {f"{role}_token": values["tokens"][index] for role, index in ids.items()}
        if scalar(values, "model", str) == WORDPIECE:
            config.pop("eos_token", None)
            config |= {
                "tokenizer_class": "BertTokenizer",
                "cls_token": config.pop("bos_token", None),
            }
            config["do_lower_case"], config["strip_accents"] = wordpiece.casing(values)
        if templates:
            listed = ({"default": template} if template else {}) | templates
            config["chat_template"] = [{"name": n, "template": t} for n, t in listed.items()]
        return dump_json(config)

    def generation_config() -> bytes:
        usual = _HARMONY_ENDS if all(end in template for end in _HARMONY_ENDS) else _TURN_ENDS
        ends = [end for end in usual if end in template]
        found = [i for i, token in enumerate(values["tokens"]) if token in ends] if ends else []
        ending = [i for i in dict.fromkeys(stops + found) if i is not None and 0 <= i < size]
        config = token_ids | ({"eos_token_id": ending} if len(ending) > 1 else {})
        return dump_json(config | ({"do_sample": True, **sampling} if sampling else {}))

    strips = re.search(PHI3_NAME, scalar(metadata, "general.name", str, "")) is not None
    files: dict[str, Content] = {
        TOKENIZER: StoredTokenizer(values, strips, where),
        TOKENIZER_CONFIG: tokenizer_config,
        GENERATION_CONFIG: generation_config,
    }
    if template and not templates:
        files[CHAT_TEMPLATE] = template.encode()
    return token_ids, files


def _check_lists(values: Metadata, size: int) -> None:
    for key in ("tokens", "merges"):
        if key in values and not isinstance(values[key], LazyStrings):
            raise InputError(f"{PREFIX}{key} should be a list of strings.")
    if len(values["tokens"]) != size:
        tokens = counted(len(values["tokens"]), "token")
        raise InputError(f"it has {tokens} for {size} rows of embedding.")
    for key in ("token_type", "scores"):
        if key in values and getattr(values[key], "shape", None) != (size,):
            raise InputError(f"{PREFIX}{key} should be a list of {size} numbers.")


def _special_ids(values: Metadata) -> dict[str, int]:
    usual = _USUAL_IDS.get(scalar(values, "model", str), {})
    ids = {r: scalar(values, f"{own}_token_id", int, usual.get(r, -1)) for r, own in ROLES.items()}
    return {role: index for role, index in ids.items() if 0 <= index < len(values["tokens"])}


def _definition(stored: StoredTokenizer) -> Json:
    values = stored.values
    tokens = stored_tokens = list(values["tokens"])
    types = values.get("token_type", np.full(len(tokens), TokenType.NORMAL)).tolist()
    kind, pre = scalar(values, "model", str), scalar(values, "pre", str)
    rule = pretokenizers.named(pre)
    if kind == SENTENCEPIECE or (kind == GEMMA4 and "merges" in values):
        tokens = [token.replace(" ", SPACE) for token in stored_tokens]
        stages, adds_bos = _sentencepiece(values, tokens, types), True
    elif kind == WORDPIECE:
        tokens = list(map(wordpiece.restored, stored_tokens, types))
        stages, adds_bos = wordpiece.stages(values, tokens, _special_ids(values)), True
    elif kind == BYTE_LEVEL_BPE and rule and "merges" in values:
        stages, adds_bos = _byte_level(values, rule), rule.adds_bos
    else:
        raise InputError(
            f"its tokenizer (model {kind}, pre {pre}) cannot be translated for transformers. "
            "SentencePiece and WordPiece can, and byte-level BPE with these split rules: "
            f"{', '.join(pretokenizers.PRETOKENIZERS)}. A .gguf or .safetensors output needs none."
        )
    # Only trailing padding may go: the library numbers added tokens from the vocabulary's size.
    count = len(tokens)
    while count and types[count - 1] == TokenType.UNUSED and tokens[count - 1].startswith("[PAD"):
        count -= 1
    vocabulary = dict(zip(tokens, range(count), strict=False))
    stages["model"] = {"type": "BPE", **stages["model"], "vocab": vocabulary}
    strips = stored.strips_spaces
    return {
        "version": "1.0",
        "added_tokens": [
            _added_token(index, tokens[index], types[index], stored_tokens[index], strips)
            for index in range(count)
            if types[index] in _ADDED
        ],
        "post_processor": _post_processor(values, tokens, adds_bos),
        **stages,
    }


def _added_token(index: int, text: str, kind: int, stored_text: str, strips: bool) -> Json:
    return {
        "id": index,
        "content": text,
        "single_word": False,
        "lstrip": False,
        "rstrip": strips and text not in PHI3_UNSTRIPPED,
        "normalized": text != stored_text,  # it is sought after spaces have become ▁
        "special": kind in _SPECIAL or text in GEMMA4_MARKERS,
    }


def _byte_level(values: Metadata, rule: pretokenizers.Pretokenizer) -> Json:
    composes = scalar(
        values, "normalizer.nfc", bool, values["pre"].endswith(("qwen2", "qwen", "qwen35"))
    )
    return {
        "normalizer": {"type": "NFC"} if composes else None,
        "pre_tokenizer": pretokenizers.definition(rule),
        "decoder": pretokenizers.BYTE_LEVEL,
        "model": {"ignore_merges": rule.ignore_merges, "merges": list(values["merges"])},
    }


def _sentencepiece(values: Metadata, tokens: Sequence[str], types: Sequence[int]) -> Json:
    has_merges = values["model"] == GEMMA4
    adds_space = not has_merges and scalar(values, "add_space_prefix", bool, True)
    scheme = scalar(values, "metaspace.prepend_scheme", str)
    marking: Any = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    splitter = None
    if adds_space and scheme in ("first", "always"):
        splitter = {"type": "Metaspace", "replacement": SPACE, "split": False}
        splitter["prepend_scheme"] = scheme
    elif adds_space:
        prepend = {"type": "Prepend", "prepend": SPACE}
        marking = {"type": "Sequence", "normalizers": [prepend, marking]}
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space,
    ]
    scores = values.get("scores", np.zeros(len(tokens))).tolist()
    joinable = {
        token: score
        for token, score, kind in zip(tokens, scores, types, strict=True)
        if kind in (TokenType.NORMAL, TokenType.USER_DEFINED)
    }
    unknown = _special_ids(values).get("unk")
    return {
        "normalizer": marking,
        "pre_tokenizer": splitter,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "unk_token": None if unknown is None else tokens[unknown],
            "fuse_unk": True,
            "byte_fallback": True,
            "merges": list(values["merges"]) if has_merges else sentencepiece.merges_of(joinable),
        },
    }


def _post_processor(values: Metadata, tokens: Sequence[str], adds_bos: bool) -> Json | None:
    ids = _special_ids(values)
    added = {
        role: tokens[ids[role]]
        for role, usual in (("bos", adds_bos), ("eos", False))
        if scalar(values, f"add_{role}_token", bool, usual) and role in ids
    }
    if not added:
        return None

    def template(sequence: str) -> list[Json]:
        items = {role: {"SpecialToken": {"id": text, "type_id": 0}} for role, text in added.items()}
        items["text"] = {"Sequence": {"id": sequence, "type_id": 0}}
        return [items[part] for part in ("bos", "text", "eos") if part in items]

    return {
        "type": "TemplateProcessing",
        "single": template("A"),
        "pair": template("A") + template("B"),
        "special_tokens": {
            text: {"id": text, "ids": [ids[role]], "tokens": [text]} for role, text in added.items()
        },
    }
