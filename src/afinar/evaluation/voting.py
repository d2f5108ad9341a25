"""The part of `predict` that needs no torch: its checks, the vote, the output and the scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from afinar.adapters.classifiers import is_classifier
from afinar.checkpoint import Array, Checkpoint
from afinar.data.labels import class_of, is_index, number_in
from afinar.data.rows import Rows
from afinar.data.writing import write_records
from afinar.errors import InputError, OptionError
from afinar.evaluation import estimates
from afinar.evaluation.estimates import Estimate
from afinar.merging.voting import Voting, vote
from afinar.printing import Printable
from afinar.storage import atomic
from afinar.storage.disk_space import check_disk_space
from afinar.wording import counted


@dataclass(frozen=True)
class Rule:
    voting: Voting
    weights: Sequence[float] | None
    normalize: bool


@dataclass(frozen=True)
class Job:
    every_row: Rows
    rows: Rows
    """Those that have a text."""
    models: Sequence[Checkpoint]
    rule: Rule
    score: bool
    max_length: int | None
    output: Path
    dry_run: bool
    force: bool
    sync: bool

    def check(self) -> None:
        """All that can be told before torch is imported."""
        if other := next((model for model in self.models if not is_classifier(model)), None):
            raise InputError(
                f"{other.name} is not a sequence classifier or regressor. `afinar train --task "
                "classify` makes one."
            )
        files = self.rows.files
        inputs = [*files, *(source for model in self.models for source in model.sources)]
        atomic.check_destination(self.output, inputs, is_folder=False, force=self.force)
        check_disk_space(self.output, sum(file.stat().st_size for file in files))  # written again


@dataclass(frozen=True)
class Voter:
    model: str
    weight: float
    scores: dict[str, Estimate]
    """`accuracy` and `f1`, or `mse` and `mae` for a regressor; none without labels."""


@dataclass(frozen=True)
class PredictReport(Printable):
    output: str
    dry_run: bool
    rows: int
    empty_rows: int
    """Those that have no text, and so no prediction and no part in the scores."""
    labelled_rows: int
    labels: list[str]
    """The classes. Regressors have none."""
    voting: str
    models: list[Voter]
    scores: dict[str, Estimate]
    """The vote's own."""
    warnings: list[str]


def with_text(rows: Rows) -> Rows:
    if not (empty := [row.place for row in rows if not row.text]):
        return rows
    if len(empty) == len(rows):
        raise InputError(f"The text is empty in every row of {rows.name}. Check --text-column.")
    which = counted(len(empty), "row has no text, and gets", "rows have no text, and get")
    warning = f"{which} no prediction. The first is {empty[0]}."
    return replace(
        rows,
        count=len(rows) - len(empty),
        warnings=[*rows.warnings, warning],
        reader=lambda: (row for row in rows if row.text),
    )


def added_columns(labels: list[str], voting: str, rows: Rows) -> list[str]:
    if not labels and voting in ("majority", "soft"):
        raise OptionError({"voting": f"{voting} is for classifiers. Use average or weighted."})
    share = "votes" if voting == "majority" else "probability"
    added = ["prediction", *(f"{share}_{label}" for label in labels)]
    if taken := [name for name in added if name in rows.columns]:
        raise InputError(f"{rows.name} has a column '{taken[0]}', as the output will. Rename it.")
    return added


def true_values(rows: Rows, labels: list[str], orders: list[list[int]]) -> Array:
    """Each row's class or number, or NaN if it has none."""

    def value(label: str) -> float:
        if not labels:
            if (number := number_in(label)) is None:
                raise InputError(f"the label '{label}' is not a number, as a regressor's is.")
            return number
        if is_index(label, labels) and any(order != orders[0] for order in orders):
            raise InputError(
                f"the label {label} is a class's number, and the models number their classes "
                f"differently. Write its name: {', '.join(labels)}."
            )
        return class_of(label, labels)

    known: dict[str | None, float] = {None: np.nan}
    truth = np.empty(len(rows))
    for index, row in enumerate(rows):
        if row.label is not None and row.label not in known:
            try:
                known[row.label] = value(row.label)
            except InputError as error:
                raise InputError(f"{row.place}: {error} --no-score ignores labels.") from None
        truth[index] = known[row.label]
    return truth


def write_votes(job: Job, plan: PredictReport, found: Array, truth: Array) -> PredictReport:
    """`found` is [models, rows, outputs]. The result is `plan` with its scores filled in."""
    labels = plan.labels
    own = found.argmax(axis=-1) if labels else found[..., 0]
    chosen, shares = _decide(found, own, job.rule)
    added = added_columns(labels, job.rule.voting, job.rows)
    cells = (_cells(choice, share, labels) for choice, share in zip(chosen, shares, strict=True))
    records = (
        {**row.record, **dict(zip_longest(added, next(cells) if row.text else ()))}
        for row in job.every_row
    )
    write_records(job.output, [*job.rows.columns, *added], records, sync=job.sync, force=job.force)
    voters = [
        replace(voter, scores=_scores(each, truth, labels))
        for voter, each in zip(plan.models, own, strict=True)
    ]
    return replace(plan, models=voters, scores=_scores(chosen, truth, labels))


def _decide(found: Array, own: Array, rule: Rule) -> tuple[Array, Array]:
    """Each row's class or number, and each class's probability or share of the votes."""
    weighing: dict[str, Any] = {"weights": rule.weights, "normalize": rule.normalize}
    if rule.voting == "majority":
        ballots = own[..., None] == np.arange(found.shape[-1])
        return vote(own, voting="majority", **weighing), vote(ballots, **weighing)
    if rule.voting == "soft":
        shares = vote(_softmax(found), voting="soft", **weighing)
        return shares.argmax(axis=-1), shares
    scores = vote(found, voting=rule.voting, **weighing)
    if found.shape[-1] == 1:
        return scores[:, 0], scores[:, :0]
    return scores.argmax(axis=-1), _softmax(scores)


def _softmax(logits: Array) -> Array:
    shares: Array = np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
    return shares


def _cells(choice: Any, shares: Array, labels: list[str]) -> list[str | float]:
    """With the digits that float32 has, and no more."""
    numbers = [float(f"{value:.7g}") for value in (shares if labels else [choice])]
    return [labels[choice], *numbers] if labels else [*numbers]


def _scores(predicted: Array, truth: Array, labels: list[str]) -> dict[str, Estimate]:
    predicted, truth = predicted[np.isfinite(truth)], truth[np.isfinite(truth)]
    if not len(truth):
        return {}
    if labels:
        return {
            "accuracy": estimates.accuracy(predicted, truth),
            "f1": estimates.macro_f1(predicted, truth),
        }
    errors = predicted - truth
    return {"mse": estimates.mean(errors**2), "mae": estimates.mean(abs(errors))}
