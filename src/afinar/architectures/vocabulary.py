"""A vocabulary as llama.cpp holds it, and the keys under which a GGUF file does."""

from dataclasses import dataclass
from enum import IntEnum

from afinar.architectures.metadata import Metadata

PREFIX = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
BYTE_LEVEL_BPE, SENTENCEPIECE, WORDPIECE, GEMMA4 = "gpt2", "llama", "bert", "gemma4"
"""The values of `model`. The last has SentencePiece's tokens, and a list of merges."""

GEMMA4_MARKERS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
"""Special tokens that llama.cpp must print, for its server to find thoughts and calls."""

SPACE = "▁"
"""SentencePiece's spelling of a space."""

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
ROLES |= {"sep": "seperator", "mask": "mask"}  # GGUF spells it so
"""transformers' names for the special tokens, and GGUF's."""
FURTHER_STOPS = ("eot_token_id", "eom_token_id")

SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
"""The keys of a generation config that a GGUF file has too."""

PHI3_NAME = r"(?i)(phi)-?(3)"
"""If `general.name` has this in it, llama.cpp drops the white space after added tokens."""
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


class TokenType(IntEnum):
    """SentencePiece numbers these the same way."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    """Lists by token id, where an id that no token has holds None."""

    tokens: list[str | None]
    types: list[int]
    scores: list[float] | None
    """SentencePiece joins the neighbours whose union scores highest."""
    rules: Metadata
    """How text is split, by keys that lack the prefix."""
