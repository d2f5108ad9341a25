"""The heads of classifiers, which their pretrained base does not have."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from afinar.adapters.classifiers import is_classifier, labels_of, last_layer
from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.names import match_prefix, split_layer
from afinar.checkpoint.side_files import CONFIG, GENERATION_CONFIG
from afinar.errors import InputError
from afinar.merging.operands import Operands, Parameters, weighted_sum

_TASK_KEYS = ("architectures", "id2label", "label2id", "num_labels", "problem_type", "pad_token_id")
_UNNAMED = re.compile(r"LABEL_\d+")


def with_task_head(base: Checkpoint, models: Sequence[Checkpoint]) -> tuple[Checkpoint, list[str]]:
    """The pretrained base of classifiers, with the first one's head in place of its own; and the
    names of that head's tensors. Any other base stays as it is."""
    if is_classifier(base) or not (models and all(map(is_classifier, models))):
        return base, []
    first, renamed = models[0], match_prefix(base, models[0])
    own = {renamed.get(name, name): tensor for name, tensor in base.items()}
    body = {name: tensor for name, tensor in own.items() if name in first or split_layer(name)}
    head = {name: t for name, t in first.items() if name not in body and not split_layer(name)}
    if not body.keys() & first.keys():
        return base, []
    task = {key: first.config[key] for key in _TASK_KEYS if key in first.config}
    files = base.files.updating(CONFIG, task) if base.config else first.files
    stand_in = replace(
        base,
        tensors=body | head,
        files=files.replacing({GENERATION_CONFIG: None}),
        name=f"{base.name} with {first.name}'s head",
        ties={},
    )
    return stand_in, list(head)


def averaged(heads: Sequence[Tensor], own: Sequence[Parameters], label: str) -> Tensor:
    """The mean of heads, by the models' weights. A model that is subtracted has no share."""
    shares = np.array([max(parameters.get("weight", 1.0), 0.0) for parameters in own])
    shares = shares / shares.sum() if shares.any() else np.full(len(shares), 1 / len(shares))
    return Operands(heads, None, own, {}, "").result(weighted_sum(heads, lambda: shares), label)


def check_labels(models: Sequence[Checkpoint]) -> None:
    """A head's rows are merged by number, so each must stand for one label in all the models."""
    known: dict[int, tuple[str, Checkpoint]] = {}
    for model in models:
        for index, label in enumerate(labels_of(model)):
            if _UNNAMED.fullmatch(label) or len(labels_of(model)) == 1:
                continue
            theirs, other = known.setdefault(index, (label, model))
            if theirs.casefold() != label.casefold():
                head = (last_layer(model) or "").partition(".")[0]
                raise InputError(
                    f"Output {index} is '{theirs}' in {other.name} and '{label}' in {model.name}, "
                    f"so their heads cannot be merged. --exclude {head} keeps the first one's, and "
                    "`afinar predict` combines classifiers by their labels' names."
                )
