"""Fine-tuning: checking the inputs, planning a run, and reporting on it."""

import importlib.util
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afinar import distributed, progress
from afinar.adapters.classifiers import labels_of
from afinar.adapters.method import Method
from afinar.api.data_options import recorded
from afinar.api.models import remembering_base
from afinar.api.options import Model, command, option_names, options
from afinar.api.preview import Preview, preview
from afinar.api.require_torch import require_torch
from afinar.api.save import WriteOptions, claiming_output
from afinar.api.train_data import (
    Read,
    TrainDataOptions,
    encode,
    objective_and_columns,
    with_vocabulary,
)
from afinar.api.train_method import MethodOptions
from afinar.api.train_objective import ObjectiveOptions
from afinar.checkpoint import Json
from afinar.errors import OptionError
from afinar.formats.kinds import load_to_run
from afinar.formats.loading import load
from afinar.formats.table import has_model_suffix
from afinar.printing import Written
from afinar.wording import counted

if TYPE_CHECKING:
    from afinar.training import History
    from afinar.training.destination import Destination

_UNRECORDED = (
    *option_names(WriteOptions),
    *("model", "adapter", "output", "preview", "resume", "checkpoint_every", "tensorboard"),
    *("max_memory", "shard", "device", "check_end_token", "report_to", "callbacks"),
)
"""Models are recorded in another way. The rest change at most the rounding of the result."""


@options
class TrainOptions(WriteOptions, TrainDataOptions, MethodOptions):
    model: Model
    """The model to fine-tune."""
    _: KW_ONLY
    output: Path | None = None
    """The folder for the adapter, or with --full for the model. Required, except with --preview."""
    preview: bool = False
    """Only show the first rows with their trained tokens marked, and count the tokens."""
    check_end_token: bool = True
    """Refuse to train an adapter if answers end with a token that the model seems not to know."""

    def __post_init__(self) -> None:
        MethodOptions.__post_init__(self)
        TrainDataOptions.__post_init__(self)
        if self.full and self.lora_plus:
            raise OptionError({"lora_plus": "is for training an adapter, and not all the weights."})
        if not (self.output or self.preview):
            raise OptionError({"output": "is required."})
        if self.output and has_model_suffix(self.output):
            raise OptionError({"output": f"must be a folder, not a {self.output.suffix} file."})
        if self.shard and not distributed.launched():
            raise OptionError({"shard": "needs several processes: start afinar with torchrun."})
        packages = {"tensorboard": self.tensorboard and "tensorboard", "report_to": self.report_to}
        for name, package in packages.items():
            if package and importlib.util.find_spec(package) is None:
                raise OptionError({name: f"needs its package. Run: pip install {package}"})


@options
class _PythonOptions(TrainOptions):
    """With what only Python can give."""

    _: KW_ONLY
    callbacks: Sequence[Callable[[Any], object]] = ()


@dataclass(frozen=True)
class TrainReport(Written):
    output: str
    dry_run: bool
    rows: int
    rows_cut: int
    rows_dropped: int
    steps: int
    trainable_parameters: int
    dtype: str
    warnings: list[str]
    device: str = "cpu"
    processes: int = 1
    validation_rows: int = 0
    losses: tuple[float, ...] = ()
    final_loss: float | None = None
    tokens: int = 0
    seconds: float = 0.0
    tokens_per_second: float = 0.0
    validation_losses: dict[int, float] = field(default_factory=dict)
    """By the number of steps before them."""
    validation_loss_before: float | None = None
    validation_loss_after: float | None = None
    """That of the weights that were written."""
    kept_step: int | None = None
    """The step that left those weights."""
    stopped_early: bool = False
    preview: Preview | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """The objective's own, such as accuracy, at the last step."""
    validation_metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    """The same at each validation."""


@command(_PythonOptions)
@claiming_output
def train(options: _PythonOptions) -> TrainReport:
    """Fine-tune a model: a LoRA adapter in PEFT's format or, with `full`, all of its weights.

    Each of the `callbacks` gets the `training.History` after a step. One that returns True ends
    the run, and the output is written.
    """
    may_classify = options.task == "classify" or options.adapter is not None
    base, method = (load if may_classify else load_to_run)(options.model), options.method()
    entry, columns = objective_and_columns(options, base, method.adapter)
    read = Read.of(options, columns)
    with distributed.joined(), require_torch(), ExitStack() as helpers:
        from afinar.data.end_tokens import check_end_tokens
        from afinar.data.examples import length_limit
        from afinar.objectives.protocol import Job
        from afinar.training.plan import plan_model
        from afinar.training.run import Run

        inputs = [*base.sources, *(method.adapter.sources if method.adapter else ())]
        inputs += [path for rows in read.everything for path in rows.files]
        inputs += [options.chat_template] if isinstance(options.chat_template, Path) else []
        if destination := _destination(options):
            distributed.on_first(lambda: destination.check(inputs))
            if method.dtype == "auto" and (
                dtype := distributed.on_first(destination.resumed_dtype)
            ):
                method = replace(method, dtype=dtype)
        model, chat, tokens = with_vocabulary(options, base, method.adapter, read.has_conversations)
        plan = plan_model(
            model,
            method,
            options.seed,
            read.labels or None,
            sharded=options.shard,
            dropout=entry.dropout,
            precise=options.has_reference(),
            tokens=tokens,
        )
        distributed.check_device(plan.compute.device)
        if destination:
            helpers.enter_context(plan.compiling_ahead())

        limit = length_limit(plan.skeleton.config, options.max_length)
        labels = labels_of(plan.model) if read.labels else None
        objective = entry.make(labels=labels) if read.labels else options.make_objective()
        data = encode(options, read, objective, chat, limit)
        groups, held_out = data.epoch, data.held_out

        hyper = options.hyperparameters(len(groups))
        job = Job(
            compute=plan.compute,
            chat=chat,
            max_length=limit,
            rows=groups,
            held_out=held_out,
            batch_size=options.batch_size,
            repeats=options.repeats(len(groups)),
            seed=options.seed,
            sharded=options.shard,
            has_reference=options.has_reference(),
        )
        needs = objective.needs(job)
        warnings = [*model.warnings, *plan.warnings, *data.warnings, *needs.warnings]
        if options.warmup(steps := hyper.steps) >= steps:
            which = f"All {steps} steps are" if steps > 1 else "The only step is"
            warnings.append(f"{which} warm-up, so the rate never reaches its peak.")
        report = TrainReport(
            output=str(options.output or ""),
            dry_run=options.dry_run or options.preview,
            rows=len(groups),
            rows_cut=data.cut,
            rows_dropped=data.dropped,
            steps=steps,
            trainable_parameters=plan.trainable_parameters,
            dtype=plan.compute.name,
            warnings=warnings,
            device=plan.compute.device.type,
            processes=distributed.count(),
            validation_rows=len(held_out or ()),
        )
        if not destination:
            return replace(report, preview=preview(read, data, chat, limit, labels))

        if needs.files:
            distributed.on_first(lambda: destination.check([*inputs, *needs.files]))
        if options.check_end_token and read.has_conversations and not (method.full or tokens):
            check_end_tokens(base, chat, groups.examples)
        run = Run(
            base=base,
            continued=method.adapter,
            plan=plan,
            objective=objective,
            job=job,
            needs=needs,
            hyper=hyper,
            destination=destination,
            settings=_settings(options, method) | {"dtype": report.dtype},
            callbacks=options.callbacks,
        )
        run.check()
        if options.dry_run:
            return report
        for warning in warnings:  # while there is time to stop
            progress.say(f"warning: {warning}")
        history, about_output = run.perform()
        about_output += (*objective.warnings(history.metrics),)
    report = _completed(report, history, options.keep_best, about_output)
    return remembering_base(report, options.model)


def _destination(options: TrainOptions) -> "Destination | None":
    """A preview has none."""
    from afinar.training.destination import Destination

    if options.preview or not options.output:
        return None
    return Destination(**{each.name: getattr(options, each.name) for each in fields(Destination)})


def _settings(options: TrainOptions, method: Method) -> Json:
    """The options as the output records them."""
    others = {*_UNRECORDED, *option_names(ObjectiveOptions)}
    settings = recorded({name: v for name, v in vars(options).items() if name not in others})
    settings |= options.recorded_objective()
    if not (method.full or method.adapter):
        settings |= {"rank": method.rank, "alpha": method.alpha}
    return settings


def _completed(
    report: TrainReport, history: "History", keep_best: bool, warnings: tuple[str, ...]
) -> TrainReport:
    kept = (history.best_step or 0) if keep_best else history.steps
    skipped = sum(not math.isfinite(norm) for norm in history.gradient_norms)
    if skipped > history.steps / 10:
        steps, verb = counted(history.steps, "step"), "was" if skipped == 1 else "were"
        warnings += (f"{skipped} of {steps} overflowed float16 and {verb} skipped.",)
    if not kept:
        warnings += ("No step lowered the validation loss, so the output is the untrained start.",)
    return replace(
        report,
        steps=history.steps,
        warnings=list(dict.fromkeys([*report.warnings, *warnings])),
        losses=tuple(history.losses),
        final_loss=history.losses[-1],
        tokens=sum(history.tokens),
        seconds=history.seconds,
        tokens_per_second=sum(history.tokens) / history.seconds,
        validation_losses=history.validation_losses,
        validation_loss_before=history.validation_losses.get(0),
        validation_loss_after=history.validation_losses.get(kept),
        kept_step=kept,
        metrics={name: values[-1] for name, values in history.metrics.items()},
        validation_metrics=history.validation_metrics,
        stopped_early=history.steps < report.steps,
    )
