"""From the text that names a model to the places where its parts are."""

import os
from pathlib import Path

from afinar.checkpoint import Json
from afinar.errors import AfinarError, InputError
from afinar.formats import table
from afinar.storage import hub, hub_models


def split_reference(reference: str, root: Path = Path()) -> list[str]:
    """`MODEL+ADAPTER` as its parts. A path that exists under `root` wins, plus signs and all."""
    pieces = reference.split("+")
    lengths = range(len(pieces), 0, -1)
    length = next((n for n in lengths if exists(root / as_path("+".join(pieces[:n])))), 1)
    first, rest = "+".join(pieces[:length]), pieces[length:]
    return [first, *split_reference("+".join(rest), root)] if rest else [first]


def found_from(folder: Path, reference: str) -> str:
    """As in mergekit, each path is relative to the current folder; failing that, to `folder`."""

    def find(part: str) -> str:
        return str(folder / part) if exists(folder / part) and not exists(part) else part

    return "+".join(map(find, split_reference(reference, folder)))


def locate(source: str) -> tuple[Path, Json]:
    """Where one file, folder or hub model is, and how provenance names it."""
    if not source:
        raise InputError("A model's name is empty. Write MODEL or MODEL+ADAPTER.")
    path = as_path(source)
    if exists(path):
        return path, {"path": path.absolute().name}
    if (reference := on_hub(source)) is None:
        raise InputError(f"{source} does not exist.")
    try:
        snapshot = hub.fetch(reference.repository, reference.revision)
    except AfinarError as error:
        if "/" in source and exists(path.parts[0]):  # probably a slip in a local name
            raise InputError(f"{source} does not exist. As a name on the hub: {error}") from None
        raise
    path = hub_models.fetch_model(reference, snapshot)
    name = (reference.repository / path.relative_to(snapshot.folder)).as_posix()
    return path, {"model": name, "revision": snapshot.folder.name}


def on_hub(source: str) -> hub_models.Reference | None:
    """What a name that is no path here stands for, unless it was plainly meant as one."""
    reference = hub_models.parse(source)
    if reference is None or not source.startswith(reference.repository):  # as after hf://
        return reference
    if reference.path:
        return None if exists(reference.repository) else reference
    return None if table.has_model_suffix(as_path(source)) else reference


def exists(path: str | Path) -> bool:
    """Path.exists would raise on a name that is too long."""
    return os.path.exists(path)  # noqa: PTH110


def as_path(name: str | Path) -> Path:
    """A name from a user or a file. One that the locale cannot spell is taken to be in UTF-8."""
    if "\0" in str(name):
        raise InputError(f"{str(name)!r:.80} cannot be a name, since it holds a NUL.")
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        name = os.fsdecode(str(name).encode(errors="replace"))
    # Path.expanduser would raise on a name such as ~old.pt, which is no user's home.
    return Path(os.path.expanduser(name))  # noqa: PTH111
