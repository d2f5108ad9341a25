"""A quantized checkpoint's account of itself, which fills in as its tensors are computed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from afinar.checkpoint import Checkpoint, Json, Tensor
from afinar.codecs.error import Tally


@dataclass(frozen=True)
class Fallback:
    """A tensor whose rows do not divide into the blocks of the type that it should have had."""

    tensor: str
    row_length: int
    wanted: str
    used: str


@dataclass(frozen=True)
class QuantizationStats:
    tensors: Mapping[str, Tensor]
    """The tensors that it speaks of."""
    original_bytes: Mapping[str, int]
    tallies: Mapping[str, Tally]
    """One for each tensor that is quantized."""
    fallbacks: list[Fallback]
    has_budget: bool
    """Whether the types were chosen to fit one."""
    size_limit: int | None
    """The most bytes that its output may have."""
    imatrix: tuple[Json, Mapping[str, Tensor]] | None
    """The metadata and tensors of an importance matrix that is to be written beside it."""


@dataclass(frozen=True, eq=False, repr=False)
class Quantized(Checkpoint):
    stats: QuantizationStats = field(kw_only=True)


def stats_of(model: Checkpoint) -> QuantizationStats | None:
    """None unless the model's tensors are just as `quantize` made them."""
    if isinstance(model, Quantized) and model.stats.tensors is model.tensors:
        return model.stats
    return None
