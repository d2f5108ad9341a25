"""Setting the smallest weights to zero, a tile at a time. Of two equals, the earlier stays."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from afinar.checkpoint import Array, Checkpoint, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.experts import stacked_tensors
from afinar.checkpoint.jit import kernel
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.selection import NOTHING, Cut, find_cuts, keep_between
from afinar.checkpoint.views import transposed
from afinar.codecs import flat
from afinar.codecs.stacks import split, stacked
from afinar.pruning.targets import Amount, Pattern, inputs_run_down


def each(model: Checkpoint, names: Sequence[str], amount: Amount) -> Checkpoint:
    """Every tensor loses the same share, as does every expert in a stack."""
    stacks = stacked_tensors(model)

    def pruned(name: str) -> Tensor:
        if not (stack := stacks.get(name)):
            return of_matrix(model[name], inputs_run_down(name, model))
        return stacked([of_matrix(m, stack.transposed) for m in split(model[name], stack.count)])

    def of_matrix(tensor: Tensor, is_across: bool) -> Tensor:
        if not isinstance(amount, Pattern):
            return _above(tensor, _cut(replace(tensor, read=tensor.values), amount))
        if is_across:
            return transposed(_patterned(transposed(tensor), amount))
        return _patterned(tensor, amount)

    return replace(model, tensors={**model, **{name: pruned(name) for name in names}})


def together(model: Checkpoint, names: Sequence[str], sparsity: float) -> Checkpoint:
    """One threshold for all the tensors, as if they lay end to end."""
    tensors = [model[name] for name in names]
    starts = list(itertools.accumulate((tensor.size for tensor in tensors), initial=0))

    def read(rows: slice) -> Array:
        first, stop = bisect.bisect(starts, rows.start) - 1, bisect.bisect_left(starts, rows.stop)
        pieces = [
            flat.values(tensors[i])(max(rows.start - starts[i], 0), rows.stop - starts[i])
            for i in range(first, stop)
        ]
        return (np.concatenate(pieces) if len(pieces) > 1 else pieces[0])[:, None]

    cut = _cut(Tensor((starts[-1], 1), FLOAT32, read, "The weights to prune"), sparsity)
    pruned = {name: _above(tensors[i], cut, starts[i]) for i, name in enumerate(names)}
    return replace(model, tensors={**model, **pruned}, preparations=(*model.preparations, cut))


def _cut(tensor: Tensor, sparsity: float) -> Callable[[], Cut]:
    return once(lambda: find_cuts(tensor, [tensor.size - round(sparsity * tensor.size)])[0])


def _above(tensor: Tensor, cut: Callable[[], Cut], start: int = 0) -> Tensor:
    def read(rows: slice) -> Array:
        return keep_between(tensor.values(rows), start + rows.start * tensor.width, NOTHING, cut())

    return replace(tensor, read=read, encoding=None)


def _patterned(tensor: Tensor, pattern: Pattern) -> Tensor:
    def read(rows: slice) -> Array:
        # With the groups across the vector lanes, each comparison serves many of them.
        members = np.ascontiguousarray(tensor.values(rows).reshape(-1, pattern.group).T)
        kept = np.empty(members.shape[::-1], members.dtype)
        _keep_largest(members, pattern.kept, kept)
        return kept.reshape(-1, tensor.width)

    return replace(tensor, read=read, encoding=None)


@kernel
def _keep_largest(members: Array, kept: int, out: Array) -> None:
    """`members` is [group size, groups], and `out` [groups, group size]."""
    size, groups = members.shape
    ahead = np.empty(groups, np.int32)
    for i in range(size):
        own = members[i]
        ahead[:] = 0
        for j in range(size):
            other, wins_ties = members[j], j < i
            for g in range(groups):
                a, b = abs(other[g]), abs(own[g])
                ahead[g] += np.int32((a > b) | (wins_ties & (a == b)))
        for g in range(groups):
            out[g, i] = own[g] if ahead[g] < kept else np.float32(0)
