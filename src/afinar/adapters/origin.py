"""How an adapter records its base, so that it can be loaded by its own name alone."""

import os
from dataclasses import replace
from pathlib import Path

from afinar.checkpoint import Checkpoint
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
        way = os.path.relpath(local.resolve(), output.resolve())
        return replace(adapter, provenance=adapter.provenance | {"base_path": way})
    if name is None:
        warning = f"The adapter cannot record its base: use it as MODEL+{output}."
        return replace(adapter, warnings=(*adapter.warnings, warning))
    return adapter
