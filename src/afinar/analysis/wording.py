"""A comparison in words, for the terminal and the page alike."""

import json
from collections.abc import Sequence

from afinar.analysis.differences import DiffReport, VocabularyDifference
from afinar.wording import counted


def percent(value: float) -> str:
    return f"{value:.0f}%" if 1000 <= value < 1e9 else f"{value:.3g}%"


def setting(value: object) -> str:
    return "absent" if value is None else json.dumps(value, ensure_ascii=False)


def some(names: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def verdict(report: DiffReport) -> str:
    common, compared = len(report.common_parameters), len(report.value_differences)
    if not common:
        return "The models have no tensor names in common."
    if not compared:
        return f"{counted(common, 'tensor')} in common. Their values were not compared."
    limit = f"(threshold {report.threshold:g})"
    if changed := len(report.changed):
        return f"{changed:,} of {counted(compared, 'compared tensor')} changed {limit}."
    if any(difference.max_absolute_diff for difference in report.value_differences):
        return f"None of {counted(compared, 'compared tensor')} changed {limit}."
    if compared == 1:
        return "The one compared tensor is identical."
    return f"All {compared:,} compared tensors are identical."


def vocabulary_lines(difference: VocabularyDifference) -> list[str]:
    groups = {
        "only in the first": difference.only_in_first,
        "only in the second": difference.only_in_second,
        "under different ids": difference.moved,
    }
    return [
        "{:,} and {:,} tokens".format(*difference.sizes),
        *(
            f"{len(tokens):,} {where}: {some([repr(token) for token in tokens])}"
            for where, tokens in groups.items()
            if tokens
        ),
    ]
