"""Simple preference optimisation (Meng et al., 2024), which needs no reference.

An answer's reward is β times the mean log-probability of its tokens. With z = the chosen answer's
reward − the rejected one's − gamma, a pair's loss is −(1 − ε)·log σ(z) − ε·log σ(−z).
"""

from dataclasses import dataclass
from functools import partial

from torch.nn.functional import logsigmoid

from afinar.checkpoint import Array
from afinar.data.store import Groups
from afinar.nn.network import Network
from afinar.objectives.likelihoods import by_answer, log_probs, per_answer_token, preference_metrics
from afinar.objectives.protocol import Batch, Loss, Objective, Prepare, Setting


@dataclass(frozen=True)
class Simpo(Objective):
    beta: float
    gamma: float
    label_smoothing: float
    sft_weight: float
    """Of the mean loss of the batch's chosen tokens."""

    metrics = ("accuracy", "margin")

    def start(self, setting: Setting) -> Prepare:
        return lambda batch, _: Batch(batch, partial(self._loss, setting.network, batch))

    def _loss(self, network: Network, batch: Groups, indices: Array) -> Loss:
        pairs, swapped = batch.select(indices), self.label_smoothing
        sums = by_answer(log_probs(network, pairs), pairs)
        rewards = self.beta * per_answer_token(sums, pairs)
        margins = rewards[0::2] - rewards[1::2]
        z = margins - self.gamma
        losses = -(1 - swapped) * logsigmoid(z) - swapped * logsigmoid(-z)
        supervised = -sums[0::2].sum() * (len(batch) / int(batch.examples.targets[0::2].sum()))
        total = losses.sum() + self.sft_weight * supervised
        return Loss(total, preference_metrics(margins)) * (1 / len(batch))
