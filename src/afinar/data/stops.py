"""The tokens that end a model's turn, and where a template puts them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from afinar.data.templates import ANSWERED, ASKED, CALLED, RESULT, Template
from afinar.data.turns import Message


@dataclass(frozen=True)
class _Ending:
    """How a template ends the last turn, where it writes no stop token there."""

    space: str = ""
    """The white space that it leaves after the turn."""
    closing: str = ""
    """What it writes instead, through a stop token, once another turn follows."""


@dataclass(frozen=True)
class Stops:
    tokens: Sequence[str]
    of_text: _Ending
    of_call: _Ending

    @staticmethod
    def of(template: Template, declared: Sequence[str], special: Collection[str]) -> "Stops":
        """A special token that ends a turn is a stop token, where the model declares none there."""
        tokens, endings = list(declared), []
        for answer, reply in ((ANSWERED, ASKED), (CALLED, RESULT)):
            last, followed = (
                _beyond_answer(template.probe([ASKED, answer, *more])) for more in ([], [reply])
            )
            trimmed = last.rstrip()
            ending = _Ending(last[len(trimmed) :])
            closing, stop = _through_first(followed.removeprefix(trimmed), tokens)
            if followed.startswith(trimmed) and stop and closing.strip() == stop:
                ending = _Ending(ending.space, closing)  # GLM stops by opening the next turn
            elif not _through_first(last, tokens)[1]:
                tokens += [token for token in special if token.strip() and trimmed.endswith(token)]
            endings.append(ending)
        return Stops(tokens, *endings)

    def ended(self, text: str, answer: Message) -> tuple[str, str]:
        """What a model writes of an answer's text, and the stop token that this ends with."""
        written, stop = _through_first(text, self.tokens)
        if stop:
            return written, stop
        ending = self.of_call if "tool_calls" in answer else self.of_text
        return _through_first(text.removesuffix(ending.space) + ending.closing, self.tokens)


def _beyond_answer(text: str | None) -> str:
    _, found, after = (text or "").partition(ANSWERED["content"])
    return after if found else ""


def _through_first(text: str, tokens: Sequence[str]) -> tuple[str, str]:
    """A text up to the end of the first of these tokens, and that token; or all of it, and ""."""
    found = [(at + len(token), token) for token in tokens if (at := text.find(token)) >= 0]
    end, token = min(found, default=(len(text), ""))
    return text[:end], token
