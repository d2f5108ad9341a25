"""The options of the commands that read rows."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, PositiveInt, ValidationInfo

from afinar.api.options import (
    COMMA_SEPARATED,
    SEVERAL,
    SOURCES,
    existing_file,
    option_names,
    options,
    resolved_model,
)
from afinar.checkpoint import Checkpoint, Json
from afinar.data import named_templates
from afinar.data.decoding import check_encoding
from afinar.data.files import BINARY_SUFFIXES, suffix_of
from afinar.data.in_memory import is_table
from afinar.data.rows import Columns, Rows, read_rows
from afinar.data.sources import Source, could_exist, name_of
from afinar.errors import OptionError, suggestion
from afinar.formats.references import exists

if TYPE_CHECKING:
    from afinar.data.chat import Chat

_MOST_WEIGHT = 1000


def _source(value: Any, info: ValidationInfo) -> Source:
    if is_table(value):
        return value
    if not isinstance(value, str | os.PathLike):
        splits = f" Choose one of {[*value]}." if type(value).__name__ == "DatasetDict" else ""
        raise ValueError(
            f"a {type(value).__name__} is not a path, a hub id, a list of dicts or a table.{splits}"
        )
    name = info.context.source(os.fspath(value)) if info.context else os.fspath(value)
    if not could_exist(name):
        raise ValueError(f"{name} is not a file or a folder, and no file matches it.")
    return name


def _template(value: Any, info: ValidationInfo) -> Any:
    if value is None or (isinstance(value, str) and value in named_templates.NAMES):
        return value
    if isinstance(value, str | os.PathLike) and named_templates.is_file(value):
        return existing_file(Path(value), info)
    near = suggestion(value, named_templates.NAMES) if isinstance(value, str) else ""
    if near and not (info.context or exists(value)):
        raise ValueError(f"'{value}' is no template's name, file or model.{near}")
    return resolved_model(value, info)


def _arguments(given: Any) -> Any:
    """Mappings, JSON objects and NAME=VALUE words, as one mapping."""
    if not isinstance(given, list | tuple):
        return given
    found: dict[str, Any] = {}
    for each in given:
        if isinstance(each, Mapping):
            found |= each
        elif isinstance(each, str) and isinstance(whole := _value(each), dict):
            found |= whole
        elif isinstance(each, str) and "=" in each:
            name, _, value = each.partition("=")
            found[name] = _value(value)
        else:
            raise ValueError(f"{each!r} is not NAME=VALUE, as enable_thinking=false is.")
    return found


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return text


_Source = Annotated[Any, AfterValidator(_source)]
Sources = Annotated[Sequence[_Source], SEVERAL, SOURCES]
OptionalSources = Annotated[Sequence[_Source] | None, SEVERAL, SOURCES]
_Arguments = Annotated[dict[str, JsonValue] | None, BeforeValidator(_arguments), SEVERAL]
Encoding = Annotated[str, AfterValidator(check_encoding)]
SourceWeights = Annotated[
    Sequence[Annotated[float, Field(gt=0, le=_MOST_WEIGHT)]] | None, COMMA_SEPARATED
]


@options
class ChatOptions:
    """How a conversation is written for the model."""

    _: KW_ONLY
    chat_template: Annotated[Any, AfterValidator(_template)] = None
    """Another chat template: chatml, llama3, mistral, alpaca, a .jinja file, or a model's."""
    template_args: _Arguments = None
    """Arguments for the chat template, such as enable_thinking=false. A row may override them."""
    parse_special: bool = False
    """Take a special token that a turn spells, such as <|im_end|>, as that token, not as text."""

    def chat(self, model: Checkpoint) -> "Chat":
        """For a model that is only run, and so must have the template's tokens already."""
        from afinar.data.retemplating import with_template

        if self.chat_template is not None:
            model = with_template(model, self.chat_template, adds_tokens=False).model
        return self.chat_as_it_is(model)

    def chat_as_it_is(self, model: Checkpoint) -> "Chat":
        from afinar.data.chat import Chat
        from afinar.data.prompting import Style

        drops = isinstance(self, DataOptions) and self.drop_reasoning
        return Chat.of(model, Style(self.template_args or {}, drops, self.parse_special))


@options
class DataOptions(ChatOptions):
    """How rows are read."""

    _: KW_ONLY
    encoding: Encoding | None = None
    """The text files' encoding, such as cp1250. By default it is detected."""
    sheet: str | None = None
    """The sheet to read of a spreadsheet. The default is the one that has the columns."""
    prompt_column: str | None = None
    """The column that holds a row's prompt, if it is not `prompt`, `question` or the like."""
    completion_column: str | None = None
    """The column that holds a row's answer, if it is not `completion`, `answer` or the like."""
    text_column: str | None = None
    """The column that holds a row's plain text, if it is not `text`."""
    drop_reasoning: bool = False
    """Leave out the reasoning that answers have."""
    max_length: PositiveInt | None = None
    """Cut rows to this many tokens. The default is 2048, or the model's context if shorter."""

    def columns(self, *, alternatives: tuple[str, ...] = ()) -> Columns:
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
        return replace(columns, alternatives=alternatives, encoding=self.encoding)

    def read(self, sources: Sequence[Source], columns: Columns, asks: bool = False) -> list[Rows]:
        """`asks` says that the command has conversations of its own, beside any of the rows."""
        found = read_sources(sources, columns)
        if not (asks or any(rows.kind == "chat" for rows in found)):
            given = [name for name in _OF_CONVERSATIONS if getattr(self, name)]
            if given:
                raise OptionError(dict.fromkeys(given, "has no effect: no row is a conversation."))
        return found


_OF_CONVERSATIONS = (*option_names(ChatOptions), "drop_reasoning")


@options
class TaskOptions(DataOptions):
    """How rows are read by a command that also takes classifiers."""

    _: KW_ONLY
    task: Literal["generate", "classify"] | None = None
    """Whether rows are text to write, or text with a label. By default, as the model is made."""
    label_column: str | None = None
    """The column that holds a row's class, or for kto whether it is good, if not `label`."""
    pair_column: str | None = None
    """The column that holds the second text of a pair, if it is not `sentence2` or the like."""

    def columns(self, classifier: bool = False, *, alternatives: tuple[str, ...] = ()) -> Columns:
        if not (self.task == "classify" if self.task else classifier):
            if unused := [n for n in ("label_column", "pair_column") if getattr(self, n)]:
                raise OptionError(
                    dict.fromkeys(unused, "has no effect unless the task is classify.")
                )
            return super().columns(alternatives=alternatives)
        if unused := [n for n in ("prompt_column", "completion_column") if getattr(self, n)]:
            raise OptionError(dict.fromkeys(unused, "has no effect on rows to classify."))
        return labelled_columns("classify", self)

    def judged_columns(self) -> Columns:
        """For answers whose label says whether they are good."""
        if unused := [name for name in ("text_column", "pair_column") if getattr(self, name)]:
            raise OptionError(dict.fromkeys(unused, "has no effect on answers with a label."))
        return replace(DataOptions.columns(self), verdicts=True, label=self.label_column)


def labelled_columns(task: Literal["classify", "predict"], given: Any) -> Columns:
    """`given` are the options of `predict`, or of a command whose task is to classify."""
    named = {part: getattr(given, f"{part}_column") for part in ("text", "pair", "label")}
    return Columns(task, **named, sheet=given.sheet, encoding=given.encoding)


def read_sources(sources: Sequence[Source], columns: Columns) -> list[Rows]:
    found = [read_rows(source, columns) for source in sources]
    suffixes = {suffix_of(path.name) for rows in found for path in rows.files}
    if columns.encoding and suffixes <= {*BINARY_SUFFIXES}:
        raise OptionError({"encoding": "has no effect: none of the rows is in a text file."})
    return found


def distinct(sources: Sequence[Source]) -> list[Source]:
    """Without a name that is given again."""
    return list({id(each) if is_table(each) else Path(each): each for each in sources}.values())


def check_weights(weights: Sequence[float] | None, sources: Sequence[Source] | None) -> None:
    if weights is not None and len(weights) != len(sources or ()):
        reason = (
            f"needs one weight for each source, and has {len(weights)} for {len(sources or ())}."
        )
        raise OptionError({"source_weights": reason})


def recorded(values: Json) -> Json:
    """Options as an output records them: a source or a file by its name alone."""

    def plain(name: str, value: Any) -> Any:
        if name in ("data", "validation", "calibrate") and value:
            names = [name_of(source) for source in value]
            return names[0] if len(names) == 1 else names
        if name == "chat_template" and value is not None:
            return value.name if isinstance(value, Checkpoint) else name_of(value)
        return value.name if isinstance(value, Path) else value

    return {name: plain(name, value) for name, value in values.items()}
