"""Reading a YAML 1.2 file into plain values, remembering the line of each."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from afinar.errors import InputError, suggestion

Keys = tuple[str | int, ...]
"""The way from the top of a document to one value."""

_MOST_VALUES = 100_000  # aliases can make a small file stand for billions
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
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    lines: dict[Keys, int] = {(): 1}
    try:
        content = _plain(YAML().load(text or path.read_bytes()), (), lines)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        problem = f"{error.problem}.{_unseen_causes(path)}"
        raise InputError(f"{path}, line {line}: not valid YAML: {problem}") from None
    except YAMLError as error:
        raise InputError(f"{path} is not YAML in UTF-8: {str(error).splitlines()[0]}.") from None
    except ValueError as error:  # such as a date that does not exist
        raise InputError(f"{path} has a value that YAML cannot read: {error}.") from None
    except (OverflowError, RecursionError):
        raise InputError(f"{path} is too deep, or holds over {_MOST_VALUES:,} values.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a YAML mapping of keys to values.")
    return Document(path, content, lines)


def _unseen_causes(path: Path) -> str:
    """The parser's own words do not point to characters that look like spaces."""
    lines = list(enumerate(path.read_text("utf-8", "replace").split("\n"), 1))
    firsts = {
        cause: next((number for number, line in lines if re.match(pattern, line)), None)
        for cause, pattern in _NOT_SPACES.items()
    }
    return "".join(f" Line {n} has {cause}; use spaces." for cause, n in firsts.items() if n)


def _plain(node: Any, keys: Keys, lines: dict[Keys, int]) -> Any:
    if isinstance(node, dict | list):
        places = getattr(getattr(node, "lc", None), "data", None) or {}
        children = {}
        for key in node if isinstance(node, dict) else range(len(node)):
            name = str(key) if isinstance(node, dict) else key
            lines[*keys, name] = places[key][0] + 1 if key in places else lines[keys]
            if len(lines) > _MOST_VALUES:
                raise OverflowError
            children[name] = _plain(node[key], (*keys, name), lines)
        return children if isinstance(node, dict) else list(children.values())
    # The parser's scalars are subclasses that remember their spelling.
    return next((kind(node) for kind in (bool, int, float, str) if isinstance(node, kind)), node)
