"""All that programs may rely on, as sets of words under headings.

`python -m tests.support.surface` adds what is new to the promised file. It removes nothing.
"""

import argparse
import dataclasses
import inspect
import textwrap
import typing
from pathlib import Path

import afinar
from afinar.api.commands import COMMANDS, STEPS, TUNED_MERGE
from afinar.api.options import option_names
from afinar.api.save import SaveOptions, WriteOptions
from afinar.cli import flags
from afinar.cli.command import arguments_of, command_named
from afinar.cli.completion import values_of
from afinar.harness import HarnessModel
from afinar.recipe.parsing import TRAIN_ALONE

PROMISED = Path(__file__).parent.parent / "public_surface.txt"

_TENSOR = type(afinar.load({"x": [1.0]})["x"])
PARTLY_PUBLIC = {
    afinar.Checkpoint: {"config", "nbytes", "parameters", "warnings"},
    _TENSOR: {"dtype", "nbytes", "numpy", "shape", "size"},
    afinar.autograd.Nf4Weight: {"decode", "of"},
    afinar.quantization.NF4Tensor: {"codes", "dequantize", "nbytes", "shape"},
}
"""Classes that users get and do not construct, with the members that the docs name."""


def current():
    found = {}
    _add_module(found, afinar)
    _add_class(found, "a tensor of afinar.Checkpoint", _TENSOR)
    found["afinar.harness.HarnessModel()"] = _parameters(HarnessModel)
    for name in COMMANDS:
        arguments = arguments_of(command_named(name), described=False)
        found[f"afinar {name}"] = {w for at in enumerate(arguments) for w in _flag_words(*at)}
    for name, kind in STEPS.items():
        saving = set(option_names(SaveOptions)) if kind.lazy else set()
        keys = set(option_names(kind.options)) | saving - {"model"}
        found[f"a recipe's {name}"] = keys - {*option_names(WriteOptions), *TRAIN_ALONE}
    reports = {name: row.report for name, row in COMMANDS.items()}
    reports["merge"] |= TUNED_MERGE.report
    for name, report in reports.items():
        found[f"afinar {name} --json"] = set(_keys(report))
    return found


def promised():
    sections = (section.partition("\n") for section in PROMISED.read_text().split("\n\n"))
    return {heading: set(words.split()) for heading, _, words in sections if heading}


def _add_module(found, module):
    found[module.__name__] = set(module.__all__)
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            _add_module(found, value)
        elif inspect.isclass(value):
            _add_class(found, path, value)
        elif inspect.isfunction(value):
            found[f"{path}()"] = _parameters(value)


def _add_class(found, path, cls):
    if issubclass(cls, Exception):
        found[path] = {f"is:{ancestor.__name__}" for ancestor in cls.__bases__}
        return
    found[path] = {name for name in (*vars(cls), *cls.__annotations__) if name[0] != "_"}
    if cls in PARTLY_PUBLIC:
        found[path] &= PARTLY_PUBLIC[cls]
    else:
        found[f"{path}()"] = _parameters(cls)
    for name in found[path]:
        if inspect.isroutine(member := getattr(cls, name, None)) and callable(member):
            found[f"{path}.{name}()"] = _parameters(member)


def _parameters(function):
    """Each one's name, with its place if it has one, and its default."""
    words = set()
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        where = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}:"
        default = "" if parameter.default is parameter.empty else f"={_shown(parameter.default)}"
        words.add(where + parameter.name + default)
    return words


def _shown(default):
    is_plain = isinstance(default, str | int | float | tuple | None)
    return repr(default).replace(" ", "") if is_plain else "..."


def _flag_words(place, argument):
    if argument.positional:
        return [f"{place}:{argument.spelling}"]
    spellings = flags.add(argparse.ArgumentParser(), argument).option_strings
    return [*spellings, *(f"{argument.spelling}={value}" for value in values_of(argument))]


def _keys(kind, prefix=""):
    if not dataclasses.is_dataclass(kind):
        for inner in typing.get_args(kind):
            yield from _keys(inner, prefix)
        return
    hints = typing.get_type_hints(kind)
    for field in dataclasses.fields(kind):
        yield prefix + field.name
        yield from _keys(hints[field.name], f"{prefix}{field.name}.")


def main():
    old, new = promised(), current()
    wrap = textwrap.TextWrapper(100, "  ", "  ", break_on_hyphens=False, break_long_words=False)
    sections = (
        "\n".join([heading, *wrap.wrap(" ".join(sorted({*old.get(heading, ()), *words})))])
        for heading, words in sorted((old | new).items())
    )
    PROMISED.write_text("\n\n".join(sections) + "\n")


if __name__ == "__main__":
    main()
