"""How a command's options are declared and checked.

A command is a frozen dataclass of options and a function of it. The Python function's signature,
the command line's flags and a recipe's keys all come from that class.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeVar, cast, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from afinar.api.hints import hint
from afinar.api.models import as_source, is_model
from afinar.errors import OptionError
from afinar.storage.hub_models import headers_only
from afinar.wording import brief, shortened

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

_ONLY_PLANNING = ("dry_run", "preview")
_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


@dataclass_transform(frozen_default=True)
def options(cls: type[T]) -> type[T]:
    return cast(type[T], pydantic.dataclasses.dataclass(cls, frozen=True, config=_CONFIG))


@dataclasses.dataclass(frozen=True)
class Resolver:
    """Lets a recipe say what the names of models and files in its steps stand for."""

    model: Callable[[Any], Any]
    file: Callable[[Path], Path]
    adapter: Callable[[Any], Any]
    source: Callable[[str], str]
    """Of rows."""


def resolved_model(value: Any, info: ValidationInfo) -> Any:
    # An adapter that is to be trained further must not be folded into its base.
    is_adapter = info.field_name == "adapter"
    value = as_source(value, adapter_alone=is_adapter)
    if not info.context:
        return value
    return (info.context.adapter if is_adapter else info.context.model)(value)


def existing_file(path: Path, info: ValidationInfo) -> Path:
    path = info.context.file(path) if info.context else path
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on too long a name)
        raise ValueError(f"{path} is not a file.")
    return path


def parse_size(size: int | str) -> int:
    """A count of bytes, given as a number or as text such as 90MB or 2GiB."""
    try:
        count = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size))
    except pydantic.ValidationError:
        count = 0
    if count <= 0:
        raise ValueError(f"{brief(size)} is not a size such as 500MB or 2GiB.")
    return count


def _one_or_more(value: Any) -> Any:
    return [value] if is_model(value) else value


def _listed_sources(value: Any) -> Any:
    """A list of dicts is one source of rows, and not several."""
    is_list = isinstance(value, list | tuple) and not (value and isinstance(value[0], Mapping))
    return value if is_list or value is None else [value]


def _split_commas(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


SEVERAL = BeforeValidator(_one_or_more)
"""Marks a list. On the command line its items are separate words."""

SOURCES = BeforeValidator(_listed_sources)
"""Marks a list of `SEVERAL` as one of sources of rows."""

COMMA_SEPARATED = BeforeValidator(_split_commas)

if TYPE_CHECKING:
    Model = Any  # anything that `api.models` takes, and once checked a `ModelSource`
    Models = Sequence[Model]
else:
    Model = Annotated[Any, AfterValidator(resolved_model)]
    Models = Annotated[list[Model], SEVERAL]

InputPath = Annotated[Path, AfterValidator(existing_file)]
ByteCount = Annotated[int | str, AfterValidator(parse_size)]


def validate(cls: type[T], values: Mapping[str, Any], resolver: Resolver | None = None) -> T:
    try:
        return pydantic.TypeAdapter(cls).validate_python(values, context=resolver)
    except pydantic.ValidationError as error:
        valid = option_names(cls)
        problems: dict[str, str] = {}
        for problem in error.errors():
            if isinstance(cause := problem.get("ctx", {}).get("error"), OptionError):
                problems |= cause.problems
            else:
                problems[str(problem["loc"][0]) if problem["loc"] else ""] = _explain(
                    problem, valid
                )
        raise OptionError(problems) from None


def option_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def given_among(checked: Any, names: Sequence[str]) -> list[str]:
    """Those of these options that are not at their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(checked)}
    return [name for name in names if getattr(checked, name) != defaults[name]]


def _explain(problem: Mapping[str, Any], valid: Sequence[str]) -> str:
    given = problem["input"]
    match problem["type"]:
        case "missing":
            return "is required."
        case "unexpected_keyword_argument":
            return f"is not an option here.{hint(str(problem['loc'][0]), valid)}"
        case "is_instance_of" if problem["ctx"]["class"] == "Sequence":
            return f"should be one value or a list, and is {brief(given)}."
        case "value_error":
            text = str(problem["ctx"]["error"])
            return text.replace(given, shortened(given)) if isinstance(given, str) else text
    return f"{problem['msg'].removeprefix('Input ')}, and is {brief(given)}."


def command(cls: Callable[P, T]) -> Callable[[Callable[[T], R]], Callable[P, R]]:
    """Turn a function of an options class into one that takes that class's arguments."""
    signature = _signature(cls)
    positional = [p.name for p in signature.parameters.values() if p.kind != p.KEYWORD_ONLY]

    def decorate(function: Callable[[T], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            signature.bind_partial(*args, **{k: kwargs[k] for k in positional if k in kwargs})
            values = {**dict(zip(positional, args, strict=False)), **kwargs}
            checked = validate(cast(type[T], cls), values)
            with headers_only(any(getattr(checked, name, False) for name in _ONLY_PLANNING)):
                return function(checked)

        returns = inspect.signature(function).return_annotation
        call.__dict__["__signature__"] = signature.replace(return_annotation=returns)
        return call

    return decorate


def _signature(cls: Any) -> inspect.Signature:
    parameters = [
        Parameter(
            field.name,
            Parameter.KEYWORD_ONLY if field.kw_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if field.default is dataclasses.MISSING else field.default,
        )
        for field in dataclasses.fields(cls)
    ]
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def descriptions(cls: type) -> dict[str, str]:
    """Each option's description: the string below its field in the source."""
    found = {}
    for ancestor in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        [definition] = ast.parse(inspect.getsource(ancestor)).body
        for pair in itertools.pairwise(getattr(definition, "body", [])):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = " ".join(text.split())
    return found
