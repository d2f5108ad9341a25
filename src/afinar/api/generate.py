"""Answering a prompt."""

from dataclasses import KW_ONLY, dataclass

from pydantic import PositiveInt

from afinar.api.load import load
from afinar.api.model_half import model_half
from afinar.api.options import Model, command, options


@options
class GenerateOptions:
    model: Model
    """The model that answers."""
    prompt: str
    """What the user says. A model with no chat template continues it."""
    _: KW_ONLY
    system: str | None = None
    """A system message to put before it."""
    max_tokens: PositiveInt = 256
    """Stop after this many tokens."""


@dataclass(frozen=True)
class GenerateReport:
    prompt: str
    text: str
    tokens: int
    finished: bool
    """Whether the model ended its answer, and not the token limit."""
    warnings: list[str]


@command(GenerateOptions)
def generate(options: GenerateOptions) -> GenerateReport:
    """Answer a prompt greedily, through the model's chat template, up to its stop token."""
    model = load(options.model)
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    messages = [*system, {"role": "user", "content": options.prompt}]
    with model_half():
        from afinar.data.chat import Chat
        from afinar.evaluation.generation import complete
        from afinar.nn.loading import load_module

        answer = complete(load_module(model), Chat.of(model), messages, options.max_tokens)
    warnings = list(model.warnings)
    if not answer.finished:
        warnings.append(f"The answer was cut off after {answer.tokens} tokens.")
    return GenerateReport(options.prompt, answer.text, answer.tokens, answer.finished, warnings)
