"""Choosing the next token."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """At 0 each token is the likeliest."""
    top_p: float = 1.0
    """Keep the likeliest tokens, until they have this probability (Holtzman et al., 2020)."""
    seed: int = 0


GREEDY = Sampling()


def likeliest(logits: Tensor) -> Tensor:
    """Each row's first largest logit, or first NaN. Only NumPy's search is vectorised."""
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """From [vocabulary] to the same, with 0 for each token that may not be drawn."""
    logits = logits / sampling.temperature
    if sampling.top_p < 1:
        rising, order = logits.sort()
        unlikely = rising.softmax(0).cumsum(0)[:-1] <= 1 - sampling.top_p
        logits[order[:-1][unlikely]] = -torch.inf
    return logits.softmax(0)


def draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """Each answer has a generator of its own, so that its batch does not change its draws."""
    return torch.multinomial(probabilities(logits, sampling), 1, generator=generator)[0]
