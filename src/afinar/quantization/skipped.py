"""Telling the user when much of a model stays as it is."""

from collections import Counter
from collections.abc import Collection

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.dtypes import is_float
from afinar.checkpoint.layers import is_table_or_head

_MUCH = 0.3
_NEGLIGIBLE = 0.02


def warnings(model: Checkpoint, covered: Collection[str]) -> list[str]:
    """`covered` are the tensors that an integer type or NF4 applies to, before any exception."""
    sizes, largest = Counter[str](), dict[str, str]()
    for name in sorted(model.keys() - set(covered), key=lambda name: (model[name].size, name)):
        sizes[kind := _kind(model, name)] += model[name].size
        largest[kind] = name
    if (share := sizes.total() / model.parameters) < _MUCH:
        return []
    kinds = [
        f"{size / model.parameters:.0%} are {kind}, such as {largest[kind]}"
        for kind, size in sizes.most_common()
        if size >= _NEGLIGIBLE * model.parameters
    ]
    return [
        f"{share:.0%} of the weights stay as they are, since transformers loads this type only in "
        f"linear layers and experts: {'; '.join(kinds)}."
    ]


def _kind(model: Checkpoint, name: str) -> str:
    axes = len(model[name].shape)
    if not is_float(model[name].dtype) or axes < 2:
        return "vectors or integers"
    if axes > 2:
        return "convolutions" if axes > 3 or "conv" in name.lower() else "stacks of another kind"
    return "embeddings or heads" if is_table_or_head(name) else "matrices in no linear layer"
