"""What of a stored model goes to a repository on the hub, and what it replaces there."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.side_files import (
    ADAPTER_CONFIG,
    METRICS,
    MODEL_CARD,
    NAMED_TEMPLATES,
    PROVENANCE,
    is_carried,
    parse_json,
)
from afinar.errors import InputError
from afinar.formats import provenance, table
from afinar.formats.gguf import container
from afinar.formats.gguf.model import licences_in
from afinar.formats.huggingface import cards, folder
from afinar.formats.references import exists, on_hub
from afinar.storage import model_folders, safe_paths

_LEGAL = re.compile(r"(licen[cs]e|notice|use_policy)(\.\w+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Upload:
    files: dict[str, Path | bytes]
    """By their names in the repository. The card is not among them."""
    card: str
    """Its own, or else one that is made for it."""
    has_own_card: bool = False
    is_folder: bool = False
    left_out: Sequence[str] = ()
    warnings: Sequence[str] = ()


def upload_of(path: Path) -> Upload:
    """The model is opened first, so that nothing damaged is published."""
    format = table.input_format(path)
    model = _gguf_as_stored(path) if format == "gguf" else table.read_stored(path)
    model = replace(model, provenance={"path": path.absolute().name} | model.provenance)
    card = cards.card(model, is_gguf=format == "gguf").decode()
    if format != table.FOLDER:
        return Upload({_name(part, path.parent): part for part in sorted(model.sources)}, card)

    weights = {_name(source, path) for source in model.sources}
    side = {*model.files, *(n for n in safe_paths.entries(path) if _goes_along(path / n))}
    for name in side:
        safe_paths.check_inside(path / name, path)
    files: dict[str, Path | bytes] = {name: path / name for name in sorted(weights - side)}
    files |= {name: folder.side_file(path / name) for name in sorted(side)}
    others = [name for name in model_folders.other_files(path, files) if not name.startswith(".")]
    if isinstance(own := files.pop(MODEL_CARD, None), bytes):
        card = _text_of(own, path / MODEL_CARD)
    warnings = [*model.warnings, *_unreachable_base(model)]
    return Upload(files, card, own is not None, is_folder=True, left_out=others, warnings=warnings)


def outdated(upload: Upload, present: Iterable[str]) -> list[str]:
    """An earlier model's files, which a loader would mix with this one's or prefer to them."""

    def is_a_models(name: str) -> bool:
        is_ours = name in (PROVENANCE, METRICS) or name.startswith(f"{NAMED_TEMPLATES}/")
        return (
            is_ours or model_folders.holds_weights(name) or ("/" not in name and is_carried(name))
        )

    return [n for n in present if upload.is_folder and is_a_models(n) and n not in upload.files]


def read_scores(file: Path, model: Path) -> list[cards.Result]:
    """One model's, from what `afinar eval --json` printed."""
    report = parse_json(safe_paths.read_small(file), file)
    try:
        scored = {entry["model"]: entry["scores"] for entry in report["models"]}
        results = [
            cards.Result(Path(score["data"]).name, _finite(score["metrics"]))
            for score in scored[_entry_for(model, scored, file)]
        ]
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{file} is not what `afinar eval --json` prints.") from None
    return results


def _entry_for(model: Path, names: Collection[str], file: Path) -> str:
    """`eval` may have run in another folder, so the last part of a name is enough."""
    same = [name for name in names if exists(name) and model.samefile(name)]
    alike = [name for name in names if Path(name.split("+")[-1]).name == model.absolute().name]
    if len(fitting := same or alike) != 1:
        raise InputError(f"{file} should score {model} once, and it scores {', '.join(names)}.")
    return fitting[0]


def _finite(metrics: dict[str, float | None]) -> dict[str, float]:
    return {name: v for name, v in metrics.items() if v is not None and math.isfinite(v)}


def _gguf_as_stored(path: Path) -> Checkpoint:
    """Any architecture can be published, and an adapter too."""
    metadata, tensors = container.read(path)
    return Checkpoint(
        tensors,
        provenance=provenance.recalled(metadata.get(provenance.METADATA_KEY)),
        sources=frozenset(container.parts(path, metadata)),
        licences=licences_in(metadata),
    )


def _name(file: Path, within: Path) -> str:
    name = file.relative_to(within).as_posix()
    if not name.isprintable():
        raise InputError(f"The hub cannot hold a file named {name!r}. Rename it.")
    return name


def _goes_along(file: Path) -> bool:
    is_wanted = file.name in (MODEL_CARD, PROVENANCE, METRICS) or _LEGAL.fullmatch(file.name)
    return bool(is_wanted) and file.is_file()


def _text_of(content: bytes, path: Path) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, which the hub requires.") from None


def _unreachable_base(model: Checkpoint) -> list[str]:
    config = model.files.json(ADAPTER_CONFIG)
    base = config.get("base_model_name_or_path")
    is_local = model.provenance.get("made", {}).get("base_path")
    if not config or (base and on_hub(base) and not is_local and not exists(base)):
        return []
    return [
        f"The adapter's base, {base or 'which is not recorded'}, is not on the hub. Others will "
        f"need its name there as base_model_name_or_path in {ADAPTER_CONFIG}."
    ]
