"""Writing a checkpoint: plan every byte, check the destination, then pull the rows."""

import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from afinar.checkpoint import Checkpoint
from afinar.formats import folder
from afinar.formats.output import plan_output
from afinar.formats.table import output_format


@dataclass(frozen=True)
class SaveReport:
    """What was written or, in a dry run, what would be."""

    output: str
    format: str
    dry_run: bool
    tensors: int
    parameters: int
    size_bytes: int
    bits_per_weight: float
    types: dict[str, int]
    """How many tensors are stored in each dtype or quantization type."""
    seconds: float
    warnings: list[str]


def save(
    model: Checkpoint,
    path: Path,
    *,
    format: str | None = None,
    shard_bytes: int = folder.DEFAULT_SHARD_BYTES,
    force: bool = False,
    sync: bool = True,
    dry_run: bool = False,
) -> SaveReport:
    started = time.perf_counter()
    kind = output_format(path, format)
    output = plan_output(model, path, kind, shard_bytes=shard_bytes, force=force)
    if not dry_run:
        output.write(sync=sync)
    return SaveReport(
        output=str(path),
        format=kind,
        dry_run=dry_run,
        tensors=len(model),
        parameters=model.parameters,
        size_bytes=output.size,
        bits_per_weight=8 * model.nbytes / max(model.parameters, 1),
        types=dict(Counter(tensor.stored_as for tensor in model.values()).most_common()),
        seconds=time.perf_counter() - started,
        warnings=[*model.warnings, *output.warnings],
    )
