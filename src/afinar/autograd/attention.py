"""Causal attention over packed rows that share their first tokens."""

import operator
from collections.abc import Sequence

from torch import Tensor

from afinar.kernels.backends import backend_for
from afinar.kernels.segments import segments_of


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Sequence[int],
    scale: float | None = None,
    *,
    dropout: float = 0.0,
    parents: Sequence[int | None] = (),
) -> Tensor:
    """softmax(scale·Q·Kᵀ + causal mask)·V for each row (Vaswani et al., 2017).

    q and the result are [tokens, heads, d]. k and v are [tokens, KV heads, d], and neighbouring
    query heads share one of theirs (Ainslie et al., "GQA", 2023). `scale` is 1/√d by default.
    Row i is bounds[i]:bounds[i + 1], and every row also sees the prefix before bounds[0].
    `dropout` is the share of the softmax's weights that are dropped. With `parents`, each row may
    name an earlier one that it goes on from, as answers do from their prompt. A parent has none.
    """
    scale = q.shape[2] ** -0.5 if scale is None else scale
    bounds = [operator.index(bound) for bound in bounds]  # they may be a tensor, as cu_seqlens is
    edges = [0, *bounds]
    if not (q.ndim == k.ndim == 3 and k.shape == v.shape == (len(q), k.shape[1], q.shape[2])):
        raise ValueError(f"q, k and v do not fit: {[list(x.shape) for x in (q, k, v)]}")
    if q.shape[1] % k.shape[1] or not q.dtype == k.dtype == v.dtype:
        raise ValueError("q, k and v need one dtype, and each key head as many query heads")
    if edges != sorted(edges) or not edges[-1] == len(q) > 0:
        raise ValueError(f"bounds must rise to the {len(q)} tokens, and are {list(bounds)}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, and is {dropout}")
    named = [(row, parent) for row, parent in enumerate(parents) if parent is not None]
    if len(parents) not in (0, len(bounds) - 1) or any(
        not 0 <= parent < row or parents[parent] is not None for row, parent in named
    ):
        raise ValueError(f"each row needs None or an earlier row with none, not {list(parents)}")
    segments = segments_of(tuple(bounds), tuple(parents))
    return backend_for(q, widths=[q.shape[2]]).attention(q, k, v, segments, scale, dropout)
