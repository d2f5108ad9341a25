"""The costly part of a softmax over the vocabulary."""

from torch import Tensor


def exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Replace logits by e^(logit − its row's top), and give each row's top and sum as a column."""
    tops = logits.amax(1, keepdim=True)
    return tops, logits.sub_(tops).exp_().sum(1, keepdim=True)
