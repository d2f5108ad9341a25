"""How large a micro-batch may be, and whether it must recompute its activations.

The plan follows from the device's size and not from what is free just now. The split of a batch
changes the rounding, and a rerun or a resumed run should round in the same way.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from afinar import distributed
from afinar.adapters import qlora
from afinar.codecs.stacks import unstacked
from afinar.errors import InputError
from afinar.nn.memory import device_memory
from afinar.training.plan import ModelPlan

_CPU_TOKENS = 512
"""More would gain a few percent in speed, and every token's activations are kept."""

_NF4_ACTIVATIONS = 1_500_000_000
"""In bytes. A base in NF4 is chosen to save memory, which activations should not then use up."""

_GPU_TOKENS = 16_384
"""Enough to keep a large GPU busy with a small model."""

_USABLE = 0.8
"""The share of a device that is planned for. The rest is for the runtime and for estimates."""

_REMEDY = "--quantize-base nf4 and --shard need less, and --max-memory sets the limit."


class MicroBatches(NamedTuple):
    tokens: int
    recompute: bool


def preferred(plan: ModelPlan, needed: Callable[[int, bool], int], has_limit: bool) -> MicroBatches:
    """What to take if it fits. A user who gives a limit wants the fastest within it."""
    if plan.compute.device.type != "cpu":
        return MicroBatches(_GPU_TOKENS, False)
    if not plan.lora:  # each micro-batch also reads every weight, and adds to its gradient
        return MicroBatches(2 * _CPU_TOKENS, False)
    is_frugal = plan.fused and qlora.RECORD in plan.record and not has_limit
    return MicroBatches(_CPU_TOKENS, is_frugal and needed(_CPU_TOKENS, False) > _NF4_ACTIVATIONS)


def plan_micro_batches(
    needed: Callable[[int, bool], int],
    budget: int,
    longest: int,
    best: MicroBatches,
    device: torch.device,
) -> MicroBatches:
    """The nearest to `best` whose activations are within `budget` bytes.

    Splitting is free, so recomputing comes last.
    """
    for recompute in (best.recompute, True):
        tokens = best.tokens
        # A micro-batch can go over its size by up to a row. With a size of 1 each row is alone.
        while tokens > 1 and needed(tokens + longest, recompute) > budget:
            tokens //= 2
        if needed(longest, recompute) <= budget:
            return MicroBatches(tokens, recompute)
    short = needed(longest, True) - budget
    raise InputError(
        f"With the weights, a row of {longest} tokens needs about {short / 1e6:,.2f} MB more "
        f"memory than this process may use on {device}. Lower --max-length. {_REMEDY}"
    )


def memory_budget(plan: ModelPlan, copies: int, limit: int | None, beside: int = 0) -> int:
    """The bytes that the weights leave, in the process with fewest.

    A trained weight has float32 `copies`: itself, its gradient and the optimizer's moments.
    Other models take the bytes `beside`.
    """
    device, held = plan.compute.device, _held_bytes(plan, copies) + beside
    limit = min(distributed.gather(limit or int(_USABLE * device_memory(device).nbytes)))
    if held >= limit:
        raise InputError(
            f"The weights and the optimizer need about {held / 1e6:,.2f} MB, and a process may use "
            f"{limit / 1e6:,.2f} MB on {device}. {_REMEDY}"
        )
    return limit - held


def _held_bytes(plan: ModelPlan, copies: int) -> int:
    # Integer weights are held once for each direction of their multiplication.
    size = 2 if plan.compute.name == "int8" else plan.compute.activations.itemsize
    kept = 4 if plan.whole else size  # a model with a head to train is loaded in float32
    weights = [tensor for _, tensor in unstacked(plan.model)]
    frozen = sum(t.nbytes if t.stored_as.startswith("nf4") else t.size * kept for t in weights)
    total = (frozen if plan.lora or plan.rounding else 0) + 4 * copies * plan.trainable_parameters
    if not plan.sharded:
        return total
    # The embedding and the head are gathered, through a buffer, and so are their gradients.
    gathered = 2 * max(tensor.size for tensor in weights) * (2 * size + (0 if plan.lora else 4))
    return total // distributed.count() + gathered
