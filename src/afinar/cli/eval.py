"""`afinar eval`."""

import textwrap
from collections.abc import Sequence

from afinar.api.evaluate import EvaluateOptions, EvaluateReport, ModelResult, evaluate
from afinar.cli.command import Command
from afinar.cli.text import estimate, file_titles, line_width, print_table, printable, size
from afinar.evaluation.metrics import METRICS
from afinar.evaluation.records import Score

_NARROWEST_ANSWER = 30

_Column = list[str]
"""A heading, then a cell for each model."""


def render(report: EvaluateReport) -> None:
    results = [result for result in report.models if result != report.reference]
    results = [report.reference, *results] if report.reference else results
    names = ["model", *(result.model for result in results)]
    names[1] += " (reference)" if report.reference else ""
    tables = [[names, ["size", *(size(result.size_bytes) for result in results)]]]
    for index, title in enumerate(file_titles([score.data for score in results[0].scores])):
        columns = _columns(title, [result.scores[index] for result in results])
        if index and _width([*tables[-1], *columns]) > line_width():
            tables.append([names])
        tables[-1] += columns
    for index, columns in enumerate(tables):
        header, *rows = zip(*columns, strict=True)
        print(end="\n" * bool(index))
        print_table(header, rows)
    _render_answers(report, results)


def _columns(title: str, scores: Sequence[Score]) -> list[_Column]:
    columns = [
        [metric.heading, *(_cell(score, name, metric.format) for score in scores)]
        for name, metric in METRICS.items()
        if scores[0].kind in metric.shown and any(name in score.metrics for score in scores)
    ]
    columns[0][0] = f"{title}\n{columns[0][0]}"
    return columns


def _cell(score: Score, name: str, spec: str) -> str:
    value = score.metrics.get(name)
    return "" if value is None else estimate(value, score.errors.get(name), spec)


def _width(columns: Sequence[_Column]) -> int:
    return sum(2 + max(map(len, "\n".join(column).split("\n"))) for column in columns) - 2


def _render_answers(report: EvaluateReport, results: Sequence[ModelResult]) -> None:
    width = max(len("expected"), *(len(result.model) for result in results))
    room = max(line_width() - width - 4, _NARROWEST_ANSWER)
    for index, question in enumerate(report.questions):
        print(f"\n> {printable(question.prompt)}")
        answers = [(result.model, result.answers[index]) for result in results]
        for name, answer in [("expected", question.expected), *answers]:
            if answer is not None:
                lines = textwrap.wrap(printable(" ".join(answer.split())), room)
                print(printable(f"  {name:<{width}}  ") + f"\n{' ' * (width + 4)}".join(lines))


COMMAND = Command(EvaluateOptions, evaluate, render, distributes=True)
