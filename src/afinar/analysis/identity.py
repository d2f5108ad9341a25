"""A model's architecture, tokenizer and template, from its side files or GGUF's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from afinar.architectures.metadata import LazyStrings, Metadata, plain, scalar
from afinar.checkpoint import Checkpoint, SideFiles
from afinar.checkpoint.side_files import (
    ADAPTER_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    listed_tokens,
    tokens_of,
)
from afinar.formats import provenance
from afinar.formats.gguf import container

_SPECIAL_TOKENS = ("bos", "eos", "pad")
_GGUF_TOKENIZERS = {"gpt2": "BPE", "llama": "SentencePiece"}
_SETTINGS = {
    "layers": ("block_count", "num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "hidden size": ("embedding_length", "hidden_size", "n_embd", "d_model", "dim"),
    "heads": ("attention.head_count", "num_attention_heads", "n_head", "num_heads", "n_heads"),
    "KV heads": ("attention.head_count_kv", "num_key_value_heads"),
    "context": ("context_length", "max_position_embeddings", "n_positions"),
    "rank": ("r",),
    "alpha": ("lora_alpha",),
    "base": ("base_model_name_or_path",),
}
"""The settings worth a line, each with its key in GGUF and its keys in configs."""


@dataclass(frozen=True)
class TokenizerInfo:
    kind: str
    vocabulary_size: int | None
    special_tokens: dict[str, str]


@dataclass(frozen=True)
class Identity:
    architecture: str | None
    settings: dict[str, Any]
    tokenizer: TokenizerInfo | None
    chat_template: str | None


def identity_of(model: Checkpoint) -> Identity:
    config, files = model.config, model.files
    architecture = next(iter(config.get("architectures") or ()), config.get("model_type"))
    if ADAPTER_CONFIG in files:
        config = files.json(ADAPTER_CONFIG)
        architecture = f"{config.get('peft_type')} adapter"
    settings = _settings(config | (config.get("text_config") or {}))
    return Identity(architecture, settings, _tokenizer(files), files.chat_template)


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        title: value
        for title, keys in _SETTINGS.items()
        if (value := next(filter(None, map(config.get, keys)), None))
    }


def _tokenizer(files: SideFiles) -> TokenizerInfo | None:
    settings, definition = files.json(TOKENIZER_CONFIG), files.json(TOKENIZER)
    tokens = tokens_of(definition) or listed_tokens(files)
    if not settings and not tokens:
        return None
    special = {
        role: token.get("content", "") if isinstance(token, dict) else token
        for role in _SPECIAL_TOKENS
        if (token := settings.get(f"{role}_token"))
    }
    kind = (definition.get("model") or {}).get("type") or settings.get("tokenizer_class", "unknown")
    return TokenizerInfo(kind, len(tokens) or None, special)


def read_gguf(path: Path) -> tuple[Checkpoint, Identity]:
    """A GGUF file under its own names, which needs no knowledge of its architecture."""
    metadata, tensors = container.read(path)
    family = scalar(metadata, "general.architecture", str)
    prefix = f"{family}."
    own = {k.removeprefix(prefix): plain(v) for k, v in metadata.items() if k.startswith(prefix)}
    own["lora_alpha"] = scalar(metadata, "adapter.lora.alpha", float)
    kind = scalar(metadata, "general.type", str, "model")
    architecture = family if kind == "model" else f"{family or ''} {kind}".strip()
    template = scalar(metadata, "tokenizer.chat_template", str)
    return (
        Checkpoint(tensors, provenance=provenance.recalled(metadata.get(provenance.METADATA_KEY))),
        Identity(architecture, _settings(own), _gguf_tokenizer(metadata), template),
    )


def _gguf_tokenizer(metadata: Metadata) -> TokenizerInfo | None:
    tokens = metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, LazyStrings):
        return None
    roles = zip(_SPECIAL_TOKENS, ("bos", "eos", "padding"), strict=True)
    ids = {role: scalar(metadata, f"tokenizer.ggml.{key}_token_id", int, -1) for role, key in roles}
    special = {role: tokens[id_] for role, id_ in ids.items() if 0 <= id_ < len(tokens)}
    kind = scalar(metadata, "tokenizer.ggml.model", str, "unknown")
    return TokenizerInfo(_GGUF_TOKENIZERS.get(kind, kind), len(tokens), special)
