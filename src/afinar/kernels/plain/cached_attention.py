"""Attention of new tokens to those in a cache."""

import numpy as np
import torch
from torch import Tensor

from afinar.checkpoint import Array
from afinar.kernels.devices import send


def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, held: Tensor, spans: Array, scale: float, window: int
) -> Tensor:
    """Store k and v in `held`, and let each query see the last `window` positions up to its own.

    q, k and v are as `packed_attention` takes them. `held` is [2, rows, KV heads, positions, d].
    Each span is a row of `held`, a first position and a count. Spans of one count run together.
    """
    out, firsts = q.new_empty(q.shape), np.cumsum(spans[:, 2]) - spans[:, 2]
    for count in np.unique(spans[:, 2]):
        own, steps = spans[:, 2] == count, np.arange(count)
        tokens, rows, positions = (
            send(torch.from_numpy(each), q.device)
            for each in (firsts[own, None] + steps, spans[own, :1], spans[own, 1:2] + steps)
        )
        held[0][rows, :, positions], held[1][rows, :, positions] = k[tokens], v[tokens]
        length = int(spans[own, 1].max() + count)
        keys, values = held[:, rows[:, 0], :, :length]
        back = positions[:, None, :, None] - torch.arange(length, device=q.device)
        seen = (back >= 0) & (back < window)
        out[tokens] = torch.nn.functional.scaled_dot_product_attention(
            q[tokens].transpose(1, 2), keys, values, seen, scale=scale, enable_gqa=True
        ).transpose(1, 2)
    return out
