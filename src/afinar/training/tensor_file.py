"""A safetensors file that only the first process touches, a tensor at a time.

So the file is the same for any number of processes, they need no shared disk, and none holds more
than one whole tensor of a sharded model.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from afinar import distributed
from afinar.checkpoint import Array, Tensor
from afinar.formats import safetensors
from afinar.nn import sharding
from afinar.storage import atomic


def write(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    """The file is whole or absent."""
    plan = safetensors.plan_tensors({name: lazy(t) for name, t in tensors.items()}, metadata)
    with ExitStack() as stack:
        file = None
        if distributed.rank() == 0:
            file = stack.enter_context(stack.enter_context(atomic.staged(path)).open("wb"))
        # In order and on this thread, unlike other outputs: reading a tensor may be a collective.
        for _, piece in plan.pieces:
            content = piece if isinstance(piece, bytes) else piece.read(slice(None)).tobytes()
            if file:
                file.write(content)


def read(path: Path, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in turn, in each process."""
    stored: dict[str, Tensor] = {}

    def describe() -> dict[str, tuple[tuple[int, ...], str]]:
        stored.update(safetensors.read_tensors(path)[0])
        return {name: (tensor.shape, tensor.dtype.name) for name, tensor in stored.items()}

    for name, (shape, dtype) in distributed.on_first(describe).items():
        values = torch.empty(shape, dtype=getattr(torch, dtype))
        if stored and values.numel():
            _bytes_of(values)[:] = stored[name].numpy().reshape(-1).view(np.uint8)
        # NCCL is the fast way between GPUs. Counts and the float64 history belong on the host.
        by_gpu = device.type == "cuda" and values.ndim > 0 and values.dtype != torch.float64
        yield name, distributed.from_first(values.to(device) if by_gpu else values)


def lazy(tensor: torch.Tensor) -> Tensor:
    """A torch tensor as one of ours, whose rows leave the device only when they are read."""
    shape, dtype = tuple(tensor.shape), np.dtype(str(tensor.dtype).removeprefix("torch."))

    def rows(wanted: slice) -> Array:
        part = sharding.whole(tensor).reshape(made.height, made.width)[wanted].cpu()
        return _bytes_of(part).view(dtype).reshape(part.shape)

    made = Tensor(shape, dtype, rows, "A trained tensor")
    return made


def _bytes_of(tensor: torch.Tensor) -> Array:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()
