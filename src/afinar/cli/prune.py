"""`afinar prune`."""

from afinar.api.prune import PruneOptions, prune
from afinar.cli import saving
from afinar.formats.reports import SaveReport
from afinar.pruning.stats import PruneReport


def render(report: SaveReport) -> None:
    saving.render(report)
    assert isinstance(report, PruneReport)
    if report.dropped_layers is None:
        print("  calibration will choose the layers to drop")
    elif report.dropped_layers:
        print(f"  dropped layers: {', '.join(map(str, report.dropped_layers))}")
    if report.mlp_width:
        print(f"  MLPs narrowed to {report.mlp_width} neurons")
    if report.dropped_layers != [] or report.mlp_width:
        share = report.parameters / report.original_parameters
        print(f"  {share:.1%} of the {report.original_parameters:,} parameters remain")
    if report.parameters_pruned:
        _render_zeros(report)


def _render_zeros(report: PruneReport) -> None:
    if report.sparsity is None:
        print(f"  {report.parameters_pruned:,} weights to prune")
    else:
        shares = report.tensor_sparsity.values()
        least, most = f"{min(shares):.1%}", f"{max(shares):.1%}"
        spread = f", from {least} to {most} in each" if least != most else ""
        print(
            f"  measured sparsity: {report.sparsity:.1%} of {report.parameters_pruned:,} weights "
            f"in {len(shares)} tensors{spread}"
        )
    print("  zeros do not shrink the file: --drop-layers, --depth and --mlp-width do")


COMMAND = saving.saving_command(PruneOptions, prune, render)
