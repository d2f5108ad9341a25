"""What a GPU does in another way than the plain back end."""

import functools

import torch
from torch import Tensor

from afinar.kernels.devices import send
from afinar.kernels.segments import Segments


def padded_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, dropout: float = 0.0
) -> Tensor:
    """Packed attention by torch's fused kernel. Rows are padded, and each gets its own prefix."""
    sources, places = _layout(segments, q.device)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x[sources].transpose(1, 2) for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=True, scale=scale
    )
    return out.transpose(1, 2).flatten(0, 1)[places]


@functools.lru_cache(1)  # every layer asks for the same
def _layout(segments: Segments, device: torch.device) -> tuple[Tensor, Tensor]:
    """The token for each place in [rows, longest row], and a flat place for each token."""
    tokens = torch.arange(segments[-1].stop)
    rows = [torch.cat([tokens[part] for part in each.seen]) for each in segments]
    sources = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    own = (
        line * sources.shape[1] + torch.arange(each.before, len(row))
        for line, (each, row) in enumerate(zip(segments, rows, strict=True))
    )
    return send(sources, device), send(torch.cat([*own]), device)
