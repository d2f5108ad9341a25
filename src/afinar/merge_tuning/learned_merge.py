"""A merge as a network whose only parameter is a table of coefficients.

Before a step the table is written into the leaves of an ordinary network, and after it their
gradients are carried back to the table. For adapters under a method that does not thin them, a
leaf is a layer's B factors side by side. Otherwise it is the whole weight, which the merge's own
code streams from the parents: the masks are the merge's, and memory does not grow with the parents.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch.nn import Parameter

from afinar.adapters.low_rank import Folded
from afinar.adapters.low_rank import Update as StoredUpdate
from afinar.checkpoint import Array, Checkpoint, Tensor
from afinar.checkpoint.views import equal
from afinar.errors import InputError, refuse_any
from afinar.merging import gradients
from afinar.merging.coefficients import Layers
from afinar.merging.methods import Method
from afinar.merging.operands import Operands, Parameters, normalised
from afinar.merging.task_vectors import Terms, combine
from afinar.nn.building import build_network
from afinar.nn.loading import skeleton_of, stored_names, to_torch
from afinar.nn.lora import Update, is_transposed, linear_shapes
from afinar.nn.network import Network
from afinar.nn.precision import Compute


class _Link(Protocol):
    """How one leaf follows from its layer's weights and lambda."""

    @property
    def leaf(self) -> Parameter: ...

    def values(self, weights: Array, shared: Parameters) -> torch.Tensor: ...

    def gradient(self, weights: Array, shared: Parameters, upstream: torch.Tensor) -> Array: ...


@dataclass(frozen=True)
class _Whole:
    leaf: Parameter
    operands: Operands
    terms: Terms

    def values(self, weights: Array, shared: Parameters) -> torch.Tensor:
        read = combine(self.terms, weights, shared)
        return to_torch(self.operands.result(read, "A merged tensor"), torch.float32)

    def gradient(self, weights: Array, shared: Parameters, upstream: torch.Tensor) -> Array:
        by_entry = Tensor.of(upstream.cpu().numpy(), "A gradient")
        return gradients.gradient(self.terms, weights, shared, by_entry)


@dataclass(frozen=True)
class _LowRank:
    leaf: Parameter
    b: torch.Tensor
    """[outputs, the sum of the ranks], with each adapter's scale multiplied in."""
    owners: Array
    """The model that each column is from."""

    def values(self, weights: Array, shared: Parameters) -> torch.Tensor:
        factors = shared["lambda"] * (normalised(weights) if shared["normalize"] else weights)
        return self.b * torch.from_numpy(factors[self.owners]).float()

    def gradient(self, weights: Array, shared: Parameters, upstream: torch.Tensor) -> Array:
        by_column = (upstream.cpu() * self.b).sum(0).numpy()
        products = np.bincount(self.owners, by_column, len(weights))
        return gradients.from_products(products, weights, shared)


class LearnedMerge(torch.nn.Module):
    """A coefficient is its first value times exp(gain).

    So it keeps its sign, weights that are normalised cannot come to sum to 0, and one learning
    rate suits coefficients of any size. Lambda is learnt only where normalising fixes the scale.
    """

    def __init__(
        self, merged: Checkpoint, method: Method, operands: Mapping[str, Operands], compute: Compute
    ) -> None:
        """`operands` are those of `merged`'s tensors, all with the same parameters."""
        super().__init__()
        first = next(iter(operands.values()))
        self.layers, self._shared = Layers.of(merged), first.shared
        start = [*first.weights, first.shared.get("lambda", 1.0)]
        self._start = np.tile(start, (len(self.layers.rows), 1))
        self._learns_lambda = first.shared["normalize"] and "lambda" in first.shared
        network, links = _build(merged, method, operands, compute)
        self._hidden = [network]  # in a list, so that its leaves are not among the parameters
        self._links = [(self.layers.row_of(name), link) for name, link in links.items()]
        self._written: Array | None = None
        self.low_rank = all(isinstance(link, _LowRank) for link in links.values())
        self.gains = Parameter(torch.zeros(self._start.shape, device=compute.device))

    @property
    def table(self) -> Array:
        """A row for each layer: each model's weight, then lambda."""
        return np.asarray(self._start * np.exp(self.gains.detach().cpu().numpy()))

    @torch.no_grad()
    def network(self) -> Network:
        """The merge at the present coefficients."""
        table = self.table
        if self._written is None or not np.array_equal(table, self._written):
            for row, link in self._links:
                link.leaf.copy_(link.values(*self._settings(table[row])))
            self._written = table
        return self._hidden[0]

    def pull_back(self) -> None:
        """Turn the gradients that the network's leaves have gathered into the gains'."""
        table = self.table
        total = np.zeros_like(table)
        for row, link in self._links:
            if link.leaf.grad is not None:
                total[row] += link.gradient(*self._settings(table[row]), link.leaf.grad)
                link.leaf.grad = None
        total[:, -1] *= self._learns_lambda
        self.gains.grad = torch.from_numpy(total * table).to(self.gains)

    def _settings(self, row: Array) -> tuple[Array, Parameters]:
        return row[:-1], {**self._shared, "lambda": row[-1]}


def _build(
    merged: Checkpoint, method: Method, operands: Mapping[str, Operands], compute: Compute
) -> tuple[Network, Mapping[str, _Link]]:
    assert method.terms, "only such methods are tuned"
    updates = {name: _updates(each) for name, each in operands.items()}
    changed = [name for name, found in updates.items() if found is None or found]
    if not changed:
        raise InputError("The models do not differ, so there is nothing to tune.")
    skeleton = skeleton_of(merged)
    parameters = dict(skeleton.named_parameters())
    places = {old: new for new, old in stored_names(merged, skeleton).items() if new in parameters}
    refuse_any(
        [name for name in changed if name not in places],
        "transformers does not keep these tensors as they are stored, so they cannot be tuned",
        "Leave them out of the merge with --exclude.",
    )
    terms = {name: method.terms(operands[name]) for name in changed}
    modules = {name: places[name].removesuffix(".weight") for name in changed}
    linears = linear_shapes(skeleton)

    def stays_low_rank(name: str) -> bool:
        found, module = updates[name], modules[name]
        if not found or terms[name].thinned or terms[name].elect or module not in linears:
            return False
        return all(u.transposed == is_transposed(skeleton, module) for u in found.values())

    if not all(map(stays_low_rank, changed)):
        whole = build_network(merged, compute.in_floats(), {}, [places[name] for name in changed])
        leaves = {name: whole.get_parameter(f"module.{places[name]}") for name in changed}
        return whole, {name: _Whole(leaves[name], operands[name], terms[name]) for name in changed}

    stacked = {name: _stacked(updates[name] or {}) for name in changed}
    base = replace(merged, tensors={**merged, **{n: _origin(operands[n]) for n in changed}})
    network = build_network(base, compute, {modules[n]: stacked[n][0] for n in changed})
    return network, {name: link for name, (_, link) in stacked.items()}


def _origin(operands: Operands) -> Tensor:
    """What the models' changes are measured from. A linear merge has no base to say so."""
    first = operands.models[0]
    return operands.base or (first.read.weight if isinstance(first.read, Folded) else first)


def _updates(operands: Operands) -> dict[int, StoredUpdate] | None:
    """The models' changes by their index, if each is of low rank or nothing; else None."""
    if operands.base is None and not operands.shared["normalize"]:
        return None  # the weights then scale what the models have in common too
    origin, found = _origin(operands), {}
    for index, model in enumerate(operands.models):
        if isinstance(model.read, Folded) and equal(model.read.weight, origin):
            found[index] = model.read.update
        elif not equal(model, origin):
            return None
    return found


def _stacked(updates: Mapping[int, StoredUpdate]) -> tuple[Update, _LowRank]:
    def joined(parts: Sequence[Tensor], axis: int) -> torch.Tensor:
        return torch.cat([to_torch(part, torch.float32) for part in parts], axis)

    ranks = [update.a.height for update in updates.values()]
    scales = np.repeat([update.scale for update in updates.values()], ranks).astype(np.float32)
    b = joined([update.b for update in updates.values()], 1) * torch.from_numpy(scales)
    stack = Update(joined([update.a for update in updates.values()], 0), b.clone())
    stack.lora_A.requires_grad_(False)
    return stack, _LowRank(stack.lora_B, b, np.repeat(list(updates), ranks))
