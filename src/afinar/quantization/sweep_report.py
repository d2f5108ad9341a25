"""A whole sweep: the settings that were asked for, their results, and the one to recommend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from afinar.architectures.tensors import placements
from afinar.checkpoint import Checkpoint, SideFiles
from afinar.errors import InputError, choose
from afinar.printing import Printable
from afinar.quantization import planning
from afinar.quantization.planning import Plan, Setting
from afinar.quantization.presets import PRESETS, Preset
from afinar.quantization.sweeping import Candidate, SweepResult, candidates, measure


@dataclass(frozen=True)
class SweepReport(Printable):
    model: str
    original_size_bytes: int
    results: list[SweepResult]
    """Smallest first."""
    min_sqnr_db: float
    recommended: str | None
    """The smallest result on the Pareto front that reaches `min_sqnr_db`."""
    warnings: list[str]


def sweep_model(model: Checkpoint, chosen: Sequence[Candidate], min_sqnr: float) -> SweepReport:
    warnings, for_presets = list(model.warnings), model
    if any(isinstance(candidate.setting, Preset) for candidate in chosen):
        for_presets = _as_presets_see_it(model, warnings)
    if any(tensor.encoding for tensor in model.values()):
        warnings.append(f"{model.name} is already quantized, and these errors add to its own.")
    plans = [
        (c, _plan(for_presets if isinstance(c.setting, Preset) else model, c.setting))
        for c in chosen
    ]
    results = measure(model, plans)
    good = (result.name for result in results if result.pareto and result.sqnr_db >= min_sqnr)
    return SweepReport(model.name, model.nbytes, results, min_sqnr, next(good, None), warnings)


def choose_candidates(types: list[str] | None) -> list[Candidate]:
    by_type: dict[str, list[Candidate]] = {}
    for candidate in candidates():
        by_type.setdefault(str(candidate.options["type"]), []).append(candidate)
    for_any = [name for name in by_type if not (name in PRESETS and PRESETS[name].experts)]
    names = dict.fromkeys(name.lower() for name in types or for_any)
    return [each for name in names for each in choose(by_type, name, "type to measure")]


def _plan(model: Checkpoint, setting: Setting) -> Plan:
    plan = planning.plan(model, setting)
    if planning.needing_importance(plan):
        return planning.plan(model, setting, has_importance=True)
    return plan


def _as_presets_see_it(model: Checkpoint, warnings: list[str]) -> Checkpoint:
    """A model that GGUF has no place for can still be measured as a bare state dict."""
    try:
        if model.config:
            placements(model)
    except InputError as error:
        warnings.append(f"{error}\nThe ggml types are measured as for a model with no config.")
        return replace(model, files=SideFiles())
    return model
