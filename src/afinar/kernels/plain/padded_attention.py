"""Packed attention by torch's fused kernel, for a GPU on which ours does not run."""

import functools

import torch
from torch import Tensor

from afinar.kernels.devices import send
from afinar.kernels.segments import Segments


def padded_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, dropout: float = 0.0
) -> Tensor:
    """Rows are padded, and each gets its own prefix.

    Each key head of each row is an item of the batch, and its query heads see it through a stride
    of 0. With `enable_gqa` torch would copy it, and hold all scores, on any but its newest kernels.
    """
    sources, places = _layout(segments, q.device)

    def padded(x: Tensor) -> Tensor:
        """[KV heads × rows, heads that share one, longest row, d]"""
        by_key_head = torch.unflatten(x, 1, (k.shape[1], -1)).transpose(0, 1)
        rows = by_key_head.index_select(1, sources.ravel())
        return rows.reshape(-1, sources.shape[1], *rows.shape[2:]).transpose(1, 2)

    queries = padded(q)
    keys, values = (padded(x).expand_as(queries) for x in (k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, dropout_p=dropout, is_causal=True, scale=scale
    )
    by_key_head = out.transpose(1, 2).reshape(k.shape[1], sources.numel(), -1)
    return by_key_head.transpose(0, 1).index_select(0, places).reshape(q.shape)


@functools.lru_cache(1)  # every layer asks for the same
def _layout(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor]:
    """The token for each place in [rows, longest row], and a flat place for each token."""
    tokens = torch.arange(segments[-1].stop)
    rows = [torch.cat([tokens[part] for part in each.seen]) for each in segments]
    sources = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    # Any token can pad. Were it always the same, its gradient would be one long serial sum.
    in_turn = torch.arange(sources.numel()).view_as(sources) % len(tokens)
    sources = sources.where(sources >= 0, in_turn)
    own = (
        line * sources.shape[1] + torch.arange(each.before, len(row))
        for line, (each, row) in enumerate(zip(segments, rows, strict=True))
    )
    return send(sources, device), send(torch.cat([*own]), device)
