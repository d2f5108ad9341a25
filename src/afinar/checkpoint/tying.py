"""Models whose head is their embedding, stored once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from afinar.checkpoint.mapping import Checkpoint
from afinar.checkpoint.names import embedding_name, head_name
from afinar.checkpoint.side_files import CONFIG
from afinar.checkpoint.views import equal

HEAD = "lm_head.weight"


def is_tied(model: Checkpoint) -> bool:
    """Whether the model stores no head and uses its embedding as one."""
    # Old configs omit the flag when it is true, which was then the default.
    flag = model.config.get("tie_word_embeddings", True)
    return bool(flag and embedding_name(model) and not head_name(model))


def settle_tie(model: Checkpoint) -> Checkpoint:
    """A model whose config says tied and that also stores a head, as only one of the two."""
    embedding, head = embedding_name(model), head_name(model)
    if not (embedding and head and model.config.get("tie_word_embeddings")):
        return model
    if not equal(model[embedding], model[head]):
        return replace(model, files=model.files.updating(CONFIG, {"tie_word_embeddings": False}))
    tensors = {name: tensor for name, tensor in model.items() if name != head}
    return replace(model, tensors=tensors, ties={**model.ties, head: embedding})


def untie(model: Checkpoint, head: str = HEAD) -> Checkpoint:
    """The same function with a head of its own, so that head and embedding can part ways."""
    embedding = embedding_name(model)
    if embedding is None or not is_tied(model):
        return model
    files = model.files
    if CONFIG in files:
        files = files.updating(CONFIG, {"tie_word_embeddings": False})
    return replace(model, tensors={**model, head: model[embedding]}, files=files)


def shared_storage(state: Mapping[str, Any]) -> dict[str, str]:
    """The ties of a torch state dict: each further name of some memory, with the first."""
    owners: dict[object, str] = {}
    ties = {}
    for name, tensor in state.items():
        if hasattr(tensor, "data_ptr") and tensor.data_ptr():  # an empty one has no memory
            view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if owners.setdefault(view, name) != name:
                ties[name] = owners[view]
    return ties
