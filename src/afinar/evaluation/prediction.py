"""Running classifiers and regressors over rows, with their outputs in one order of labels."""

from collections.abc import Sequence

import numpy as np
import torch

from afinar import progress
from afinar.checkpoint import Array, Checkpoint
from afinar.data.chat import Chat
from afinar.data.examples import encode_rows, length_limit
from afinar.data.labels import class_of, meaning
from afinar.data.packing import micro_batches, pack
from afinar.data.store import Examples
from afinar.errors import AfinarError, InputError
from afinar.evaluation.comparison import class_names
from afinar.evaluation.voting import (
    Job,
    PredictReport,
    Voter,
    added_columns,
    true_values,
    write_votes,
)
from afinar.merging.voting import vote_weights
from afinar.nn.building import build_network
from afinar.nn.loading import load_config
from afinar.nn.precision import Compute


def predict_rows(job: Job, compute: Compute) -> PredictReport:
    """Write each row with the models' vote on it. One model is in memory at a time."""
    models, rows, rule = job.models, job.rows, job.rule
    names = [output_names(model) for model in models]
    labels, orders = names[0], label_orders(models, names)
    added_columns(labels, rule.voting, rows)  # which may be refused, so before any work
    truth = true_values(rows, labels, orders) if job.score else np.full(len(rows), np.nan)
    warnings = [*rows.warnings, *(warning for model in models for warning in model.warnings)]
    encoded = []
    for model in models:
        limit = length_limit(load_config(model), job.max_length)
        encoded.append(encode_rows(rows, Chat.of(model), limit, labels=()))
        warnings += encoded[-1].warnings(rows.name, limit)
    weights = vote_weights(rule.voting, rule.weights, rule.normalize, len(models))
    plan = PredictReport(
        output=str(job.output),
        dry_run=job.dry_run,
        rows=len(job.every_row),
        empty_rows=len(job.every_row) - len(rows),
        labelled_rows=int(np.isfinite(truth).sum()),
        labels=labels,
        voting=rule.voting,
        models=[Voter(m.name, w, {}) for m, w in zip(models, weights.tolist(), strict=True)],
        scores={},
        warnings=list(dict.fromkeys(warnings)),
    )
    if job.dry_run:
        return plan
    found = [
        outputs(model, data.examples, compute)[:, order]
        for model, data, order in zip(models, encoded, orders, strict=True)
    ]
    return write_votes(job, plan, np.stack(found), truth)


def output_names(model: Checkpoint) -> list[str]:
    """A classifier's labels. A regressor has one output, and no labels."""
    config = load_config(model)
    if config.num_labels == 1:
        return []
    if config.problem_type not in (None, "single_label_classification"):
        raise InputError(
            f"{model.name} gives several answers for a row ({config.problem_type}), and predict "
            "takes models that give one label or one number."
        )
    return class_names(model) or []


def label_orders(models: Sequence[Checkpoint], names: Sequence[list[str]]) -> list[list[int]]:
    """For each model, the output that stands for each of the first model's labels."""
    for model, own in zip(models, names, strict=True):
        if len(set(own)) < len(own):
            raise InputError(f"{model.name} has two outputs with one name: {', '.join(own)}.")
        if len(own) != len(names[0]) or set(map(meaning, own)) != set(map(meaning, names[0])):
            raise InputError(
                f"{models[0].name} {_gives(names[0])}, and {model.name} {_gives(own)}, so they "
                "cannot vote together. If they mean the same, make their configs' id2label agree."
            )
    return [[class_of(name, own) for name in names[0]] or [0] for own in names]


def _gives(names: list[str]) -> str:
    return f"has the labels {names}" if names else "is a regressor"


@torch.no_grad()
def outputs(model: Checkpoint, examples: Examples, compute: Compute) -> Array:
    """[rows, outputs]. Rows run in order of length, so that little work goes to padding."""
    model.prepare()
    network, order = build_network(model, compute), np.argsort(examples.lengths, kind="stable")
    parts: list[Array] = []
    with progress.task(f"Predicting with {model.name}", len(examples), "rows") as task:
        for run in micro_batches(examples.lengths[order]):
            hidden = network.hidden(pack(examples.select(order[run])))
            parts += [logits.cpu().numpy() for logits in network.logits(hidden)]
            task.advance(len(run))
    found: Array = np.concatenate(parts)[np.argsort(order)]
    if not np.isfinite(found).all():
        raise AfinarError(f"{model.name} gives NaN or infinite outputs in {compute.name}.")
    return found
