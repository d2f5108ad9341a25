"""A frozen head and its softmax as one operation, which never holds all the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from afinar.kernels.backends import backend_for
from afinar.kernels.frozen import Frozen, as_frozen


class Scores(NamedTuple):
    total: Tensor
    """The sum of the losses. Only this is differentiable."""
    losses: Tensor
    """[tokens]"""
    hits: Tensor
    """[tokens]: whether the target was the likeliest token."""


def linear_cross_entropy(hidden: Tensor, head: Tensor | Frozen, targets: Tensor) -> Scores:
    """−log softmax(hidden·Wᵀ)[target] for each token, and their sum.

    hidden is [tokens, width], the frozen W is [vocabulary, width], and targets is [tokens]. Logits
    exist a chunk at a time (Hsu et al., "Liger Kernel", 2024).
    """
    if hidden.ndim != 2 or targets.shape != hidden.shape[:1]:
        raise ValueError(
            f"hidden must be [tokens, width] and targets [tokens], and they are "
            f"{list(hidden.shape)} and {list(targets.shape)}"
        )
    log_probs, hits = _LogProbs.apply(hidden, as_frozen(head), targets, None, None, None, None)
    return Scores(-log_probs.sum(), -log_probs.detach(), hits)


def linear_log_probs(
    hidden: Tensor,
    head: Frozen,
    targets: Tensor,
    bias: Tensor | None,
    softcap: float | None,
    columns: Tensor | None = None,
    added: Tensor | None = None,
) -> Tensor:
    """log softmax(capped(hidden·Wᵀ + bias))[target] as [tokens], each with its own gradient.

    `added` is [tokens, columns]. It joins the logits of those few `columns`, and has a gradient.
    """
    log_probs: Tensor = _LogProbs.apply(hidden, head, targets, bias, softcap, columns, added)[0]
    return log_probs


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    """softcap · tanh(logits / softcap) (Gemma Team, "Gemma 2", 2024), or the logits as they are."""
    return logits if softcap is None else (logits / softcap).tanh_() * softcap


def chunks(rows: Tensor, vocabulary: int) -> tuple[Tensor, ...]:
    """Even parts of `rows`, each of which has few enough logits to hold at once."""
    return rows.chunk(max(1, -(-len(rows) * vocabulary // backend_for(rows).chunk_logits)))


class _LogProbs(torch.autograd.Function):
    """The gradient of a token's log-probability by its logits is onehot(target) − softmax.

    It needs nothing from later in the tape but one factor for each token. So each chunk's gradient
    goes back through the head while its logits are at hand, and the backward pass only scales rows.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Frozen,
        targets: Tensor,
        bias: Tensor | None,
        softcap: float | None,
        columns: Tensor | None,
        added: Tensor | None,
    ) -> tuple[Tensor, ...]:
        parts = chunks(hidden, head.outputs), chunks(targets[:, None], head.outputs)
        log_probs, hits, gradients, of_added, stop = [], [], [], [], 0
        dtype = precise = torch.promote_types(hidden.dtype, torch.float32)
        is_bare = bias is None and softcap is None and columns is None
        if is_bare and hidden.dtype == torch.bfloat16 and backend_for(hidden).takes_bfloat16_logits:
            dtype = torch.bfloat16
        for part, wanted in zip(*parts, strict=True):
            logits = head.forward(part).to(dtype)
            if columns is not None and added is not None:
                logits.index_add_(1, columns, added[stop : (stop := stop + len(part))].to(logits))
            logits = capped(logits if bias is None else logits.add_(bias), softcap).contiguous()
            slopes = None if softcap is None else 1 - (logits / softcap).square_()
            chosen = logits.gather(1, wanted).to(precise)
            tops, norms = backend_for(logits, widths=[head.outputs]).exponentiate(logits)
            chosen -= tops
            log_probs.append(chosen - norms.log())
            hits.append(chosen == 0)
            if ctx.needs_input_grad[0]:
                # norm·(softmax − onehot). A likely target's two terms cancel before they round.
                logits.scatter_(1, wanted, (logits.gather(1, wanted) - norms).to(dtype))
                if slopes is not None:
                    logits *= slopes
                if columns is not None:
                    of_added.append(logits[:, columns] / -norms)
                if part.dtype == torch.float16:  # which cannot hold a large vocabulary's norm
                    logits, norms = logits.div_(norms), torch.ones_like(norms)
                gradients.append(head.backward(logits.to(part.dtype)).div_(-norms))
        if gradients:
            ctx.save_for_backward(torch.cat(gradients), torch.cat(of_added) if of_added else None)
        hit = torch.cat(hits).ravel()
        ctx.mark_non_differentiable(hit)
        return torch.cat(log_probs).ravel(), hit

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_added = (
            x if x is None else x * d_log_probs[:, None] for x in ctx.saved_tensors
        )
        return d_hidden, None, None, None, None, None, d_added
