"""Measuring what a fine-tune changed, and holding it as the tensors of a PEFT adapter."""

import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from afinar import progress
from afinar.adapters import experts
from afinar.adapters.classifiers import CLASSIFIER_SUFFIX, is_classifier
from afinar.adapters.config import new_config
from afinar.adapters.folding import KEY_PREFIX
from afinar.adapters.names import CLASSIFIER_HEAD, as_loaded
from afinar.checkpoint import Array, Checkpoint, Json, Tensor
from afinar.checkpoint.dtypes import is_float
from afinar.checkpoint.experts import stacked_tensors
from afinar.checkpoint.layers import is_conv1d, is_linear
from afinar.checkpoint.names import embedding_name, split_layer
from afinar.checkpoint.overlapping import overlapping
from afinar.checkpoint.scheduler import parallel_map
from afinar.checkpoint.tying import HEAD, is_tied
from afinar.checkpoint.views import equal
from afinar.codecs.stacks import split
from afinar.errors import InputError, refuse_any
from afinar.extraction.svd import Factors, factorize

_TASKS = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", CLASSIFIER_SUFFIX: "SEQ_CLS"}
_OF_EXPERTS = ".experts."
"""These are parts of one module, which PEFT cannot both adapt and save whole."""

_one_blas_thread = overlapping(lambda: threadpool_limits(1, "blas"))
"""Threads of BLAS's own would crowd ours, and make the bytes depend on their number."""


@dataclass(frozen=True)
class Change:
    """How one of the fine-tune's tensors differs from the base's."""

    energy: float | None
    """The sum of the squared differences. None if the two cannot be subtracted."""
    factors: Factors | None = None
    """For a linear layer: [outputs, rank] and [rank, inputs]. For experts, stacks of those."""


def adaptable(model: Checkpoint, base: Checkpoint, rank: int) -> list[str]:
    """The weights that can have a low-rank update. Refuses models whose layers do not match."""
    both = {**base, **model}
    stacks = {*stacked_tensors(model), *stacked_tensors(base)}
    linear = [name for name, tensor in both.items() if is_linear(name, tensor) or name in stacks]
    shapes = {
        name: [list(m[name].shape) if name in m else "absent" for m in (model, base)]
        for name in linear
    }
    misfits = {name: pair for name, pair in shapes.items() if pair[0] != pair[1]}
    refuse_any(
        [f"{name} is {a} and {b}" for name, (a, b) in misfits.items() if split_layer(name)],
        f"{model.name} and {base.name} have different layers",
        "An adapter needs the base that the fine-tune was trained from.",
    )
    unfit = {*misfits, *classifier_head(model, base)}
    names = [
        name for name in linear if name in stacks or not (name in unfit or _OF_EXPERTS in name)
    ]
    if not names:
        raise InputError(f"{model.name} and {base.name} have no linear layer in common.")
    if rank > (most := max(min(model[name].shape[-2:]) for name in names)):
        raise InputError(f"No layer of {model.name} can have a rank above {most}, and {rank} is.")
    return names


def classifier_head(model: Checkpoint, base: Checkpoint) -> list[str]:
    """What a classifier's adapter must hold whole: all that lies outside the body, and a pooler
    that the base lacks."""
    if not is_classifier(model):
        return []
    bodies = {name.partition(".")[0] for name in model if split_layer(name)}
    return [
        name
        for name, tensor in model.items()
        if is_float(tensor.dtype)
        if name.partition(".")[0] not in bodies or (".pooler." in name and name not in base)
    ]


def measure(
    model: Checkpoint, base: Checkpoint, linear: Collection[str], rank: int, seed: int
) -> dict[str, Change]:
    """The tensors that differ. Each thread holds one matrix's difference at a time."""

    def change(name: str) -> Change | None:
        tuned, original = model[name], base.get(name)
        if name not in linear:
            return _compared(tuned, original)
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        count, energy, found = math.prod(tuned.shape[:-2]), 0.0, []
        for pair in zip(split(tuned, count), split(base[name], count), strict=True):
            difference = np.empty(tuned.shape[-2:], np.float32)
            energy += (own := _subtract(*pair, difference))
            oriented = difference.T if _is_across(model, name) else difference
            found.append(factorize(oriented, rank, random) if own else _zeros(oriented.shape, rank))
        if not energy:
            return None
        return Change(energy, found[0] if len(tuned.shape) == 2 else _stacked(found))

    def counted(name: str) -> Change | None:
        found = change(name)
        task.advance(model[name].nbytes)
        return found

    model.prepare()
    base.prepare()
    with _one_blas_thread(), progress.task("Factorizing", model.nbytes, "bytes") as task:
        changes = parallel_map(counted, list(model))
    return {name: change for name, change in zip(model, changes, strict=True) if change}


def placeholders(model: Checkpoint, linear: Collection[str], rank: int) -> dict[str, Change]:
    """For a dry run: the right shapes, as if every linear layer and nothing else had changed."""
    changes = {}
    for name in linear:
        *stack, tall, wide = model[name].shape
        shape = (*stack, wide, tall) if _is_across(model, name) else model[name].shape
        changes[name] = Change(None, _zeros(shape, rank))
    return changes


def _is_across(model: Checkpoint, name: str) -> bool:
    is_stack = len(model[name].shape) == 3
    return experts.is_mistaken(model) if is_stack else is_conv1d(name, model.config)


def _zeros(shape: tuple[int, ...], rank: int) -> Factors:
    *stack, outputs, inputs = shape
    left = np.zeros((*stack, outputs, rank), np.float32)
    return Factors(left, np.zeros((*stack, rank, inputs), np.float32), 0.0)


def _stacked(each: Sequence[Factors]) -> Factors:
    left, right = np.stack([f.left for f in each]), np.stack([f.right for f in each])
    return Factors(left, right, sum(factors.energy for factors in each))


def _compared(tuned: Tensor, original: Tensor | None) -> Change | None:
    if original is None or original.shape != tuned.shape:
        return Change(None)
    if equal(tuned, original):
        return None
    return Change(_subtract(tuned, original) if is_float(tuned.dtype) else None)


def _subtract(tuned: Tensor, original: Tensor, out: Array | None = None) -> float:
    """The energy of the difference, which also goes into `out`."""

    def tile(rows: slice) -> float:
        place = None if out is None else out[rows]
        difference = np.subtract(tuned.values(rows), original.values(rows), out=place)
        return float(np.vecdot(difference, difference).sum(dtype=np.float64))

    return sum(tuned.map_tiles(tile))


def savable(model: Checkpoint, names: Collection[str]) -> list[str]:
    """Those of `names` that PEFT can store whole: the tensors of modules with none inside."""
    parents = {
        module.rsplit(".", up)[0]
        for module in map(_module, model)
        for up in range(1, module.count(".") + 1)
    }
    parents.add("")  # the model itself
    return [name for name in names if _module(name) not in parents and _OF_EXPERTS not in name]


def assemble(
    model: Checkpoint, factors: Mapping[str, Factors], whole: Collection[str], rank: int
) -> tuple[dict[str, Tensor], Json]:
    """The adapter's tensors and config. Its scale is 1."""
    embedding, classes = embedding_name(model) or "", model.config.get("architectures") or ()
    if is_tied(model) and any(name.endswith("ForConditionalGeneration") for name in classes):
        model = replace(model, ties={HEAD: embedding, **model.ties})
    model = model.listing(alias for alias, name in model.aliases.items() if name in whole)
    stacks = {name for name, each in factors.items() if each.left.ndim == 3}
    adapted = {_module(name) for name in factors.keys() - stacks}
    shared = {alias for alias, name in model.ties.items() if name in whole}
    saved = {_module(name) for name in (*whole, *shared)} - adapted
    # PEFT saves a classifier's head as one module, and cannot also save the parts of it.
    listed = {head[0] if (head := CLASSIFIER_HEAD.match(module)) else module for module in saved}
    biases = [name for name in whole if _module(name) in adapted]

    loaded = partial(as_loaded, model_type=model.config.get("model_type", ""))
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.items():
        key = KEY_PREFIX + loaded(_module(name))
        if name in factors:
            a, b = Tensor.of(factors[name].right, name), Tensor.of(factors[name].left, name)
            if name in stacks:
                key = KEY_PREFIX + loaded(experts.wrapper_of(name, stacks))
                a, b = experts.packed(a, b)
            tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
        elif name in biases:
            tensors[f"{key}.base_layer.bias"] = tensor
        elif _module(name) in saved:
            tensors[KEY_PREFIX + loaded(name)] = tensor.astype(tensor.dtype)

    config = new_config(
        rank=rank,
        alpha=rank,
        targets={loaded(module) for module in adapted},
        modules={loaded(_module(name)) for name in model},
        fan_in_fan_out=any(is_conv1d(name, model.config) for name in factors),
        parameters=set(map(loaded, stacks)),
        mixture=set(map(loaded, stacked_tensors(model))),
    )
    if is_tied(model) and embedding in whole and not is_classifier(model):
        config["ensure_weight_tying"] = True  # the head has another name, as BERT's has
    return tensors, config | {
        "task_type": _task_type(model),
        "bias": "lora_only" if biases else "none",
        "modules_to_save": sorted(map(loaded, listed)) or None,
    }


def _task_type(model: Checkpoint) -> str | None:
    classes = map(str, model.config.get("architectures") or ())
    return next((_TASKS[end] for name in classes for end in _TASKS if name.endswith(end)), None)


def _module(name: str) -> str:
    return name.rpartition(".")[0]
