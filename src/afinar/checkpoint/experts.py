"""Where a mixture's experts lie among its tensors.

transformers holds each projection of a layer's experts as one parameter. A file has either that
tensor, perhaps transposed or under an older name, or a matrix for each expert.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from afinar.checkpoint.dtypes import is_float
from afinar.checkpoint.mapping import Checkpoint
from afinar.checkpoint.side_files import text_config

GATE_UP, UP, DOWN = "gate_up_proj", "up_proj", "down_proj"

_APART = re.compile(r"(.+\.experts)\.(0|[1-9]\d{0,8})\.(\w+)\.weight")
_STACKED = re.compile(rf"(.+\.experts)\.({GATE_UP}|{UP}|{DOWN})")
_PARTS = (
    (GATE_UP, ("gate_proj", "up_proj")),
    (GATE_UP, ("w1", "w3")),
    (UP, ("up_proj",)),
    (DOWN, ("down_proj",)),
    (DOWN, ("w2",)),
)
"""The matrices of a single expert that make up each projection."""

_OF_GRANITE = {
    ".block_sparse_moe.input_linear.weight": f".block_sparse_moe.experts.{GATE_UP}",
    ".block_sparse_moe.output_linear.weight": f".block_sparse_moe.experts.{DOWN}",
    ".block_sparse_moe.router.layer.": ".block_sparse_moe.router.",
}
_LIKE_MIXTRAL = ("mixtral", "minimax", "minimax_m2", "kimi_linear", "phimoe", "")
"""With the empty type of a model that has no config."""
_ROUTER = re.compile(r"\.(router|gate|shared_expert_gate)\.")


@dataclass(frozen=True)
class Stack:
    """One projection of all a layer's experts."""

    names: tuple[str, ...]
    """The one tensor that holds it, or each expert's matrices in turn, the gate first."""
    shape: tuple[int, int, int]
    """Experts, outputs and inputs."""
    is_apart: bool = False
    transposed: bool = False
    """Whether the one tensor is [experts, inputs, outputs], as gpt-oss's is."""

    @property
    def count(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def names_of(self, expert: int) -> tuple[str, ...]:
        """Of experts that are stored apart."""
        each = len(self.names) // self.count
        return self.names[expert * each : (expert + 1) * each]


def stacks_of(model: Checkpoint) -> dict[str, Stack]:
    """By the name of transformers' parameter. A layer's down projection comes after its other."""
    model_type = model.config.get("model_type") or ""
    stacked = defaultdict[str, dict[str, str]](dict)
    apart = defaultdict[str, dict[tuple[int, str], str]](dict)
    for name in (name for name in model if "expert" in name or "block_sparse_moe" in name):
        loaded, tensor = once_loaded(name, model_type), model[name]
        if not (is_float(tensor.dtype) and tensor.size):
            continue
        if (match := _STACKED.fullmatch(loaded)) and len(tensor.shape) == 3:
            stacked[match[1]][match[2]] = name
        elif (match := _APART.fullmatch(loaded)) and len(tensor.shape) == 2:
            apart[match[1]][int(match[2]), match[3]] = name
    layers = {module: _of_tensors(model, names) for module, names in stacked.items()}
    layers |= {module: _of_matrices(model, names) for module, names in apart.items()}
    return {f"{m}.{role}": stack for m, layer in layers.items() for role, stack in layer.items()}


def stacked_tensors(model: Checkpoint) -> dict[str, Stack]:
    """The stacks that are one tensor each, by that tensor's name."""
    return {stack.names[0]: stack for stack in stacks_of(model).values() if not stack.is_apart}


def once_loaded(name: str, model_type: str) -> str:
    """A stored name, with the changes that transformers makes to a mixture's."""
    moves = dict(_OF_GRANITE)
    if model_type in _LIKE_MIXTRAL:
        moves[".block_sparse_moe."] = ".mlp."
    if model_type == "phimoe":
        moves[".mlp.gate."] = ".mlp.router."
    name += "."  # so that a module's name changes as its tensors' do
    for old, new in moves.items():
        name = name.replace(old, new)
    return name[:-1]


def is_router(name: str) -> bool:
    """Of a tensor in a mixture. A small error in one sends tokens to other experts."""
    return bool(_ROUTER.search(name))


def _of_tensors(model: Checkpoint, names: Mapping[str, str]) -> dict[str, Stack]:
    role = GATE_UP if GATE_UP in names else UP
    if role not in names or DOWN not in names:
        return {}
    first, down = (model[names[each]].shape for each in (role, DOWN))
    if role == GATE_UP:
        transposed = first[2] == 2 * down[1] and first[1] == down[2]
    else:  # the shapes are each other's mirror image either way round
        transposed = first[1] == text_config(model.config).get("hidden_size") != first[2]
    return {
        each: Stack((names[each],), (e, b, a) if transposed else (e, a, b), False, transposed)
        for each, (e, a, b) in ((role, first), (DOWN, down))
    }


def _of_matrices(model: Checkpoint, names: Mapping[tuple[int, str], str]) -> dict[str, Stack]:
    count, found = len({expert for expert, _ in names}), dict[str, Stack]()
    for role, parts in _PARTS:
        keys = [(expert, part) for expert in range(count) for part in parts]
        if all(key in names for key in keys) and not (role == UP and found):
            own = tuple(names[key] for key in keys)
            (outputs, inputs), *others = {model[name].shape for name in own}
            if not others:
                found[role] = Stack(own, (count, len(parts) * outputs, inputs), is_apart=True)
    return found if len(found) == 2 and DOWN in found else {}
