"""Reading a YAML 1.2 file into plain values, remembering the line of each."""

import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from afinar import limits
from afinar.errors import InputError, suggestion

Keys = tuple[str | int, ...]
"""The way from the top of a document to one value."""

_NOT_SPACES = {"a tab in its indent": r" *\t", "a no-break space": r"([^:#]*:)? *\xa0"}


@dataclass(frozen=True)
class Document:
    path: Path
    content: dict[str, Any]
    lines: dict[Keys, int]

    def place(self, *keys: str | int) -> str:
        """The line of the value at `keys`, or of the nearest one around it."""
        known = (keys[:length] for length in range(len(keys), -1, -1))
        return f"line {next(self.lines[way] for way in known if way in self.lines)}"

    def unknown_keys(self, mapping: Any, valid: Collection[str], *keys: str | int) -> list[str]:
        """A complaint for each key of `mapping`, which is at `keys`, that is not valid."""
        return [
            f"{self.place(*keys, key)}: '{key}' is not a key here.{suggestion(key, valid)}"
            for key in mapping
            if key not in valid
        ]


def is_yaml(name: object) -> bool:
    return isinstance(name, str | PurePath) and PurePath(name).suffix.lower() in (".yaml", ".yml")


def read_yaml(path: Path, text: str | None = None) -> Document:
    """With `text` there need be no file, and `path` is only for messages."""
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    source = _start_of(path) if text is None else text.encode(errors="surrogateescape")
    limits.YAML.check(len(source), path)
    lines: dict[Keys, int] = {(): 1}
    try:
        content = _plain(_parsed(source, path), (), lines)
    except InputError:
        raise
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        problem = f"{error.problem}.{_unseen_causes(source)}"
        raise InputError(f"{path}, line {line}: not valid YAML: {problem}") from None
    except YAMLError as error:
        raise InputError(f"{path} is not YAML in UTF-8: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise limits.NESTING.refusal(path) from None
    except Exception as error:  # a date that does not exist, or a tag that does not fit its value
        raise InputError(f"{path} has a value that YAML cannot read: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a YAML mapping of keys to values.")
    return Document(path, content, lines)


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limits.YAML.most + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _parsed(source: bytes, path: Path) -> Any:
    """Aliases can make a small file stand for billions of values, so it is measured first."""
    from ruamel.yaml import YAML
    from ruamel.yaml.scanner import RoundTripScanner

    class Scanner(RoundTripScanner):
        """It looks far ahead at each bracket, so deep ones would take many seconds."""

        def fetch_flow_collection_start(self, *arguments: Any, **keywords: Any) -> None:
            limits.NESTING.check(self.flow_level, path)
            super().fetch_flow_collection_start(*arguments, **keywords)

    yaml = YAML()
    yaml.Scanner = Scanner
    with warnings.catch_warnings(action="ignore"):  # of an anchor's reuse, which YAML allows
        if (root := yaml.compose(source)) is None:
            return None
        limits.check_unfolded(root, _node_parts, limits.YAML, path)
        return yaml.constructor.construct_document(root)


def _node_parts(node: Any) -> tuple[int, list[Any]]:
    if node.id == "scalar":
        return 1 + len(node.value.encode(errors="surrogateescape")), []
    return 1, [part for pair in node.value for part in pair] if node.id == "mapping" else node.value


def _unseen_causes(source: bytes) -> str:
    """The parser's own words do not point to characters that look like spaces."""
    lines = list(enumerate(source.decode(errors="replace").split("\n"), 1))
    firsts = {
        cause: next((number for number, line in lines if re.match(pattern, line)), None)
        for cause, pattern in _NOT_SPACES.items()
    }
    return "".join(f" Line {n} has {cause}; use spaces." for cause, n in firsts.items() if n)


def _plain(node: Any, keys: Keys, lines: dict[Keys, int]) -> Any:
    from ruamel.yaml.scalarbool import ScalarBoolean

    if isinstance(node, dict | list):
        places = getattr(getattr(node, "lc", None), "data", None) or {}
        children = {}
        for key in node if isinstance(node, dict) else range(len(node)):
            name = str(key) if isinstance(node, dict) else key
            lines[*keys, name] = places[key][0] + 1 if key in places else lines[keys]
            children[name] = _plain(node[key], (*keys, name), lines)
        return children if isinstance(node, dict) else list(children.values())
    # The parser's scalars are subclasses that remember their spelling. Its boolean is an int.
    if isinstance(node, ScalarBoolean):
        return bool(node)
    return next((kind(node) for kind in (bool, int, float, str) if isinstance(node, kind)), node)
