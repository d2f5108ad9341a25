"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024): from answers that are good or bad.

With r = log(π(answer) / π_reference(answer)), a good answer's loss is 1 − σ(β·(r − k)) and a bad
one's 1 − σ(β·(k − r)). k estimates how far the network has moved: it is the batch's mean r when
each prompt gets the answer of the row before it, is at least 0, and has no gradient.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from afinar.checkpoint import Array
from afinar.data.examples import fitted_to
from afinar.data.store import Example, Groups
from afinar.errors import InputError, OptionError
from afinar.kernels.devices import send
from afinar.nn.reference import evaluating
from afinar.objectives.likelihoods import by_answer, log_probs, reference_of
from afinar.objectives.protocol import Batch, Job, Loss, Needs, Objective, Prepare, Setting
from afinar.objectives.remembering import remembering

_BALANCE = 1.0, 4 / 3
"""The paper's range for the weight of all good answers over that of all bad ones."""
_TOLERANCE = 1.25


@dataclass(frozen=True)
class Kto(Objective):
    beta: float
    desirable_weight: float
    undesirable_weight: float

    metrics = ("accuracy", "margin", "kl")

    def needs(self, job: Job) -> Needs:
        if job.batch_size < 2:
            raise OptionError({"batch_size": "must be at least 2 for kto, which compares rows."})
        if len(job.rows) < 2:
            raise InputError("kto compares rows, and there is only one to train on.")
        good, bad = (int((job.rows.examples.verdicts == side).sum()) for side in (1, -1))
        return Needs(job.longest, warnings=self._unbalanced(good, bad))

    def start(self, setting: Setting) -> Prepare:
        network, reference = setting.network, reference_of(setting.network)
        reference_at = remembering(reference, 4, setting, "reference")

        def summed_ratio(groups: Groups) -> float:
            before = reference(groups)
            with evaluating(network):
                return float((log_probs(network, groups) - before).sum())

        def prepare(batch: Groups, step: int | None) -> Batch:
            strangers = Groups.of(_mismatched(batch, setting.job.max_length))
            total = sum(part for _, part in setting.splitting.map(summed_ratio, strangers))
            moved = max(0.0, total / max(1, len(strangers.examples)))
            verdicts = batch.examples.verdicts
            good, bad = (max(1, int((verdicts == side).sum())) for side in (1, -1))

            def loss(indices: Array) -> Loss:
                rows = batch.select(indices)
                before = reference_at(step)(rows)
                ratios = by_answer(log_probs(network, rows) - before, rows)
                signs = send(torch.from_numpy(rows.examples.verdicts), ratios.device)
                weights = torch.where(signs > 0, self.desirable_weight, self.undesirable_weight)
                losses = weights * (1 - torch.sigmoid(self.beta * signs * (ratios - moved)))
                metrics = {
                    "accuracy": (signs * ratios > 0).sum() / len(verdicts),
                    "margin": (self.beta * ratios / torch.where(signs > 0, good, -bad)).sum(),
                }
                return Loss(losses.sum() / len(verdicts), metrics)

            return Batch(batch, loss, {"kl": moved})

        return prepare

    def _unbalanced(self, good: int, bad: int) -> list[str]:
        if not (good and bad):
            return [f"Every answer is {'good' if good else 'bad'}, and kto learns best from both."]
        ratio = self.desirable_weight * good / (self.undesirable_weight * bad)
        if _BALANCE[0] / _TOLERANCE <= ratio <= _BALANCE[1] * _TOLERANCE:
            return []
        return [
            f"The {good:,} good answers weigh {ratio:.2g} times as much as the {bad:,} bad ones. "
            f"--desirable-weight {self.desirable_weight / ratio:.2g} would balance them."
        ]


def _mismatched(batch: Groups, limit: int) -> Iterator[list[Example]]:
    """Each row's prompt with the answers of the row before. A row alone has no other."""
    rows = [list(group) for group in batch]
    for index, (asked, *_) in enumerate(rows if len(rows) > 1 else ()):
        start, group = asked.supervised.argmax(), list[Example]()
        for other in rows[index - 1]:
            answer = slice(other.supervised.argmax(), None)
            tokens = np.concatenate([asked.tokens[:start], other.tokens[answer]])
            flags = np.concatenate([asked.supervised[:start], other.supervised[answer]])
            group += filter(None, [fitted_to(tokens, flags, limit)])
        yield group
