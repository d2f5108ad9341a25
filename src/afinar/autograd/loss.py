"""A frozen head and cross-entropy as one operation, which never holds all the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from afinar.autograd.frozen import Frozen

_CHUNK_LOGITS = 7_500_000  # as float32, still small enough for the heap to recycle


class Scores(NamedTuple):
    total: Tensor
    """The sum of the losses. Only this is differentiable."""
    losses: Tensor
    """[tokens]"""
    hits: Tensor
    """[tokens]: whether the target was the likeliest token."""


def linear_cross_entropy(hidden: Tensor, head: Frozen, targets: Tensor) -> Scores:
    """Cross-entropy of the logits hidden·Wᵀ, for hidden of [tokens, width]."""
    return Scores(*_LinearCrossEntropy.apply(hidden, head, targets))


def cross_entropy(logits: Tensor, targets: Tensor) -> Scores:
    """The same scores from logits that are already there."""
    losses = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
    return Scores(losses.sum(), losses.detach(), logits.argmax(1) == targets)


class _LinearCrossEntropy(torch.autograd.Function):
    """The gradient of a token's loss by its logits is softmax − onehot(target).

    It needs nothing from later in the tape but one factor, so each chunk's is pushed through the
    head while its logits are at hand, and the backward pass only scales the result.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Frozen, targets: Tensor) -> tuple[Tensor, ...]:
        chunks = -(-len(hidden) * head.outputs // _CHUNK_LOGITS)
        losses, hits, gradients = [], [], []
        for part, wanted in zip(hidden.chunk(chunks), targets[:, None].chunk(chunks), strict=True):
            logits = head.forward(part).to(torch.promote_types(part.dtype, torch.float32))
            logits -= logits.amax(1, keepdim=True)
            chosen = logits.gather(1, wanted)
            norms = logits.exp_().sum(1, keepdim=True)
            losses.append(norms.log() - chosen)
            hits.append(chosen == 0)
            if ctx.needs_input_grad[0]:
                logits.scatter_add_(1, wanted, -norms)  # norm·(softmax − onehot)
                gradients.append(head.backward(logits.to(part.dtype)).div_(norms))
        if gradients:
            ctx.save_for_backward(torch.cat(gradients))
        each, hit = torch.cat(losses).ravel(), torch.cat(hits).ravel()
        ctx.mark_non_differentiable(each, hit)
        return each.sum(), each, hit

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, *_: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * d_total, None, None
