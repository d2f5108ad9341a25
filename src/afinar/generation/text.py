"""A loaded model that answers in text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from afinar.data.chat import Chat
from afinar.errors import InputError
from afinar.generation.engine import Engine, Request
from afinar.generation.sampling import GREEDY, Sampling
from afinar.nn.network import Network

_HALF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: int
    finished: bool
    """Whether the model or a stop string ended it, and not the token limit."""


class Ask(NamedTuple):
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = GREEDY
    stop: Sequence[str] = ()
    """The answer ends before the first of these."""


def room_for_answer(config: Any, prompt: Sequence[int], max_tokens: int) -> int:
    """How many tokens may follow a prompt within the model's context."""
    context = getattr(config, "max_position_embeddings", None) or len(prompt) + max_tokens
    if not 0 < len(prompt) < context:
        raise InputError(
            f"The prompt has {len(prompt)} tokens; the model takes 1 to {context - 1}."
        )
    return min(max_tokens, context - len(prompt))


class Answerer:
    def __init__(self, network: Network, chat: Chat, rows: int = 1) -> None:
        self.network, self.chat, self.rows = network, chat, rows
        self._engine = Engine(network, chat.stop_tokens, rows)

    def answers(
        self, asks: Iterable[tuple[int, Ask]], on_text: Callable[[str], object] | None = None
    ) -> Iterator[tuple[int, Completion]]:
        """Each with its ask's number, as soon as it ends.

        `on_text` is for one ask at a time. It gets what each token adds, perhaps nothing.
        """
        under_way: dict[Request, tuple[int, Ask]] = {}

        def requests() -> Iterator[Request]:
            for number, ask in asks:
                limit = room_for_answer(self.network.config, ask.prompt, ask.max_tokens)
                under_way[request := Request(ask.prompt, limit, ask.sampling)] = number, ask
                yield request

        sent = 0
        for request in self._engine.run(requests()):
            number, ask = under_way[request]
            if not (request.is_done or ask.stop or on_text):
                continue
            text = self._text(request, ask.stop)
            if on_text:
                certain = text if request.is_done else _certain(text, ask.stop)
                on_text(certain[sent:])
                sent = max(sent, len(certain))
            if request.is_done:
                del under_way[request]
                yield number, Completion(text, len(request.tokens), request.stopped)

    def _text(self, request: Request, stops: Sequence[str]) -> str:
        """Stops the request at a stop string. A token can end inside a character, so the whole
        answer is decoded each time."""
        said = request.tokens[:-1] if request.stopped else request.tokens
        text: str = self.chat.tokenizer.decode(said, clean_up_tokenization_spaces=False)
        ends = [place for stop in stops if (place := text.find(stop)) >= 0]
        request.stopped |= bool(ends)
        return text[: min(ends, default=None)]


def _certain(text: str, stops: Sequence[str]) -> str:
    """Without an end that the next token may make a character, or a stop string."""
    text = text.rstrip(_HALF_A_CHARACTER)
    begun = (n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
    return text[: len(text) - max(begun, default=0)]
