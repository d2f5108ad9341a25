"""Removing whole layers."""

from collections.abc import Collection
from dataclasses import replace

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.layers import layers_of, main_stack, stated_depth
from afinar.checkpoint.names import split_layer
from afinar.checkpoint.side_files import CONFIG, text_config
from afinar.errors import InputError, refuse_any
from afinar.merging.restacking import LEADING_COUNTS, renumbered
from afinar.wording import counted


def without_layers(model: Checkpoint, dropped: Collection[int]) -> Checkpoint:
    """The other layers, renumbered, with a config to match."""
    stack, depth = main_stack(model)
    if (stated := stated_depth(model.config)) not in (None, depth):
        raise InputError(
            f"{model.name} stores {counted(depth, 'layer')}, and its config counts {stated}."
        )
    if max(dropped) >= depth:
        raise InputError(f"{model.name} has layers 0 to {depth - 1}, and no layer {max(dropped)}.")
    kept = sorted(set(range(depth)).difference(dropped))
    if not kept:
        which = f"all {depth} layers" if depth > 1 else "the only layer"
        raise InputError(f"That would drop {which} of {model.name}.")

    model = model.listing(filter(split_layer, model.aliases))  # a tie would name the old number
    _check_places(model, stack, depth, kept)
    tensors, numbers = {}, {old: new for new, old in enumerate(kept)}
    for name, tensor in model.items():
        part = split_layer(name)
        if not part or part[0] != stack:
            tensors[name] = tensor
        elif part[1] in numbers:
            tensors[f"{stack}{numbers[part[1]]}{part[2]}"] = tensor
    files = renumbered(model.files, [(model, index) for index in kept], model.name)
    return replace(model, tensors=tensors, files=files, ties=model.aliases, container=None)


def layers_are_alike(model: Checkpoint) -> bool:
    """Whether the result's names, shapes and config are the same whichever layers go."""
    stack, depth = main_stack(model)
    layers = layers_of(model.listing(model.aliases), stack, depth)
    forms = {frozenset((part, t.shape, t.stored_as) for part, t in own.items()) for own in layers}
    origins = [(model, index) for index in range(depth)]
    configs = (
        renumbered(model.files, origins[:index] + origins[index + 1 :], model.name).get(CONFIG)
        for index in range(depth)
    )
    return len(forms) == 1 and len(set(configs)) == 1


def _check_places(model: Checkpoint, stack: str, depth: int, kept: list[int]) -> None:
    """Where layers differ in their parts, and no setting that is rewritten says which has which,
    the model's code goes by their numbers: ModernBERT's first layer has one norm fewer."""
    parts = [layer.keys() for layer in layers_of(model, stack, depth)]
    config = text_config(model.config)
    lists = [value for value in config.values() if isinstance(value, list) and len(value) == depth]
    counts = [count for key in LEADING_COUNTS if isinstance(count := config.get(key), int)]
    kinds = [[*(own[i] for own in lists), *(i < count for count in counts)] for i in range(depth)]
    if config and any(parts[kinds.index(kinds[i])] != parts[i] for i in range(depth)):
        moves = [(old, new) for new, old in enumerate(kept) if parts[old] != parts[new]]
        refuse_any(
            [f"layer {old} would become layer {new}, which has other parts" for old, new in moves],
            f"Layers of {model.name} depend on their numbers",
            "Give --drop-layers others, so that each lands where a layer like it was.",
        )
