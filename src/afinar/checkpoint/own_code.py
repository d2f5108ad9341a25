"""The Python files that a model brings with it. They are found by their text, and never run."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_NAMING = re.compile(r"(^|/)(\w*config\w*|modules)\.json$")
_CLASS = re.compile(r"((?:\w[\w-]*/)*\w+(?:-\w+)*)\.\w+", re.ASCII)
"""`module.Class`. With `repository--` before it, the module is elsewhere."""
_IMPORT = re.compile(r"(?m)^\s*(?:from\s+(\.+)([\w.]*)\s+import\s+(.*)|import\s+(\.)([\w.]+))")


def may_name_code(name: str) -> bool:
    return name.endswith(".py") or bool(_NAMING.search(name))


def own_code(name: str, content: bytes) -> list[str]:
    """The files that this one names in its `auto_map` or the like, or that it may import."""
    if name.endswith(".py"):
        return list(dict.fromkeys(_imported(name, content.decode(errors="replace"))))
    try:
        found = map(_CLASS.fullmatch, _classes(json.loads(content)))
        return list(dict.fromkeys(f"{match[1]}.py" for match in found if match))
    except (ValueError, RecursionError):
        return []


def code_of(names: Iterable[str], files: Mapping[str, bytes]) -> list[str]:
    """The files that these lead to, at any remove."""
    reached = list(names)
    for name in reached:
        named = own_code(name, files[name]) if may_name_code(name) else []
        reached += [other for other in named if other in files and other not in reached]
    return [name for name in reached if name.endswith(".py")]


def missing_code(files: Mapping[str, bytes]) -> list[str]:
    """Those that a config names, and that are not there."""
    named = (own_code(name, files[name]) for name in files if _NAMING.search(name))
    return sorted({module for modules in named for module in modules if module not in files})


def _classes(document: Any) -> Iterator[str]:
    if isinstance(document, list):  # sentence-transformers' modules
        yield from _strings([each.get("type") for each in document if isinstance(each, dict)])
    elif isinstance(document, dict):
        yield from _strings(document.get("auto_map"))
        pipelines = document.get("custom_pipelines")
        for each in pipelines.values() if isinstance(pipelines, dict) else ():
            yield from _strings(each.get("impl") if isinstance(each, dict) else None)


def _strings(node: Any) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _strings(child)


def _imported(name: str, source: str) -> Iterator[str]:
    for dots, module, members, dot, plain in _IMPORT.findall(source):
        package = posixpath.join(posixpath.dirname(name), *[".."] * (len(dots or dot) - 1))
        target = posixpath.join(package or ".", *(module or plain).split("."))
        for each in (target, *(f"{target}/{word}" for word in re.findall(r"\w+", members))):
            for file in (f"{each}.py", f"{each}/__init__.py"):
                if not (file := posixpath.normpath(file)).startswith((".", "/")):
                    yield file
