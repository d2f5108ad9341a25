"""Distillation: the student learns each token's whole distribution from one or more teachers."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from afinar import distributed
from afinar.checkpoint import Array, Checkpoint
from afinar.checkpoint.fingerprint import fingerprint
from afinar.data.chat import Chat
from afinar.data.examples import Dataset, encode_rows, fitted_to
from afinar.data.packing import pack
from afinar.data.rows import Rows
from afinar.data.store import Example, Groups
from afinar.errors import OptionError
from afinar.kernels.devices import send
from afinar.nn.inference import InferencePlan
from afinar.objectives.divergence import Divergence, summed_over_logits
from afinar.objectives.protocol import Batch, Job, Loss, Needs, Objective, Prepare, Setting
from afinar.objectives.remembering import Scorer, remembering
from afinar.objectives.samples import Sampler
from afinar.objectives.teachers import Heads, plan_teacher, states_of


@dataclass(frozen=True)
class Distillation(Objective):
    teacher: Sequence[Checkpoint]
    teacher_weights: Sequence[float] | None
    beta: float
    temperature: float
    label_share: float
    on_policy: float
    """The chance that a step's answers are the student's own (Agarwal et al., "GKD", 2024)."""
    max_tokens: int

    metrics = ("divergence",)

    def encode(self, rows: Rows, chat: Chat, max_length: int) -> Dataset:
        if self.on_policy and rows.kind != "chat":
            raise OptionError({"on_policy": f"needs prompts, and {rows.name} is plain text."})
        return encode_rows(rows, chat, max_length)

    def needs(self, job: Job) -> Needs:
        return Needs(
            max(job.longest, self._longest_sequence(job)),
            held_bytes=sum(plan.weight_bytes for plan in self._plans(job)),
            files=[path for model in self.teacher for path in model.sources],
            contents={"teacher": [*map(fingerprint, self.teacher)]},
            warnings=[warning for model in self.teacher for warning in model.warnings],
        )

    def start(self, setting: Setting) -> Prepare:
        job, network = setting.job, setting.network
        teachers = [plan.load() for plan in self._plans(job)]
        width = min(each.head.outputs for each in (network, *teachers))
        heads = Heads(
            [t.head for t in teachers], self.teacher_weights or [1] * len(teachers), width
        )
        # Only these two hold the teachers' layers, which are freed if no row is left to run.
        live = states_of(teachers) if self.on_policy else None
        state_bytes = sum(t.head.inputs * t.compute.activations.itemsize for t in teachers)
        states_at = None
        if self.on_policy < 1:
            states_at = remembering(states_of(teachers), state_bytes, setting, "teacher")

        def batch(groups: Groups, states: Scorer, label_share: float) -> Batch:
            divergence = Divergence(self.beta, self.temperature, label_share)
            tokens = int(groups.examples.targets.sum())

            def loss(indices: Array) -> Loss:
                rows = groups.select(indices)
                taught, packed = states(rows), pack(rows.examples, rows.sizes)
                targets = send(packed.targets, taught.device)
                total, apart = summed_over_logits(
                    network.head,
                    network.hidden(packed),
                    lambda logits, own: divergence(logits, heads.logits(taught[own]), targets[own]),
                )
                return Loss(total, {"divergence": apart}) * (1 / tokens)

            return Batch(groups, loss)

        def prepare(groups: Groups, step: int | None) -> Batch:
            chance = 1.0 if step is None else np.random.default_rng([job.seed, step, 0]).random()
            if states_at and chance >= self.on_policy:
                return batch(groups, states_at(step), self.label_share)
            assert live
            return batch(Groups.of(self._samples(setting, groups, step, width)), live, 0.0)

        return prepare

    @property
    def _sampler(self) -> Sampler:
        return Sampler(self.max_tokens, self.temperature)

    def _longest_sequence(self, job: Job) -> int:
        if self.on_policy:
            return self._sampler.longest(job)
        return max(int(part.examples.lengths.max()) for part in job.everything)

    def _plans(self, job: Job) -> list[InferencePlan]:
        return [plan_teacher(model, job, self._longest_sequence(job)) for model in self.teacher]

    def _samples(
        self, setting: Setting, groups: Groups, step: int | None, vocabulary: int
    ) -> Iterator[list[Example]]:
        """The student's own last answer to each row. One ends before a token of its padding."""
        prompts = [_before_last_answer(group[-1]) for group in groups]
        written = ChainMap(
            *distributed.gather(self._sampler.own_answers(setting, prompts, 1, step))
        )
        for [answer] in map(written.__getitem__, range(len(prompts))):
            known = int(np.append(answer.tokens >= vocabulary, True).argmax())
            if kept := fitted_to(answer.tokens, answer.supervised, known):
                yield [kept]


def _before_last_answer(example: Example) -> Array:
    return example.tokens[: np.flatnonzero(~example.supervised)[-1] + 1]
