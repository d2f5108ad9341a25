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
from afinar.data.sources import Located, Source, locate
from afinar.data.turns import Message, is_answer
from afinar.data.values import as_truth
from afinar.errors import InputError, refuse_any

__all__ = ["Columns", "Message", "Row", "Rows", "is_answer", "read_rows"]

_MOST_PROBLEMS = 1000


@dataclass(frozen=True, eq=False)
class Rows:
    """Only a spreadsheet's are held in memory. A text file's are the pieces of its text."""

    path: Path
    """The source's name, which need not be that of a file."""
    files: Sequence[Path]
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

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Row]:
        for row in self.reader():
            if isinstance(row, BadRow):
                raise InputError(f"{self.path} changed while it was being read.")
            yield row

    @property
    def are_documents(self) -> bool:
        """Whether they are whole text files, out of a folder or the like."""
        return not self.columns and list(self.files) != [self.path]


def read_rows(source: Source, columns: Columns | None = None, first: int | None = None) -> Rows:
    """Check all the rows, or only the `first` few, and list the bad ones together."""
    columns = columns or Columns()
    if is_table(source):
        if columns.sheet is not None:
            raise InputError(f"A table is not a spreadsheet, so it has no sheet '{columns.sheet}'.")
        where = Located(f"the {type(source).__name__}", [])
    else:
        where = locate(source)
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

    name = str(Path(where.name))
    with progress.waiting(f"Checking {name}"):
        survey = _Survey.of(reader(), name)
    kind = survey.checked_kind(columns)
    layouts = [find_layout(header, columns) for header in survey.headers if header]
    used = {column for layout in layouts for column in layout.values()}
    found = {column: column in used for header in survey.headers for column in header if column}
    warnings = [*where.warnings, *(each for file in opened.values() for each in file.warnings)]
    if unread := [column for column, is_read in found.items() if not is_read]:
        warnings.append(
            f"{name}: not read: the column{'s' * (len(unread) > 1)} {', '.join(map(repr, unread))}."
        )
    if survey.padded:
        warnings.append(
            f"{survey.padded}: the answer ends with a space, which counts as part of it. "
            "Later rows may too."
        )
    labels = in_order(survey.labels) if kind == "classify" else ()
    parts = frozenset(part for layout in layouts for part in layout)
    return Rows(Path(name), where.files, kind, survey.count, labels, found, parts, warnings, reader)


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
        truths = {label: as_truth(label) for label in at}
        if columns.task == "predict" or None in truths.values():  # then they are classes
            return []
        problem = (
            "its label, {}, marks the answer as bad, and later ones may too. Leave such rows out, "
            "or pair each with a good answer for --objective dpo. If the label means something "
            "else, rename its column"
        )
        return [BadRow(at[label], problem.format(label)) for label in at if not truths[label]]

    def _line(self, place: str) -> str:
        return place.removeprefix(f"{self.name}, ")
