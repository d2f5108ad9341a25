"""Removing whole layers."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from afinar.checkpoint import Checkpoint, SideFiles, Tensor
from afinar.checkpoint.layers import layers_of, main_stack, stated_depth
from afinar.checkpoint.names import split_layer
from afinar.checkpoint.side_files import CONFIG, text_config, with_setting
from afinar.checkpoint.views import take_rows
from afinar.errors import InputError, refuse_any
from afinar.merging.restacking import BORROWING, LEADING_COUNTS, PER_LAYER_INPUT, renumbered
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
            tensors[name] = _with_inputs_of(kept, depth, name, tensor)
        elif part[1] in numbers:
            tensors[f"{stack}{numbers[part[1]]}{part[2]}"] = tensor
    files = _files_for(kept, model)
    return replace(model, tensors=tensors, files=files, ties=model.aliases, container=None)


def layers_are_alike(model: Checkpoint) -> bool:
    """Whether the result's names, shapes and config are the same whichever layers go."""
    stack, depth = main_stack(model)
    layers = layers_of(model.listing(model.aliases), stack, depth)
    forms = {frozenset((part, t.shape, t.stored_as) for part, t in own.items()) for own in layers}
    choices = ([*range(index), *range(index + 1, depth)] for index in range(depth))
    return len(forms) == 1 and len({_files_for(kept, model).get(CONFIG) for kept in choices}) == 1


def _files_for(kept: list[int], model: Checkpoint) -> SideFiles:
    origins = [(model, index) for index in kept]
    if not (width := text_config(model.config).get(PER_LAYER_INPUT)):
        return renumbered(model.files, origins, model.name)
    # `renumbered` refuses this setting, since it cannot slice tensors as `_with_inputs_of` does.
    files = renumbered(with_setting(model.files, PER_LAYER_INPUT, 0), origins, model.name)
    return with_setting(files, PER_LAYER_INPUT, width)


def _with_inputs_of(kept: list[int], depth: int, name: str, tensor: Tensor) -> Tensor:
    """Gemma's small models give each layer an input: its slice of a table and of a projection."""
    is_table = name.endswith("embed_tokens_per_layer.weight")
    if not (is_table or name.endswith("per_layer_model_projection.weight")):
        return tensor
    if len(tensor.shape) != 2 or (length := tensor.shape[is_table]) % depth:
        raise InputError(f"{tensor.label} does not divide among {depth} layers.")
    wanted = np.arange(length).reshape(depth, -1)[kept].ravel()
    if not is_table:
        return take_rows(tensor, wanted)
    return Tensor(
        (tensor.height, len(wanted)),
        tensor.dtype,
        lambda rows: tensor.read(rows).take(wanted, axis=1),
        tensor.label,
    )


def _check_places(model: Checkpoint, stack: str, depth: int, kept: list[int]) -> None:
    """Where layers differ in their parts, and no setting that is rewritten says which has which,
    the model's code goes by their numbers: ModernBERT's first layer has one norm fewer."""
    parts = [layer.keys() for layer in layers_of(model, stack, depth)]
    config = text_config(model.config)
    lists = [value for value in config.values() if isinstance(value, list) and len(value) == depth]
    counts = [count for key in LEADING_COUNTS if isinstance(count := config.get(key), int)]
    counts += [depth - count] if isinstance(count := config.get(BORROWING), int) else []
    kinds = [[*(own[i] for own in lists), *(i < count for count in counts)] for i in range(depth)]
    if config and any(parts[kinds.index(kinds[i])] != parts[i] for i in range(depth)):
        moves = [(old, new) for new, old in enumerate(kept) if parts[old] != parts[new]]
        refuse_any(
            [f"layer {old} would become layer {new}, which has other parts" for old, new in moves],
            f"Layers of {model.name} depend on their numbers",
            "Give --drop-layers others, so that each lands where a layer like it was.",
        )
