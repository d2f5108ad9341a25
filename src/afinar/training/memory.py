"""How large a pass may be, and whether it must recompute its activations.

The plan follows from the device's size and not from what is free just now. The split of a batch
changes the rounding, and a rerun or a resumed run should round in the same way.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from afinar import distributed
from afinar.data.packing import PASS_TOKENS
from afinar.errors import InputError
from afinar.training.trainee import Trainee

_GPU_PASS_TOKENS = 16_384
"""Enough to keep a large GPU busy with a small model."""

_USABLE = 0.8
"""The share of a device that is planned for. The rest is for the runtime and for estimates."""

_REMEDY = "--quantize-base nf4 and --shard need less, and --max-memory sets the limit."
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Passes(NamedTuple):
    tokens: int
    recompute: bool


def plan_passes(
    pass_bytes: Callable[[int, bool], int], room: int, longest: int, device: torch.device
) -> Passes:
    """The largest useful pass within `room` bytes. Splitting is free, so recomputing comes last."""
    for recompute in (False, True):
        tokens = PASS_TOKENS if device.type == "cpu" else _GPU_PASS_TOKENS
        # A pass can go over its budget by up to a row. With a budget of 1 each row is alone.
        while tokens > 1 and pass_bytes(tokens + longest, recompute) > room:
            tokens //= 2
        if pass_bytes(longest, recompute) <= room:
            return Passes(tokens, recompute)
    short = pass_bytes(longest, True) - room
    raise InputError(
        f"With the weights, a row of {longest} tokens needs about {short / 1e6:,.2f} MB more "
        f"memory than this process may use on {device}. Lower --max-length. {_REMEDY}"
    )


def room_for_passes(trainee: Trainee, copies: int, limit: int | None) -> int:
    """The bytes that the weights leave, in the process with fewest.

    A trained weight has float32 `copies`: itself, its gradient and the optimizer's moments.
    """
    device, held = trainee.compute.device, _held_bytes(trainee, copies)
    limit = min(distributed.gather(limit or _capacity(device)))
    if held >= limit:
        raise InputError(
            f"The weights and the optimizer need about {held / 1e6:,.2f} MB, and a process may use "
            f"{limit / 1e6:,.2f} MB on {device}. {_REMEDY}"
        )
    return limit - held


def _held_bytes(trainee: Trainee, copies: int) -> int:
    # Integer weights are held once for each direction of their product.
    size = 2 if trainee.compute.name == "int8" else trainee.compute.activations.itemsize
    kept = 4 if trainee.whole else size  # a model with a head to train is loaded in float32
    weights = trainee.model.values()
    frozen = sum(t.nbytes if t.stored_as.startswith("nf4") else t.size * kept for t in weights)
    total = (frozen if trainee.lora else 0) + 4 * copies * trainee.trainable_parameters
    if not trainee.sharded:
        return total
    # The embedding and the head are gathered, through a buffer, and so are their gradients.
    gathered = 2 * max(tensor.size for tensor in weights) * (2 * size + (0 if trainee.lora else 4))
    return total // distributed.count() + gathered


def _capacity(device: torch.device) -> int:
    """The bytes that this process may plan to use."""
    if device.type == "cuda":
        return int(_USABLE * torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return int(_USABLE * torch.mps.recommended_max_memory())
    limits = [sys.maxsize]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return int(_USABLE * min(limits) / distributed.count_on_this_machine())
