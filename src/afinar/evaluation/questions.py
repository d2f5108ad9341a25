"""Rows as questions, and the metrics that judge a model's answers to them."""

import copy
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from afinar.data.rows import Row, is_answer
from afinar.errors import InputError, refuse_any
from afinar.evaluation.metrics import CHOICE, METRICS
from afinar.evaluation.records import Judged, Score
from afinar.evaluation.user_metrics import as_judge, load_function
from afinar.wording import brief

Judges = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Question:
    prompt: str
    expected: str | None


@dataclass(frozen=True)
class MetricFile:
    name: str
    """As it was given: FILE.py:FUNCTION."""
    path: Path


def question(row: Row) -> Question:
    """Expected calls are written as JSON, a line each."""
    if not row.messages:
        return Question("\n".join(filter(None, [row.text, row.pair])), row.label)
    last = max(index for index, message in enumerate(row.messages) if is_answer(message))
    asked, answer = row.messages[last - 1 : last + 1]
    calls = [json.dumps(c["function"], ensure_ascii=False) for c in answer.get("tool_calls", ())]
    return Question(
        asked["content"], "\n".join(filter(None, [answer["content"], *calls])).strip() or None
    )


def judges_of(asked: Sequence[str | MetricFile | Callable[..., Any]]) -> Judges:
    judges: dict[str, Callable[..., Any]] = {}
    for each in asked:
        if isinstance(each, str):
            name, judge = each, METRICS[each].judge
        elif isinstance(each, MetricFile):
            name = each.name
            judge = as_judge(load_function(each.path, name.rpartition(":")[2]), name)
        else:
            name = getattr(each, "__name__", type(each).__name__)
            name = f"function:{name}" if name in METRICS or name in Score.__annotations__ else name
            judge = as_judge(each, name)
        if name in judges or not judge:
            raise InputError(f"The metric {name} is given twice.")
        judges[name] = judge
    return judges


def candidates(row: Row) -> tuple[list[str], str]:
    """The answers to choose among, and the right one: letters if it is a letter, and else texts."""
    if len(row.choices) < 2:
        raise InputError("it has no choices: a list in `choices`, or the columns A, B and so on")
    expected = (question(row).expected or "").strip()
    texts = [text.strip() for text in row.choices.values()]
    if expected in texts and expected not in row.choices:
        return texts, expected
    for letter in row.choices:
        if letter.casefold() == expected.strip("().").casefold():
            return list(row.choices), letter
    raise InputError(f"its answer, {brief(expected)}, is none of the choices")


def check_rows(name: str, rows: Sequence[Row], judges: Judges) -> None:
    """Before any model is loaded, each row is shown to have what afinar's own metrics need."""
    problems = []
    for row in rows:
        try:
            for metric in (metric for metric in judges if metric in METRICS):
                if (expected := question(row).expected) is None:
                    raise InputError(f"it has no expected answer for the metric {metric}")
                if metric == CHOICE:
                    candidates(row)
                judges[metric](completion="", expected=expected)
        except InputError as error:
            problems.append(f"{row.place.removeprefix(f'{name}, ')}: {error}")
    refuse_any(problems, f"{name} has rows that cannot be scored")


def judge_row(
    row: Row, text: str | None, finished: bool, choice: str | None, judges: Judges
) -> Judged:
    scores = {
        name: score_of(row, name, judge, choice if name == CHOICE else text)
        for name, judge in judges.items()
    }
    return Judged(text, finished, choice, scores)


def score_of(
    row: Row, name: str, judge: Callable[..., Any], given: str | None, unsure: float | None = None
) -> float:
    """`unsure` is the score where the judge gives None. Without it, that is an error."""
    asked = question(row)
    try:
        expected = candidates(row)[1] if name == CHOICE else asked.expected
        record = copy.deepcopy(dict(row.record))
        value = judge(prompt=asked.prompt, completion=given, expected=expected, row=record)
    except Exception as error:  # the user's function can fail in any way
        raise InputError(f"{row.place}: {name} failed: {type(error).__name__}: {error}") from error
    if value is None and unsure is not None:
        return unsure
    if not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
        raise InputError(f"{row.place}: {name} gave {brief(value)}, which is not a number.")
    return float(value)
