"""Finding, before training, that a template ends turns with a token which the model never learnt.

Pretraining pushes the head's rows of all the tokens that never occur the same way, so they end up
nearly equal. An adapter leaves the head alone. It could not make one of them likelier than the
rest, and the model would never stop.
"""

from typing import Any

import numpy as np

from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.names import embedding_name, head_name
from afinar.checkpoint.views import take_rows
from afinar.data.chat import Chat
from afinar.data.store import Examples
from afinar.errors import InputError

_SAMPLE = 64

# Distances to the nearest other special token, as shares of a usual distance from the mean row.
# SmolLM2's <|im_end|> is at 0.02 and 0.07 in the 135M and 360M bases, and at 0.20 and 0.16 in their
# Instruct versions. A model that declares a token as its end has the benefit of the doubt.
_ALIKE = 0.1
_ALIKE_IF_DECLARED = 0.03


def check_end_tokens(model: Checkpoint, chat: Chat, examples: Examples) -> None:
    used = {int(t) for example in examples[:_SAMPLE] for t in example.tokens[example.supervised]}
    for token in sorted(used & set(chat.stop_tokens)):
        if is_untrained(model, token, chat.tokenizer):
            raise InputError(
                f"Answers end with {chat.tokenizer.decode(token)}, a token that {model.name} was "
                "never trained on: its row of the head is like that of an unused token. An adapter "
                "does not change that row, so the model would not learn to stop.\n"
                "Give --chat-template, which trains the rows of a template's tokens, and may name "
                "this very model. Or start from the instruct model, or train all weights with "
                "--full. If the model does know this token, give --no-check-end-token."
            )


def is_untrained(model: Checkpoint, token: int, tokenizer: Any) -> bool:
    """Reads some two hundred rows of the head."""
    name = head_name(model) or embedding_name(model)
    least = _ALIKE_IF_DECLARED if token in model.files.stop_tokens else _ALIKE
    return name is not None and _distinctness(model[name], token, tokenizer) < least


def _distinctness(head: Tensor, token: int, tokenizer: Any) -> float:
    """How far a token's row is from those of the added tokens near it, and of the padding."""
    if token >= head.height:
        return 0.0
    added = sorted(tokenizer.added_tokens_decoder, key=lambda other: abs(other - token))
    padding = range(len(tokenizer), head.height)
    others = [i for i in (*added[:_SAMPLE], *padding[:_SAMPLE]) if token != i < head.height]
    usual = np.linspace(0, head.height - 1, _SAMPLE, dtype=np.int64)
    rows = take_rows(head, np.array([token, *others, *usual])).astype(FLOAT32).numpy()
    own, alike, sample = rows[0], rows[1:-_SAMPLE], rows[-_SAMPLE:]
    nearest = np.linalg.norm(alike - own, axis=1).min(initial=np.inf)
    return float(nearest / np.median(np.linalg.norm(sample - sample.mean(axis=0), axis=1)))
