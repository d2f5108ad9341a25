"""`afinar diff`."""

from afinar.analysis import wording
from afinar.analysis.differences import DiffReport, TaskVectors
from afinar.analysis.heat_map import Cell, HeatMap, heat_map
from afinar.analysis.wording import percent, setting
from afinar.api.diff import DiffOptions, diff
from afinar.cli.command import Command
from afinar.cli.text import in_colour, print_table, printable, size
from afinar.wording import counted

_DIFFERENT = 3
_MOST_ROWS = 8
_LONGEST_LINE = 160
_COLOURS = (230, 229, 222, 221, 215, 209, 203, 167, 160)  # xterm's, from cream to red


def render(report: DiffReport) -> None:
    sizes = (report.tensor_counts, report.param_counts, report.memory_footprints)
    for role, name, tensors, parameters, nbytes in zip(
        ("first: ", "second:"), report.models, *sizes, strict=True
    ):
        amounts = counted(tensors, "tensor"), counted(parameters, "parameter"), size(nbytes)
        print(printable(f"{role} {name} ({', '.join(amounts)})"))
    print(f"\n{wording.verdict(report)}")
    if (overall := report.overall) and overall.max_absolute_diff:
        print(
            f"Overall: {percent(overall.relative_diff_percent)} relative difference, "
            f"cosine {overall.cosine_similarity:.6f}, largest {overall.max_absolute_diff:.3g}."
        )
    _structure(report)
    _side_files(report)
    if report.task_vectors:
        _task_vectors(report.task_vectors)
    elif report.changed:
        _most_changed(report)
    if found := heat_map(report):
        _heat_map(found)


def _section(title: str, lines: list[str]) -> None:
    """Of long lists, the start. --json and --html have them whole."""
    if lines:
        print(f"\n{title}:")
        for line in map(printable, lines[:_MOST_ROWS]):
            print(f"  {line[:_LONGEST_LINE]}{'...' if line[_LONGEST_LINE:] else ''}")
        if len(lines) > _MOST_ROWS:
            print(f"  ... and {len(lines) - _MOST_ROWS:,} more")


def _structure(report: DiffReport) -> None:
    _section("Only in the first", report.only_in_first)
    _section("Only in the second", report.only_in_second)
    shapes = [
        f"{found.parameter_name}: {list(found.shape_first)} -> {list(found.shape_second)}"
        for found in report.shape_differences
    ]
    _section("Different shapes", shapes)
    broken = [found for found in report.changed if found.non_finite_mismatches]
    counts = [f"{found.parameter_name}: {found.non_finite_mismatches:,}" for found in broken]
    _section("NaN or infinite in one model and not the other", counts)


def _side_files(report: DiffReport) -> None:
    for file in dict.fromkeys(found.file for found in report.config_differences):
        settings = [
            f"{found.key}: {setting(found.first)} -> {setting(found.second)}"
            for found in report.config_differences
            if found.file == file
        ]
        _section(file, settings)
    if vocabulary := report.vocabulary_difference:
        _section("Vocabulary", wording.vocabulary_lines(vocabulary))
    _section("Chat template", report.chat_template_difference[2:])


def _most_changed(report: DiffReport) -> None:
    rows = [
        [
            found.parameter_name,
            percent(found.relative_diff_percent),
            f"{found.max_absolute_diff:.3g}",
            f"{found.cosine_similarity:.6f}",
        ]
        for found in report.changed[:_MOST_ROWS]
    ]
    print()
    print_table(["Most changed", "relative", "largest", "cosine"], rows)


def _task_vectors(vectors: TaskVectors) -> None:
    overall = vectors.overall
    print(
        f"\nTheir changes to {printable(vectors.base)} have cosine "
        f"{overall.cosine_similarity:.4f}. Both change {counted(overall.overlap, 'element')}, "
        f"{percent(overall.sign_conflict_percent)} of them in opposite directions."
    )
    conflicted = [found for found in vectors.tensors if found.sign_conflict_percent]
    rows = [
        [t.parameter_name, percent(t.sign_conflict_percent), f"{t.cosine_similarity:.4f}"]
        for t in sorted(conflicted, key=lambda found: -found.sign_conflict_percent)[:_MOST_ROWS]
    ]
    if rows:
        print()
        print_table(["Most in conflict", "sign conflicts", "cosine"], rows)


def _heat_map(found: HeatMap) -> None:
    """A digit for each cell, so that it reads in a log too; on a terminal, a colour as well."""
    scale = f"1 is {percent(found.low)}, 9" if found.low < found.high else "9"
    print(f"\n{found.title} by layer ({scale} is {percent(found.high)}, a dot is none):")
    coloured = in_colour()
    for stack in found.stacks:
        title = printable(f"{stack.prefix}*")
        rows = {printable(module): cells for module, cells in stack.modules.items()}
        margin = max(map(len, [title, *rows]))
        ticks = "".join(f"{layer:<5}" for layer in stack.layers[::5])
        print(f"  {title:<{margin}}  {ticks.rstrip()}")
        for module, cells in rows.items():
            print(f"  {module:<{margin}}  {''.join(_digit(cell, coloured) for cell in cells)}")


def _digit(cell: Cell | None, coloured: bool) -> str:
    if cell is None or cell.heat is None:
        return "." if cell else " "
    level = round(8 * cell.heat)
    return f"\x1b[30;48;5;{_COLOURS[level]}m{level + 1}\x1b[0m" if coloured else str(level + 1)


COMMAND = Command(
    DiffOptions, diff, render, status=lambda report: _DIFFERENT if report.check_failed else 0
)
