"""What all commands share: flags made from options classes, progress, and `--json`."""

import importlib
import io
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, TypeVar

import pydantic

from afinar import distributed, progress
from afinar.api.options import option_names, options, validate
from afinar.checkpoint.scheduler import use_threads
from afinar.cli import flags
from afinar.cli.display import display
from afinar.cli.text import printable
from afinar.errors import InputError, OptionError

R = TypeVar("R")

JSON_SCHEMA = 1


@options
class CommonOptions:
    _: KW_ONLY
    json: bool = False
    """Print one JSON document, and nothing else, on standard output."""
    threads: pydantic.PositiveInt | None = None
    """How many threads to use. The default is one for each core."""


@dataclass(frozen=True)
class Command(Generic[R]):
    options: type
    call: Callable[..., R]
    """Takes the options that were given, by keyword, and returns a report: a dataclass."""
    render: Callable[[R], None]
    more_options: Mapping[type, tuple[str, ...]] = field(default_factory=dict)
    """Further classes whose options it takes as flags, each with the names to leave out."""
    status: Callable[[R], int] = lambda report: 0
    stream: Callable[..., R] | None = None
    """Prints as it works. Without `--json`, it takes the place of `call` and `render`."""
    begin: Callable[[dict[str, Any]], Callable[[R], None]] | None = None
    """Prints what is known early, unless with `--json`. Returns what renders the rest."""
    distributes: bool = False
    """Whether the processes that torchrun starts share out its work."""


def command_named(name: str) -> Command[Any]:
    command: Command[Any] = importlib.import_module(f"afinar.cli.{name}").COMMAND
    return command


def arguments_of(command: Command[Any], described: bool) -> list[flags.Argument]:
    arguments = flags.describe(command.options, positional=True, described=described)
    for cls, omitted in {**command.more_options, CommonOptions: ()}.items():
        arguments += [a for a in flags.describe(cls, described=described) if a.name not in omitted]
    return arguments


def execute(name: str, summary: str, words: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack ×, or a name's accents
        sys.stdout.reconfigure(errors="replace")
    command = command_named(name)
    arguments = arguments_of(command, described="--help" in words or "-h" in words)
    values = flags.parse(arguments, f"afinar {name}", summary, words)
    if distributed.launched() and not command.distributes:
        raise InputError(f"`afinar {name}` works in one process. Run it without torchrun.")
    try:
        common = validate(CommonOptions, take(values, CommonOptions))
        stream = None if common.json else command.stream
        with use_threads(common.threads), display() as listener, progress.listening(listener):
            begin = None if common.json or distributed.launched() else command.begin
            render = begin(values) if begin else command.render
            report = (stream or command.call)(**values)
    except OptionError as error:
        spellings = {argument.name: argument.spelling for argument in arguments}
        raise InputError("\n".join(error.lines(lambda key: spellings.get(key, key)))) from None

    if distributed.rank():
        return command.status(report)
    for line in warning_lines(report):
        print(line, file=sys.stderr)
    if common.json:
        print(json.dumps({"schema": JSON_SCHEMA, **_as_json(report)}, indent=2))
    elif not stream:
        render(report)
    return command.status(report)


def warning_lines(report: object) -> list[str]:
    return [f"warning: {printable(warning)}" for warning in getattr(report, "warnings", ())]


def _as_json(report: Any) -> Any:
    """pydantic's own JSON would refuse a path that is not UTF-8. NaN and infinity become null."""
    plain = pydantic.TypeAdapter(type(report)).dump_python(
        report, mode="json", warnings=False, fallback=lambda numpy_scalar: numpy_scalar.item()
    )
    return json.loads(json.dumps(plain), parse_constant=lambda name: None)


def take(values: dict[str, Any], cls: type) -> dict[str, Any]:
    """Remove from `values`, and return, those that are options of `cls`."""
    return {name: values.pop(name) for name in option_names(cls) if name in values}
