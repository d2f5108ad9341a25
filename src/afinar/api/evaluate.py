"""Scoring models on held-out rows."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import NonNegativeInt, PositiveInt

from afinar.api.load import load
from afinar.api.model_half import DataOptions, model_half
from afinar.api.options import SEVERAL, InputPath, Models, OptionError, command, options
from afinar.checkpoint import Checkpoint
from afinar.data.rows import Message, Row, Rows, is_answer

if TYPE_CHECKING:
    from afinar.data.chat import Chat

_ANSWER_TOKENS = 64


@options
class EvaluateOptions(DataOptions):
    models: Models
    """The models to score."""
    _: KW_ONLY
    data: Annotated[Sequence[InputPath], SEVERAL]
    """Files of held-out rows, in the layouts that `train` reads."""
    show: NonNegativeInt = 0
    """Also give each model's answers to this many rows of each file."""
    ask: Annotated[Sequence[str], SEVERAL] = ()
    """Also give each model's answers to these prompts."""
    max_tokens: PositiveInt | None = None
    """The longest answer to give. The default is 64 tokens."""

    def __post_init__(self) -> None:
        if self.max_tokens and not (self.show or self.ask):
            raise OptionError({"max_tokens": "has no effect without show or ask."})
        if empty := [name for name in ("models", "data") if not getattr(self, name)]:
            raise OptionError(dict.fromkeys(empty, "needs at least one."))


@dataclass(frozen=True)
class Score:
    data: str
    rows: int
    loss: float
    """The mean cross-entropy of an answer's token, in nats."""
    exact_match: float
    """The share of rows whose answers greedy decoding would write exactly."""


@dataclass(frozen=True)
class Question:
    prompt: str
    expected: str | None


@dataclass(frozen=True)
class ModelResult:
    model: str
    scores: list[Score]
    """One for each data file."""
    answers: list[str]
    """One for each of the report's questions."""


@dataclass(frozen=True)
class EvaluateReport:
    models: list[ModelResult]
    questions: list[Question]
    warnings: list[str]


@command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> EvaluateReport:
    """Measure loss and exact match on each file's answers, with one model in memory at a time."""
    files = {path: options.read(path) for path in options.data}
    models = [load(model) for model in options.models]
    posed = [_pose(row) for rows in files.values() for row in islice(rows, options.show)]
    posed += [([{"role": "user", "content": prompt}], None) for prompt in options.ask]
    warnings = [warning for model in models for warning in model.warnings]
    results = []
    with model_half():
        from afinar.data.chat import Chat
        from afinar.nn import loading

        for model in models:
            skeleton, chat = loading.skeleton_of(model), Chat.of(model)
            scores = _scores(model, skeleton, chat, files, options.max_length, warnings)
            answers = _answers(model, chat, [messages for messages, _ in posed], options.max_tokens)
            results.append(ModelResult(model.name, scores, answers))
    questions = [Question(messages[-1]["content"], expected) for messages, expected in posed]
    return EvaluateReport(results, questions, list(dict.fromkeys(warnings)))


def _pose(row: Row) -> tuple[list[Message], str | None]:
    """The conversation before a row's last answer, and that answer."""
    last = max(i for i, message in enumerate(row.messages) if is_answer(message))
    return row.messages[:last], row.messages[last]["content"]


def _scores(
    model: Checkpoint,
    skeleton: Any,
    chat: "Chat",
    files: dict[Path, Rows],
    max_length: int | None,
    warnings: list[str],
) -> list[Score]:
    from afinar.data.examples import encode_rows, length_limit
    from afinar.evaluation.scoring import score
    from afinar.nn.network import build_network
    from afinar.nn.precision import choose_compute

    limit = length_limit(skeleton.config, max_length)
    datasets = {path: encode_rows(rows, chat, limit) for path, rows in files.items()}
    network = build_network(model, choose_compute("cpu", "float32"))
    scores = []
    for path, data in datasets.items():
        warnings += data.warnings(path, limit)
        loss, exact = score(network, data.examples, f"Scoring {model.name} on {path.name}")
        scores.append(Score(str(path), len(data.examples), loss, exact))
    return scores


def _answers(
    model: Checkpoint, chat: "Chat", prompts: list[list[Message]], max_tokens: int | None
) -> list[str]:
    from afinar.evaluation.generation import complete
    from afinar.nn.loading import load_module

    if not prompts:
        return []
    module = load_module(model)
    answers = (complete(module, chat, prompt, max_tokens or _ANSWER_TOKENS) for prompt in prompts)
    return [answer.text + ("" if answer.finished else "…") for answer in answers]
