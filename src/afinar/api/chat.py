"""A conversation with a model."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pydantic import PositiveInt, SkipValidation

from afinar import progress
from afinar.api import data_options
from afinar.api.generation_options import DecodingOptions, RunningOptions
from afinar.api.generator import Generator
from afinar.api.options import Model, command, option_names, options
from afinar.data.turns import Message
from afinar.errors import InputError
from afinar.printing import Printable

RESET = "/reset"


@options
class ChatOptions(data_options.ChatOptions, RunningOptions, DecodingOptions):
    model: Model
    """The model to talk with."""
    _: KW_ONLY
    max_tokens: PositiveInt = 1024
    """Stop an answer after this many tokens."""


@options
class _TurnOptions(ChatOptions):
    """With what a terminal gives and takes."""

    _: KW_ONLY
    turns: SkipValidation[Iterable[str]]
    on_text: Callable[[str], object] | None = None


@dataclass(frozen=True)
class ChatReport(Printable):
    messages: list[dict[str, Any]]
    """The conversation since its last reset."""
    warnings: list[str]


@command(_TurnOptions)
def chat(options: _TurnOptions) -> ChatReport:
    """Answer each of the user's `turns` in the light of those before. "/reset" forgets them.

    `on_text` gets each piece of an answer, and then a line's end. Ctrl-C ends only the answer,
    which is kept as far as it got.
    """
    loading = [*option_names(RunningOptions), *option_names(data_options.ChatOptions)]
    generator = Generator(options.model, **{name: getattr(options, name) for name in loading})
    asking = {name: getattr(options, name) for name in option_names(DecodingOptions)}
    messages: list[Message] = []
    pieces: list[str] = []
    show = options.on_text or (lambda _: None)

    def hear(piece: str) -> None:
        pieces.append(piece)
        show(piece)

    for number, turn in enumerate(
        [options.turns] if isinstance(options.turns, str) else options.turns
    ):
        if turn.strip() == RESET:
            messages.clear()
            progress.say("The conversation starts again.")
            continue
        asked, note = [*messages, {"role": "user", "content": turn}], ""
        if options.temperature:  # or the same question would always get the same answer
            asking["seed"] = ((options.seed or 0) + number) % 2**63
        pieces.clear()
        try:
            if not generator.generate(asked, **asking, on_text=hear).finished:
                note = "The answer reached the limit on tokens."
        except KeyboardInterrupt:
            note = "The answer was interrupted."
        except InputError as error:
            if not messages:
                raise
            progress.say(f"{error} Type {RESET} to start again.")
            continue
        show("\n")
        if note:
            progress.say(note)
        messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
    return ChatReport(messages, list(generator._plan.model.warnings))
