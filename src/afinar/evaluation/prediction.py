"""The outputs of classifiers and regressors, in one order of labels for all."""

from collections.abc import Sequence

import numpy as np
import torch

from afinar import progress
from afinar.checkpoint import Array, Checkpoint
from afinar.data.labels import class_of, meaning
from afinar.data.packing import pack, passes
from afinar.data.store import Examples
from afinar.errors import AfinarError, InputError
from afinar.evaluation.comparison import class_names
from afinar.nn.loading import load_config
from afinar.nn.network import build_network
from afinar.nn.precision import Compute


def output_names(model: Checkpoint) -> list[str]:
    """A classifier's labels. A regressor has one output, and no labels."""
    config = load_config(model)
    if config.num_labels == 1:
        return []
    if config.problem_type not in (None, "single_label_classification"):
        raise InputError(
            f"{model.name} gives several answers for a row ({config.problem_type}), and predict "
            "takes models that give one label or one number."
        )
    return class_names(model) or []


def label_orders(models: Sequence[Checkpoint], names: Sequence[list[str]]) -> list[list[int]]:
    """For each model, the output that stands for each of the first model's labels."""
    for model, own in zip(models, names, strict=True):
        if len(set(own)) < len(own):
            raise InputError(f"{model.name} has two outputs with one name: {', '.join(own)}.")
        if len(own) != len(names[0]) or set(map(meaning, own)) != set(map(meaning, names[0])):
            raise InputError(
                f"{models[0].name} {_gives(names[0])}, and {model.name} {_gives(own)}, so they "
                "cannot vote together. If they mean the same, make their configs' id2label agree."
            )
    return [[class_of(name, own) for name in names[0]] or [0] for own in names]


def _gives(names: list[str]) -> str:
    return f"has the labels {names}" if names else "is a regressor"


@torch.no_grad()
def outputs(model: Checkpoint, examples: Examples, compute: Compute) -> Array:
    """[rows, outputs]. Rows run in order of length, so that little work goes to padding."""
    model.prepare()
    network, order = build_network(model, compute), np.argsort(examples.lengths, kind="stable")
    parts: list[Array] = []
    with progress.task(f"Predicting with {model.name}", len(examples), "rows") as task:
        for group in passes(examples.select(order)):
            parts += [logits.cpu().numpy() for logits in network.logits(pack(group))]
            task.advance(len(group))
    found: Array = np.concatenate(parts)[np.argsort(order)]
    if not np.isfinite(found).all():
        raise AfinarError(f"{model.name} gives NaN or infinite outputs in {compute.name}.")
    return found
