"""Commands that make a checkpoint and write it."""

from collections.abc import Callable
from typing import Any

from afinar.api.options import validate
from afinar.api.save import SaveOptions, save
from afinar.checkpoint import Checkpoint
from afinar.cli.command import Command, take
from afinar.cli.text import printable, size, wrote
from afinar.formats.reports import SaveReport
from afinar.storage.hub_models import headers_only
from afinar.storage.run_dir import calibrating_for
from afinar.wording import counted


def saving_command(
    options: type, make: Callable[..., Checkpoint], render: Callable[[Any], None]
) -> Command[Any]:
    def call(**values: Any) -> Any:
        making = take(values, options)
        # A bad name should not wait for a download.
        saving = validate(SaveOptions, {"model": {}, **values})
        with headers_only() if saving.dry_run else calibrating_for(saving.output):
            return save(make(**making), **values)

    return Command(options, call, render, {SaveOptions: ("model",)})


def render(report: SaveReport) -> None:
    types = ", ".join(f"{count} {name}" for name, count in report.types.items())
    total = size(report.size_bytes) + (f" in {len(report.parts)} parts" if report.parts else "")
    print(f"{wrote(report.output, report.dry_run, report.seconds)}: {total}")
    print(
        f"  {counted(report.parameters, 'parameter')} at {report.bits_per_weight:.2f} bits each; "
        f"tensors: {types}"
    )
    if report.not_carried:
        print(f"  not carried over: {printable(', '.join(report.not_carried))}")
