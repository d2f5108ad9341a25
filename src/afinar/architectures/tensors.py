"""A model's tensors under GGUF's names and in its layout, and back."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from afinar.architectures.families import Family, Layout, Module, family_of
from afinar.architectures.settings import dimensions, of_config
from afinar.checkpoint import Checkpoint, Json, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.views import equal, take_rows, transposed
from afinar.errors import InputError, refuse_any

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_RECOMPUTED = re.compile(r"\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)$")  # old buffers
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|language_model\.|model\.|transformer\.)*")


@dataclass(frozen=True)
class Placement:
    """Where a tensor goes in a GGUF file."""

    gguf_name: str
    transposed: bool


@dataclass(frozen=True)
class Slot:
    """A tensor that a family's models have."""

    name: str
    gguf_name: str
    axes: tuple[str, ...]
    layout: Layout


def placements(model: Checkpoint) -> dict[str, Placement]:
    """The place of each tensor that goes into a GGUF file. Refuses a model that cannot go."""
    family = family_of(model.config)
    return {
        name: Placement(slot.gguf_name, slot.layout is Layout.TRANSPOSED)
        for name, slot in _fitted(model, of_config(model.config, family), family).items()
        if name in model
    }


def to_gguf(model: Checkpoint, settings: Json, family: Family) -> dict[str, Tensor]:
    return {
        slot.gguf_name: laid_out(model[name], slot.layout, settings)
        for name, slot in _fitted(model, settings, family).items()
    }


def from_gguf(stored: Mapping[str, Tensor], settings: Json, family: Family) -> dict[str, Tensor]:
    expected = {slot.gguf_name: slot for slot in _slots(settings, family)}
    found = {name: expected[name] for name in expected if name in stored}
    refuse_any(
        [f"{name} has no place in it" for name in stored if name not in expected]
        + [f"{name} is missing" for name in expected if name not in stored and name != HEAD]
        + _misshapen({name: (stored[name].shape, slot) for name, slot in found.items()}, settings),
        f"its tensors do not fit the {family.name} architecture",
    )
    return {
        slot.name: laid_out(stored[name], slot.layout, settings, undo=True)
        for name, slot in found.items()
    }


def implied_settings(stored: Mapping[str, Tensor], family: Family) -> Json:
    """What a config says, and a GGUF file shows only by the tensors that it has."""
    switches = {m.bias: m.gguf_name.format(0) for m in family.modules if isinstance(m.bias, str)}
    return {
        "vocab_size": stored[EMBEDDING].height if EMBEDDING in stored else 0,
        "tie_word_embeddings": HEAD not in stored,
        **{key: f"{module}.bias" in stored for key, module in switches.items()},
    }


def vision_tensors(names: Collection[str]) -> list[str]:
    """The tensors of a vision tower, which a language model's GGUF file has no place for."""
    return [name for name in names if _VISION.match(name)]


def slots_of(names: Collection[str], settings: Json, family: Family) -> dict[str, Slot]:
    """The slot of each name that has one, whatever wrapper's prefix the name has or lacks."""
    given = {_WRAPPERS.sub("", name): name for name in names}
    slots = {_WRAPPERS.sub("", slot.name): slot for slot in _slots(settings, family)}
    return {given[bare]: slot for bare, slot in slots.items() if bare in given}


def _slots(settings: Json, family: Family) -> list[Slot]:
    """In the order of a file: the layers' tensors come last."""
    placed = [(module, 0) for module in family.modules if "{}" not in module.name]
    for layer in range(settings["num_hidden_layers"]):
        placed += [(module, layer) for module in family.modules if "{}" in module.name]
    return [slot for module, layer in placed for slot in _module_slots(module, layer, settings)]


def _module_slots(module: Module, layer: int, settings: Json) -> list[Slot]:
    name, gguf_name = module.name.format(layer), module.gguf_name.format(layer)
    slots = [Slot(f"{name}.weight", f"{gguf_name}.weight", module.axes, module.layout)]
    if settings.get(module.bias) if isinstance(module.bias, str) else module.bias:
        layout = module.layout if module.layout is Layout.INTERLEAVED else Layout.SAME
        slots.append(Slot(f"{name}.bias", f"{gguf_name}.bias", module.axes[:1], layout))
    return slots


def _fitted(model: Checkpoint, settings: Json, family: Family) -> dict[str, Slot]:
    """The slot of each tensor that is written, once it is certain that llama.cpp loads them."""
    heading = f"The model does not fit GGUF's {family.name} architecture"
    if (depth := settings["num_hidden_layers"]) > len(model):
        raise InputError(f"{heading}: it has {len(model)} tensors, too few for {depth} layers.")
    found = slots_of([*model, *model.aliases], settings, family)
    names = {slot.gguf_name: name for name, slot in found.items()}
    dropped = {*vision_tensors(model), *filter(_RECOMPUTED.search, model)}
    present = {*names, HEAD} if settings["tie_word_embeddings"] else set(names)
    shapes = {
        name: (model[name].shape[:: -1 if slot.layout is Layout.TRANSPOSED else 1], slot)
        for name, slot in found.items()
    }
    refuse_any(
        [f"{name} has no place in it" for name in model if not (name in found or name in dropped)]
        + [f"{s.name} is missing" for s in _slots(settings, family) if s.gguf_name not in present]
        + _misshapen(shapes, settings),
        heading,
    )
    embedding, head = names[EMBEDDING], names.get(HEAD)
    if head and model.aliases.get(embedding) == head:  # stored once, under the head's name
        return {head if name == embedding else name: s for name, s in found.items() if name != head}
    if head and model.aliases.get(head) == embedding:
        del found[head]
    elif head and not family.may_untie:
        # An embedding that is already quantized can no longer be compared with its copy.
        trusted = settings["tie_word_embeddings"] and model[embedding].encoding
        if not (trusted or equal(model[embedding], model[head])):
            raise InputError(f"{heading}: llama.cpp ties its head, and {head} differs.")
        del found[head]
    return found


def _misshapen(shapes: Mapping[str, tuple[tuple[int, ...], Slot]], settings: Json) -> list[str]:
    """What is wrong with these shapes, which are in GGUF's orientation."""
    embedding = next((shape for shape, slot in shapes.values() if slot.gguf_name == EMBEDDING), ())
    sizes = dimensions(settings) | {"vocabulary": embedding[0] if embedding else 0}
    problems = []
    for name, (shape, slot) in shapes.items():
        if shape != (expected := tuple(sizes[axis] for axis in slot.axes)):
            problems.append(f"{name} is {list(shape)}, and the settings make it {list(expected)}")
        elif slot.layout is Layout.INTERLEAVED and sizes["head"] % 2:
            problems.append(f"{name} has heads of odd size, which cannot be rotated")
    return problems


def laid_out(tensor: Tensor, layout: Layout, settings: Json, undo: bool = False) -> Tensor:
    """A tensor of transformers' as llama.cpp wants it or, with `undo`, the reverse."""
    match layout:
        case Layout.SAME:
            return tensor
        case Layout.TRANSPOSED:
            return transposed(tensor)
        case Layout.PLUS_ONE:
            shift = np.float32(-1 if undo else 1)
            return replace(tensor.astype(FLOAT32), read=lambda rows: tensor.values(rows) + shift)
        case Layout.INTERLEAVED:
            halves = np.arange(tensor.shape[0]).reshape(-1, 2, settings["head_dim"] // 2)
            order = halves.transpose(0, 2, 1).ravel()
            return take_rows(tensor, np.argsort(order) if undo else order)
