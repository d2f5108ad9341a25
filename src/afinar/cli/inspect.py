"""`afinar inspect`."""

from collections.abc import Iterator
from typing import Any

from afinar.analysis.description import InspectReport, TensorInfo
from afinar.analysis.wording import some
from afinar.api.inspect import InspectOptions, inspect
from afinar.cli.command import Command
from afinar.cli.text import print_table, printable, size
from afinar.wording import counted

_HEADER = ["Tensor", "type", "shape", "parameters", "size"]
_STATS_HEADER = ["min", "max", "mean", "std", "zeros", "NaN", "inf"]


def render(report: InspectReport) -> None:
    print(printable(report.model))
    for title, text in _facts(report):
        if text:
            print(f"  {title:<15}{printable(text)}")
    print()
    has_stats = any(tensor.stats for tensor in report.tensors)
    header = [*_HEADER[:3], *_STATS_HEADER] if has_stats else _HEADER
    print_table(header, map(_row, report.folded_tensors), left=2)


def _facts(report: InspectReport) -> Iterator[tuple[str, str]]:
    yield "format", report.format
    settings = ", ".join(f"{title} {value}" for title, value in report.settings.items())
    yield "architecture", ": ".join(filter(None, (report.architecture, settings)))
    yield "parameters", f"{report.parameters:,} in {counted(len(report.tensors), 'tensor')}"
    bits = 8 * report.size_bytes / max(report.parameters, 1)
    yield "size", f"{size(report.size_bytes)}, {bits:.2f} bits a parameter"
    usage = report.types.items()
    yield "types", ", ".join(f"{u.tensors} {kind} ({size(u.size_bytes)})" for kind, u in usage)
    yield "tied", some([f"{alias} = {name}" for alias, name in report.ties.items()], 3)
    if tokenizer := report.tokenizer:
        count = [f"{tokenizer.vocabulary_size:,} tokens"] if tokenizer.vocabulary_size else []
        special = [f"{role} {token}" for role, token in tokenizer.special_tokens.items()]
        yield "tokenizer", ", ".join([tokenizer.kind, *count, *special])
        template = " ".join((report.chat_template or "none").split())
        yield "chat template", template if len(template) <= 60 else f"{template[:60]}..."
    yield "also holds", some(report.also_holds, 8)
    yield "revision", report.provenance.get("revision", "")
    if isinstance(made := report.provenance.get("made"), dict):
        yield "made by", f"afinar {made.get('afinar')}: {_history(made)}"


def _history(step: Any) -> str:
    """A record of provenance as nested calls. It comes from the file, so it may be anything."""
    if not isinstance(step, dict):
        return "?"
    if "operation" not in step:
        revision = f"@{str(step['revision'])[:7]}" if step.get("revision") else ""
        return f"{step.get('model') or step.get('path') or 'tensors in memory'}{revision}"
    inputs, options = step.get("inputs"), step.get("options")
    arguments = [_history(earlier) for earlier in inputs] if isinstance(inputs, list) else []
    if isinstance(options, dict):
        arguments += [f"{k}={v}" for k, v in options.items() if isinstance(v, str | int | float)]
    return f"{step['operation']}({', '.join(arguments)})"


def _row(tensor: TensorInfo) -> list[str]:
    start = [tensor.name, tensor.type, str(list(tensor.shape))]
    if (stats := tensor.stats) is None:
        return [*start, f"{tensor.parameters:,}", size(tensor.size_bytes)]
    figures = [f"{value:.3g}" for value in (stats.min, stats.max, stats.mean, stats.std)]
    return [
        *start,
        *figures,
        f"{stats.sparsity:.1%}",
        f"{stats.nan_count:,}",
        f"{stats.inf_count:,}",
    ]


COMMAND = Command(InspectOptions, inspect, render)
