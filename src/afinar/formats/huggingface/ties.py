"""Tied tensors, as transformers expects to find them."""

from dataclasses import replace

from afinar.architectures.families import FAMILIES
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.names import embedding_name
from afinar.checkpoint.side_files import CONFIG
from afinar.checkpoint.tying import HEAD, is_tied

_WITH_LM_HEAD = ("ForCausalLM", "GPT2LMHeadModel")
_USUALLY_TIED = {family.model_type: family.defaults["tie_word_embeddings"] for family in FAMILIES}


def owned_by_embedding(model: Checkpoint) -> Checkpoint:
    """A tied embedding listed under its own name, even if the file stored it as the head."""
    embedding = embedding_name([*model, *model.aliases])
    if embedding not in model.aliases:
        return model
    owner = model.aliases[embedding]
    tensors = {embedding if name == owner else name: tensor for name, tensor in model.items()}
    ties = {alias: embedding if name == owner else name for alias, name in model.aliases.items()}
    return replace(model, tensors=tensors, ties=ties | {owner: embedding})


def as_configured(model: Checkpoint) -> Checkpoint:
    """A folder records no ties but its config's, to the embedding. Other names get a copy."""
    usual = _USUALLY_TIED.get(model.config.get("model_type", ""), True)
    is_declared = CONFIG in model.files and model.config.get("tie_word_embeddings", usual)
    shared = embedding_name(model) if is_declared else None
    return model.listing(alias for alias, name in model.aliases.items() if name != shared)


def with_implied_head(model: Checkpoint) -> Checkpoint:
    """A tied language model whose head resolves, although no file names it."""
    classes = map(str, model.config.get("architectures") or ())
    embedding = embedding_name(model)
    if embedding and is_tied(model) and any(name.endswith(_WITH_LM_HEAD) for name in classes):
        return replace(model, ties={HEAD: embedding, **model.ties})
    return model
