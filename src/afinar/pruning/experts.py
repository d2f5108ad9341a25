"""Removing experts from a mixture, the same number from every layer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from afinar.checkpoint import Array, Checkpoint, SideFiles, Tensor
from afinar.checkpoint.experts import Stack
from afinar.checkpoint.names import split_layer
from afinar.checkpoint.side_files import text_config, with_setting
from afinar.checkpoint.views import whole
from afinar.codecs.stacks import taken

Kept = Mapping[int, Sequence[int]]
"""The old numbers of the experts that stay, in order, by the number of their layer."""

_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_PREDICTOR_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


@dataclass(frozen=True)
class ExpertCut:
    """All that depends on how many experts a model has."""

    model: Checkpoint
    count: int
    """How many stay."""
    groups: int
    """Some routers choose among equal groups of neighbours first, which must stay equal."""
    layers: Mapping[int, Sequence[Stack]]
    axes: Mapping[str, int]
    """The routers' tensors and the experts' biases, each with the axis that runs over experts."""
    unused: Collection[str] = ()
    """Layers for predicting further tokens, whose experts no token of the sample reaches."""

    def best(self, scores: Mapping[int, Array]) -> Kept:
        """Those with the highest scores in each group. Of two equals, the earlier stays."""

        def kept(own: Array) -> list[int]:
            by_group = own.reshape(self.groups, -1)
            places = np.argsort(-by_group, stable=True)[:, : self.count // self.groups]
            starts = np.arange(self.groups)[:, None] * by_group.shape[1]
            return sorted((starts + places).ravel().tolist())

        return {layer: kept(scores[layer]) for layer in self.layers}

    def keeping(self, kept: Kept) -> Checkpoint:
        model, tensors = self.model, dict(self.model)
        for layer, stacks in self.layers.items():
            for stack in stacks:
                if not stack.is_apart:
                    tensors[stack.names[0]] = taken(model[stack.names[0]], kept[layer])
                    continue
                sources = [name for expert in kept[layer] for name in stack.names_of(expert)]
                tensors |= zip(stack.names, map(model.__getitem__, sources), strict=False)
                for name in stack.names[len(sources) :]:
                    del tensors[name]
        for name, axis in self.axes.items():
            tensors[name] = _along(model[name], axis, kept[layer_of(name)])
        files, left_out = with_count(model, self._present, self.count), model.left_out
        if self.unused:
            tensors = {name: t for name, t in tensors.items() if name not in self.unused}
            left_out += ("the layers for predicting further tokens, which have experts too",)
            for key in text_config(model.config).keys() & _PREDICTOR_KEYS:
                files = with_setting(files, key, 0)
        return replace(model, tensors=tensors, files=files, left_out=left_out, container=None)

    def changed(self, result: Checkpoint) -> list[str]:
        """The names in a result whose values depend on which experts were kept."""
        stacks = (stack for layer in self.layers.values() for stack in layer)
        return [*self.axes, *(name for stack in stacks for name in stack.names if name in result)]

    @property
    def _present(self) -> int:
        return next(iter(self.layers.values()))[0].count


def with_count(model: Checkpoint, old: int, new: int) -> SideFiles:
    files, config = model.files, text_config(model.config)
    for key in (key for key in _COUNT_KEYS if config.get(key) == old):
        files = with_setting(files, key, new)
    return files


def layer_of(name: str) -> int:
    """-1 outside the numbered layers."""
    return part[1] if (part := split_layer(name)) else -1


def _along(tensor: Tensor, axis: int, kept: Sequence[int]) -> Tensor:
    def values() -> Array:
        return tensor.read(slice(0, tensor.height)).reshape(tensor.shape).take(kept, axis)

    shape = (*tensor.shape[:axis], len(kept), *tensor.shape[axis + 1 :])
    return whole(shape, tensor.dtype, values, tensor.label)
