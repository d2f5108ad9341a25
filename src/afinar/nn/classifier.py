"""Putting a classifier's head on a pretrained model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from afinar.adapters.classifiers import as_classifier
from afinar.checkpoint import Checkpoint, Tensor
from afinar.errors import InputError
from afinar.nn.loading import BUILDING, CLASSIFIERS, load_config, stored_names


def with_head(
    model: Checkpoint, labels: Sequence[str], outputs: list[int] | None, seed: int
) -> tuple[Checkpoint, list[str]]:
    """The model as a classifier of these labels, and the names of its head's parameters.

    What the model has of that head is kept: its last layer too, if `outputs` gives each label's.
    """
    skeleton, larger = (_skeleton(model, len(labels) + more) for more in (0, 1))
    stored = stored_names(model, skeleton)
    body, random = f"{skeleton.base_model_prefix}.", np.random.default_rng(seed)
    head = {}
    for name, parameter in skeleton.named_parameters():
        if name.startswith(body) and (name in stored or ".pooler." not in name):
            continue
        is_last = parameter.shape != larger.get_parameter(name).shape
        if name not in stored or (is_last and outputs is None):
            values = _initial(name, tuple(parameter.shape), random)
        else:
            values = model[stored[name]].astype(np.dtype(np.float32)).numpy()
            values = values[outputs] if is_last else values
        head[name] = Tensor.of(values, name)
    used = set(stored.values())  # an encoder may also have a pooler that its classifier lacks
    tensors = {name: t for name, t in model.items() if name in used or "pooler." not in name}
    return as_classifier(replace(model, tensors=tensors), body, head, labels), list(head)


def _skeleton(model: Checkpoint, labels: int) -> Any:
    config = load_config(model)
    if type(config) not in CLASSIFIERS:
        raise InputError(f"transformers has no classifier for {model.name}'s {config.model_type}.")
    config.num_labels = labels
    with BUILDING, torch.device("meta"):
        return CLASSIFIERS[type(config)](config)


def _initial(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """As transformers starts a matrix, a norm's gain and a bias."""
    if len(shape) > 1:
        return random.normal(0, 0.02, shape).astype(np.float32)
    return np.full(shape, name.endswith("weight"), np.float32)
