"""A pretrained model as a sequence classifier: its body, a new head, and a config that says so."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from afinar.adapters.record import read_record
from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.side_files import CONFIG, GENERATION_CONFIG, dump_json, is_of_modules
from afinar.errors import InputError

CLASSIFIER_SUFFIX = "ForSequenceClassification"

_TASK = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")
_LAST_LAYER = re.compile(r"(classifier|score|classification_head)(\.out_proj)?\.weight")
_PRETRAINED_HEADS = {"modernbert": "head."}
"""The part of a pretraining head that a family's classifier goes on using."""
_POOLING = ("bert", "albert", "deberta", "deberta-v2")
"""Families whose classifier has a pooler, which their masked language model lacks."""


def is_classifier(model: Checkpoint) -> bool:
    return any(name.endswith(CLASSIFIER_SUFFIX) for name in model.config.get("architectures") or ())


def labels_of(model: Checkpoint) -> list[str]:
    """A classifier's labels, in the order of its outputs; none if its config names none."""
    named = model.config.get("id2label") or {}
    return [str(named[index]) for index in sorted(named, key=int)] if is_classifier(model) else []


def chooses_one_label(classifier: Checkpoint) -> bool:
    """And so is neither a regressor nor one that gives a row several labels."""
    config = classifier.config
    outputs = len(config.get("id2label") or ()) or config.get("num_labels")
    return outputs != 1 and config.get("problem_type") in (None, "single_label_classification")


def last_layer(names: Iterable[str]) -> str | None:
    """The weight of a classifier that has a row for each label."""
    return next(filter(_LAST_LAYER.fullmatch, names), None)


def with_saved_head(
    base: Checkpoint, adapter: Checkpoint, body: str, saved: Mapping[str, Tensor]
) -> Checkpoint:
    """The classifier that an adapter was trained as. `saved` are the tensors that it has whole."""
    last = saved.get(last_layer(saved) or "")
    labels = read_record(adapter).labels or labels_of(base)
    if last is None and not labels:
        raise InputError(f"{adapter.name} is for a classifier, but has no head to put on its base.")
    if (
        is_classifier(base)
        and labels == labels_of(base)
        and (not last or last.height == len(labels))
    ):
        fitting = (name for name in saved if name in base and saved[name].shape == base[name].shape)
        head = {name: saved[name].astype(base[name].dtype) for name in fitting}
        return replace(base, tensors={**base, **head})
    if last and last.height != len(labels):  # PEFT records no labels
        labels = [f"LABEL_{index}" for index in range(last.height)]
    family = base.config.get("model_type", "")
    if family in _POOLING and not any("pooler." in name for name in (*base, *saved)):
        raise InputError(
            f"{adapter.name} was trained on a random pooler, which neither it nor {base.name} "
            "holds. Train it again with the pooler among PEFT's modules_to_save."
        )
    start = "" if is_classifier(base) else _PRETRAINED_HEADS.get(family, body)
    kept = {n: t for n, t in base.items() if n.startswith(start) and not n.startswith(body)}
    return as_classifier(base, body, kept | dict(saved), labels)


def as_classifier(
    model: Checkpoint, body: str, head: Mapping[str, Tensor], labels: Sequence[str]
) -> Checkpoint:
    """`body` is the prefix of the tensors that stay, such as `distilbert.`. A head that the model
    was pretrained with lies outside it, and is dropped."""
    has_prefix = any(name.startswith(body) for name in model)
    tensors = {
        name if has_prefix else body + name: tensor
        for name, tensor in model.items()
        if name.startswith(body) or not (has_prefix or name in head)
    }
    family = _TASK.sub("", next(iter(model.config.get("architectures") or ()), ""))
    outdated = ("num_labels", "_num_labels", "problem_type")
    config = {key: value for key, value in model.config.items() if key not in outdated} | {
        "architectures": [family + CLASSIFIER_SUFFIX],
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }
    modules = list(filter(is_of_modules, model.files))  # they would make embeddings of its states
    dropped = dict.fromkeys([GENERATION_CONFIG, *modules])
    return replace(
        model,
        tensors={**tensors, **head},
        files=model.files.replacing({**dropped, CONFIG: dump_json(config)}),
        ties={},
        container=None,
        left_out=(*model.left_out, *modules),
    )
