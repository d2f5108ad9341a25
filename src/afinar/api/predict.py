"""Running classifiers or regressors over a data file, and letting them vote."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import PositiveInt

from afinar.adapters.classifiers import is_classifier
from afinar.api.options import COMMA_SEPARATED, InputPath, Models, command, options
from afinar.api.require_torch import require_torch
from afinar.api.save import WriteOptions, claiming_output
from afinar.checkpoint import Array
from afinar.data.labels import class_of, is_index, number_in
from afinar.data.rows import Columns, Rows, read_rows
from afinar.data.writing import WRITERS, write_records
from afinar.errors import InputError, OptionError
from afinar.evaluation import metrics
from afinar.evaluation.metrics import Estimate
from afinar.formats.loading import load
from afinar.merging.voting import Voting, vote, vote_weights
from afinar.storage import atomic
from afinar.storage.disk_space import check_disk_space


@options
class PredictOptions(WriteOptions):
    models: Models
    """Classifiers with the same labels, or regressors."""
    _: KW_ONLY
    data: InputPath
    """Rows with a text, and perhaps a label to score against; or a .txt file with one on a line."""
    output: Path
    """A .csv or .jsonl file, for the rows with their predictions."""
    voting: Voting = "weighted"
    """average and weighted are of numbers or logits, soft of probabilities, majority of labels."""
    weights: Annotated[Sequence[float] | None, COMMA_SEPARATED] = None
    """A weight for each model, such as 0.7,0.3. The default is equal weights."""
    normalize: bool = True
    """Divide the weights by their sum."""
    text_column: str | None = None
    """The column that holds a row's text, if it is not `text`."""
    label_column: str | None = None
    """The column that holds a row's true label or number, if it is not `label`."""
    sheet: str | None = None
    """The sheet to read of a spreadsheet. The default is the one that has the columns."""
    score: bool = True
    """Score the models on the rows that have a label."""
    max_length: PositiveInt | None = None
    """Cut texts to this many tokens. The default is 2048, or a model's context if shorter."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps; auto is a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "float32"
    """The arithmetic of the models' products; auto is the fastest on the device."""

    def __post_init__(self) -> None:
        if not self.models:
            raise OptionError({"models": "needs at least one."})
        if self.output.suffix.lower() not in WRITERS:
            raise OptionError({"output": f"should end in {' or '.join(WRITERS)}."})
        if self.label_column and not self.score:
            raise OptionError({"label_column": "has no effect when nothing is scored."})
        if self.weights and self.normalize and len(self.models) == 1:
            raise OptionError({"weights": "have no effect on a single model."})
        try:
            vote_weights(self.voting, self.weights, self.normalize, len(self.models))
        except InputError as error:
            raise OptionError({"": str(error)}) from None


@dataclass(frozen=True)
class Voter:
    model: str
    weight: float
    scores: dict[str, Estimate]
    """`accuracy` and `f1`, or `mse` and `mae` for a regressor; none without labels."""


@dataclass(frozen=True)
class PredictReport:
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


@command(PredictOptions)
@claiming_output
def predict(options: PredictOptions) -> PredictReport:
    """Write each row with the models' vote on it. One model is in memory at a time."""
    columns = Columns(
        "predict", text=options.text_column, label=options.label_column, sheet=options.sheet
    )
    every_row = read_rows(options.data, columns)
    rows = _with_text(every_row)
    models = [load(model) for model in options.models]
    if other := next((model for model in models if not is_classifier(model)), None):
        raise InputError(
            f"{other.name} is not a sequence classifier or regressor. `afinar train --task "
            "classify` makes one."
        )
    inputs = [options.data, *(source for model in models for source in model.sources)]
    atomic.check_destination(options.output, inputs, is_folder=False, force=options.force)
    check_disk_space(options.output, options.data.stat().st_size)  # the rows are written again
    warnings = [*rows.warnings, *(warning for model in models for warning in model.warnings)]
    with require_torch():
        from afinar.data.chat import Chat
        from afinar.data.examples import encode_rows, length_limit
        from afinar.evaluation.prediction import label_orders, output_names, outputs
        from afinar.nn.loading import load_config
        from afinar.nn.precision import choose_compute

        compute = choose_compute(options.device, options.dtype)
        names = [output_names(model) for model in models]
        labels, orders = names[0], label_orders(models, names)
        added = _added_columns(labels, options.voting, rows)
        truth = _truth(rows, labels, orders) if options.score else np.full(len(rows), np.nan)
        encoded = []
        for model in models:
            limit = length_limit(load_config(model), options.max_length)
            encoded.append(encode_rows(rows, Chat.of(model), limit, labels=()))
            warnings += encoded[-1].warnings(rows.path, limit)
        weights = vote_weights(options.voting, options.weights, options.normalize, len(models))
        plan = PredictReport(
            output=str(options.output),
            dry_run=options.dry_run,
            rows=len(every_row),
            empty_rows=len(every_row) - len(rows),
            labelled_rows=int(np.isfinite(truth).sum()),
            labels=labels,
            voting=options.voting,
            models=[Voter(m.name, w, {}) for m, w in zip(models, weights.tolist(), strict=True)],
            scores={},
            warnings=list(dict.fromkeys(warnings)),
        )
        if options.dry_run:
            return plan
        found = np.stack(  # [models, rows, outputs]
            [
                outputs(model, data.examples, compute)[:, order]
                for model, data, order in zip(models, encoded, orders, strict=True)
            ]
        )

    own = found.argmax(axis=-1) if labels else found[..., 0]
    chosen, shares = _decide(found, own, options)
    cells = (_cells(choice, share, labels) for choice, share in zip(chosen, shares, strict=True))
    records = (
        {**row.record, **dict(zip_longest(added, next(cells) if row.text else ()))}
        for row in every_row
    )
    header = [*rows.columns, *added]
    write_records(options.output, header, records, sync=options.sync, force=options.force)
    voters = [
        replace(voter, scores=_scores(each, truth, labels))
        for voter, each in zip(plan.models, own, strict=True)
    ]
    return replace(plan, models=voters, scores=_scores(chosen, truth, labels))


def _with_text(rows: Rows) -> Rows:
    if not (empty := [row.place for row in rows if not row.text]):
        return rows
    if len(empty) == len(rows):
        raise InputError(f"The text is empty in every row of {rows.path}. Check --text-column.")
    warning = f"{len(empty)} rows have no text, and get no prediction. The first is {empty[0]}."
    return replace(
        rows,
        count=len(rows) - len(empty),
        warnings=[*rows.warnings, warning],
        reader=lambda: (row for row in rows if row.text),
    )


def _added_columns(labels: list[str], voting: str, rows: Rows) -> list[str]:
    if not labels and voting in ("majority", "soft"):
        raise OptionError({"voting": f"{voting} is for classifiers. Use average or weighted."})
    share = "votes" if voting == "majority" else "probability"
    added = ["prediction", *(f"{share}_{label}" for label in labels)]
    if taken := [name for name in added if name in rows.columns]:
        raise InputError(f"{rows.path} has a column '{taken[0]}', as the output will. Rename it.")
    return added


def _truth(rows: Rows, labels: list[str], orders: list[list[int]]) -> Array:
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


def _decide(found: Array, own: Array, options: PredictOptions) -> tuple[Array, Array]:
    """Each row's class or number, and each class's probability or share of the votes."""
    weighing: dict[str, Any] = {"weights": options.weights, "normalize": options.normalize}
    if options.voting == "majority":
        ballots = own[..., None] == np.arange(found.shape[-1])
        return vote(own, voting="majority", **weighing), vote(ballots, **weighing)
    if options.voting == "soft":
        shares = vote(_softmax(found), voting="soft", **weighing)
        return shares.argmax(axis=-1), shares
    scores = vote(found, voting=options.voting, **weighing)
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
            "accuracy": metrics.accuracy(predicted, truth),
            "f1": metrics.macro_f1(predicted, truth),
        }
    errors = predicted - truth
    return {"mse": metrics.mean(errors**2), "mae": metrics.mean(abs(errors))}
