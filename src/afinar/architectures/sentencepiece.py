"""SentencePiece's BPE: its model file, and its scores as merges and back.

The file is a protocol buffer of which a few fields matter. Reading them by hand spares two
compiled dependencies.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from afinar.architectures.vocabulary import SENTENCEPIECE, TokenType, Vocabulary
from afinar.errors import InputError, refuse_any
from afinar.storage import protobuf

MODEL_FILE = "tokenizer.model"

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3  # the model's fields
_TEXT, _SCORE, _TYPE = 1, 2, 3  # a piece's
_ALGORITHM, _BPE = 3, 2  # the trainer's, and a value of it
_RULES, _ADDS_SPACE, _COLLAPSES_SPACES = 2, 3, 4  # the normalizer's


def read_model(content: bytes) -> Vocabulary:
    try:
        fields = _fields(content)
        pieces = [dict(_fields(value)) for number, value in fields if number == _PIECE]
        trainer, normalizer = (dict(_fields(dict(fields)[n])) for n in (_TRAINER, _NORMALIZER))
        vocabulary = Vocabulary(
            tokens=[piece[_TEXT].decode() for piece in pieces],
            types=[TokenType(piece.get(_TYPE, TokenType.NORMAL)) for piece in pieces],
            scores=[struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces],
            rules={
                "model": SENTENCEPIECE,
                "pre": "default",
                "add_space_prefix": np.bool_(normalizer.get(_ADDS_SPACE, True)),
            },
        )
    except (LookupError, TypeError, ValueError, AttributeError, struct.error):
        raise InputError(f"{MODEL_FILE} is not a SentencePiece model, or is damaged.") from None
    problems = {
        "it is not a BPE model": trainer.get(_ALGORITHM) != _BPE,
        "it normalises Unicode": normalizer.get(_RULES),
        "it collapses runs of spaces": normalizer.get(_COLLAPSES_SPACES, True),
    }
    refuse_any(
        [problem for problem, found in problems.items() if found],
        f"llama.cpp would split text differently from {MODEL_FILE}",
    )
    return vocabulary


def _fields(message: bytes) -> list[tuple[int, Any]]:
    return protobuf.decode(message, MODEL_FILE)


def scores_of(tokens: Sequence[str | None], merges: Sequence[Sequence[str]]) -> list[float]:
    """Scores that fall with the rank of the first merge that makes each token."""
    ranks: dict[str | None, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def merges_of(scores: Mapping[str, float]) -> list[str]:
    """Every way to make a token from two others, the tokens of highest score first."""
    lengths = set(map(len, scores))  # or else one long token would take quadratic time
    return [
        f"{token[:cut]} {token[cut:]}"
        for token in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(len(token) - 1, 0, -1)
        if cut in lengths and token[:cut] in scores and token[cut:] in scores
    ]
