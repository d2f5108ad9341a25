"""`afinar train`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from afinar.api.options import validate
from afinar.api.preview import first_rows
from afinar.api.train import TrainOptions, TrainReport, train
from afinar.cli.command import Command
from afinar.cli.curve import loss_curve
from afinar.cli.preview import render_examples, render_preview
from afinar.cli.text import duration, wrote
from afinar.formats.loading import load
from afinar.wording import counted


def begin(values: dict[str, Any]) -> Callable[[TrainReport], None]:
    """A preview's first rows do not wait until all are read."""
    if not values.get("preview"):
        return render
    options = validate(TrainOptions, values)
    shown = first_rows(options, load(options.model), options.method().adapter)
    render_examples(shown)
    return partial(render, already_shown=len(shown))


def render(report: TrainReport, already_shown: int = 0) -> None:
    if report.preview:
        render_preview(report.preview, already_shown)
        return
    if len(report.losses) > 1:
        print(*loss_curve(report.losses, report.validation_losses), sep="\n")
    print(
        f"{wrote(report.output, report.dry_run)}: "
        f"{report.trainable_parameters:,} parameters, "
        f"{counted(report.steps, 'step')} over {counted(report.rows, 'row')}"
    )
    if report.losses:
        print(
            f"  loss {report.losses[0]:.3f} at the first step, {report.losses[-1]:.3f} at the last;"
            f" {duration(report.seconds)} at {report.tokens_per_second:.0f} tokens/s"
        )
    if report.validation_losses:
        print(
            f"  validation loss {report.validation_loss_before:.3f} before, "
            f"{report.validation_loss_after:.3f} after, on {counted(report.validation_rows, 'row')}"
        )
        before, after = (report.validation_metrics.get(n, {}) for n in (0, report.kept_step or 0))
        for name in (name for name in after if name in before):
            print(f"  validation {name} {before[name]:.3f} before, {after[name]:.3f} after")
    elif report.metrics:
        shown = ", ".join(f"{name} {value:.3f}" for name, value in report.metrics.items())
        print(f"  {shown} at the last step")
    if report.stopped_early:
        best = min(report.validation_losses, key=report.validation_losses.__getitem__, default=None)
        is_stalled = best not in (None, report.steps)  # or else a callback stopped it
        print(
            "  stopped early"
            + (": the validation loss was no longer falling" if is_stalled else "")
        )
    if report.losses and report.kept_step != report.steps:
        print(f"  kept the weights of step {report.kept_step}, whose validation loss was lowest")


COMMAND = Command(TrainOptions, train, render, begin=begin, distributes=True)
