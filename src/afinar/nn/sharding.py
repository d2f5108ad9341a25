"""Weights that are split among processes by FSDP2: each holds a range of every tensor's rows."""

import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from afinar import distributed
from afinar.checkpoint import Tensor
from afinar.errors import InputError
from afinar.nn.loading import to_torch
from afinar.nn.precision import Compute


def shard(network: Any, unread: Mapping[str, Tensor], compute: Compute) -> None:
    """Split a network's weights, and read this process's rows of those on the meta device.

    A layer's weights are gathered while it runs. What is outside the layers (the embedding, the
    head and any adapter) is whole during a micro-batch.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # Autocast would keep a narrow copy of every layer for the backward pass.
    policy = MixedPrecisionPolicy(compute.activations, torch.float32, cast_forward_inputs=False)
    mesh = init_device_mesh(compute.device.type, (distributed.count(),))
    for unit in (*_layers(network.module), network):
        fully_shard(unit, mesh=mesh, mp_policy=policy)

    filled = {}
    for name, tensor in unread.items():
        hollow = network.get_parameter(name)
        rows = _read_rows(tensor, _own_rows(hollow), hollow.dtype).to(compute.device)
        filled[hollow] = torch.nn.Parameter(from_parts(rows, hollow))
    named = network.named_parameters(remove_duplicate=False)  # a tied weight stays one
    weights = {name: filled[hollow] for name, hollow in named if hollow in filled}
    network.load_state_dict(weights, strict=False, assign=True)


def _layers(module: Any) -> list[torch.nn.Module]:
    """The blocks that transformers itself never splits between devices, innermost first."""
    from transformers import GradientCheckpointingLayer

    names = module._no_split_modules or ()
    layers = [
        layer
        for parent in module.modules()
        if isinstance(parent, torch.nn.ModuleList)
        for layer in parent
        if isinstance(layer, GradientCheckpointingLayer) or type(layer).__name__ in names
    ]
    if not layers:
        raise InputError(f"--shard finds no layers in {type(module).__name__} to split it by.")
    return layers[::-1]


def _read_rows(tensor: Tensor, wanted: slice, dtype: torch.dtype) -> torch.Tensor:
    """`tensor[wanted]`. Ours counts rows along all axes but the last, and torch along the first."""
    if len(tensor.shape) == 1:
        return to_torch(tensor, dtype)[wanted].clone()
    first = wanted.start * math.prod(tensor.shape[1:-1])
    part = replace(
        tensor,
        shape=(wanted.stop - wanted.start, *tensor.shape[1:]),
        read=lambda rows: tensor.read(slice(first + rows.start, first + rows.stop)),
        encoding=None,
    )
    return to_torch(part, dtype)


def release(network: Any) -> None:
    """Drop the whole weights that stay gathered after a run with no backward pass."""
    if hasattr(network, "reshard"):
        network.reshard()


def is_sharded(tensor: torch.Tensor) -> bool:
    dtensors = sys.modules.get("torch.distributed.tensor")  # slow to import, and seldom needed
    return dtensors is not None and isinstance(tensor, getattr(dtensors, "DTensor", ()))


@torch.no_grad()
def local(tensor: Any) -> torch.Tensor:
    """The part of a tensor that this process holds. Writing to it changes the tensor."""
    part: torch.Tensor = (tensor.to_local() if is_sharded(tensor) else tensor).detach()
    return part


def part_of(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """What this process would hold of `values`, were they laid out as `like` is."""
    return values[_own_rows(like)] if is_sharded(like) else values


def from_parts(part: torch.Tensor, like: Any) -> torch.Tensor:
    """The tensor, laid out as `like` is, of which each process has a `part`."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor

    layout = {"shape": like.shape, "stride": like.stride()}
    return DTensor.from_local(part, like.device_mesh, like.placements, **layout)


@torch.no_grad()
def whole(tensor: Any) -> torch.Tensor:
    """All of a tensor. Every process must ask for it."""
    joined: torch.Tensor = (tensor.full_tensor() if is_sharded(tensor) else tensor).detach()
    return joined


def _own_rows(tensor: Any) -> slice:
    """Along the first axis, as `torch.chunk` divides it."""
    mesh, length = tensor.device_mesh, tensor.shape[0]
    each = -(-length // mesh.size())
    start = min(each * mesh.get_local_rank(), length)
    return slice(start, min(start + each, length))
