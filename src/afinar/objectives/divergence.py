"""The divergence of a student's predictions from a teacher's, a chunk of logits at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from afinar.autograd.loss import chunks
from afinar.nn.head import Head


@dataclass(frozen=True)
class Divergence:
    """A token's loss is (1 − label_share)·T²·D + label_share·cross-entropy (Hinton et al., 2015).

    With p the teacher's probabilities and q the student's, both at the temperature T, and their
    mixture m = β·p + (1 − β)·q, D is β·KL(p‖m) + (1 − β)·KL(q‖m) (Agarwal et al., "GKD", 2024).
    At β = 0 it is KL(p‖q), and at β = 1 it is KL(q‖p).
    """

    beta: float
    temperature: float
    label_share: float

    def __call__(self, logits: Tensor, teacher: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss and D, and the loss's gradient by the student's logits.

        `teacher` may have fewer columns. D is then over those alone.
        """
        (width, temperature), share = (teacher.shape[1], self.temperature), self.label_share
        cooled = (x if temperature == 1 else x / temperature for x in (teacher, logits[:, :width]))
        divergence, gradient = self._between(*(x.log_softmax(1) for x in cooled))
        loss = (1 - share) * temperature**2 * divergence
        if (factor := (1 - share) * temperature) != 1:
            gradient *= factor
        if padding := logits.shape[1] - width:
            gradient = torch.nn.functional.pad(gradient, (0, padding))
        if share:
            log_q, wanted = logits.log_softmax(1), targets[:, None]
            loss -= share * log_q.gather(1, wanted).sum()
            gradient.add_(log_q.exp_(), alpha=share)
            gradient.scatter_add_(1, wanted, gradient.new_full(wanted.shape, -share))
        return torch.stack([loss, divergence]), gradient

    def _between(self, log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of D, and its gradient by q's logits. Both inputs are used up.

        For KL(p‖q) that is q − p. Otherwise it is q·(g − E_q[g]), with g = log q − log m or log p.
        """
        beta, p, q = self.beta, log_p.exp(), log_q.exp()
        if beta == 0:
            return log_p.sub_(log_q).mul_(p).sum(), q.sub_(p)
        if beta == 1:
            terms = log_q.sub_(log_p).mul_(q)
            return terms.sum(), terms.addcmul_(q, terms.sum(1, keepdim=True), value=-1)
        log_m = q.lerp(p, beta).clamp_min_(torch.finfo(q.dtype).tiny).log_()
        terms = log_q.sub_(log_m).mul_(q).mul_(1 - beta)
        total = beta * log_p.sub_(log_m).mul_(p).sum() + terms.sum()
        return total, terms.addcmul_(q, terms.sum(1, keepdim=True), value=-1)


def summed_over_logits(
    head: Head, hidden: Tensor, term: Callable[[Tensor, slice], tuple[Tensor, Tensor]]
) -> Tensor:
    """The sum of `term(logits, which tokens)` over chunks. Only its first figure has a gradient.

    `term` gives some figures, and the first one's gradient by the logits. That goes back through
    the head while the chunk is at hand, so the backward pass only scales what was found.
    """
    figures: Tensor = _Summed.apply(head, term, torch.is_grad_enabled(), hidden, *head.trained)
    return figures


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        head: Head,
        term: Callable[[Tensor, slice], tuple[Tensor, Tensor]],
        trains: bool,
        hidden: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        figures, d_hidden, stop = [], [], 0
        d_weights: Sequence[Tensor] = ()
        for part in chunks(hidden.detach(), head.outputs):
            with torch.set_grad_enabled(trains):
                logits = joined(head.logits(part.requires_grad_(trains)))
            found, gradient = term(logits.detach(), slice(stop, stop := stop + len(part)))
            figures.append(found)
            if trains:
                d_part, *more = torch.autograd.grad(logits, [part, *weights], gradient)
                d_hidden.append(d_part)
                d_weights = [*map(Tensor.add_, d_weights, more)] or more
        if trains:
            ctx.save_for_backward(torch.cat(d_hidden), *d_weights)
        return torch.stack(figures).sum(0)

    @staticmethod
    def backward(ctx: Any, d_figures: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(x * d_figures[0] for x in ctx.saved_tensors)


def joined(parts: Iterable[Tensor]) -> Tensor:
    """With no copy where there is only one."""
    first, *others = parts
    return torch.cat([first, *others]) if others else first
