"""Answers as text, handed on as they are written."""

from collections.abc import Callable
from dataclasses import dataclass

from afinar.data.chat import Chat
from afinar.generation.engine import Engine, Request

_HALF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: int
    finished: bool
    """Whether the model ended it, and not the token limit."""


def complete(
    engine: Engine, chat: Chat, request: Request, on_text: Callable[[str], object] = lambda _: None
) -> Completion:
    """`on_text` gets what each token adds, perhaps nothing."""
    text, sent = "", 0
    for _ in engine.run([request]):
        # A token can end inside a character, so the whole answer is decoded each time.
        said = request.tokens[:-1] if request.stopped else request.tokens
        text = chat.tokenizer.decode(said, clean_up_tokenization_spaces=False)
        certain = text if request.is_done else text.rstrip(_HALF_A_CHARACTER)
        on_text(certain[sent:])
        sent = max(sent, len(certain))
    return Completion(text, len(request.tokens), request.stopped)
