"""A tuned merge with its output, for the command line and recipes.

Tuning takes minutes, so the output is checked before it, and a dry run or a step that is already
done goes without it.
"""

from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any

from afinar.api.merge import MergeOptions, plan_tuning, run_tuning
from afinar.api.options import command, option_names, options, validate
from afinar.api.save import LayoutOptions, SaveOptions, claiming_output, save
from afinar.formats.reports import SaveReport
from afinar.merge_tuning.report import TunedQuantizeReport, TunedReport, configuration_path
from afinar.storage import atomic

TunedMergeReport = TunedQuantizeReport | TunedReport


@options
class TunedMergeOptions(MergeOptions, LayoutOptions):
    _: KW_ONLY
    output: Path

    def __post_init__(self) -> None:
        super().__post_init__()
        validate(SaveOptions, {"model": {}, **self.saving})

    @property
    def saving(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("output", *option_names(LayoutOptions))}


@command(TunedMergeOptions)
@claiming_output
def tuned_merge(options: TunedMergeOptions) -> SaveReport:
    plan = plan_tuning(options)
    planning: dict[str, Any] = {**options.saving, "dry_run": True}
    planned: SaveReport = save(plan.untuned, **planning)
    sidecar = configuration_path(options.output)
    atomic.check_sidecar(sidecar, options.output, plan.untuned.sources, force=options.force)
    if options.dry_run:
        options.read_tasks(plan.blended.result)
        return planned
    saved: SaveReport = save(run_tuning(plan, options), **options.saving)
    return saved
