"""The page of a comparison: its summary, a heat map, and every tensor in a sortable table."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from afinar.analysis import page, wording
from afinar.analysis.differences import DiffReport, TaskVectors, ValueDifference
from afinar.analysis.heat_map import Cell, HeatMap, heat_map
from afinar.analysis.page import Number, element
from afinar.analysis.wording import percent, setting


def write_diff_page(path: Path, report: DiffReport) -> None:
    page.write_page(path, "{} against {}".format(*report.models), _sections(report))


def _sections(report: DiffReport) -> Iterator[str]:
    yield element("p", wording.verdict(report))
    yield page.figures(_headlines(report))
    yield from (element("p", warning, class_="warning") for warning in report.warnings)
    if found := heat_map(report):
        yield from _heat_map(found)

    lone = [[name, "the first"] for name in report.only_in_first]
    lone += [[name, "the second"] for name in report.only_in_second]
    yield from _table("Tensors of one model only", ["Tensor", "Only in"], lone)
    shapes = [
        [found.parameter_name, str(list(found.shape_first)), str(list(found.shape_second))]
        for found in report.shape_differences
    ]
    yield from _table("Shapes", ["Tensor", "First", "Second"], shapes)
    settings = [
        [found.file, found.key, setting(found.first), setting(found.second)]
        for found in report.config_differences
    ]
    yield from _table("Configuration", ["File", "Key", "First", "Second"], settings)
    if vocabulary := report.vocabulary_difference:
        yield element("h2", "Vocabulary")
        yield element("pre", "\n".join(wording.vocabulary_lines(vocabulary)))
    if report.chat_template_difference:
        yield element("h2", "Chat template")
        yield element("pre", "\n".join(report.chat_template_difference))

    if report.task_vectors:
        header = ["Tensor", "Cosine", "Sign conflicts", "Elements that both change"]
        yield from _table("Task vectors", header, _task_vector_rows(report.task_vectors))
    header = ["Tensor", "Relative", "Mean |a − b|", "Largest", "Cosine", "Changed"]
    unchanged = [found for found in report.value_differences if not found.changed]
    yield from _table("Values", header, [_value_row(row) for row in report.changed + unchanged])


def _headlines(report: DiffReport) -> Iterator[tuple[str, str]]:
    def both(first: str, second: str) -> str:
        return first if first == second else f"{first} → {second}"

    yield "tensors", both(*(f"{count:,}" for count in report.tensor_counts))
    yield "parameters", both(*(f"{count:,}" for count in report.param_counts))
    yield "MB", both(*(f"{nbytes / 1e6:,.1f}" for nbytes in report.memory_footprints))
    if report.overall:
        yield "relative difference", percent(report.overall.relative_diff_percent)
        yield "cosine", f"{report.overall.cosine_similarity:.6f}"
    if vectors := report.task_vectors:
        yield f"cosine of the changes to {vectors.base}", f"{vectors.overall.cosine_similarity:.4f}"
        yield "of their signs conflict", percent(vectors.overall.sign_conflict_percent)


def _table(
    title: str, header: Sequence[str], rows: Sequence[Sequence[str | Number]]
) -> Iterator[str]:
    if rows:
        yield element("h2", title)
        yield page.table(header, rows)


def _value_row(found: ValueDifference) -> list[str | Number]:
    mismatches = found.non_finite_mismatches
    return [
        found.parameter_name,
        Number(found.relative_diff_percent, percent(found.relative_diff_percent)),
        Number(found.mean_absolute_diff, f"{found.mean_absolute_diff:.2e}"),
        Number(found.max_absolute_diff, f"{found.max_absolute_diff:.2e}"),
        Number(found.cosine_similarity, f"{found.cosine_similarity:.6f}"),
        f"yes: {mismatches:,} NaN or infinite" if mismatches else "yes" if found.changed else "no",
    ]


def _task_vector_rows(vectors: TaskVectors) -> list[list[str | Number]]:
    return [
        [
            found.parameter_name,
            Number(found.cosine_similarity, f"{found.cosine_similarity:.4f}"),
            Number(found.sign_conflict_percent, percent(found.sign_conflict_percent)),
            Number(found.overlap, f"{found.overlap:,}"),
        ]
        for found in vectors.tensors
    ]


def _heat_map(found: HeatMap) -> Iterator[str]:
    yield element("h2", f"{found.title} by layer")
    for stack in found.stacks:
        header = "".join(element("th", str(text)) for text in (f"{stack.prefix}*", *stack.layers))
        rows = "\n".join(
            f"<tr>{element('th', module)}{''.join(map(_heat_cell, cells))}</tr>"
            for module, cells in stack.modules.items()
        )
        table = f'<table class="heat"><thead><tr>{header}</tr></thead><tbody>{rows}</tbody></table>'
        yield f'<div class="scroll">{table}</div>'
    scale = f'{percent(found.low)}<span class="scale"></span>{percent(found.high)}'
    yield f"<p>{scale}. Grey is none. Point at a cell for its figure.</p>"


def _heat_cell(cell: Cell | None) -> str:
    if cell is None:
        return "<td></td>"
    title = f"{cell.name}: {percent(cell.percent)}"
    if cell.heat is None:
        return element("td", "", class_="same", title=title)
    return element("td", "", style=f"--heat: {cell.heat:.0%}", title=title)
