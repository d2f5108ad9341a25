"""Direct preference optimisation (Rafailov et al., 2023).

An answer's reward is β·log(π(answer) / π_reference(answer)), where the reference is the network as
training finds it. A pair's margin m is the chosen answer's reward less the rejected one's.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from afinar.checkpoint import Array
from afinar.data.store import Groups
from afinar.objectives.likelihoods import (
    by_answer,
    log_probs,
    per_answer_token,
    preference_metrics,
    reference_of,
)
from afinar.objectives.protocol import Batch, Loss, Objective, Prepare, Setting
from afinar.objectives.remembering import remembering


@dataclass(frozen=True)
class Dpo(Objective):
    beta: float
    loss_type: str
    label_smoothing: float
    sft_weight: float
    """Of the mean loss of the batch's chosen tokens."""

    metrics = ("accuracy", "margin")

    def start(self, setting: Setting) -> Prepare:
        reference_at = remembering(reference_of(setting.network), 4, setting, "reference")

        def prepare(batch: Groups, step: int | None) -> Batch:
            chosen_tokens = int(batch.examples.targets[0::2].sum())

            def loss(indices: Array) -> Loss:
                pairs = batch.select(indices)
                before = reference_at(step)(pairs)
                now = log_probs(setting.network, pairs)
                ratios = by_answer(now - before, pairs)
                margins = self.beta * (ratios[0::2] - ratios[1::2])
                supervised = -by_answer(now, pairs)[0::2].sum() * (len(batch) / chosen_tokens)
                total = self._losses(margins, per_answer_token(ratios, pairs)).sum()
                total = total + self.sft_weight * supervised
                return Loss(total, preference_metrics(margins)) * (1 / len(batch))

            return Batch(batch, loss)

        return prepare

    def _losses(self, margins: Tensor, mean_ratios: Tensor) -> Tensor:
        """sigmoid: −log σ(m).
        robust (Chowdhury et al., 2024): that, unbiased where a share ε of the pairs are swapped.
        ipo (Azar et al., 2023): the squared distance from 1/2β of the mean log-ratios' margin.
        """
        if self.loss_type == "ipo":
            return (mean_ratios[0::2] - mean_ratios[1::2] - 1 / (2 * self.beta)).square()
        swapped = self.label_smoothing if self.loss_type == "robust" else 0.0
        losses = swapped * logsigmoid(-margins) - (1 - swapped) * logsigmoid(margins)
        return losses / (1 - 2 * swapped)
