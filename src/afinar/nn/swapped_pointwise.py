"""Our kernels in the place of a transformers module's norms, activations and dropout."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.activations import GELUTanh, NewGELUActivation

from afinar.autograd.pointwise import dropout, gelu, rms_norm
from afinar.nn.precision import Compute

_LARGE = 1024.0  # beside whose square an epsilon is nothing


def swap_pointwise(module: Any, compute: Compute) -> None:
    """Only a layer's `forward` changes, so whatever reads its weights still finds them.

    Narrow floats are left alone, since each family rounds at other points.
    """
    if compute.device.type != "cpu" or compute.activations != torch.float32:
        return
    for layer in module.modules():
        ours: Callable[[Tensor], Tensor] | None = None
        if type(layer) in (GELUTanh, NewGELUActivation):
            ours = gelu
        elif type(layer) is torch.nn.Dropout and 0 < layer.p < 1 and compute.integer_bits:
            ours = partial(_dropout, layer)
        elif type(layer).__name__.endswith("RMSNorm"):
            ours = _as_our_norm(layer)
        if ours:
            layer.forward = ours


def _dropout(layer: torch.nn.Dropout, x: Tensor) -> Tensor:
    return dropout(x, layer.p) if layer.training else x


@torch.no_grad()
def _as_our_norm(layer: Any) -> Callable[[Tensor], Tensor] | None:
    """Families keep the gain as w or as w − 1, and some norm in groups, so the layer is tried."""
    weight = getattr(layer, "weight", None)
    epsilon = getattr(layer, "variance_epsilon", None) or getattr(layer, "eps", None)
    if weight is None or weight.ndim != 1 or not epsilon:
        return None
    if len(inspect.signature(layer.forward).parameters) > 1:
        return None
    gain = layer(torch.full_like(weight, _LARGE)[None])[0]
    offset = round(float((gain - weight).mean())) if weight.requires_grad else 0

    def ours(x: Tensor) -> Tensor:
        return rms_norm(x, layer.weight + offset if weight.requires_grad else gain, epsilon)

    trial = torch.linspace(-1, 3, len(weight))[None] * epsilon**0.5
    return ours if torch.allclose(ours(trial), layer(trial), 1e-5, 1e-7) else None
