"""The rows of a source, checked once and then read again whenever they are wanted."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from afinar import progress
from afinar.data.contents import Row
from afinar.data.files import BadRow, Reader, from_records, open_file
from afinar.data.in_memory import is_table, open_table
from afinar.data.labels import in_order, respellings
from afinar.data.layouts import Columns, Kind, find_layout
from afinar.data.sources import Located, Source, locate, name_of
from afinar.data.turns import Message, is_answer
from afinar.data.values import as_truth
from afinar.errors import InputError, refuse_any

__all__ = ["Columns", "Message", "Row", "Rows", "is_answer", "read_rows"]

_MOST_PROBLEMS = 1000


@dataclass(frozen=True, eq=False)
class Rows:
    """Only a spreadsheet's are held in memory. A text file's are the pieces of its text."""

    name: str
    files: Sequence[Path]
    """None for a table in memory."""
    kind: Kind
    count: int
    labels: tuple[str, ...]
    """The labels that occur, in an order that does not depend on that of the rows."""
    columns: dict[str, bool]
    """The names that occur, and whether each is read."""
    parts: frozenset[str]
    """What the columns that are read hold, such as "prompt"."""
    warnings: list[str]
    reader: Callable[[], Iterator[Row | BadRow]]
    are_prompts: bool = False
    """Whether the model is to answer them itself."""

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Row]:
        for row in self.reader():
            if isinstance(row, BadRow):
                raise InputError(f"{self.name} changed while it was being read.")
            yield row

    @property
    def are_documents(self) -> bool:
        """Whether they are whole text files, out of a folder or the like."""
        return not self.columns and list(self.files) != [Path(self.name)]


def joined(sources: Sequence[Rows]) -> Rows:
    """The rows of one source after another."""
    if len(sources) == 1:
        return sources[0]
    labels = in_order({label for rows in sources for label in rows.labels})
    return Rows(
        ", ".join(rows.name for rows in sources),
        [path for rows in sources for path in rows.files],
        sources[0].kind,
        sum(map(len, sources)),
        labels,
        {name: is_read for rows in sources for name, is_read in rows.columns.items()},
        frozenset(part for rows in sources for part in rows.parts),
        [warning for rows in sources for warning in rows.warnings],
        lambda: itertools.chain.from_iterable(sources),
        sources[0].are_prompts,
    )


def read_rows(source: Source, columns: Columns | None = None, first: int | None = None) -> Rows:
    """Check all the rows, or only the `first` few, and list the bad ones together."""
    columns = columns or Columns()
    where = Located(name_of(source), []) if is_table(source) else locate(source)
    if columns.sheet is not None and not where.files:
        raise InputError(f"A table is not a spreadsheet, so it has no sheet '{columns.sheet}'.")
    opened: dict[Path, Reader] = {}

    def rows() -> Iterator[Row | BadRow]:
        if not where.files:
            yield from from_records(open_table(source), columns, where.name).rows()
        for path in where.files:
            if path not in opened:
                opened[path] = open_file(path, columns)
            yield from opened[path].rows()

    def reader() -> Iterator[Row | BadRow]:
        return itertools.islice(rows(), first)

    name = where.name
    with progress.waiting(f"Checking {name}"):
        survey = _Survey.of(reader(), name)
    kind = survey.checked_kind(columns)
    parts = {
        (part, column)
        for header in filter(None, survey.headers)
        for part, column in find_layout(header, columns).items()
        if part != "label" or kind == "classify" or survey.has_verdicts
    }
    used = {column for _, column in parts}
    found = {column: column in used for header in survey.headers for column in header if column}
    warnings = [*where.warnings, *(each for file in opened.values() for each in file.warnings)]
    if unread := [repr(column) for column, is_read in found.items() if not is_read]:
        noun = "columns" if len(unread) > 1 else "column"
        warnings.append(f"{name}: not read: the {noun} {', '.join(unread)}.")
    if survey.padded:
        warnings.append(
            f"{survey.padded}: the answer ends with a space, which counts as part of it. "
            "Later rows may too."
        )
    labels = in_order(survey.labels) if kind == "classify" else ()
    held = frozenset(part for part, _ in parts)
    return Rows(
        name, where.files, kind, survey.count, labels, found, held, warnings, reader, columns.asks
    )


@dataclass
class _Survey:
    """What one pass over the rows finds."""

    name: str
    first: Row | None = None
    count: int = 0
    problems: list[BadRow] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    """Where each first occurs."""
    headers: dict[tuple[str, ...], None] = field(default_factory=dict)
    padded: str = ""
    """Where an answer first ends with a space."""

    @staticmethod
    def of(rows: Iterable[Row | BadRow], name: str) -> "_Survey":
        survey = _Survey(name)
        for row in rows:
            survey._add(row)
            if len(survey.problems) == _MOST_PROBLEMS:
                break
        return survey

    def _add(self, row: Row | BadRow) -> None:
        if isinstance(row, BadRow):
            self.problems.append(row)
            return
        self.first = self.first or row
        if bool(row.messages) != bool(self.first.messages):
            what = "a conversation" if row.messages else "plain text"
            unlike = self._line(self.first.place)
            self.problems.append(BadRow(row.place, f"it is {what}, unlike {unlike}"))
            return
        self.count += 1
        if row.label:
            self.labels.setdefault(row.label, row.place)
        self.headers[tuple(row.record)] = None
        answers = filter(is_answer, () if self.padded else row.messages)
        if any(answer["content"].endswith((" ", "\t", "\xa0")) for answer in answers):
            self.padded = row.place

    @property
    def has_verdicts(self) -> bool:
        """Whether the labels of conversations tell good answers from bad, and are not classes."""
        return None not in map(as_truth, self.labels)

    def checked_kind(self, columns: Columns) -> Kind:
        if self.first is None and len({problem for _, problem in self.problems}) == 1:
            raise InputError("{}: {}.".format(*self.problems[0]))
        problems = [*self.problems, *self._doubtful_labels(columns)]
        listed = [f"{self._line(place)}: {problem}" for place, problem in problems]
        refuse_any(listed, f"{self.name} has rows that cannot be used")
        if self.first is None:
            raise InputError(f"{self.name} has no rows.")
        if columns.task != "generate":
            return "classify"
        return "chat" if self.first.messages else "text"

    def _doubtful_labels(self, columns: Columns) -> list[BadRow]:
        at = self.labels
        if columns.task == "classify":
            return [
                BadRow(at[b], f"the label '{b}' is spelt '{a}' at {self._line(at[a])}")
                for a, b in respellings(in_order(at))
            ]
        if columns.are_written_again or columns.verdicts or not self.has_verdicts:
            return []
        problem = (
            "its label, {}, marks the answer as bad, and later ones may too. Learn from both kinds "
            "with --objective kto, or leave such rows out. If the label means something else, "
            "rename its column"
        )
        return [BadRow(at[label], problem.format(label)) for label in at if not as_truth(label)]

    def _line(self, place: str) -> str:
        return place.removeprefix(f"{self.name}, ")
