"""Choosing the next token."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    """At 0 each token is the likeliest."""
    top_p: float = 1.0
    """Keep the likeliest tokens, until they have this probability (Holtzman et al., 2020)."""
    seed: int = 0
    top_k: int | None = None
    """Before that, keep only so many (Fan et al., 2018)."""
    min_p: float = 0.0
    """Then drop those below this share of the top probability (Nguyen et al., 2024)."""
    like_transformers: bool = True
    """Whether a seed draws what it draws there. That takes a random number for every token of the
    vocabulary, which on a CPU can cost as much as the network."""

    def for_row(self, index: int) -> "Sampling":
        """Each row of a job draws differently. The first draws as a lone prompt does."""
        mixed = np.random.SeedSequence([self.seed, index]).generate_state(1, np.uint64)[0]
        return replace(self, seed=int(mixed), like_transformers=False) if index else self


GREEDY = Sampling()


def likeliest(logits: Tensor) -> Tensor:
    """Each row's first largest logit, or first NaN. Only NumPy's search is vectorised."""
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def probabilities(logits: Tensor, sampling: Sampling) -> Tensor:
    """From [vocabulary] to the same, with 0 for each token that may not be drawn."""
    logits = logits / sampling.temperature
    if sampling.top_k and sampling.top_k < len(logits):
        logits[logits < logits.topk(sampling.top_k).values[-1]] = -torch.inf
    if sampling.top_p < 1:
        rising, order = logits.sort()
        unlikely = rising.softmax(0).cumsum(0)[:-1] <= 1 - sampling.top_p
        logits[order[:-1][unlikely]] = -torch.inf
    if sampling.min_p:
        logits[logits < logits.max() + math.log(sampling.min_p)] = -torch.inf
    return logits.softmax(0)


def draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """Each answer has a generator of its own, so that its batch does not change its draws."""
    chances = probabilities(logits, sampling)
    if sampling.like_transformers or not logits.is_cpu:
        return torch.multinomial(chances, 1, generator=generator)[0]
    totals = chances.cumsum(0)
    return torch.searchsorted(totals, totals[-1] * torch.rand((), generator=generator), right=True)
