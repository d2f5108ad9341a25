"""Giving the inputs of a merge the same tensor names."""

from collections.abc import Sequence
from dataclasses import replace

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.names import head_name, match_prefix
from afinar.checkpoint.tying import settle_tie, untie
from afinar.errors import InputError


def align_names(models: Sequence[Checkpoint], merged: int) -> list[Checkpoint]:
    """The models under the first one's names, each listing whatever another does not tie.

    Only the first `merged` of them count as such another: the rest just lend a tokenizer.
    """
    aligned = [models[0], *(_renamed(model, models[0]) for model in models[1:])]
    aligned = [settle_tie(model) for model in aligned]
    if head := next(filter(None, map(head_name, aligned[:merged])), None):
        aligned = [untie(model, head) for model in aligned]
    listed = {name for model in aligned[:merged] for name in model}
    return [model.listing(name for name in model.aliases if name in listed) for model in aligned]


def _renamed(model: Checkpoint, lead: Checkpoint) -> Checkpoint:
    names = match_prefix(model, lead)
    if names:
        old, new = next(iter(names.items()))
        note = f"{model.name}'s names were matched to {lead.name}'s, such as {old} to {new}."
        model = replace(
            model,
            tensors={names.get(name, name): tensor for name, tensor in model.items()},
            ties={alias: names.get(name, name) for alias, name in model.aliases.items()},
            warnings=(*model.warnings, note),
        )
    if not any(name in lead for name in model):
        examples = " and ".join(next(iter(m), "nothing") for m in (lead, model))
        raise InputError(
            f"{lead.name} and {model.name} have no tensor name in common: they start with "
            f"{examples}."
        )
    return model
