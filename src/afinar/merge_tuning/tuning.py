"""Carrying out a plan: hold out rows, learn the coefficients, and score the models."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from afinar import progress
from afinar.checkpoint import Checkpoint
from afinar.data.chat import Chat
from afinar.data.rows import Rows
from afinar.errors import InputError
from afinar.evaluation.comparison import Reading, common_length, score_network
from afinar.evaluation.metrics import summarise
from afinar.formats.reports import with_report
from afinar.merge_tuning.fitting import Task, fit_merge
from afinar.merge_tuning.learned_merge import LearnedMerge
from afinar.merge_tuning.plan import TuningPlan
from afinar.merge_tuning.report import HeldOut, TuningReport, TuningStats
from afinar.merging.merge import Blended
from afinar.nn.building import build_network
from afinar.nn.precision import Compute, choose_compute
from afinar.training.batches import hold_out
from afinar.training.history import History

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 32


@dataclass(frozen=True)
class Settings:
    steps: int = 40
    batch_size: int = 4
    lr: float = 0.1
    seed: int = 0
    device: str = "auto"
    held_out: int | None = None
    max_length: int | None = None
    source_weights: Sequence[float] | None = None


def tune(plan: TuningPlan, files: Sequence[Rows], chat: Chat, settings: Settings) -> Checkpoint:
    """The merge at the coefficients that did best on the held-out rows. Each file is a task."""
    tasks, warnings = _tasks(plan.blended.result, files, chat, settings)
    configuration, history, low_rank = _learn(plan, files, tasks, settings)
    merged = plan.finish(configuration)
    held_out = partial(_held_out, files, tasks, choose_compute(settings.device, "float32"))
    report = TuningReport(
        [held_out(parent, parent.name) for parent in _parents(plan.blended)],
        held_out(_as_stored(plan.untuned), "untuned merge"),
        held_out(_as_stored(merged), "tuned merge"),
        history.steps,
        history.best_step or 0,
        low_rank,
        configuration,
        plan.unstored,
    )
    if not report.best_step:
        warnings.append("No step lowered the held-out loss, so the weights are as they were.")
    merged = replace(merged, warnings=(*merged.warnings, *warnings))
    return with_report(merged, TuningStats(merged.tensors, report))


def _tasks(
    model: Checkpoint, files: Sequence[Rows], chat: Chat, settings: Settings
) -> tuple[list[Task], list[str]]:
    reading = Reading(common_length([model], settings.max_length))
    encoded, warnings = reading.encode(files, model, chat)
    tasks = []
    for rows, weight in zip(files, settings.source_weights or [1.0] * len(files), strict=True):
        groups = encoded[rows]
        count = settings.held_out or min(_HELD_OUT_SHARE * len(groups), _MOST_HELD_OUT)
        try:
            tasks.append(Task(*hold_out(groups, count / len(groups), settings.seed), weight))
        except InputError as error:
            raise InputError(f"{rows.name}: {error}") from None
    return tasks, warnings


def _learn(
    plan: TuningPlan, files: Sequence[Rows], tasks: Sequence[Task], settings: Settings
) -> tuple[str, History, bool]:
    """The tuned configuration, the run's history, and whether it was in low rank.

    The network is freed on return, before the models are scored.
    """
    blended, compute = plan.blended, choose_compute(settings.device)
    learned = LearnedMerge(blended.result, plan.draft.settings.method, blended.operands, compute)
    progress.say(f"Tuning on {'low-rank' if learned.low_rank else 'full-size'} deltas")
    history = fit_merge(
        learned,
        tasks,
        steps=settings.steps,
        batch_size=settings.batch_size,
        lr=settings.lr,
        seed=settings.seed,
    )
    names = json.dumps([Path(file.name).name for file in files])
    heading = f"# Tuned on {names} with seed {settings.seed}, up to step {history.best_step}.\n"
    text = plan.draft.text((learned.layers, learned.table), blended.averaged)
    return heading + text, history, learned.low_rank


def _held_out(
    files: Sequence[Rows], tasks: Sequence[Task], compute: Compute, model: Checkpoint, name: str
) -> HeldOut:
    data = {file: task.held_out for file, task in zip(files, tasks, strict=True)}
    scored = score_network(build_network(model, compute.for_inference()), name, data)
    scores = [summarise(file.name, file.kind, scored[file]) for file in files]
    return HeldOut(
        name,
        fmean([score.metrics["loss"] for score in scores], [task.weight for task in tasks]),
        scores,
    )


def _parents(blended: Blended) -> list[Checkpoint]:
    """With their names and vocabulary as the merge has them. A state dict takes its config."""
    files = blended.result.files
    return [model if model.config else replace(model, files=files) for model in blended.inputs]


def _as_stored(model: Checkpoint) -> Checkpoint:
    """With the values that a file will hold: a lazy tensor's own are not yet rounded."""
    return replace(model, tensors={name: replace(t, read=t.stored) for name, t in model.items()})
