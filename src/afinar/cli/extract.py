"""`afinar extract`."""

from afinar.api.extract import ExtractOptions, extract
from afinar.checkpoint.names import split_layer
from afinar.cli.command import Command
from afinar.cli.text import print_table, printable, size, wrote
from afinar.extraction.report import ExtractedTensor, ExtractReport
from afinar.wording import counted


def render(report: ExtractReport) -> None:
    adapted = [tensor for tensor in report.tensors if tensor.held_as == "lora"]
    if adapted:
        _render_energies(adapted)
    print(f"{wrote(report.output, report.dry_run, report.seconds)}: {size(report.size_bytes)}")
    if report.dry_run:
        print(f"  {report.parameters:,} parameters, if the linear layers and nothing else changed")
    else:
        whole = sum(tensor.held_as == "whole" for tensor in report.tensors)
        print(
            f"  {report.parameters:,} parameters: "
            f"{counted(len(adapted), 'update')} of rank {report.rank}"
            + (f", and {counted(whole, 'whole tensor')}" if whole else "")
        )
        total = sum(tensor.energy or 0 for tensor in adapted)
        kept = sum((tensor.energy or 0) * tensor.energy_kept for tensor in adapted)
        print(
            f"  energy kept: {kept / total:.1%} of the change to those layers, "
            f"{report.energy_kept:.1%} of all the change"
        )
    for line in report.not_carried:
        print(f"  not carried: {printable(line)}")


def _render_energies(tensors: list[ExtractedTensor]) -> None:
    """A row for each layer, and a column for each kind of tensor in it."""
    rows: dict[str, dict[str, str]] = {}
    for tensor in tensors:
        module = tensor.name.removesuffix(".weight")
        stack, number, kind = split_layer(module) or (module, "", "")
        title = "\n".join(kind.removeprefix(".").rsplit(".", 1))
        rows.setdefault(f"{stack}{number}", {})[title] = f"{tensor.energy_kept:.1%}"
    titles = list(dict.fromkeys(title for row in rows.values() for title in row))
    print_table(
        ["energy kept", *titles],
        [[layer, *(row.get(title, "") for title in titles)] for layer, row in rows.items()],
    )
    print()


COMMAND = Command(ExtractOptions, extract, render)
