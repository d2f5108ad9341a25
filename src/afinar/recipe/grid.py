"""A step that runs once for each setting of some options, and then stands for the best of them."""

import hashlib
import itertools
import json
import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from afinar.checkpoint import Json
from afinar.errors import InputError, OptionError, suggestion
from afinar.evaluation.estimates import Estimate
from afinar.evaluation.metrics import METRICS
from afinar.evaluation.records import Score
from afinar.formats.table import has_model_suffix

if TYPE_CHECKING:
    from afinar.api.train import TrainReport

KEYS = ("grid", "score")
"""What a step may have beside its command."""

_MOST_SETTINGS = 100
_LONGEST_LABEL = 100
_LOWER_IS_BETTER = ("loss", "perplexity", "kl", "kl_p99")

SettingStatus = Literal["done", "unchanged", "planned", "diverged"]

Scores = dict[str, dict[str, Estimate]]
"""By the data's name, then by the metric's."""


@dataclass(frozen=True)
class Grid:
    settings: dict[str, Json]
    """Each one's options, by a label that can be a file's name."""
    score: Json | None
    """The options of the `eval` that scores each. Without them, training's validation does."""
    by: str
    """The metric that decides."""


@dataclass(frozen=True)
class SettingResult:
    options: Json
    status: SettingStatus
    output: str | None
    size_bytes: int | None
    scores: Scores


@dataclass(frozen=True)
class GridResult:
    by: str
    settings: list[SettingResult]
    best: int | None
    """Its place among the settings. None in a dry run that has not all their scores."""


def read_grid(body: Json, command: str) -> Grid:
    axes, score, fixed = body.get("grid"), body.get("score", {}), body[command]
    if not isinstance(axes, dict) or not axes:
        raise OptionError({"grid": "should map options to lists, as in {lr: [1e-4, 5e-4]}."})
    if not isinstance(score, dict) or "models" in score:
        raise OptionError({"score": "should have the options of `eval`, other than its models."})
    if problems := {key: why for key in axes if (why := _unfit(key, axes[key], fixed))}:
        raise OptionError(problems)
    if (count := math.prod(map(len, axes.values()))) > _MOST_SETTINGS:
        raise OptionError({"grid": f"has {count:,} settings, and the limit is {_MOST_SETTINGS}."})
    if fixed.get("modelfile"):
        raise OptionError({"modelfile": "would be one file for all. Write it in a later step."})
    evaluating = {key: value for key, value in score.items() if key != "by"}
    by = _deciding_metric(score)
    if not evaluating:
        _check_validates(command, fixed, axes, by)
    settings = [dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())]
    return Grid(dict(zip(_labels(settings), settings, strict=True)), evaluating or None, by)


def _unfit(key: str, values: Any, fixed: Json) -> str | None:
    if key in ("output", "modelfile"):
        return "cannot vary in a grid."
    if key in fixed:
        return "is both in the grid and among the command's options."
    if not isinstance(values, list) or not values:
        return "should be a list of the values to try."
    return "has a value twice." if len(set(map(repr, values))) < len(values) else None


def _deciding_metric(score: Json) -> str:
    """By default the first that was asked for by name; or else the KL divergence, or the loss."""
    asked = score.get("metric") or []
    asked = [str(name) for name in (asked if isinstance(asked, list) else [asked])]
    by = str(score.get("by") or next(iter(asked), "kl" if score.get("reference") else "loss"))
    if "data" in score and by not in (known := [*METRICS, *asked]):
        raise OptionError({"score.by": f"'{by}' is no metric.{suggestion(by, known)}"})
    return by


def _check_validates(command: str, fixed: Json, axes: Json, by: str) -> None:
    """Whether training's own validation measures the same thing under every setting."""
    remedy = "Give it data to score on, as in score: {data: test.jsonl}."
    if command != "train" or not {"validation", "validation_split"} & {*fixed, *axes}:
        raise OptionError({"grid": f"has nothing to compare its settings by. {remedy}"})
    changing = {"validation", "validation_split", "max_length"}
    changing |= {"data", "seed"} if "validation_split" in fixed else set()
    changing |= {"objective", "beta"} if by == "loss" else set()
    if varied := [key for key in axes if key in changing]:
        raise OptionError({varied[0]: f"changes what the validation measures. {remedy}"})


def spelt(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _labels(settings: Sequence[Json]) -> list[str]:
    """Such as lr=0.001,rank=8. They keep their names, and so their results, when a grid grows."""

    def safe(value: object) -> str:  # with no suffix, no folder and no + in it
        return re.sub(r"(?:[^\w.-]|\.(?!\d))+", "_", spelt(value)).strip("_")

    labels = [",".join(f"{safe(k)}={safe(v)}" for k, v in each.items()) for each in settings]
    uses = Counter(map(str.casefold, labels))
    return [
        label
        if uses[label.casefold()] == 1 and len(label) <= _LONGEST_LABEL
        else f"{label[:_LONGEST_LABEL]}-{hashlib.sha256(ascii(setting).encode()).hexdigest()[:8]}"
        for label, setting in zip(labels, settings, strict=True)
    ]


def place_of(output: Path, label: str) -> Path:
    """A setting of model.gguf is model/LABEL.gguf, and one of the folder tuned is tuned/LABEL."""
    if has_model_suffix(output):
        return output.with_suffix("") / f"{label}{output.suffix}"
    return output / label


def scores_of(report: Any, by: str) -> Scores:
    """From the report of a setting's `eval`, or of its training. They must include `by`."""
    if hasattr(report, "validation_metrics"):
        scores = {"validation": _validation_scores(report)}
    else:
        scores = {score.data: _shown_scores(score, by) for score in report.models[0].scores}
    for data, found in scores.items():
        if by not in found:
            raise InputError(f"{data} has no {by} to choose by. It has: {', '.join(found)}.")
    return scores


def _validation_scores(report: "TrainReport") -> dict[str, Estimate]:
    """Those of the weights that were written."""
    step = report.kept_step or 0
    values = {"loss": report.validation_losses[step], **report.validation_metrics.get(step, {})}
    return {name: Estimate(value, None) for name, value in values.items()}


def _shown_scores(score: Score, by: str) -> dict[str, Estimate]:
    """Those that `eval` has room for in its table."""
    return {
        name: Estimate(value, score.errors.get(name))
        for name, value in score.metrics.items()
        if name == by or name not in METRICS or score.kind in METRICS[name].shown
    }


def best_of(settings: Sequence[SettingResult], by: str) -> int | None:
    """By the mean over the data. Of equals, the earlier wins."""
    sign = 1 if by in _LOWER_IS_BETTER else -1
    costs = {
        index: sign * statistics.fmean(found[by].value for found in setting.scores.values())
        for index, setting in enumerate(settings)
        if setting.scores
    }
    return min((i for i in costs if not math.isnan(costs[i])), key=costs.__getitem__, default=None)
