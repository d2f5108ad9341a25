"""The options of the commands that read rows from a data file."""

from dataclasses import KW_ONLY, replace
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from afinar.api.options import options
from afinar.data.rows import Columns, Rows, read_rows
from afinar.errors import OptionError


@options
class DataOptions:
    """How the rows of a data file are read."""

    _: KW_ONLY
    sheet: str | None = None
    """The sheet to read of a spreadsheet. The default is the one that has the columns."""
    prompt_column: str | None = None
    """The column that holds a row's prompt, if it is not `prompt`, `question` or the like."""
    completion_column: str | None = None
    """The column that holds a row's answer, if it is not `completion`, `answer` or the like."""
    text_column: str | None = None
    """The column that holds a row's plain text, if it is not `text`."""
    max_length: PositiveInt | None = None
    """Cut rows to this many tokens. The default is 2048, or the model's context if shorter."""

    def read(self, path: Path, *, alternatives: tuple[str, ...] = ()) -> Rows:
        """`alternatives` are the columns of a row's answers, where it must have several."""
        named = [name for name in ("completion_column", "text_column") if getattr(self, name)]
        if alternatives and named:
            reason = f"has no effect: the answers are in the columns {' and '.join(alternatives)}."
            raise OptionError(dict.fromkeys(named, reason))
        prompt, completion = self.prompt_column, self.completion_column
        if self.text_column and (prompt or completion):
            raise OptionError({"text_column": "cannot go with a prompt or completion column."})
        if (prompt or "prompt") == (completion or "completion"):
            raise OptionError({"completion_column": "must differ from the prompt's column."})
        columns = Columns("generate", prompt, completion, self.text_column, sheet=self.sheet)
        return read_rows(path, replace(columns, alternatives=alternatives))


@options
class TaskOptions(DataOptions):
    """How rows are read by a command that also takes classifiers."""

    _: KW_ONLY
    task: Literal["generate", "classify"] | None = None
    """Whether rows are text to write, or text with a label. By default, as the model is made."""
    label_column: str | None = None
    """The column that holds the class of a row to classify, if it is not `label`."""

    def read(
        self, path: Path, classifier: bool = False, *, alternatives: tuple[str, ...] = ()
    ) -> Rows:
        if not (self.task == "classify" if self.task else classifier):
            if self.label_column:
                raise OptionError({"label_column": "has no effect unless the task is classify."})
            return super().read(path, alternatives=alternatives)
        if unused := [n for n in ("prompt_column", "completion_column") if getattr(self, n)]:
            raise OptionError(dict.fromkeys(unused, "has no effect on rows to classify."))
        text, label = self.text_column, self.label_column
        return read_rows(path, Columns("classify", text=text, label=label, sheet=self.sheet))
