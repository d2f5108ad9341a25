"""Command-line arguments made from an options class.

argparse only sorts the words into strings. The class converts and checks them, so a value is
judged the same way here, in a recipe and in Python.
"""

import argparse
import inspect
import itertools
import re
import typing
from dataclasses import dataclass
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from afinar.api.hints import hint
from afinar.api.options import SEVERAL, SOURCES, descriptions
from afinar.errors import InputError
from afinar.wording import shortened

_SHORT = {"output": "-o"}
_ALWAYS_FLAGS = ("output", "type")


@dataclass(frozen=True)
class Argument:
    name: str
    field: FieldInfo
    positional: bool
    description: str

    @property
    def spelling(self) -> str:
        if self.positional:
            return self.name.removesuffix("s").upper()
        return f"--{self.name.replace('_', '-')}"

    @property
    def choices(self) -> list[str]:
        return _choices(self.field.annotation)


def describe(cls: Any, positional: bool = False, described: bool = False) -> list[Argument]:
    """Models, and a recipe or prompt, come as bare words. Everything else has a flag."""
    texts = descriptions(cls) if described else {}  # parsing the source is only worth it for --help
    fields: dict[str, FieldInfo] = cls.__pydantic_fields__
    own_first = dict.fromkeys(
        name for each in cls.__mro__ for name in inspect.get_annotations(each) if name in fields
    )
    return [
        Argument(
            name,
            fields[name],
            positional and not fields[name].kw_only and name not in _ALWAYS_FLAGS,
            texts.get(name, ""),
        )
        for name in own_first
    ]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}\nSee `{self.prog} --help`.")


class _Once(argparse.Action):
    """A second value would silently replace the first."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{flag} is given twice.")
        setattr(namespace, self.dest, value)


def parse(
    arguments: list[Argument], program: str, summary: str, words: list[str]
) -> dict[str, Any]:
    """The options that `words` give, by name."""
    bare = " ".join(
        argument.spelling + "..." if _is_list(argument) else argument.spelling
        for argument in arguments
        if argument.positional
    )
    parser = _Parser(program, f"{program} {bare} [options]", summary, allow_abbrev=False)
    for argument in sorted(arguments, key=_is_minor):
        action = add(parser, argument)
        action.required &= not argument.positional  # a flag may have taken its word
    if strangers := _unknown_flags(words, parser):  # before any complaint of what they stand for
        parser.error("\n".join(_unexpected(flag, arguments) for flag in strangers))
    parsed, unknown = parser.parse_known_intermixed_args(_join_negative_values(words))
    if unknown:
        word = next((word for word in unknown if word.startswith("-")), unknown[0]).split("=")[0]
        parser.error(f"{shortened(word)} is not expected here.")
    values = {name: value for name, value in vars(parsed).items() if value is not None}
    for argument in arguments:
        if argument.positional and argument.field.is_required() and argument.name not in values:
            if not (words := _give_back(values, arguments, _is_list(argument))):
                parser.error(f"the following arguments are required: {argument.spelling}")
            values[argument.name] = words if _is_list(argument) else words[0]
    return values


def _give_back(values: dict[str, Any], arguments: list[Argument], all_but_one: bool) -> list[str]:
    """In `--data rows.jsonl MODEL`, the last word is no source."""
    for argument in arguments:
        if SOURCES in argument.field.metadata and len(words := values.get(argument.name, ())) > 1:
            kept = 1 if all_but_one else len(words) - 1
            values[argument.name] = words[:kept]
            return list(words[kept:])
    return []


def _unknown_flags(words: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """As for argparse, a word with a space in it is a value, and so is all after a bare --."""
    before = itertools.takewhile("--".__ne__, words)
    found = (re.fullmatch(r"(--\w[\w-]*)(=.*)?", word, re.DOTALL) for word in before)
    flags = dict.fromkeys(match[1] for match in found if match and " " not in match[0])
    return [flag for flag in flags if flag not in parser._option_string_actions]


def _unexpected(flag: str, arguments: list[Argument]) -> str:
    spellings = {argument.name: argument.spelling for argument in arguments}
    advice = hint(flag, spellings, spellings.__getitem__)
    if bare := [a.spelling for a in arguments if a.positional and f"'{a.spelling}'" in advice]:
        advice = f" Give {bare[0]} with no flag."
    return f"{flag} is not expected here.{advice}"


def add(parser: argparse.ArgumentParser, argument: Argument) -> argparse.Action:
    name, field = argument.name, argument.field
    text = argument.description.replace("%", "%%")
    if argument.positional:
        nargs: Any = "+" if _is_list(argument) else None if field.is_required() else "?"
        return parser.add_argument(name, nargs=nargs, metavar=argument.spelling, help=text)
    settings: dict[str, Any] = {"required": field.is_required(), "action": _Once}
    if field.annotation is bool and field.default is False:
        settings["action"], settings["default"] = "store_true", None
    elif field.annotation in (bool, bool | None):
        settings["action"] = argparse.BooleanOptionalAction
    elif _is_list(argument):
        settings["action"], settings["nargs"] = "extend", "+"
    if argument.choices:
        settings["metavar"] = "|".join(argument.choices)
    if field.is_required():
        text += " Required."
    elif field.default not in (None, (), []) and field.default is not False:
        text += f" The default is {'on' if field.default is True else field.default}."
    spellings = [_SHORT[name]] if name in _SHORT else []
    return parser.add_argument(*spellings, argument.spelling, dest=name, help=text, **settings)


def _is_minor(argument: Argument) -> bool:
    return not (argument.field.is_required() or argument.name in _ALWAYS_FLAGS)


def _is_list(argument: Argument) -> bool:
    return SEVERAL in argument.field.metadata


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [str(choice) for choice in typing.get_args(annotation)]
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


def _join_negative_values(words: list[str]) -> list[str]:
    """argparse would take the value in `--weights -0.5,1` for a flag."""
    joined: list[str] = []
    for word in words:
        if joined and re.fullmatch(r"--[\w-]+", joined[-1]) and re.match(r"-\.?\d", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
