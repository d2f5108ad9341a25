"""Scoring models on held-out data."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import NonNegativeInt, PositiveInt

from afinar import distributed
from afinar.adapters.classifiers import is_classifier
from afinar.analysis.page import check_page_path
from afinar.api.data_options import Sources, TaskOptions, distinct
from afinar.api.generation_options import RunningOptions, Stops
from afinar.api.metric_options import Metrics
from afinar.api.options import SEVERAL, Model, Models, command, given_among, options
from afinar.api.require_torch import require_torch
from afinar.api.save import WriteOptions, claiming_output
from afinar.checkpoint import Checkpoint
from afinar.data.rows import Rows
from afinar.data.writing import check_suffix
from afinar.errors import InputError, OptionError
from afinar.evaluation.metrics import CHOICE
from afinar.evaluation.pairing import comparisons
from afinar.evaluation.questions import Judges, check_rows, judges_of, question
from afinar.evaluation.reports import EvaluateReport, ModelResult
from afinar.evaluation.writing import FileOutcomes, write_answers, write_html
from afinar.formats.loading import load
from afinar.generation.prompts import row_of
from afinar.storage import atomic
from afinar.storage.disk_space import check_disk_space

if TYPE_CHECKING:
    from afinar.evaluation.run import Evaluation, Source

_SHOWN_TOKENS, _JUDGED_TOKENS = 64, 256


@options
class EvaluateOptions(WriteOptions, TaskOptions, RunningOptions):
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
    metric: Metrics = ()
    """Judge each model's answer to each row: by match, contains, number, choice, json, tool_call,
    or your own FILE.py:FUNCTION."""
    max_tokens: PositiveInt | None = None
    """The longest answer to give. The default is 256 tokens with a metric, and else 64."""
    stop: Stops = ()
    """End an answer before any of these strings."""
    batch_size: PositiveInt | None = None
    """How many answers to write at once. The default is 32, or as many as fit in memory."""
    output: Path | None = None
    """A .jsonl or .csv file, for every answer that a metric judges."""
    html: Path | None = None
    """Also write a page, with the table and the rows where the models disagree."""

    def __post_init__(self) -> None:
        if empty := [name for name in ("models", "data") if not getattr(self, name)]:
            raise OptionError(dict.fromkeys(empty, "needs at least one."))
        writes = self.show or self.ask or any(each != CHOICE for each in self.metric)
        if not writes and (given := given_among(self, ["max_tokens", "stop", "batch_size"])):
            reason = "has no effect without show, ask or a metric of written answers."
            raise OptionError(dict.fromkeys(given, reason))
        if not self.output and (given := given_among(self, ["force", "sync"])):
            raise OptionError(dict.fromkeys(given, "has no effect without an output."))
        if self.output and not self.metric:
            raise OptionError({"output": "is for the answers that a metric judges."})
        if self.output:
            check_suffix(self.output)


@command(EvaluateOptions)
@claiming_output
def evaluate(options: EvaluateOptions) -> EvaluateReport:
    """Score each model on each file, with one model in memory at a time."""
    models, reference = _load(options)
    everyone = list(dict.fromkeys([reference, *models] if reference else models))
    judges = judges_of(options.metric)
    files = _read(options, everyone)
    if options.html:
        check_page_path(options.html)
    if options.output:
        inputs = [
            path
            for each in (*(f.files for f in files), *(m.sources for m in everyone))
            for path in each
        ]
        atomic.check_destination(options.output, inputs, is_folder=False, force=options.force)
        check_disk_space(
            options.output, sum(path.stat().st_size for f in files for path in f.files)
        )
    with distributed.joined(), require_torch():
        run = _planned(options, everyone, reference, files, judges)
        questions = [question(row) for row in run.questions]
        results = {} if options.dry_run else run.run()
    warnings = [each for model in everyone for each in model.warnings]
    warnings += [*(each for file in files for each in file.warnings), *run.warnings]
    if reference and not options.chat_template and any(file.kind == "chat" for file in files):
        warnings += _other_templates(models, reference)
    output, html = (str(path) if path else None for path in (options.output, options.html))
    report = EvaluateReport([], None, questions, list(dict.fromkeys(warnings)), [], output, html)
    if options.dry_run:
        return report

    by_file = [
        FileOutcomes(source.asked, [results[model][0][index] for model in everyone])
        for index, source in enumerate(run.sources)
    ]
    compared = [each for file in by_file for each in comparisons(file.outcomes)]
    if options.output and not distributed.rank():
        write_answers(options.output, by_file, sync=options.sync, force=options.force)
    if options.html and not distributed.rank():
        write_html(options.html, by_file, compared)
    found = {
        model: ModelResult(model.name, model.nbytes, [each.score for each in outcomes], answers)
        for model, (outcomes, answers) in results.items()
    }
    first = found[reference] if reference else None
    return replace(report, models=[found[m] for m in models], reference=first, comparisons=compared)


def _planned(
    options: EvaluateOptions,
    models: list[Checkpoint],
    reference: Checkpoint | None,
    files: list[Rows],
    judges: Judges,
) -> "Evaluation":
    from afinar.evaluation import comparison
    from afinar.evaluation.run import Evaluation
    from afinar.generation.jobs import Decoding
    from afinar.nn.precision import choose_compute

    compute = choose_compute(options.device, options.dtype)
    distributed.check_device(compute.device)
    length = comparison.common_length(models, options.max_length)
    shown = min(options.show, options.max_rows or options.show)
    rows = [row for file in files if file.kind != "text" for row in itertools.islice(file, shown)]
    limit = options.max_tokens or (_JUDGED_TOKENS if judges else _SHOWN_TOKENS)
    return Evaluation(
        models=models,
        reference=reference,
        sources=[_source(options, file, judges) for file in files],
        reading=comparison.Reading(length, options.max_rows, options.llama_windows),
        chat_of=options.chat,
        compute=compute,
        judges=judges,
        decoding=Decoding(limit, stop=tuple(options.stop)),
        batch_size=options.batch_size,
        shown=shown,
        questions=[*rows, *(row_of(prompt, "--ask") for prompt in options.ask)],
    )


def _source(options: EvaluateOptions, file: Rows, judges: Judges) -> "Source":
    from afinar.evaluation.run import Source

    asked = list(itertools.islice(file, options.max_rows)) if judges else []
    check_rows(file.name, asked, judges)
    is_answered = all(question(row).expected for row in asked)
    if options.reference is not None and not is_answered:
        raise OptionError({"reference": f"is compared on answers, and {file.name} lacks some."})
    return Source(
        file.name, file.kind, replace(file, are_prompts=False) if is_answered else None, asked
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
    columns = replace(options.columns(classifies), asks=bool(options.metric and not classifies))
    files = options.read(distinct(options.data), columns, bool(options.ask))
    kinds = {file.kind for file in files}
    idle = {
        "llama_windows": "text" not in kinds and "has no effect: none of the files is plain text.",
        "show": kinds == {"text"} and "needs rows with answers. To continue a text, give a prompt.",
        "ask": classifies and "is for language models. See `afinar predict`.",
        **dict.fromkeys(("metric", "max_tokens", "stop"), classifies and "is for language models."),
    }
    if problems := {name: why for name, why in idle.items() if why and getattr(options, name)}:
        raise OptionError(problems)
    return files


def _other_templates(models: Sequence[Checkpoint], reference: Checkpoint) -> list[str]:
    return [
        f"{model.name} has another chat template, and was scored on {reference.name}'s."
        for model in models
        if model.files.chat_template != reference.files.chat_template
    ]
