"""The keys of a configuration, read into typed records. A misspelt key is an error."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from afinar.errors import refuse_any, suggestion
from afinar.merging.engine import OnMismatch
from afinar.merging.mergekit.idle import is_real
from afinar.yaml_file import Document, read_yaml

VERSION = 1
"""Of the `afinar` section."""


class _Section(pydantic.BaseModel, extra="forbid", defer_build=True):
    pass


def _spelt_out(value: Any) -> Any:
    """mergekit also writes a reference as {model: {path, revision}, lora: {path, revision}}."""
    if not isinstance(value, dict):
        return value
    known = ("path", "revision") if "path" in value else ("model", "lora")
    if unknown := [key for key in value if key not in known and value[key] is not None]:
        raise ValueError(f"afinar does not implement '{unknown[0]}' in a model reference")
    parts = [_spelt_out(value[key]) for key in known if value.get(key)]
    if not parts:
        raise ValueError("a model reference needs a model or a path")
    return ("@" if "path" in value else "+").join(map(str, parts))


Reference = Annotated[str, BeforeValidator(_spelt_out)]
Settings = Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})]


class Model(_Section):
    model: Reference
    parameters: Settings = {}


class Source(Model):
    layer_range: tuple[NonNegativeInt, NonNegativeInt]


class Slice(_Section):
    sources: list[Source] = Field(min_length=1)
    base_model: Reference | None = None
    parameters: Settings = {}


class RowSource(_Section):
    kind: Literal["model_token", "zero"]
    model: Reference | None = None
    token: str | None = None
    token_id: NonNegativeInt | None = None


def _row_source(value: Any) -> Any:
    is_reference = value is not None and not (isinstance(value, dict) and "kind" in value)
    return {"kind": "model_token", "model": value} if is_reference else value


class Token(_Section):
    source: Annotated[RowSource | None, BeforeValidator(_row_source)] = None
    force: bool = False


class Tokenizer(_Section):
    source: Reference = "union"
    tokens: dict[str, Token] | None = None
    pad_to_multiple_of: PositiveInt | None = None


class Module(_Section):
    models: list[Model] | None = None
    slices: list[Slice] | None = None
    parameters: Settings = {}


class Modules(_Section):
    """The form in which mergekit writes a whole model's configuration into its card."""

    default: Module | None = None


def _known_version(version: int) -> int:
    if version > VERSION:
        raise ValueError(f"{version} needs a later afinar")
    return version


class Options(_Section):
    """afinar's options that change the result, and that mergekit has no key for."""

    version: Annotated[PositiveInt, AfterValidator(_known_version)] = VERSION
    seed: int | None = None
    on_mismatch: OnMismatch | None = None
    only: list[str] | None = None
    exclude: list[str] | None = None
    quantize: str | None = None


class Configuration(Module):
    merge_method: str
    modules: Modules | None = None
    base_model: Reference | None = None
    dtype: str | None = None
    out_dtype: str | None = None
    tokenizer: Tokenizer | None = None
    tokenizer_source: Reference | None = None
    chat_template: str | None = None
    afinar: Options | None = None


def read_configuration(path: Path, text: str | None) -> tuple[Configuration, Document, list[str]]:
    """With a note on each key that was passed over."""
    document = read_yaml(path, text)
    problems, idle = [], []
    try:
        Configuration.model_validate(document.content)
    except pydantic.ValidationError as error:
        for problem in error.errors():
            place, key = document.place(*problem["loc"]), problem["loc"][-1]
            if _is_idle(problem):
                idle.append(f"{place}: '{key}' has no effect here.")
            else:
                problems.append(f"{place}: {_explain(problem)}")
    heading = f"{path} is not a configuration that afinar can merge"
    refuse_any(problems, heading)
    configuration = Configuration.model_validate(document.content, extra="ignore")
    modules = filter(None, [configuration, (configuration.modules or Modules()).default])
    if sum(bool(module.models) + bool(module.slices) for module in modules) != 1:
        problems.append("it needs exactly one of `models` and `slices`.")
    if configuration.tokenizer and configuration.tokenizer_source:
        problems.append(f"{document.place('tokenizer')}: `tokenizer_source` excludes it.")
    refuse_any(problems, heading)
    return configuration, document, idle


def _is_idle(problem: Mapping[str, Any]) -> bool:
    """In `modules` a key is a module's name, and mergekit has no say in `afinar`."""
    *within, key = problem["loc"]
    is_mergekits = within not in (["modules"], ["afinar"])
    return problem["type"] == "extra_forbidden" and is_mergekits and is_real(key)


def _explain(problem: Mapping[str, Any]) -> str:
    key = next((part for part in reversed(problem["loc"]) if isinstance(part, str)), "a key")
    if problem["type"] == "missing":
        return f"`{key}` is missing or incomplete."
    if problem["type"] != "extra_forbidden":
        return f"`{key}`: {problem['msg'].removeprefix('Value error, ')}."
    if problem["loc"] == ("modules", key):
        return f"afinar implements only the module `default`, not `{key}`."
    sections = (Configuration, Source, Slice, Tokenizer, Token, RowSource, Options)
    valid = {name for section in sections for name in section.model_fields} - {key}
    return f"'{key}' is not a key here.{suggestion(key, valid)}"
