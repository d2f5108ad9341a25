"""A frozen head and cross-entropy as one operation, which never holds all the logits."""

from typing import Any, NamedTuple

import numba
import torch
from torch import Tensor

from afinar.autograd.cpu import LOG2_E, arrays, fits_kernels, parallel_kernel
from afinar.autograd.frozen import Frozen, as_frozen
from afinar.autograd.softmax import exponentiate
from afinar.checkpoint import Array

_CHUNK_LOGITS = 7_500_000  # as float32, still small enough for the heap to recycle
_GPU_CHUNK_LOGITS = 1 << 27


class Scores(NamedTuple):
    total: Tensor
    """The sum of the losses. Only this is differentiable."""
    losses: Tensor
    """[tokens]"""
    hits: Tensor
    """[tokens]: whether the target was the likeliest token."""


def linear_cross_entropy(hidden: Tensor, head: Tensor | Frozen, targets: Tensor) -> Scores:
    """Cross-entropy of the logits hidden·Wᵀ, for hidden of [tokens, width] and a frozen W."""
    if hidden.ndim != 2 or targets.shape != hidden.shape[:1]:
        raise ValueError(
            f"hidden must be [tokens, width] and targets [tokens], and they are "
            f"{list(hidden.shape)} and {list(targets.shape)}"
        )
    return Scores(*_LinearCrossEntropy.apply(hidden, as_frozen(head), targets))


def chunks(rows: Tensor, vocabulary: int) -> tuple[Tensor, ...]:
    """Even parts of `rows`, each of which has few enough logits to hold at once."""
    limit = _CHUNK_LOGITS if rows.is_cpu else _GPU_CHUNK_LOGITS
    return rows.chunk(max(1, -(-len(rows) * vocabulary // limit)))


def cross_entropy(logits: Tensor, targets: Tensor) -> Scores:
    """The same scores from logits that are already there."""
    losses = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
    return Scores(losses.sum(), losses.detach(), logits.argmax(1) == targets)


def _exponentiate(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Replace logits by e^(logit − its row's top), and give each row's top and sum as a column."""
    if not (fits_kernels(logits, logits.shape[1]) and logits.is_contiguous()):
        tops = logits.amax(1, keepdim=True)
        return tops, logits.sub_(tops).exp_().sum(1, keepdim=True)
    tops, sums = logits.new_empty(2, len(logits))
    _exponentiate_rows(*arrays(logits, tops, sums))
    return tops[:, None], sums[:, None]


@parallel_kernel
def _exponentiate_rows(logits: Array, tops: Array, sums: Array) -> None:
    for row in numba.prange(len(logits)):
        exponentiate(logits[row:][:1], logits.shape[1], LOG2_E, tops[row:], sums[row:])


class _LinearCrossEntropy(torch.autograd.Function):
    """The gradient of a token's loss by its logits is softmax − onehot(target).

    It needs nothing from later in the tape but one factor, so each chunk's is pushed through the
    head while its logits are at hand, and the backward pass only scales the result.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Frozen, targets: Tensor) -> tuple[Tensor, ...]:
        parts = chunks(hidden, head.outputs), chunks(targets[:, None], head.outputs)
        losses, hits, gradients = [], [], []
        for part, wanted in zip(*parts, strict=True):
            logits = head.forward(part).to(torch.promote_types(part.dtype, torch.float32))
            chosen = logits.gather(1, wanted)
            tops, norms = _exponentiate(logits)
            chosen -= tops
            losses.append(norms.log() - chosen)
            hits.append(chosen == 0)
            if ctx.needs_input_grad[0]:
                logits.scatter_add_(1, wanted, -norms)  # norm·(softmax − onehot)
                if part.dtype == torch.float16:  # which cannot hold a large vocabulary's norm
                    logits, norms = logits.div_(norms), torch.ones_like(norms)
                gradients.append(head.backward(logits.to(part.dtype)).div_(norms))
        if gradients:
            ctx.save_for_backward(torch.cat(gradients))
        each, hit = torch.cat(losses).ravel(), torch.cat(hits).ravel()
        ctx.mark_non_differentiable(each, hit)
        return each.sum(), each, hit

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, *_: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * d_total, None, None
