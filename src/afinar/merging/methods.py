"""The merge methods: a row each, with the parameters that it reads and their defaults."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from afinar.checkpoint import Reader, Tensor
from afinar.errors import InputError, choose
from afinar.merging import selective, sparsifiers, spherical, task_vectors
from afinar.merging.operands import Operands, Parameters, normalised, weighted_sum
from afinar.merging.task_vectors import Terms

HIERARCHICAL = "hierarchical"


@dataclass(frozen=True)
class Method:
    merge: Callable[[Operands], Reader]
    base: Literal["required", "optional", "unused"]
    own: Parameters = field(default_factory=dict)
    """Parameters that each model has for itself. A default of None means that there is none."""
    shared: Parameters = field(default_factory=dict)
    fewest: int = 1
    """The fewest and most models that it takes, besides a base that it uses."""
    most: float = math.inf
    random: bool = False
    elects: bool = False
    terms: Callable[[Operands], Terms] | None = None
    """For a method that is a weighted sum of fixed terms, and so can have its weights tuned."""

    @property
    def parameters(self) -> Parameters:
        return {**self.own, **self.shared}


def _linear(operands: Operands) -> Reader:
    weights = normalised(operands.weights) if operands.shared["normalize"] else operands.weights
    return weighted_sum(operands.models, lambda: weights)


def _passthrough(operands: Operands) -> Reader:
    [model], [own] = operands.models, operands.own
    return model.read if own["scale"] == 1 else lambda rows: model.values(rows) * own["scale"]


def _summing(
    terms: Callable[[Operands], Terms], own: Parameters, shared: Parameters, random: bool = False
) -> Method:
    def merge(operands: Operands) -> Reader:
        return task_vectors.combine(terms(operands), operands.weights, operands.shared)

    shared = {**shared, "lambda": 1.0}
    return Method(merge, "required", {**_WEIGHT, **own}, shared, random=random, terms=terms)


def _family(
    sparsify: sparsifiers.Sparsifier,
    own: Parameters,
    *,
    elect: bool,
    normalize: bool = False,
    rescale: bool = False,
) -> Method:
    method = _summing(
        partial(task_vectors.sparsified, sparsify=sparsify, elect=elect),
        own,
        {"normalize": normalize, "rescale": rescale},
        random=sparsify in (sparsifiers.at_random, sparsifiers.by_rank),
    )
    return replace(method, elects=elect)


_WEIGHT = {"weight": 1.0}
_DARE = {"density": 0.5}
_DELLA = {"density": 0.5, "epsilon": 0.15}
_BREADCRUMBS = {"density": 0.9, "gamma": 0.01}

METHODS = {
    "linear": Method(
        _linear, "unused", _WEIGHT, {"normalize": True}, fewest=2, terms=task_vectors.whole_models
    ),
    "slerp": Method(spherical.slerp, "unused", {}, {"t": 0.5}, fewest=2),
    "nuslerp": Method(
        spherical.nuslerp,
        "optional",
        _WEIGHT,
        {"nuslerp_flatten": True, "nuslerp_row_wise": False},
        fewest=2,
        most=2,
    ),
    "multislerp": Method(
        spherical.multislerp, "optional", _WEIGHT, {"normalize_weights": True, "eps": 1e-8}
    ),
    "karcher": Method(spherical.karcher, "unused", {}, {"max_iter": 10, "tol": 1e-5}, fewest=2),
    "task_arithmetic": _summing(
        partial(task_vectors.sparsified, sparsify=None, elect=False), {}, {"normalize": False}
    ),
    "ties": _family(sparsifiers.largest, {"density": 0.2}, elect=True, normalize=True),
    "dare": _summing(task_vectors.dare, _DARE, {"normalize": True}, random=True),
    "dare_linear": _family(sparsifiers.at_random, _DARE, elect=False, rescale=True),
    "dare_ties": _family(sparsifiers.at_random, _DARE, elect=True, rescale=True),
    "della": _family(sparsifiers.by_rank, _DELLA, elect=True, normalize=True, rescale=True),
    "della_linear": _family(sparsifiers.by_rank, _DELLA, elect=False, rescale=True),
    "breadcrumbs": _family(sparsifiers.band, _BREADCRUMBS, elect=False),
    "breadcrumbs_ties": _family(sparsifiers.band, _BREADCRUMBS, elect=True),
    "sce": Method(selective.sce, "required", {}, {"select_topk": 1.0}),
    "model_stock": Method(spherical.model_stock, "required", {}, {"filter_wise": False}, fewest=2),
    "nearswap": Method(selective.nearswap, "required", {}, {"t": None}, most=1),
    "arcee_fusion": Method(selective.arcee_fusion, "required", most=1),
    "ram": Method(selective.ram, "required", {}, {"epsilon": 1e-5}),
    "ramplus_tl": Method(selective.ram, "required", {}, {"epsilon": 1e-5, "r": 0.1, "alpha": 0.2}),
    "passthrough": Method(_passthrough, "unused", {"scale": 1.0}, most=1),
}


def find_method(name: str, leaf: str | None = None) -> Method:
    choose({**METHODS, HIERARCHICAL: None}, name, "merge method")
    if name != HIERARCHICAL:
        if leaf is not None:
            raise InputError(f"A leaf method applies only to {HIERARCHICAL}, not to {name}.")
        return METHODS[name]
    if leaf is None:
        raise InputError(f"{HIERARCHICAL} needs a leaf method for each pair, such as --leaf slerp.")
    method = choose(METHODS, leaf, "leaf method")
    if method.most < 2:
        raise InputError(f"{leaf} cannot be a leaf method: it does not merge a pair of models.")
    return replace(
        method,
        merge=partial(_hierarchical, method),
        own={},
        shared={key: value for key, value in method.parameters.items() if key != "weight"},
        fewest=2,
        most=math.inf,
        terms=None,
    )


def _hierarchical(leaf: Method, operands: Operands) -> Reader:
    """Split at ⌊n/2⌋, merge each half the same way, then merge the two with equal weights."""
    own = {key: operands.shared.get(key, default) for key, default in leaf.own.items()}

    def tree(models: Sequence[Tensor], stream: str) -> Tensor:
        if len(models) == 1:
            return models[0]
        half = len(models) // 2
        pair = [tree(models[:half], f"{stream}/left"), tree(models[half:], f"{stream}/right")]
        node = replace(operands, models=pair, own=[own, own], stream=stream)
        return node.result(leaf.merge(node), f"The merge of {models[0].label}")

    return tree(operands.models, operands.stream).read
