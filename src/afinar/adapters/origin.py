"""How an adapter records its base, so that it can be loaded by its own name alone."""

import os
from dataclasses import replace
from pathlib import Path

from afinar.adapters.record import read_record
from afinar.checkpoint import Checkpoint, Json
from afinar.checkpoint.side_files import ADAPTER_CONFIG


def with_base(adapter: Checkpoint, base: Checkpoint, output: Path) -> Checkpoint:
    """The adapter that is to be written at `output`. Only one stored model can be recorded."""
    origin = base.provenance
    places = (place for source in sorted(base.sources) for place in (source.parent, source))
    local = next((place for place in places if place.absolute().name == origin.get("path")), None)
    name = str(local) if local else origin.get("model")
    named = {"base_model_name_or_path": name, "revision": origin.get("revision")}
    adapter = replace(adapter, files=adapter.files.updating(ADAPTER_CONFIG, named))
    if local:
        return replace(adapter, provenance=adapter.provenance | {"base_path": _way(output, local)})
    if below := _adapter_alone(base):
        # Only in our record: given an adapter as the base, PEFT would put this one in its place.
        warning = f"Its base is the adapter {base.name}. For PEFT, fold that with afinar convert."
        provenance = adapter.provenance | {"base_path": _way(output, below)}
        return replace(adapter, provenance=provenance, warnings=(*adapter.warnings, warning))
    if name is None:
        warning = f"The adapter cannot record its base: use it as MODEL+{output}."
        return replace(adapter, warnings=(*adapter.warnings, warning))
    return adapter


def _adapter_alone(model: Checkpoint) -> Path | None:
    """The folder of a local adapter whose name alone opens this model."""
    origin, folder = model.provenance, Path(model.name)
    is_folded = origin.get("operation") == "fold" and not origin["options"].get("original_base")
    return folder if is_folded and folder / ADAPTER_CONFIG in model.sources else None


def record_for_copy(adapter: Checkpoint, output: Path) -> Json:
    """What folding needs of a stored adapter's provenance, for a copy of it at `output`."""
    record = read_record(adapter)
    kept = {key: value for key, value in vars(record).items() if value and key != "base_path"}
    for source in adapter.sources if record.base_path else ():
        folder = source if source.is_dir() else source.parent
        if os.path.exists(base := folder.resolve() / record.base_path):  # noqa: PTH110  (never raises)
            kept["base_path"] = _way(output, base)
    return kept


def _way(output: Path, base: Path) -> str:
    """Relative, so that the two can move together."""
    try:
        return os.path.relpath(base.resolve(), output.resolve())
    except ValueError:  # on Windows, no relative path leads to another drive
        return str(base.resolve())
