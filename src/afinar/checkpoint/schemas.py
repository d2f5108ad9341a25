"""The types of the side files' keys that afinar reads, so that their readers can trust them.

Any key may be absent, most may be null, and other keys may hold anything.
"""

from typing import Annotated, Any

import pydantic

from afinar.errors import InputError

_Number = Annotated[float, pydantic.Field(gt=-1e9, lt=1e9)]
_Rank = Annotated[int, pydantic.Field(gt=0, lt=2**32)]
_Indices = list[pydantic.NonNegativeInt]
_ScoredToken = Annotated[tuple[str, float], pydantic.Strict(False)]  # a list, in JSON


class _Object(pydantic.BaseModel, strict=True, defer_build=True, protected_namespaces=()):
    pass


class _Generation(_Object):
    eos_token_id: int | list[int] | None = None
    min_p: _Number | None = None
    repetition_penalty: _Number | None = None
    temperature: _Number | None = None
    top_k: _Number | None = None
    top_p: _Number | None = None


class _Config(_Object):
    architectures: list[str] | None = None
    eos_token_id: int | list[int] | None = None
    model_type: str | None = None
    num_hidden_layers: int | list[int] | dict[str, int] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    text_config: "_Config | None" = None
    vocab_size: int | None = None


class _Token(_Object):
    content: str


class _AddedToken(_Token):
    id: int


class _Template(_Object):
    name: str
    template: str


class _SpecialTokens(_Object):
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    pad_token: str | _Token | None = None
    unk_token: str | _Token | None = None


class _TokenizerConfig(_SpecialTokens):
    added_tokens_decoder: dict[str, _Token] | None = None
    chat_template: str | list[_Template] | dict[str, str] | None = None
    tokenizer_class: str | None = None


class _Model(_Object):
    type: str | None = None
    vocab: dict[str, int] | list[_ScoredToken] | None = None


class _Tokenizer(_Object):
    model: _Model | None = None
    added_tokens: list[_AddedToken] | None = None


class _Ids(_Object, extra="allow"):
    __pydantic_extra__: dict[str, int | dict[str, int]]  # a few have a vocabulary a language


class _Adapter(_Object):
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: _Rank | None = None
    lora_alpha: _Number | None = None
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Number] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: _Indices | dict[str, _Indices] | None = None


class _Provenance(_Object):
    made: "_Provenance | None" = None
    inputs: "list[_Provenance]" = []
    base_path: str | None = None
    labels: list[str] | None = None
    quantized_base: dict[str, Any] | None = None


_BY_FILE: dict[str, type[_Object]] = {
    "config.json": _Config,
    "generation_config.json": _Generation,
    "tokenizer.json": _Tokenizer,
    "tokenizer_config.json": _TokenizerConfig,
    "chat_template.json": _TokenizerConfig,
    "special_tokens_map.json": _SpecialTokens,
    "vocab.json": _Ids,
    "added_tokens.json": _Ids,
    "adapter_config.json": _Adapter,
    "afinar.json": _Provenance,
}


def check(name: str, document: object) -> None:
    try:
        _BY_FILE.get(name, _Object).model_validate(document)
    except pydantic.ValidationError as error:
        # Of a union's complaints, the one that got furthest is about the type that was meant.
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
        cause = "it should be an object" if problem["type"] == "model_type" else problem["msg"]
        under = "".join(f" under {key!r:.60}" for key in problem["loc"][:1])
        raise InputError(
            f"{name} is malformed{under}, at {problem['input']!r:.60}: "
            f"{cause.lower().replace('input', 'it')}."
        ) from None
