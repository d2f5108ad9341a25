"""`afinar eval`."""

import textwrap
from collections.abc import Sequence

from afinar.api.evaluate import EvaluateOptions, evaluate
from afinar.cli.command import Command
from afinar.cli.text import estimate, file_titles, line_width, print_table, printable, size, wrote
from afinar.evaluation.metrics import metric_named, shown_metrics
from afinar.evaluation.records import Score
from afinar.evaluation.reports import EvaluateReport, ModelResult
from afinar.evaluation.writing import verdict

_NARROWEST_ANSWER = 30

_Column = list[str]
"""A heading, then a cell for each model."""


def render(report: EvaluateReport) -> None:
    if report.models:
        _render_scores(report)
    else:
        print("The models can be scored on these rows.")
    for path in filter(None, (report.output, report.html)):
        print(wrote(path, dry_run=not report.models))


def _render_scores(report: EvaluateReport) -> None:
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
    _render_comparisons(report)
    _render_answers(report, results)


def _columns(title: str, scores: Sequence[Score]) -> list[_Column]:
    columns = [
        [metric_named(name).heading, *(_cell(score, name) for score in scores)]
        for name in shown_metrics(scores)
    ]
    columns[0][0] = f"{title}\n{columns[0][0]}"
    return columns


def _cell(score: Score, name: str) -> str:
    value, spec = score.metrics.get(name), metric_named(name).format
    return "" if value is None else estimate(value, score.errors.get(name), spec)


def _width(columns: Sequence[_Column]) -> int:
    return sum(2 + max(map(len, "\n".join(column).split("\n"))) for column in columns) - 2


def _render_comparisons(report: EvaluateReport) -> None:
    """Those of the metrics that were asked for, or else of a file's first. The JSON has all."""
    files = {score.data: shown_metrics([score]) for score in report.models[0].scores}
    judged = {name for names in files.values() for name in names if not metric_named(name).by_row}
    lines = [
        f"{title}: {verdict(each)}"
        for (data, names), title in zip(files.items(), file_titles(list(files)), strict=True)
        for each in report.comparisons
        if each.data == data and (each.metric == names[0] or each.metric in judged)
    ]
    if lines:
        print("", *map(printable, lines), sep="\n")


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
