"""What one model is, from its headers."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from afinar.analysis import sums
from afinar.analysis.identity import Identity
from afinar.checkpoint import Checkpoint, Json, Tensor
from afinar.checkpoint.names import natural_order
from afinar.printing import Printable

# A Keras 3 name ends in the number of a variable, which is no layer's.
_INDEX = re.compile(r"(?<![^./])\d+(?=[./])")


@dataclass(frozen=True)
class Statistics:
    """Of the finite values. With none, the figures are NaN."""

    min: float
    max: float
    mean: float
    std: float
    sparsity: float
    """The share of all elements that are zero."""
    nan_count: int
    inf_count: int


@dataclass(frozen=True)
class TensorInfo:
    """One tensor, or several that differ only in their layer's number."""

    name: str
    count: int
    shape: tuple[int, ...]
    type: str
    parameters: int
    size_bytes: int
    stats: Statistics | None


@dataclass(frozen=True)
class TypeUsage:
    tensors: int
    parameters: int
    size_bytes: int


@dataclass(frozen=True)
class InspectReport(Identity, Printable):
    model: str
    format: str
    parameters: int
    size_bytes: int
    """Of the tensors, as stored."""
    types: dict[str, TypeUsage]
    tensors: list[TensorInfo]
    folded_tensors: list[TensorInfo]
    ties: dict[str, str]
    provenance: Json
    also_holds: list[str]
    warnings: list[str]


def describe(model: Checkpoint, format: str, identity: Identity, *, stats: bool) -> InspectReport:
    names = sorted(model, key=natural_order)
    if stats:
        model.prepare()
    spreads = sums.measure("Reading", names, sums.spread, model) if stats else {}
    by_type: dict[str, list[Tensor]] = defaultdict(list)
    alike: dict[tuple[str, tuple[int, ...], str], list[str]] = defaultdict(list)
    for name in names:
        tensor = model[name]
        by_type[tensor.stored_as].append(tensor)
        alike[_INDEX.sub("*", name), tensor.shape, tensor.stored_as].append(name)
    types = {
        kind: TypeUsage(len(group), sum(t.size for t in group), sum(t.nbytes for t in group))
        for kind, group in by_type.items()
    }
    return InspectReport(
        **vars(identity),
        model=model.name,
        format=format,
        parameters=model.parameters,
        size_bytes=model.nbytes,
        types=dict(sorted(types.items(), key=lambda item: -item[1].size_bytes)),
        tensors=[_info([name], model, spreads) for name in names],
        folded_tensors=[
            _info(alike[key], model, spreads) for key in sorted(alike, key=_by_pattern)
        ],
        ties=model.aliases,
        provenance=model.provenance,
        also_holds=[*(model.container.holds if model.container else ()), *model.left_out],
        warnings=list(model.warnings),
    )


def _by_pattern(key: tuple[str, tuple[int, ...], str]) -> list[str]:
    return natural_order(key[0])


def _info(names: list[str], model: Checkpoint, spreads: Mapping[str, sums.Spread]) -> TensorInfo:
    tensor, count = model[names[0]], len(names)
    indices = zip(*(map(int, _INDEX.findall(name)) for name in names), strict=True)
    return TensorInfo(
        name=_INDEX.sub(lambda _: _ranges(next(indices)), names[0]) if count > 1 else names[0],
        count=count,
        shape=tensor.shape,
        type=tensor.stored_as,
        parameters=count * tensor.size,
        size_bytes=sum(model[name].nbytes for name in names),
        stats=_statistics(sums.total_spread([spreads[n] for n in names])) if spreads else None,
    )


def _ranges(numbers: Iterable[int]) -> str:
    """0, 1, 2 and 5 as {0-2,5}."""
    present = set(numbers)
    starts = sorted(number for number in present if number - 1 not in present)
    ends = sorted(number for number in present if number + 1 not in present)
    runs = ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
    return f"{{{runs}}}" if len(present) > 1 else runs


def _statistics(spread: sums.Spread) -> Statistics:
    finite = spread.finite or math.nan
    return Statistics(
        min=spread.least if spread.finite else math.nan,
        max=spread.greatest if spread.finite else math.nan,
        mean=spread.total / finite,
        std=math.sqrt(spread.squared_deviations / finite),
        sparsity=spread.zeros / max(spread.finite + spread.nans + spread.infinities, 1),
        nan_count=spread.nans,
        inf_count=spread.infinities,
    )
