"""`afinar sweep`."""

from afinar.api.sweep import SweepOptions, sweep
from afinar.cli.command import Command
from afinar.cli.text import print_table, size
from afinar.quantization.sweep_report import SweepReport
from afinar.quantization.sweeping import SweepResult

_HEADER = ("setting", "size", "bits", "ratio", "SQNR dB", "MSE", "max error", "fallbacks", "front")


def render(report: SweepReport) -> None:
    print_table(_HEADER, map(_row, report.results))
    print("\n* On the Pareto front: no other setting is both smaller and more exact.")
    if any(result.needs_importance for result in report.results):
        print("† Is written only with calibration or an imatrix, and is measured here without.")
    shown = next((result for result in report.results if result.name == report.recommended), None)
    if shown:
        print(f"The smallest with {report.min_sqnr_db:g} dB or more: {_flags(shown)}")
    else:
        shown = min(report.results, key=lambda result: result.mse)
        print(f"None reaches {report.min_sqnr_db:g} dB. The most exact: {_flags(shown)}")
    if shown.worst_tensors:
        print()
        print_table(
            (f"suffers most under {shown.name}", "stored as", "SQNR dB", "max error"),
            [
                (worst.tensor, worst.stored_as, f"{worst.sqnr_db:.1f}", f"{worst.max_error:.3g}")
                for worst in shown.worst_tensors
            ],
            left=2,
        )


def _row(result: SweepResult) -> list[str]:
    return [
        result.name + (" †" if result.needs_importance else ""),
        size(result.size_bytes),
        f"{result.bits_per_weight:.2f}",
        f"{result.compression_ratio:.2f}×",
        f"{result.sqnr_db:.1f}",
        f"{result.mse:.2e}",
        f"{result.max_error:.3g}",
        str(result.fallbacks or ""),
        "*" if result.pareto else "",
    ]


def _flags(result: SweepResult) -> str:
    words = []
    for name, value in result.options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words.append(f"--{flag} {value}")
    return " ".join([*words, "--calibrate FILE"] if result.needs_importance else words)


COMMAND = Command(SweepOptions, sweep, render)
