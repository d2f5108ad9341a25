"""The docs' generated pages. `python -m tests.support.reference` writes them."""

import argparse
import dataclasses
import inspect
import re
import typing
from pathlib import Path

import afinar
from afinar.api.commands import COMMANDS, TUNED_MERGE
from afinar.api.options import descriptions
from afinar.cli import flags
from afinar.cli.command import CommonOptions, arguments_of, command_named
from tests.support import surface

FOLDER = Path(__file__).parents[2] / "docs" / "generated"


def pages():
    return {"options.md": _options(), "reports.md": _reports(), "python.md": _python()}


def _options():
    common = flags.describe(CommonOptions, described=True)
    parts = [
        "# Options",
        "This page is generated from the options classes, as `afinar COMMAND --help` is. A flag is "
        "also a keyword in\n[Python](../api.md) and a key in a [recipe](../recipes.md): "
        "`--drop-prob` is `drop_prob` there.",
        "## Every command",
        _option_table(common),
    ]
    for name, row in COMMANDS.items():
        arguments = arguments_of(command_named(name), described=True)
        own = [each for each in arguments if each.name not in {c.name for c in common}]
        parts += [f"## {name}", row.summary, _option_table(own)]
    return _page(parts)


def _option_table(arguments):
    rows = ["| Option | Meaning |", "|---|---|"]
    for argument in sorted(arguments, key=lambda each: not each.positional):
        action = flags.add(argparse.ArgumentParser(), argument)
        meaning = _as_markdown(action.help.replace("%%", "%")).replace("|", r"\|")
        if argument.choices:
            meaning += f" One of {_listed(argument.choices)}."
        rows.append(f"| {_listed(action.option_strings or [argument.spelling])} | {meaning} |")
    return "\n".join(rows)


def _reports():
    parts = [
        "# Reports",
        "This page is generated from the report classes. A report's fields are the keys of "
        "`--json`.\nNaN and infinity are `null` there.",
    ]
    seen = set()
    for name, row in COMMANDS.items():
        kinds = _records(row.report | TUNED_MERGE.report if name == "merge" else row.report)
        parts += [f"## {name}", f"It gives {' or '.join(map(_link, kinds))}."]
        for kind in kinds:  # which grows
            if kind not in seen:
                seen.add(kind)
                parts += [f"### {kind.__name__}", _summary(kind), _fields(kind, linked=True)]
                kinds += (
                    k for hint in typing.get_type_hints(kind).values() for k in _records(hint)
                )
    return _page(parts)


def _records(hint):
    if dataclasses.is_dataclass(hint):
        return [hint]
    return [kind for inner in typing.get_args(hint) for kind in _records(inner)]


def _fields(kind, linked=False):
    texts, hints, lines = descriptions(kind), typing.get_type_hints(kind), []
    for name in (field.name for field in dataclasses.fields(kind)):
        inner = ", ".join(map(_link, _records(hints[name]))) if linked else ""
        line = f"- `{name}`" + (f" ({inner})" if inner else "")
        lines.append(line + (f": {_as_markdown(texts[name])}" if name in texts else ""))
    return "\n".join(lines)


def _python():
    parts = [
        "# Python names",
        "This page is generated from the docstrings. [Options](options.md) describes the keywords "
        "of the commands'\nfunctions. Every other name is internal, but for "
        "`afinar.harness.HarnessModel`.",
    ]
    modules = [afinar]
    for module in modules:  # which grows
        parts.append(f"## {module.__name__}")
        for name in sorted(module.__all__, key=str.lower):
            if inspect.ismodule(value := getattr(module, name)):
                modules.append(value)
            else:
                parts += [f"### {name}", *_described(value)]
    return _page(parts)


def _described(value):
    if inspect.isfunction(value):
        return [f"`{_signature(value)}`", _summary(value)]
    if not (inspect.isclass(value) and value.__module__.startswith("afinar")):
        return []
    public = surface.PARTLY_PUBLIC.get(value)
    members = {
        name: member
        for name, member in vars(value).items()
        if name[0] != "_" and (public is None or name in public)
        if isinstance(member, property | staticmethod) or inspect.isfunction(member)
    }
    lines = []
    for name, member in members.items():
        text = " ".join(_summary(member).split())
        label = name if isinstance(member, property) else _signature(getattr(value, name))
        lines.append(f"- `{label}`" + (f": {text}" if text else ""))
    if public:
        fields = "\n".join(f"- `{name}`" for name in sorted(public - members.keys()))
    elif dataclasses.is_dataclass(value):
        fields = _fields(value)
    else:
        fields = "\n".join(f"- `{name}`" for name in getattr(value, "_fields", ()))
    return [_summary(value), "\n".join(filter(None, [fields, *lines]))]


def _signature(function):
    """Without annotations. Only a plain default is shown as it is."""
    signature, bare = inspect.signature(function), []
    for each in signature.parameters.values():
        is_plain = isinstance(each.default, str | int | float | tuple | None)
        default = each.default if is_plain or each.default is each.empty else ...
        bare += [each.replace(annotation=each.empty, default=default)] * (each.name != "self")
    return f"{function.__name__}{inspect.Signature(bare)}".replace("Ellipsis", "...")


def _summary(value):
    text = inspect.cleandoc(value.__doc__ or "")
    if text.startswith(f"{getattr(value, '__name__', '')}("):  # what Python makes up for a record
        return ""
    prose, prompt, example = text.partition(">>>")
    return _as_markdown(prose) + (f"```text\n{prompt}{example}\n```" if prompt else "")


def _as_markdown(plain):
    """Flags become code, and outside code nothing is markup."""
    parts = re.split(r"(`[^`]*`|(?<![\w-])--[a-z][\w-]*)", plain)
    parts[::2] = [re.sub(r"([*<\\])", r"\\\1", part) for part in parts[::2]]
    parts[1::2] = [f"`{part.strip('`')}`" for part in parts[1::2]]
    return "".join(parts)


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def _link(kind):
    return f"[{kind.__name__}](#{kind.__name__.lower()})"


def _page(parts):
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file, content in pages().items():
        (FOLDER / file).write_text(content, encoding="utf-8")
