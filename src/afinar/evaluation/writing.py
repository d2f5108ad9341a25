"""Every answer as a data file, and a page of the scores and of the rows where models disagree."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from afinar.analysis.page import Number, element, table, write_page
from afinar.checkpoint import Json
from afinar.data.rows import Row
from afinar.data.writing import write_records
from afinar.evaluation.metrics import metric_named, shown_metrics
from afinar.evaluation.pairing import Outcome
from afinar.evaluation.questions import question
from afinar.evaluation.records import Comparison, Score
from afinar.wording import counted

_MOST_SHOWN = 500


class FileOutcomes(NamedTuple):
    rows: Sequence[Row]
    """Those that were answered."""
    outcomes: Sequence[Outcome]


def write_answers(path: Path, files: Sequence[FileOutcomes], *, sync: bool, force: bool) -> None:
    def records() -> Iterator[Json]:
        for rows, outcomes in files:
            for index, row in enumerate(rows):
                asked = question(row)
                for outcome in outcomes:
                    judged = outcome.judged[index]
                    about = {"place": row.place, "model": outcome.model, **vars(asked)}
                    answer = {"text": judged.text, "finished": judged.finished}
                    yield about | answer | {"chosen": judged.choice, **judged.scores}

    first = next(records())
    names = [name for name in first if first[name] is not None or name == "expected"]
    write_records(path, names, records(), sync=sync, force=force)


def write_html(
    path: Path, files: Sequence[FileOutcomes], comparisons: Sequence[Comparison]
) -> None:
    markup = []
    for rows, outcomes in files:
        scores = [outcome.score for outcome in outcomes]
        names = shown_metrics(scores)
        header = ["model", *(metric_named(name).heading for name in names)]
        cells: list[list[str | Number]] = [
            [o.model, *(_cell(o.score, name) for name in names)] for o in outcomes
        ]
        markup += [element("h2", scores[0].data), table(header, cells)]
        markup.append(element("p", f"{counted(scores[0].rows, 'row')}, with 95% intervals."))
        markup += [element("p", verdict(c)) for c in comparisons if c.data == scores[0].data]
        markup += _disagreements(rows, outcomes)
    write_page(path, "Scores", markup)


def verdict(comparison: Comparison) -> str:
    metric = metric_named(comparison.metric)
    finding = "more than noise" if comparison.significant else "may be noise"
    chance = "< 0.001" if comparison.p_value < 0.001 else f"= {comparison.p_value:.3f}"
    return (
        f"{comparison.model} against {comparison.baseline}, {metric.heading} "
        f"{comparison.difference:+{metric.format}}: {finding} (p {chance})"
    )


def _cell(score: Score, name: str) -> Number:
    if name not in score.metrics:
        return Number(float("-inf"), "")
    value, spec = score.metrics[name], metric_named(name).format
    span = score.intervals.get(name)
    return Number(
        value, f"{value:{spec}}" + (f" ({span[0]:{spec}} to {span[1]:{spec}})" if span else "")
    )


def _disagreements(rows: Sequence[Row], outcomes: Sequence[Outcome]) -> Iterator[str]:
    """One model can disagree only with what is expected, so the rows that it fails are shown."""

    def is_shown(index: int) -> bool:
        scores = [tuple(outcome.judged[index].scores.values()) for outcome in outcomes]
        return len(set(scores)) > 1 if len(outcomes) > 1 else min(scores[0]) <= 0

    shown = list(filter(is_shown, range(len(rows))))
    if not rows:
        return
    what = "where the models' scores differ" if len(outcomes) > 1 else "that scored nothing"
    yield element("h2", f"{counted(len(shown), 'row')} {what}")
    if len(shown) > _MOST_SHOWN:
        yield element("p", f"The first {_MOST_SHOWN} are here. -o saves every answer.")
    for index in shown[:_MOST_SHOWN]:
        asked = question(rows[index])
        yield element("h3", rows[index].place) + element("pre", asked.prompt)
        if asked.expected is not None:
            yield element("p", "Expected") + element("pre", asked.expected)
        for outcome in outcomes:
            judged = outcome.judged[index]
            scores = ", ".join(f"{metric_named(n).heading} {v:g}" for n, v in judged.scores.items())
            yield element("p", f"{outcome.model}: {scores}")
            yield element("pre", judged.choice or "" if judged.text is None else judged.text)
