"""A mixture's experts in another of the layouts that transformers loads."""

from collections.abc import Mapping
from dataclasses import replace

from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.experts import DOWN, GATE_UP, Stack, once_loaded, stacks_of
from afinar.checkpoint.views import transposed
from afinar.codecs.integer_grid import Grid
from afinar.codecs.stacks import joined, split
from afinar.errors import InputError

_NUMBERED = {GATE_UP: ("w1", "w3"), DOWN: ("w2",)}
_NAMED = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}
_LOADED_APART = {
    **dict.fromkeys(("mixtral", "minimax", "minimax_m2", "phimoe", "lfm2_moe"), _NUMBERED),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "qwen3_next", "olmoe", "glm4_moe"), _NAMED),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text", "deepseek_v2", "deepseek_v3"), _NAMED),
}
"""Families whose stacks transformers also reads as single experts, with their matrices' names."""


def like(model: Checkpoint, guide: Checkpoint) -> Checkpoint:
    """The model with its experts and routers stored as the guide's are, and a note if they move."""
    if not (own := stacks_of(model)):
        return model
    family = guide.config.get("model_type") or model.config.get("model_type") or ""
    theirs = {once_loaded(key, family): stack for key, stack in stacks_of(guide).items()}
    pairs = [(stack, theirs.get(once_loaded(key, family), stack)) for key, stack in own.items()]
    if not (moves := {old: new for old, new in pairs if old != new and old.shape == new.shape}):
        return model
    spelt = {once_loaded(name, family): name for name in guide}
    tensors = {spelt.get(once_loaded(n, family), n): t for n, t in _moved(model, moves).items()}
    note = f"{model.name}'s experts were laid out as {guide.name}'s are."
    return replace(model, tensors=tensors, warnings=(*model.warnings, note))


def fused(model: Checkpoint) -> Checkpoint:
    """With transformers' names, and each stack as one tensor of [experts, outputs, inputs]."""
    family, stacks = model.config.get("model_type") or "", stacks_of(model)
    tensors = _moved(model, {stack: Stack((key,), stack.shape) for key, stack in stacks.items()})
    renamed = {once_loaded(name, family): tensor for name, tensor in tensors.items()}
    return replace(model, tensors=renamed) if stacks else model


def with_codes_apart(model: Checkpoint) -> Checkpoint:
    """transformers reads quantized experts only as single matrices, which it decodes."""
    tensors, family, stacks = dict(model), model.config.get("model_type") or "", stacks_of(model)
    coded = {key: s for key, s in stacks.items() if any(model[name].encoding for name in s.names)}
    matrices: dict[str, Tensor] = {}
    for key, stack in coded.items():
        if stack.is_apart:
            matrices |= {name: model[name] for name in stack.names}
            continue
        (module, _, role), [name] = key.rpartition("."), stack.names
        parts = _LOADED_APART.get(family, {}).get(role, ())
        names = [f"{module}.{i}.{part}.weight" for i in range(stack.count) for part in parts]
        singles = split(tensors.pop(name), len(names)) if names and not stack.transposed else []
        if not (singles and singles[0].encoding):
            raise _unloadable(f"a quantized stack of {family}'s experts, such as {name}", name)
        matrices |= zip(names, singles, strict=True)
    if len({matrix.stored_as for matrix in matrices.values()}) > 1:
        matrices = {name: _by_channel(matrix) for name, matrix in matrices.items()}
    _check_schemes(matrices)
    return replace(model, tensors=tensors | matrices) if matrices else model


def _check_schemes(matrices: Mapping[str, Tensor]) -> None:
    examples = {matrix.stored_as: name for name, matrix in matrices.items()}
    for scheme, name in examples.items():
        if len(examples) > 1:
            kinds = " and ".join(sorted(examples))
            raise _unloadable(f"experts that are partly {kinds}", name, "Give them all one type")
        if not (grid := Grid.named(scheme)):
            raise _unloadable(f"experts as {scheme.partition('-')[0]}", name, "Choose int4")
        if not grid.symmetric:
            raise _unloadable("experts with zero points", name, "Leave out --asymmetric")


def _unloadable(what: str, example: str, remedy: str = "") -> InputError:
    pattern = "experts" if ".experts." in example else "block_sparse_moe"
    return InputError(
        f"transformers cannot load {what}. {f'{remedy}; write' if remedy else 'Write'} a .gguf "
        "file with a type such as q4_k_m, or a .safetensors file; or leave the experts as they are "
        f"with --tensor-type {pattern}=keep."
    )


def _by_channel(matrix: Tensor) -> Tensor:
    """A stack's channels are groups as long as a row, which differs between its projections."""
    grid = Grid.named(matrix.stored_as)
    if not (matrix.encoding and grid and grid.group_size == matrix.width):
        return matrix
    channel = replace(grid, granularity="channel", group_size=None)
    return replace(matrix, encoding=replace(matrix.encoding, scheme=channel.name))


def _moved(model: Checkpoint, moves: Mapping[Stack, Stack]) -> dict[str, Tensor]:
    """Each stack's new tensors take the place of its first old one."""
    starts = {old.names[0]: old for old in moves}
    gone, tensors = {name for old in moves for name in old.names}, dict[str, Tensor]()
    for name, tensor in model.items():
        if old := starts.get(name):
            tensors |= _laid_out(model, old, moves[old])
        elif name not in gone:
            tensors[name] = tensor
    return tensors


def _laid_out(model: Checkpoint, old: Stack, new: Stack) -> dict[str, Tensor]:
    stored = [model[name] for name in old.names]
    stack = joined(stored, old.shape) if old.is_apart else stored[0]
    if old.transposed != new.transposed:
        stack = transposed(stack)
    tensors = split(stack, len(new.names)) if new.is_apart else [stack]
    return dict(zip(new.names, tensors, strict=True))
