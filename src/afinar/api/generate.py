"""Answering a prompt."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from afinar import progress
from afinar.adapters.classifiers import is_classifier
from afinar.api.data_options import ChatOptions
from afinar.api.options import Model, command, options
from afinar.api.require_torch import require_torch
from afinar.errors import InputError, OptionError
from afinar.formats.loading import load
from afinar.printing import Printable
from afinar.wording import counted


@options
class GenerateOptions(ChatOptions):
    model: Model
    """The model that answers."""
    prompt: str
    """What the user says. A model with no chat template continues it."""
    _: KW_ONLY
    system: str | None = None
    """A system message to put before it."""
    max_tokens: PositiveInt = 256
    """Stop after this many tokens."""
    temperature: NonNegativeFloat = 0.0
    """Above 0, draw each token at random; the higher, the more freely."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Draw only from the likeliest tokens that together have this probability."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """Seeds the draws. The default is 0."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps; auto is a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "float32"
    """The type that the model is held in; auto is the fastest on the device."""

    def __post_init__(self) -> None:
        given = [name for name in ("top_p", "seed") if getattr(self, name) is not None]
        if given and not self.temperature:
            raise OptionError(dict.fromkeys(given, "has no effect at a temperature of 0."))
        if 0 < self.temperature < 1e-6:  # logits over it could overflow
            raise OptionError({"temperature": "is too small. Give 0 for the likeliest tokens."})


@options
class _StreamOptions(GenerateOptions):
    """With what only Python can give."""

    _: KW_ONLY
    on_text: Callable[[str], object] | None = None


@dataclass(frozen=True)
class GenerateReport(Printable):
    prompt: str
    text: str
    tokens: int
    finished: bool
    """Whether the model ended its answer, and not the token limit."""
    warnings: list[str]


@command(_StreamOptions)
def generate(options: _StreamOptions) -> GenerateReport:
    """Answer a prompt through the model's chat template, up to one of its stop tokens.

    `on_text` is called with each piece of the answer as it is written.
    """
    model = load(options.model)
    if is_classifier(model):
        raise InputError(f"{model.name} is a classifier, and writes no text. See `afinar predict`.")
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    messages = [*system, {"role": "user", "content": options.prompt}]
    with require_torch():
        from afinar.generation.engine import Engine
        from afinar.generation.sampling import Sampling
        from afinar.generation.text import complete
        from afinar.nn.building import build_network
        from afinar.nn.precision import choose_compute

        compute = choose_compute(options.device, options.dtype)
        model.prepare()
        network, chat = build_network(model, compute), options.chat(model)
        engine = Engine(network, chat.stop_tokens)
        sampling = Sampling(options.temperature, options.top_p or 1.0, options.seed or 0)
        request = engine.request(chat.prompt(messages), options.max_tokens, sampling)
        write = partial(complete, engine, chat, request)
        if options.on_text:
            answer = write(options.on_text)
        else:
            with progress.task("Answering", options.max_tokens, "tokens") as task:
                answer = write(lambda _: task.advance())
    warnings = list(model.warnings)
    if not answer.finished:
        warnings.append(f"The answer was cut off after {counted(answer.tokens, 'token')}.")
    return GenerateReport(options.prompt, answer.text, answer.tokens, answer.finished, warnings)
