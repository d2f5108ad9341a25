"""Scoring models on held-out data."""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import NonNegativeInt, PositiveInt

from afinar import distributed, progress
from afinar.adapters.classifiers import is_classifier
from afinar.api.data_options import Sources, TaskOptions, distinct
from afinar.api.options import SEVERAL, Model, Models, command, options
from afinar.api.require_torch import require_torch
from afinar.checkpoint import Checkpoint
from afinar.data.rows import Message, Row, Rows, is_answer
from afinar.errors import InputError, OptionError
from afinar.evaluation.metrics import summarise
from afinar.evaluation.records import Score
from afinar.formats.loading import load
from afinar.printing import Printable

if TYPE_CHECKING:
    from afinar.data.chat import Chat
    from afinar.evaluation.comparison import Scored
    from afinar.nn.network import Network

_ANSWER_TOKENS = 64


@options
class EvaluateOptions(TaskOptions):
    models: Models
    """The models to score."""
    _: KW_ONLY
    data: Sources
    """Held-out text, chat rows or labelled rows, as `train` reads them. Each is scored apart."""
    reference: Model | None = None
    """Also measure how far each model's predictions are from this one's."""
    max_rows: PositiveInt | None = None
    """Score only so many rows of each file, or windows of a text, from its start."""
    llama_windows: bool = False
    """Cut text as llama-perplexity does, and score only the second half of each window."""
    show: NonNegativeInt = 0
    """Also give each model's answers to this many rows of each file."""
    ask: Annotated[Sequence[str], SEVERAL] = ()
    """Also give each model's answers to these prompts."""
    max_tokens: PositiveInt | None = None
    """The longest answer to give. The default is 64 tokens."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps; auto is a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int16"] = "float32"
    """The arithmetic of the models' products; auto is the fastest on the device."""

    def __post_init__(self) -> None:
        if self.max_tokens and not (self.show or self.ask):
            raise OptionError({"max_tokens": "has no effect without show or ask."})
        if empty := [name for name in ("models", "data") if not getattr(self, name)]:
            raise OptionError(dict.fromkeys(empty, "needs at least one."))


@dataclass(frozen=True)
class Question:
    prompt: str
    expected: str | None


@dataclass(frozen=True)
class ModelResult:
    model: str
    size_bytes: int
    """Of its tensors as they are stored, scales included."""
    scores: list[Score]
    """One for each data file."""
    answers: list[str]
    """One for each of the report's questions."""


@dataclass(frozen=True)
class EvaluateReport(Printable):
    models: list[ModelResult]
    reference: ModelResult | None
    questions: list[Question]
    warnings: list[str]


@command(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> EvaluateReport:
    """Score each model on each file, with one model in memory at a time."""
    models, reference = _load(options)
    everyone = list(dict.fromkeys([reference, *models] if reference else models))
    files = _read(options, everyone)
    shown = min(options.show, options.max_rows or options.show)
    rows = [row for file in files if file.kind != "text" for row in itertools.islice(file, shown)]
    rows += [Row(_unanswered(prompt), "--ask") for prompt in options.ask]
    warnings = [warning for model in everyone for warning in model.warnings]
    with distributed.joined(), require_torch():
        from afinar.evaluation import comparison
        from afinar.nn.building import build_network
        from afinar.nn.precision import choose_compute

        compute = choose_compute(options.device, options.dtype)
        distributed.check_device(compute.device)
        length = comparison.common_length(everyone, options.max_length)
        reading = comparison.Reading(length, options.max_rows, options.llama_windows)
        for model in everyone[1:] if reference else ():
            warnings += comparison.check_comparable(everyone[0], model)
        chat_of, data = functools.cache(options.chat), {}
        for model in [reference] if reference else everyone:  # KL needs the same tokens in both
            data[model], found = reading.encode(files, model, chat_of(model))
            warnings += found
        warnings += comparison.differently_split(files, data.values())

        results, baseline = {}, None
        for model in everyone:
            model.prepare()
            labels, answers = comparison.class_names(model), []
            network = build_network(model, compute)
            if rows and not labels:  # first, so that a prompt that is refused costs no scoring
                answers = _answers(model, chat_of(model), network, rows, options.max_tokens)
            if model is reference:
                scored, baseline = comparison.score_reference(network, model, data[model])
            else:
                scored = comparison.score_network(
                    network, model.name, data[reference or model], baseline
                )
            del network  # before the next is loaded
            if labels:
                answers = _choices(labels, scored, shown)
            scores = [summarise(file.name, file.kind, scored[file]) for file in files]
            results[model] = ModelResult(model.name, model.nbytes, scores, answers)
    if reference and not options.chat_template and any(file.kind == "chat" for file in files):
        warnings += _other_templates(models, reference)
    return EvaluateReport(
        [results[model] for model in models],
        results[reference] if reference else None,
        [_question(row) for row in rows],
        list(dict.fromkeys(warnings)),
    )


def _load(options: EvaluateOptions) -> tuple[list[Checkpoint], Checkpoint | None]:
    """A reference that is also named among the models is opened, and so scored, once."""
    if (named := options.reference) is None:
        return [load(model) for model in options.models], None
    reference = load(named)
    is_name = not isinstance(named, Mapping)
    return [reference if is_name and m == named else load(m) for m in options.models], reference


def _read(options: EvaluateOptions, models: Sequence[Checkpoint]) -> list[Rows]:
    """The files, once it is clear that the models and the options suit them."""
    classifies = options.task == "classify" if options.task else is_classifier(models[0])
    for model in models:
        if is_classifier(model) != classifies:
            why = f"the task is {options.task}" if options.task else f"unlike {models[0].name}"
            raise InputError(f"{model.name} is {'not ' * classifies}a classifier, {why}.")
    files = options.read(distinct(options.data), options.columns(classifies), bool(options.ask))
    kinds = {file.kind for file in files}
    idle = {
        "llama_windows": "text" not in kinds and "has no effect: none of the files is plain text.",
        "show": kinds == {"text"} and "needs rows with answers. To continue a text, give a prompt.",
        "ask": classifies and "is for language models. See `afinar predict`.",
        "max_tokens": classifies and "is for language models.",
    }
    if problems := {name: why for name, why in idle.items() if why and getattr(options, name)}:
        raise OptionError(problems)
    return files


def _unanswered(prompt: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": ""}]


def _last_answer(row: Row) -> int:
    return max(index for index, message in enumerate(row.messages) if is_answer(message))


def _question(row: Row) -> Question:
    if not row.messages:
        return Question("\n".join(filter(None, [row.text, row.pair])), row.label)
    last = _last_answer(row)
    asked, answer = row.messages[last - 1 : last + 1]
    calls = [json.dumps(c["function"], ensure_ascii=False) for c in answer.get("tool_calls", ())]
    return Question(asked["content"], "\n".join(filter(None, [answer["content"], *calls])) or None)


def _choices(labels: Sequence[str], scored: "Scored", shown: int) -> list[str]:
    return [labels[row.predicted or 0] for rows in scored.values() for row in rows[:shown]]


def _answers(
    model: Checkpoint, chat: "Chat", network: "Network", rows: list[Row], max_tokens: int | None
) -> list[str]:
    from afinar.generation.engine import Engine
    from afinar.generation.text import complete

    engine, answers = Engine(network, chat.stop_tokens), []
    with progress.task(f"Answering with {model.name}", len(rows), "rows") as task:
        for row in rows:
            try:
                request = engine.request(chat.question(row), max_tokens or _ANSWER_TOKENS)
            except InputError as error:
                raise InputError(f"{row.place}: {model.name} cannot answer. {error}") from None
            answer = complete(engine, chat, request)
            answers.append(answer.text + ("" if answer.finished else "…"))
            task.advance()
    return answers


def _other_templates(models: Sequence[Checkpoint], reference: Checkpoint) -> list[str]:
    return [
        f"{model.name} has another chat template, and was scored on {reference.name}'s."
        for model in models
        if model.files.chat_template != reference.files.chat_template
    ]
