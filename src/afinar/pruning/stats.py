"""A pruned checkpoint's account of itself, which fills in as its tensors are read."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from afinar.checkpoint import Array, Checkpoint, Tensor
from afinar.checkpoint.jit import kernel
from afinar.formats.reports import Report, SaveReport, with_report
from afinar.pruning.experts import Kept

_UNREAD = -1


@dataclass(frozen=True)
class PruneReport(SaveReport):
    """What `save` reports of a model that comes from `prune`."""

    original_parameters: int
    dropped_layers: list[int] | None
    """By their old numbers. None in a dry run that leaves the choice to calibration."""
    mlp_width: int | None
    """None unless the MLPs were narrowed."""
    parameters_pruned: int
    """The size of the tensors that were given zeros."""
    sparsity: float | None
    """The share of zeros in those, as counted while they were written. A dry run has none."""
    tensor_sparsity: dict[str, float]
    experts: int | None = None
    """How many each layer has left. None unless some were removed."""
    kept_experts: dict[str, list[int]] = field(default_factory=dict)
    """Their old numbers, by the number of their layer. A dry run has none."""


@dataclass
class PruningStats(Report):
    tensors: Mapping[str, Tensor]
    original_parameters: int
    dropped_layers: list[int] | Callable[[], list[int]]
    mlp_width: int | None
    zeros: Mapping[str, Array]
    """For each row of each tensor that is given zeros."""
    experts: int | None
    kept_experts: Callable[[], Kept] | None

    def finish(self, saved: SaveReport, written: Checkpoint) -> PruneReport:
        dropped = self.dropped_layers
        counted = {name: int(rows.sum()) for name, rows in self.zeros.items() if rows.min() >= 0}
        size = sum(self.tensors[name].size for name in counted)
        kept = self.kept_experts() if self.kept_experts and not saved.dry_run else {}
        return PruneReport(
            **vars(saved),
            original_parameters=self.original_parameters,
            dropped_layers=(None if saved.dry_run else dropped()) if callable(dropped) else dropped,
            mlp_width=self.mlp_width,
            parameters_pruned=sum(self.tensors[name].size for name in self.zeros),
            sparsity=sum(counted.values()) / size if size else None,
            tensor_sparsity={name: n / self.tensors[name].size for name, n in counted.items()},
            experts=self.experts,
            kept_experts={str(layer): list(own) for layer, own in kept.items()},
        )


def with_stats(
    model: Checkpoint,
    sparse: Iterable[str],
    original_parameters: int,
    dropped_layers: list[int] | Callable[[], list[int]],
    mlp_width: int | None,
    experts: int | None,
    kept_experts: Callable[[], Kept] | None,
) -> Checkpoint:
    """The same model, counting the zeros in the tensors named `sparse` as they are read."""
    zeros = {name: np.full(model[name].height, _UNREAD, np.int64) for name in sparse}
    tensors = {**model, **{name: _counting(model[name], rows) for name, rows in zeros.items()}}
    stats = PruningStats(
        tensors, original_parameters, dropped_layers, mlp_width, zeros, experts, kept_experts
    )
    return with_report(replace(model, tensors=tensors), stats)


def _counting(tensor: Tensor, zeros: Array) -> Tensor:
    def read(rows: slice) -> Array:
        values = tensor.values(rows)
        _count_zeros(values, zeros[rows])
        return values

    return replace(tensor, read=read)


@kernel
def _count_zeros(values: Array, out: Array) -> None:
    for row in range(len(values)):
        count, line = np.int32(0), values[row]
        for i in range(line.size):
            count = np.int32(count + (line[i] == 0))
        out[row] = count
