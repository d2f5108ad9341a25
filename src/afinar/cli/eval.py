"""`afinar eval`."""

from pathlib import Path

from afinar.api.evaluate import EvaluateOptions, EvaluateReport, evaluate
from afinar.cli.command import Command
from afinar.cli.text import print_table, printable


def render(report: EvaluateReport) -> None:
    files = [score.data for score in report.models[0].scores]
    stems = [Path(file).stem for file in files]
    titles = stems if len(set(stems)) == len(stems) else files
    print_table(
        ["model", *(cell for title in titles for cell in (f"{title}\nexact", "loss"))],
        (
            [result.model]
            + [cell for s in result.scores for cell in (f"{s.exact_match:.0%}", f"{s.loss:.3f}")]
            for result in report.models
        ),
    )
    width = max(len("expected"), *(len(result.model) for result in report.models))
    for index, question in enumerate(report.questions):
        print(f"\n> {printable(question.prompt)}")
        answers = [(result.model, result.answers[index]) for result in report.models]
        for name, answer in [("expected", question.expected), *answers]:
            if answer is not None:
                print(printable(f"  {name:<{width}}  {' '.join(answer.split())}"))


COMMAND = Command(EvaluateOptions, evaluate, render)
