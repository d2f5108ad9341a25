"""`afinar prune`."""

from afinar.api.prune import PruneOptions, prune
from afinar.cli import saving
from afinar.formats.reports import SaveReport
from afinar.pruning.stats import PruneReport
from afinar.wording import counted


def render(report: SaveReport) -> None:
    saving.render(report)
    assert isinstance(report, PruneReport)
    if report.dropped_layers is None:
        print("  calibration will choose the layers to drop")
    elif report.dropped_layers:
        print(f"  dropped layers: {', '.join(map(str, report.dropped_layers))}")
    if report.experts:
        print(f"  {counted(report.experts, 'expert')} kept in each layer")
    if report.mlp_width:
        print(f"  MLPs narrowed to {counted(report.mlp_width, 'neuron')}")
    if report.dropped_layers != [] or report.mlp_width or report.experts:
        share = report.parameters / report.original_parameters
        print(f"  {share:.1%} of the {report.original_parameters:,} parameters remain")
    if report.parameters_pruned:
        _render_zeros(report)


def _render_zeros(report: PruneReport) -> None:
    weights = counted(report.parameters_pruned, "weight")
    if report.sparsity is None:
        print(f"  {weights} to prune")
    else:
        shares = report.tensor_sparsity.values()
        least, most = f"{min(shares):.1%}", f"{max(shares):.1%}"
        spread = f", from {least} to {most} in each" if least != most else ""
        print(
            f"  measured sparsity: {report.sparsity:.1%} of {weights} "
            f"in {counted(len(shares), 'tensor')}{spread}"
        )
    print("  zeros do not shrink the file: --drop-layers, --depth, --experts and --mlp-width do")


COMMAND = saving.saving_command(PruneOptions, prune, render)
