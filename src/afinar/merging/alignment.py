"""Giving the inputs of a merge the same tensor names."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.names import head_name, match_prefix
from afinar.checkpoint.tying import settle_tie, untie
from afinar.errors import InputError
from afinar.formats.huggingface import expert_layouts


def align_names(models: Sequence[Checkpoint], merged: int) -> list[Checkpoint]:
    """The models under one set of names, each listing whatever another does not tie as it does.

    The names are those that go with the result's config. Only the first `merged` models have a
    say: the rest just lend a tokenizer.
    """
    lead = next((model for model in models[:merged] if model.config), models[0])
    aligned = [settle_tie(model if model is lead else _renamed(model, lead)) for model in models]
    if head := next(filter(None, map(head_name, aligned[:merged])), None):
        aligned = [untie(model, head) for model in aligned]
    listed = {name for model in aligned[:merged] for name in model}
    ties = Counter(alias for alias, _ in {t for m in aligned[:merged] for t in m.aliases.items()})
    listed |= {alias for alias, owners in ties.items() if owners > 1}
    return [model.listing(name for name in model.aliases if name in listed) for model in aligned]


def _renamed(model: Checkpoint, lead: Checkpoint) -> Checkpoint:
    model = expert_layouts.like(model, lead)
    names = match_prefix({**model, **model.aliases}, {**lead, **lead.aliases})
    if names:
        old, new = next(iter(names.items()))
        note = f"{model.name}'s names were matched to {lead.name}'s, such as {old} to {new}."
        model = replace(
            model,
            tensors={names.get(name, name): tensor for name, tensor in model.items()},
            ties={names.get(a, a): names.get(name, name) for a, name in model.aliases.items()},
            warnings=(*model.warnings, note),
        )
    if not any(name in lead for name in model):
        examples = " and ".join(next(iter(m), "nothing") for m in (lead, model))
        raise InputError(
            f"{lead.name} and {model.name} have no tensor name in common: they start with "
            f"{examples}."
        )
    return model
