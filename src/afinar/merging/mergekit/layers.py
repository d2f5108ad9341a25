"""Layers found from tensor names: their places for a gradient, and slices of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.layers import main_stack
from afinar.checkpoint.names import head_name, split_layer
from afinar.errors import InputError, refuse_any
from afinar.wording import counted

_INPUT_WORDS = ("embed", "wte", "wpe", "shared", "vision", "visual", "audio", "projector")


def positions(names: Iterable[str]) -> dict[str, float]:
    """Each tensor's place from 0 to 1 along its stack of layers; 0 outside any, 1 in one of one."""
    parts = {name: split_layer(name) for name in names}
    stacks: dict[str, set[int]] = defaultdict(set)
    for stack, index, _ in filter(None, parts.values()):
        stacks[stack].add(index)
    places = dict.fromkeys(parts, 0.0)
    for name, part in parts.items():
        if part:
            first, last = min(stacks[part[0]]), max(stacks[part[0]])
            places[name] = (part[1] - first) / (last - first) if last > first else 1.0
    return places


def slice_names(
    model: Checkpoint, layers: range, offset: int, *, inputs: bool, outputs: bool
) -> dict[str, str]:
    """The model's names by their new ones, with `layers` renumbered from `offset`.

    `inputs` adds what comes before the layers, such as embeddings, and `outputs` what follows.
    """
    stack, depth = main_stack(model)
    if not layers or layers.stop > depth:
        raise InputError(
            f"layer_range [{layers.start}, {layers.stop}] is empty or beyond the "
            f"{counted(depth, 'layer')} of {model.name}."
        )
    names, head = {}, head_name(model)
    for name in model:
        part = split_layer(name)
        if part and part[0] == stack:
            if part[1] in layers:
                names[f"{stack}{part[1] - layers.start + offset}{part[2]}"] = name
        elif inputs if name != head and any(word in name for word in _INPUT_WORDS) else outputs:
            names[name] = name
    return names


def check_fit(slices: Sequence[Checkpoint], donor: Checkpoint) -> None:
    """Every slice's tensors must be like the donor's, whose config the result gets."""

    def role(name: str) -> str:
        return f"{part[0]}N{part[2]}" if (part := split_layer(name)) else name

    known = {(role(name), tensor.shape) for name, tensor in donor.items()}
    misfits = {
        f"{piece.name} has a {role(name)} of {list(tensor.shape)}": None
        for piece in slices
        for name, tensor in piece.items()
        if (role(name), tensor.shape) not in known
    }
    refuse_any(list(misfits), f"The slices do not fit the architecture of {donor.name}")
