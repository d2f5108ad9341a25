"""Naming a model on the hub, and fetching only the files that it needs."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from afinar.errors import InputError, suggestion
from afinar.storage import hub, model_folders, safe_paths

_REFERENCE = re.compile(
    r"(?P<scheme>hf://|hf\.co/)?(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)"
    r"(?:/(?P<path>[^@:]*))?(?::(?P<type>[\w-]+))?(?:@(?P<revision>[^\s:]+)(?::(?P<late>[\w-]+))?)?",
    re.ASCII,
)
_PART = re.compile(r"-(\d{5})(-of-\d{5}\.gguf)$")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)

_headers_only: ContextVar[bool] = ContextVar("headers_only", default=False)
_check: ContextVar[Callable[[str, Path], None] | None] = ContextVar("check", default=None)


class Reference(NamedTuple):
    repository: str
    revision: str | None = None
    path: str = ""
    """A file or a subfolder."""
    type: str | None = None
    """Chooses among GGUF files."""


def parse(text: str) -> Reference | None:
    """`owner/name/path:TYPE@revision` as its parts; None if it cannot name a model on the hub."""
    if not (found := _REFERENCE.fullmatch(text)) or (found["type"] and found["late"]):
        return None
    revision, path = found["revision"], (found["path"] or "").strip("/")
    # The hub's own URIs have the path after the revision.
    if revision and not path and (found["scheme"] or revision.endswith(".gguf")):
        revision, path = re.split(r"(?<!^refs)(?<!^refs/pr)/", f"{revision}/", maxsplit=1)
    if ".." in (revision or ""):
        return None
    return Reference(found["repository"], revision, path.strip("/"), found["type"] or found["late"])


@contextmanager
def headers_only(wanted: bool = True) -> Iterator[None]:
    """For work that will read few weights or none: leave them on the hub."""
    token = _headers_only.set(wanted or _headers_only.get())
    try:
        yield
    finally:
        _headers_only.reset(token)


@contextmanager
def before_downloading(check: Callable[[str, Path], None]) -> Iterator[None]:
    """`check` gets a model's repository and its folder, and may refuse it for its small files."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def fetch_model(reference: Reference, snapshot: hub.Snapshot) -> Path:
    """The file or folder in the hub's cache."""
    path = snapshot.folder / _chosen(reference, snapshot)
    if safe_paths.is_dir(path):
        if check := _check.get():
            check(reference.repository, path)
        files = [path / name for name in model_folders.weight_files(path)]
        files += [path / name for name in model_folders.side_files(path)]
    else:
        files = [path, *_later_parts(path), *model_folders.external_data(path)]
    if not _headers_only.get():
        listed = (file.relative_to(snapshot.folder).as_posix() for file in files)
        snapshot.download([name for name in listed if name in snapshot.sizes])
        snapshot.remember_branch()
    return path


def _chosen(reference: Reference, snapshot: hub.Snapshot) -> str:
    """The path in the repository. It goes by the listing, whatever other tools have cached."""
    within, kind = reference.path, reference.type
    shown = f"{reference.repository}/{within}".rstrip("/")
    if within in snapshot.sizes and not kind:
        return within
    inside = [name for name in snapshot.sizes if not within or name.startswith(f"{within}/")]
    if within and not inside:
        near = suggestion(within, {*snapshot.sizes, *_model_folders(snapshot)})
        raise InputError(f"{reference.repository} has no file or folder {within}.{near}")
    if not kind and model_folders.entry_point(snapshot.folder / within):
        return within
    ggufs = sorted(filter(_is_gguf_model, inside))
    if not ggufs and kind:
        raise InputError(f"{shown} has no GGUF files to choose {kind} from.")
    if not ggufs:
        others = ", ".join(_model_folders(snapshot))
        hint = f" These subfolders of {reference.repository} have one: {others}."
        raise InputError(model_folders.no_model(shown) + (hint if others else ""))
    word = re.compile(rf"(?<![a-z0-9]){re.escape(kind or '')}[-./]", re.IGNORECASE)
    fitting = [name for name in ggufs if not kind or word.search(name)]
    if len(fitting) == 1:
        return fitting[0]
    found = f"{'several' if fitting else 'no'} GGUF files" + (f" of type {kind}" if kind else "")
    raise InputError(
        f"{shown} has {found}. Name one of these, as {reference.repository}:TYPE or "
        f"{reference.repository}/FILE:\n  " + "\n  ".join(fitting or ggufs)
    )


def _model_folders(snapshot: hub.Snapshot) -> list[str]:
    places = (name.rpartition("/") for name in snapshot.sizes)
    return sorted({at for at, _, name in places if at and name in model_folders.ENTRY_POINTS})


def _is_gguf_model(name: str) -> bool:
    """A split one goes by its first part."""
    part = _PART.search(name)
    is_first = not part or int(part[1]) == 1
    return name.endswith(".gguf") and is_first and not _NOT_A_MODEL.search(Path(name).name)


def _later_parts(first: Path) -> list[Path]:
    if not _PART.search(first.name):
        return []
    whole = _PART.sub(r"\2", first.name)
    names = (name for name in safe_paths.entries(first.parent) if name != first.name)
    return [first.with_name(name) for name in names if _PART.sub(r"\2", name) == whole]
