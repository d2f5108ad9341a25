"""The costly part of a softmax over the vocabulary."""

import torch
from torch import Tensor


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Replace logits by e^(logit − its row's top), and give each row's top and sum as a column.

    Those two are float32 at least.
    """
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    tops = wide.amax(1, keepdim=True)
    logits.copy_(wide.sub_(tops).exp_())  # which is free where they are one tensor
    return tops, wide.sum(1, keepdim=True)
