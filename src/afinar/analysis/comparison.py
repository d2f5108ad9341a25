"""Comparing two models' tensors, whatever their formats."""

import math
from collections.abc import Mapping, Sequence

from afinar.adapters.qlora import rounding_warnings
from afinar.analysis import side_by_side, sums
from afinar.analysis.differences import (
    DiffReport,
    ShapeDifference,
    TaskVectorAgreement,
    TaskVectors,
    ValueDifference,
)
from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.dtypes import is_float
from afinar.checkpoint.names import match_prefix, natural_order
from afinar.errors import InputError
from afinar.formats.huggingface import expert_layouts
from afinar.wording import counted

_ALL = "all tensors"


def compare(
    first: Checkpoint,
    second: Checkpoint,
    *,
    base: Checkpoint | None,
    threshold: float,
    limit: int | None,
    check: bool,
) -> DiffReport:
    """The values of at most `limit` tensors are read."""
    warnings = [*first.warnings, *second.warnings]
    theirs = _named_like(second, first, warnings)
    ours = {**first, **{name: first[name] for name in first.aliases if name in theirs}}
    common = sorted(ours.keys() & theirs.keys(), key=natural_order)
    alike = [name for name in common if ours[name].shape == theirs[name].shape]
    chosen = alike[:limit]
    if limit and len(chosen) < len(alike):
        warnings.append(f"Values were compared for only the first {limit} of {len(alike)} tensors.")

    for model in filter(None, (first, second, base) if chosen else ()):
        model.prepare()
    task_vectors = None
    if base is not None:
        warnings += rounding_warnings(base, [first, second])
        task_vectors = _task_vectors(chosen, ours, theirs, base, first, warnings)
    gaps = sums.measure("Comparing", chosen, sums.gap, ours, theirs)
    values = [_value_difference(name, gap, threshold) for name, gap in gaps.items()]
    # Token positions and step counters are large numbers, which would swamp the weights.
    overall = [gap for name, gap in gaps.items() if is_float(ours[name].dtype)]
    only_in_first = sorted(ours.keys() - theirs.keys(), key=natural_order)
    only_in_second = sorted(theirs.keys() - ours.keys(), key=natural_order)
    shapes = [
        ShapeDifference(name, ours[name].shape, theirs[name].shape)
        for name in common
        if ours[name].shape != theirs[name].shape
    ]
    differs = bool(only_in_first or only_in_second or shapes) or any(v.changed for v in values)
    return DiffReport(
        models=(first.name, second.name),
        tensor_counts=(len(first), len(second)),
        param_counts=(first.parameters, second.parameters),
        memory_footprints=(first.nbytes, second.nbytes),
        common_parameters=common,
        only_in_first=only_in_first,
        only_in_second=only_in_second,
        shape_differences=shapes,
        value_differences=values,
        overall=_value_difference(_ALL, sums.total_gap(overall), threshold) if overall else None,
        not_compared=len(alike) - len(chosen),
        threshold=threshold,
        task_vectors=task_vectors,
        config_differences=side_by_side.configs(first.files, second.files),
        vocabulary_difference=side_by_side.vocabularies(first.files, second.files),
        chat_template_difference=side_by_side.templates(first.files, second.files),
        differs=differs,
        check_failed=check and differs,
        warnings=list(dict.fromkeys(warnings)),
    )


def _named_like(model: Checkpoint, guide: Checkpoint, warnings: list[str]) -> dict[str, Tensor]:
    """The model's tensors under the guide's names, with the tied ones that the guide lists."""
    model = expert_layouts.like(model, guide)
    warnings += model.warnings
    renamed = match_prefix({**model, **model.aliases}, {**guide, **guide.aliases})
    if renamed:
        old, new = next(iter(renamed.items()))
        warnings.append(
            f"Matched {len(renamed)} names of {model.name} that differ by a prefix, "
            f"such as {old} for {new}."
        )
    tied = [alias for alias in model.aliases if renamed.get(alias, alias) in guide]
    return {renamed.get(name, name): tensor for name, tensor in model.listing(tied).items()}


def _value_difference(name: str, gap: sums.Gap, threshold: float) -> ValueDifference:
    relative = gap.distance / gap.magnitude if gap.magnitude else math.inf if gap.distance else 0.0
    return ValueDifference(
        parameter_name=name,
        mean_absolute_diff=gap.distance / max(gap.finite, 1),
        max_absolute_diff=gap.largest,
        relative_diff_percent=100 * relative,
        cosine_similarity=sums.cosine(gap.ab, gap.aa, gap.bb),
        non_finite_mismatches=gap.mismatched,
        changed=relative > threshold or gap.mismatched > 0,
    )


def _task_vectors(
    names: Sequence[str],
    ours: Mapping[str, Tensor],
    theirs: Mapping[str, Tensor],
    base: Checkpoint,
    guide: Checkpoint,
    warnings: list[str],
) -> TaskVectors:
    warnings += base.warnings
    origin = _named_like(base, guide.listing(set(names) & guide.aliases.keys()), warnings)
    floats = [name for name in names if is_float(ours[name].dtype)]
    fitting = [name for name in floats if name in origin and origin[name].shape == ours[name].shape]
    if not fitting:
        raise InputError(f"{base.name} is not a base of both: no tensor fits by name and shape.")
    if unfit := sorted(set(floats) - set(fitting), key=natural_order):
        warnings.append(
            f"The task vectors omit {counted(len(unfit), 'tensor')} that {base.name} lacks or "
            f"has in another shape, such as {unfit[0]}."
        )
    found = sums.measure("Comparing task vectors", fitting, sums.agreement, ours, theirs, origin)
    return TaskVectors(
        base.name,
        _agreement(_ALL, sums.total_agreement(list(found.values()))),
        [_agreement(name, agreement) for name, agreement in found.items()],
    )


def _agreement(name: str, found: sums.Agreement) -> TaskVectorAgreement:
    return TaskVectorAgreement(
        parameter_name=name,
        cosine_similarity=sums.cosine(found.uv, found.uu, found.vv),
        sign_conflict_percent=100 * found.conflicts / max(found.overlap, 1),
        overlap=int(found.overlap),
    )
