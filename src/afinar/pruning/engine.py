"""A whole pruning: drop layers and experts, narrow MLPs, then set weights to zero."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from afinar.checkpoint import Checkpoint, Json
from afinar.checkpoint.mapping import derive
from afinar.pruning import depth, magnitude, width
from afinar.pruning.experts import Kept
from afinar.pruning.stats import with_stats
from afinar.pruning.targets import Amount, choose_targets


@dataclass(frozen=True)
class Cuts:
    """What to remove."""

    drop_layers: Sequence[int]
    depth: int | None
    experts: int | None
    mlp_width: int | None
    amount: Amount | None
    """How many weights become zero. The fields below say which."""
    method: str
    is_global: bool
    include: Sequence[str]
    exclude: Sequence[str]


@dataclass(frozen=True)
class Calibrated:
    """The cuts that are chosen by running the model on data. `calibration` supplies them."""

    files: set[Path]
    warnings: Sequence[str]
    shallower: Callable[[Checkpoint, int], tuple[Checkpoint, Callable[[], list[int]]]]
    fewer_experts: Callable[[Checkpoint, int], tuple[Checkpoint, Callable[[], Kept]]]
    narrower: Callable[[Checkpoint, int], Checkpoint]
    sparser: Callable[[Checkpoint, Sequence[str], str, Amount], Checkpoint]


def prune(
    original: Checkpoint, cuts: Cuts, calibrated: Calibrated | None, record: Json
) -> Checkpoint:
    model, amount = original, cuts.amount
    if calibrated:
        model = replace(model, sources=model.sources | calibrated.files)

    dropped: list[int] | Callable[[], list[int]] = sorted(set(cuts.drop_layers))
    if cuts.drop_layers:
        model = depth.without_layers(model, cuts.drop_layers)
    elif cuts.depth and calibrated:
        model, dropped = calibrated.shallower(model, cuts.depth)

    kept = None
    if cuts.experts and calibrated:
        model, kept = calibrated.fewer_experts(model, cuts.experts)

    if cuts.mlp_width:
        narrower = calibrated.narrower if calibrated else width.narrower
        model = narrower(model, cuts.mlp_width)

    names = choose_targets(model, amount, cuts.include, cuts.exclude) if amount else []
    if amount and calibrated and cuts.method != "magnitude":
        model = calibrated.sparser(model, names, cuts.method, amount)
    elif isinstance(amount, float) and cuts.is_global:
        model = magnitude.together(model, names, amount)
    elif amount:
        model = magnitude.each(model, names, amount)

    warnings = list(calibrated.warnings) if calibrated else []
    if (names or cuts.mlp_width) and any(tensor.encoding for tensor in original.values()):
        warnings.append(f"{original.name} is quantized, and its pruned tensors become floats.")
    pruned = derive(
        "prune",
        [model],
        record,
        tensors=model.tensors,
        files=model.files,
        name=f"{original.name}, pruned",
        warnings=warnings,
    )
    return with_stats(
        pruned, names, original.parameters, dropped, cuts.mlp_width, cuts.experts, kept
    )
