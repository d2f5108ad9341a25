"""LoRA on a mixture's experts, which PEFT reaches through `target_parameters`.

Each expert has factors of its own. PEFT stores all the A's as [experts × rank, inputs], and all
the B's as [outputs, rank × experts]. Their keys name the module, and not the parameter: where it
has two that are adapted, the first's wrapper lies inside the second's, as its `base_layer`.
"""

from collections.abc import Collection

import numpy as np

from afinar.adapters.config import LoraConfig
from afinar.adapters.low_rank import Update, updated
from afinar.checkpoint import Array, Checkpoint, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.experts import DOWN, GATE_UP, UP, Stack
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.views import transposed
from afinar.codecs import stacks
from afinar.errors import InputError

_INNER = ".base_layer"


def parameter_of(wrapper: str, wrappers: Collection[str], config: LoraConfig) -> str | None:
    """The stack of experts that the factors under this key change, if they change one."""
    module = wrapper.removesuffix(_INNER)
    named = [f"{module}.{role}" for role in (GATE_UP, UP, DOWN)]
    targeted = list(filter(config.targets_parameter, named))
    if not (targeted and module.endswith(".experts")):
        return None
    return targeted[0] if wrapper != module or module + _INNER not in wrappers else targeted[-1]


def wrapper_of(name: str, adapted: Collection[str]) -> str:
    """The key of the factors for one of the `adapted` modules or parameters."""
    module, _, last = name.rpartition(".")
    if last in (GATE_UP, UP) and module.endswith(".experts"):
        return module + _INNER if f"{module}.{DOWN}" in adapted else module
    return module if last == "weight" or name.endswith(f".experts.{DOWN}") else name


def is_mistaken(model: Checkpoint) -> bool:
    """Whether PEFT takes its experts' inputs for outputs. Llama 4's do not say how they lie."""
    return str(model.config.get("model_type")).startswith("llama4")


def packed(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """From [experts, rank, inputs] and [experts, outputs, rank] to PEFT's matrices."""
    across = b.numpy().transpose(1, 2, 0).reshape(b.shape[1], -1)
    return Tensor((a.height, a.width), a.dtype, a.read, a.label), Tensor.of(across, b.label)


def unpacked(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The reverse of `packed`."""
    rank = a.height // count

    @once
    def by_expert() -> Array:
        values = b.values(slice(0, b.height)).reshape(b.height, rank, count)
        return np.ascontiguousarray(values.transpose(2, 0, 1), FLOAT32).reshape(-1, rank)

    return (
        Tensor((count, rank, a.width), a.dtype, a.read, a.label),
        Tensor((count, b.height, rank), FLOAT32, lambda rows: by_expert()[rows], b.label),
    )


def folded(
    base: Checkpoint, stack: Stack, a: Tensor, b: Tensor, rank: int, scale: float
) -> dict[str, Tensor]:
    """The base's tensors that hold the stack, each with its share of the update."""
    count, outputs, inputs = stack.shape
    is_turned = is_mistaken(base) if outputs == inputs else a.width == outputs
    wide, tall = (outputs, inputs) if is_turned else (inputs, outputs)
    if (a.shape, b.shape) != ((count * rank, wide), (tall, rank * count)):
        raise InputError(
            f"{list(b.shape)} and {list(a.shape)} are not factors of rank {rank} for {count} "
            f"experts of {[outputs, inputs]}"
        )
    each_a, each_b = (stacks.split(factor, count) for factor in unpacked(a, b, count))
    results = []
    for matrices, left, right in zip(stacks.matrices_of(base, stack), each_b, each_a, strict=True):
        across = stack.transposed != is_turned
        if is_turned and len(matrices) > 1:
            left, right, across = transposed(right), transposed(left), False
        for matrix, rows in zip(matrices, stacks.split(left, len(matrices)), strict=True):
            results.append(updated(matrix, Update(right, rows, scale, across)))
    return dict(
        zip(stack.names, results if stack.is_apart else [stacks.stacked(results)], strict=True)
    )
