"""A model that stays loaded between prompts."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, PositiveInt

from afinar import progress
from afinar.api.data_options import ChatOptions
from afinar.api.generation_options import DecodingOptions, RunningOptions
from afinar.api.options import Model, options, validate
from afinar.api.require_torch import require_torch
from afinar.errors import OptionError
from afinar.formats.kinds import load_to_run
from afinar.generation.prompts import Prompt, is_one, last_asked, row_of, with_system
from afinar.generation.reports import Answer
from afinar.wording import brief, counted

if TYPE_CHECKING:
    from afinar.generation.text import Answerer, Completion


def _prompts(given: Any) -> Any:
    is_list = isinstance(given, list | tuple)
    each = [given] if not is_list or is_one(given) else given
    if given is not None and not all(isinstance(one, str | list | tuple) for one in each):
        raise ValueError(f"{brief(given)} is not a text, a list of messages, or a list of those.")
    return given


Prompts = Annotated[Any, AfterValidator(_prompts)]


@options
class _LoadingOptions(RunningOptions, ChatOptions):
    model: Model
    _: KW_ONLY
    batch_size: PositiveInt | None = None


@options
class _AskingOptions(DecodingOptions):
    prompt: Prompts
    _: KW_ONLY
    on_text: Callable[[str], object] | None = None


class Generator:
    """Loads a model once, and keeps what it has computed of the last prompts."""

    def __init__(self, model: Model, **options: Any) -> None:
        """Takes `device`, `dtype`, `batch_size` and the chat template's options, as `generate`."""
        given = validate(_LoadingOptions, {"model": model, **options})
        checkpoint, self._batch_size = load_to_run(given.model), given.batch_size
        with require_torch():
            self._plan = given.plan(checkpoint)
            self._plan.check()
            self._chat = given.chat(checkpoint)
            self._network = self._plan.load()
        self._answerer: Answerer | None = None
        self._lock = threading.Lock()

    def generate(self, prompt: Prompt | Sequence[Prompt], **options: Any) -> Any:
        """As `afinar.generate`: an answer for a prompt, or a list of answers for a list."""
        given = validate(_AskingOptions, {"prompt": prompt, **options})
        if prompt is None or (given.on_text and not is_one(prompt)):
            raise OptionError({"prompt": "should be one prompt, or without on_text a list."})
        asked: Any = [prompt] if is_one(prompt) else prompt
        places = [""] if is_one(prompt) else [f"Prompt {n}" for n in range(1, len(asked) + 1)]
        rows = [
            with_system(row_of(*each), given.system) for each in zip(asked, places, strict=True)
        ]
        with self._lock, require_torch():
            from afinar.generation.jobs import answer_rows, survey

            prompts = survey(rows, self._chat, self._plan.config, given.max_tokens)
            answerer, decoding = self._ready(prompts.count, prompts.longest), given.decoding()
            if not is_one(prompt):
                found = dict(answer_rows(answerer, rows, len(rows), decoding, "Answering"))
                return [self._answer(last_asked(row), found[n]) for n, row in enumerate(rows)]
            ask = [(0, decoding.ask(self._chat.question(rows[0])))]
            if given.on_text:
                [(_, answer)] = answerer.answers(ask, given.on_text)
            else:
                with progress.task("Answering", given.max_tokens, "tokens") as task:
                    [(_, answer)] = answerer.answers(ask, lambda _: task.advance())
        return self._answer(last_asked(rows[0]), answer)

    def _ready(self, count: int, length: int) -> "Answerer":
        """The last one, with its cache, unless another number of rows is to run at once."""
        from afinar.generation.text import Answerer

        rows = self._plan.rows(self._batch_size, count, length)
        if not self._answerer or self._answerer.rows != rows:
            self._answerer = Answerer(self._network, self._chat, rows)
        return self._answerer

    def _answer(self, prompt: str, found: "Completion") -> Answer:
        warnings = list(self._plan.model.warnings)
        if not found.finished:
            warnings.append(f"The answer was cut off after {counted(found.tokens, 'token')}.")
        return Answer(prompt, found.text, found.tokens, found.finished, warnings)
