"""Training some tokens' rows of the embedding and the head, while the tables stay frozen."""

from collections.abc import Sequence

import torch
from torch import Tensor


class TokenRows(torch.nn.Module):
    """What is added to those rows: one change for a tied model, or one for each table."""

    tokens: Tensor

    def __init__(self, tokens: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("tokens", torch.tensor(tokens), persistent=False)
        self.changes = torch.nn.ParameterList(torch.zeros(len(tokens), width) for width in widths)

    def embedded(self, tokens: Tensor, x: Tensor, scale: Tensor | float = 1) -> Tensor:
        """`x` is what the frozen embedding gives for `tokens`, times `scale`."""
        change: Tensor = (tokens[..., None] == self.tokens).to(x.dtype) @ self.changes[0].to(
            x.dtype
        )
        return x + change * scale

    def logits(self, hidden: Tensor) -> Tensor:
        """What is added to their logits, as [..., tokens]."""
        change: Tensor = hidden @ self.changes[-1].T.to(hidden.dtype)
        return change

    def added_to(self, logits: Tensor, hidden: Tensor) -> Tensor:
        return logits.index_add(-1, self.tokens, self.logits(hidden).to(logits.dtype))
