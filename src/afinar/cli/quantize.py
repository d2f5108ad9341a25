"""`afinar quantize`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from afinar.api.quantize import QuantizeOptions, quantize
from afinar.checkpoint.names import natural_order, split_layer
from afinar.cli import saving
from afinar.cli.text import print_table, printable, size, wrote
from afinar.formats.reports import SaveReport
from afinar.quantization.file_sets import QuantizeSetReport
from afinar.quantization.stats import QuantizeReport
from afinar.wording import counted


def render(report: SaveReport | QuantizeSetReport) -> None:
    if isinstance(report, QuantizeSetReport):
        _render_set(report)
        return
    saving.render(report)
    if isinstance(report, QuantizeReport):
        _render_quantization(report)


def _render_set(report: QuantizeSetReport) -> None:
    what = counted(len(report.files), "model")
    print(f"{wrote(what, report.dry_run, report.seconds)}: {size(report.size_bytes)}\n")
    files = sorted(report.files, key=lambda each: each.size_bytes)
    columns = {
        "file": [each.output for each in files],
        "size": [size(each.size_bytes) for each in files],
        "bits": [f"{each.bits_per_weight:.2f}" for each in files],
        "fallbacks": [str(len(each.fallbacks) or "") for each in files],
    }
    if report.held_out_tokens:
        columns["KL divergence"] = [f"{each.kl_divergence:.4f}" for each in files]
    print_table(list(columns), zip(*columns.values(), strict=True))
    if report.held_out_tokens:
        tokens = counted(report.held_out_tokens, "token")
        print(f"\nThe divergence is from the original, on {tokens} that calibration did not see.")
    if lost := files[0].not_carried:
        print(f"\nNot carried over: {printable(', '.join(lost))}")


def _render_quantization(report: QuantizeReport) -> None:
    print(
        f"  {size(report.original_size_bytes)} to {size(report.quantized_size_bytes)} "
        f"({report.compression_ratio:.2f}×); "
        f"{counted(report.parameters_quantized, 'parameter')} quantized"
    )
    mean, largest = report.mean_quantization_error, report.max_quantization_error
    if mean is not None and largest is not None:
        print(f"  rounding error: mean {mean:.3g}, largest {largest:.3g}")
    alike = defaultdict(list)
    for fallback in report.fallbacks:
        alike[fallback.wanted, fallback.used, fallback.row_length].append(fallback.tensor)
    for (wanted, used, row_length), (first, *others) in alike.items():
        which = printable(first) + (f" and {len(others)} more" if others else "")
        print(f"  fallback from {wanted} to {used}, for rows of {row_length}: {which}")
    if alike:
        print("  a type falls back, as is usual, where rows do not divide into its blocks")
    if refined := report.refinement:
        print(
            f"  refining took the KL divergence from {refined.kl_before:.4f} to "
            f"{refined.kl_after:.4f}, on {counted(refined.held_out_tokens, 'held-out token')}"
            + ("" if refined.kl_after < refined.kl_before else ", so it was undone")
        )
    if report.imatrix:
        print(f"  importance matrix: {printable(report.imatrix)}")
    if report.plan and report.dry_run:
        print()
        print_table(("tensor", "type", "layers"), _plan_rows(report.plan), left=3)


def _plan_rows(plan: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    layers: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(plan, key=natural_order):
        if part := split_layer(name):
            layers[f"{part[0]}*{part[2]}"][plan[name]].append(part[1])
        else:
            yield name, plan[name], ""
    for role, by_type in layers.items():
        for index, (kind, numbers) in enumerate(sorted(by_type.items())):
            yield "" if index else role, kind, _ranges(numbers)


def _ranges(numbers: list[int]) -> str:
    """Such as 0-3, 7."""
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


COMMAND = saving.saving_command(QuantizeOptions, quantize, render)
