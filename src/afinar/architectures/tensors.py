"""A model's tensors under GGUF's names and in its layout, and back."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from afinar.architectures import omissions
from afinar.architectures.families import family_of
from afinar.architectures.family import Family, Head, Storage
from afinar.architectures.layouts import TRANSPOSED, Shape
from afinar.architectures.settings import of_config
from afinar.architectures.slots import Slot, bias_of, slots, weights_in
from afinar.checkpoint import Checkpoint, Json, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.views import equal, reshaped, split_rows
from afinar.errors import InputError, refuse_any

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|language_model\.|model\.|transformer\.|bert\.)*")
_OLD_NORMS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
"""Tensors that llama.cpp's converter may store end to end, under one name."""


@dataclass(frozen=True)
class Placement:
    """Where a tensor goes in a GGUF file."""

    gguf_names: tuple[str, ...]
    """Several if its rows are split among them."""
    transposed: bool = False
    storage: Storage = Storage.ANY
    expert: int | None = None
    """Its place in the stack, where each expert has a tensor of its own."""
    regrouped: tuple[int, int] | None = None
    """Set if the file has its columns as `views.regrouped` orders them."""

    @property
    def gguf_name(self) -> str:
        return self.gguf_names[0]


def placements(model: Checkpoint) -> dict[str, Placement]:
    """The place of each tensor that goes into a GGUF file. Refuses a model that cannot go."""
    family = family_of(model.config)
    return {
        name: _placement(slot, index)
        for slot, names in _fitted(model, of_config(model.config, family), family)
        for index, name in enumerate(names)
        if name in model
    }


def _placement(slot: Slot, index: int) -> Placement:
    layouts = slot.weight.layouts
    groups = next((layout.groups(slot.settings) for layout in layouts if layout.groups), (1, 1))
    return Placement(
        tuple(slot.gguf_shapes),
        TRANSPOSED in layouts,
        slot.storage,
        index if slot.is_stack else None,
        None if 1 in groups else groups,
    )


def to_gguf(model: Checkpoint, settings: Json, family: Family) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    for slot, names in _fitted(model, settings, family):
        tensors = [model[name] for name in names]
        if len(types := {t.stored_as for t in tensors}) > 1 and any(t.encoding for t in tensors):
            raise InputError(
                f"A GGUF file stacks {slot.label} in one tensor of one type, and these are "
                f"{', '.join(sorted(types))}."
            )
        for name, tensor in slot.to_gguf(tensors).items():
            stored[name] = tensor.astype(FLOAT32) if slot.storage is Storage.FLOAT32 else tensor
    if family.head is Head.REQUIRED:
        stored.setdefault(HEAD, stored[EMBEDDING])
    return stored


def from_gguf(stored: Mapping[str, Tensor], settings: Json, family: Family) -> dict[str, Tensor]:
    expected = slots(settings, family, lambda slot: sum(n in stored for n in slot.gguf_shapes))
    used = [slot for slot in expected if slot.is_used]
    shapes = {name: shape for slot in used for name, shape in slot.gguf_shapes.items()}
    known = {name for slot in expected for name in slot.gguf_shapes}
    stored = {name: _as_vector(t, shapes.get(name)) for name, t in _parted(stored, shapes).items()}
    refuse_any(
        [f"{name} has no place in it" for name in stored if name not in known]
        + [f"{name} is missing" for name in shapes if name not in stored and name != HEAD]
        + _misshapen(stored, {name: shapes[name] for name in stored if name in shapes}),
        f"its tensors do not fit the {family.name} architecture",
    )
    weights: dict[str, Tensor] = {}
    for slot in used:
        if all(name in stored for name in slot.gguf_shapes):
            weights |= slot.from_gguf([stored[name] for name in slot.gguf_shapes])
    return weights


def _as_vector(tensor: Tensor, shape: Shape | None) -> Tensor:
    """ggml does not tell a vector from a matrix of one row, and files have either."""
    return reshaped(tensor, shape) if shape and tensor.shape == (1, *shape) else tensor


def _parted(stored: Mapping[str, Tensor], shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    """With each joined tensor cut into the parts that are expected, if it has their rows."""
    parted = dict(stored)
    for name, tensor in stored.items():
        role = name.split(".")[-2] if "." in name else name
        parts = [name.replace(role, part) for part in _JOINED.get(role, ())]
        if name in shapes or not parts or any(p in stored or p not in shapes for p in parts):
            continue
        is_bias = len(tensor.shape) == 1
        rows = [shapes[part][-2:][0] for part in parts]
        if tensor.shape and sum(rows) == tensor.shape[-2:][0]:
            pieces = split_rows(reshaped(tensor, (*tensor.shape, 1)) if is_bias else tensor, rows)
            pieces = [reshaped(piece, piece.shape[:1]) if is_bias else piece for piece in pieces]
            del parted[name]
            parted |= zip(parts, pieces, strict=True)
    return parted


def with_same_input(gguf_name: str) -> list[str]:
    """The name, and those that its rows have in files that join or split them otherwise."""
    start, role, end = re.split(r"(\w+)(?=\.\w+$)", gguf_name)
    joined = [whole for whole, parts in _JOINED.items() if role in parts]
    return [start + each + end for each in (role, *joined, *_JOINED.get(role, ()))]


def implied_settings(stored: Mapping[str, Tensor], settings: Json, family: Family) -> Json:
    """What a config says, and a GGUF file shows only by the tensors that it has."""
    rows = {re.sub(r"^blk\.\d+", "blk.{layer}", name) for name in stored}
    rows |= {"blk.{layer}.attn_q.bias"} if "blk.{layer}.attn_qkv.bias" in rows else set()
    switches: Json = {}
    for trait in family.traits:
        switches |= trait.infer(settings, set(stored))
    for weight in weights_in(family.weights):
        if isinstance(weight.when, str):
            switches[weight.when] = switches.get(weight.when) or weight.gguf in rows
        if isinstance(weight.bias, str):
            switches[weight.bias] = switches.get(weight.bias) or bias_of(weight).gguf in rows
    return {
        "vocab_size": stored[EMBEDDING].height if EMBEDDING in stored else 0,
        "tie_word_embeddings": HEAD not in stored,
        **switches,
    }


def slots_of(names: Collection[str], settings: Json, family: Family) -> dict[str, Slot]:
    """The slot of each name that has one, whatever wrapper's prefix the name has or lacks."""
    given = {_bare(name): name for name in names}
    found = slots(settings, family, lambda slot: _bare(slot.names[0]) in given)
    return {given[bare]: slot for slot in found for bare in map(_bare, slot.names) if bare in given}


def _bare(name: str) -> str:
    for old, new in _OLD_NORMS.items():
        name = name.replace(old, new)
    return _WRAPPERS.sub("", name)


def _fitted(model: Checkpoint, settings: Json, family: Family) -> list[tuple[Slot, list[str]]]:
    """Each slot that is written, with the model's names for its tensors, once it is certain that
    llama.cpp loads them."""
    heading = f"The model does not fit GGUF's {family.name} architecture"
    if (depth := settings["num_hidden_layers"]) > len(model):
        raise InputError(f"{heading}: it has {len(model)} tensors, too few for {depth} layers.")
    given = {_bare(name): name for name in (*model, *model.aliases)}
    embedding = given.get(_bare(weights_in(family.weights)[0].name))
    settings = settings | {"vocab_size": model[embedding].height if embedding else 0}

    def fit(slot: Slot) -> int:
        name = given.get(_bare(slot.label.replace("*", "0")))
        return 0 if name is None else 1 + (model[name].shape == slot.shape)

    found, missing, placed = [], [], set(omissions.of(model, settings))
    for slot in slots(settings, family, fit):
        names = [given.get(_bare(name), "") for name in slot.names]
        placed.update(names)
        if slot.is_used and all(names):
            found.append((slot, names))
        elif slot.is_used and not (HEAD in slot.gguf_shapes and settings["tie_word_embeddings"]):
            missing += [own for own, name in zip(slot.names, names, strict=True) if not name]
    refuse_any(
        [f"{name} has no place in it" for name in model if name not in placed]
        + [f"{name} is missing" for name in missing]
        + _misshapen(model, {name: slot.shape for slot, names in found for name in names}),
        heading,
    )
    assert embedding, "or it would be missing"
    head = next((names[0] for slot, names in found if HEAD in slot.gguf_shapes), None)
    headless = [(slot, names) for slot, names in found if names != [head]]
    if head is None or model.aliases.get(head) == embedding:
        return headless
    if model.aliases.get(embedding) == head:  # stored once, under the head's name
        return [(slot, [head] if names == [embedding] else names) for slot, names in headless]
    if family.head is Head.TIED:
        # An embedding that is already quantized can no longer be compared with its copy.
        trusted = settings["tie_word_embeddings"] and model[embedding].encoding
        if not (trusted or equal(model[embedding], model[head])):
            raise InputError(f"{heading}: llama.cpp ties its head, and {head} differs.")
        return headless
    return found


def _misshapen(tensors: Mapping[str, Tensor], shapes: Mapping[str, Shape]) -> list[str]:
    return [
        f"{name} is {list(tensors[name].shape)}, and the settings make it {list(shape)}"
        for name, shape in shapes.items()
        if tensors[name].shape != shape
    ]
