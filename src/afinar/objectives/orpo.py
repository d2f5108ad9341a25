"""Odds ratio preference optimisation (Hong et al., 2024), which needs no reference.

With p the geometric mean of an answer's token probabilities, its log-odds are log(p / (1 − p)). The
loss is the chosen conversations' mean cross-entropy, prompts included as in the paper's code, plus
β times the mean of −log σ(the chosen answer's log-odds − the rejected one's).
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from afinar.checkpoint import Array
from afinar.data.packing import pack
from afinar.data.store import Example, Groups
from afinar.kernels.devices import send
from afinar.nn.network import Network
from afinar.objectives.likelihoods import by_answer, per_answer_token, preference_metrics
from afinar.objectives.protocol import Batch, Loss, Objective, Prepare, Setting

_NEARLY_CERTAIN = -1e-7
"""A mean log-probability that rounds to 0 would have infinite odds."""


@dataclass(frozen=True)
class Orpo(Objective):
    beta: float

    metrics = ("accuracy", "margin")

    def start(self, setting: Setting) -> Prepare:
        return lambda batch, _: Batch(batch, partial(self._loss, setting.network, batch))

    def _loss(self, network: Network, batch: Groups, indices: Array) -> Loss:
        pairs = batch.select(indices)
        given = list(pairs.examples)
        scored = [_whole(each) if each.verdict > 0 else each for each in given]
        packed = pack(scored, pairs.sizes)
        found = network.log_probs(network.hidden(packed), packed.targets)
        chosen = found.split([each.targets for each in scored])[0::2]
        supervised = -torch.cat(chosen).sum() / int((batch.examples.lengths[0::2] - 1).sum())

        flags = [own.supervised[each.supervised] for own, each in zip(given, scored, strict=True)]
        answers = send(torch.from_numpy(np.flatnonzero(np.concatenate(flags))), found.device)
        means = per_answer_token(by_answer(found[answers], pairs), pairs)
        odds = means - (-means.clamp_max(_NEARLY_CERTAIN).expm1()).log()
        total = supervised * len(batch) - self.beta * logsigmoid(odds[0::2] - odds[1::2]).sum()
        margins = self.beta * (means[0::2] - means[1::2])
        return Loss(total, preference_metrics(margins)) * (1 / len(batch))


def _whole(example: Example) -> Example:
    return replace(example, supervised=np.arange(len(example.tokens)) > 0)
