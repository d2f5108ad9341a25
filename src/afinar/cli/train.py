"""`afinar train`."""

from afinar.api.train import TrainOptions, TrainReport, train
from afinar.cli.command import Command
from afinar.cli.text import duration, printable


def render(report: TrainReport) -> None:
    print(
        f"{'Would write' if report.dry_run else 'Wrote'} {printable(report.output)}: "
        f"{report.trainable_parameters:,} parameters, {report.steps} steps over {report.rows} rows"
    )
    if report.losses:
        print(
            f"  loss {report.losses[0]:.3f} at the first step, {report.losses[-1]:.3f} at the last;"
            f" {duration(report.seconds)} at {report.tokens_per_second:.0f} tokens/s"
        )


COMMAND = Command(TrainOptions, train, render)
