"""Group relative policy optimisation (Shao et al., "DeepSeekMath", 2024).

The network answers each prompt several times. An answer's advantage A is how far its reward is
above its group's mean. Each of its tokens has the loss ratio·(β·(eᵈ − d − 1) − A), where d is
log π_reference − log π. Samples serve one step, so the ratio π / π_sampling is 1, with the gradient
of log π, and there is nothing to clip.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from afinar import progress
from afinar.checkpoint import Array
from afinar.data.chat import Chat
from afinar.data.examples import Dataset, encode_rows
from afinar.data.packing import micro_batches
from afinar.data.rows import Rows
from afinar.data.store import Groups
from afinar.evaluation.questions import MetricFile, judges_of
from afinar.kernels.devices import send
from afinar.objectives.likelihoods import log_probs, reference_of
from afinar.objectives.protocol import Batch, Job, Loss, Needs, Objective, Prepare, Setting
from afinar.objectives.remembering import Scorer
from afinar.objectives.rewards import Rewards
from afinar.objectives.rollouts import Rollouts
from afinar.objectives.samples import Sampler

_STEPS_BETWEEN_SAMPLES = 10
_NO_SIGNAL = (
    "no prompt's answers differed in reward, so there was nothing to learn. Try more --samples or "
    "--max-tokens, a reward with partial credit, or supervised training first."
)


@dataclass(frozen=True)
class Grpo(Objective):
    reward: Sequence[Any]
    reward_weights: Sequence[float] | None
    samples: int
    max_tokens: int
    temperature: float
    beta: float
    loss_type: str
    scale_rewards: str

    @cached_property
    def _rewards(self) -> Rewards:
        return Rewards(judges_of(self.reward), self.reward_weights)

    @property
    def _parts(self) -> list[str]:
        return [f"reward_{name}" for name in self._rewards.names] if len(self.reward) > 1 else []

    @property
    def metrics(self) -> Sequence[str]:
        return ["reward", *self._parts, "length", "finished", "varied", *["kl"] * bool(self.beta)]

    def encode(self, rows: Rows, chat: Chat, max_length: int) -> Dataset:
        self._rewards.learn(rows)
        return encode_rows(rows, chat, max_length)

    def needs(self, job: Job) -> Needs:
        files = [each.path for each in self.reward if isinstance(each, MetricFile)]
        code = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
        longest = Sampler(self.max_tokens, self.temperature).longest(job)
        return Needs(longest, files=files, contents={"reward's code": code})

    def start(self, setting: Setting) -> Prepare:
        sampler = Sampler(self.max_tokens, self.temperature)
        reference = reference_of(setting.network, self.temperature) if self.beta else None
        is_warned = False

        def prepare(prompts: Groups, step: int | None) -> Batch:
            nonlocal is_warned
            if step is None:
                return self._validation(setting, prompts)
            found = Rollouts.of(prompts, self.samples, step, sampler, self._rewards, setting)
            if step % _STEPS_BETWEEN_SAMPLES == 0:
                found.show([*map(self._rewards.asked, prompts.examples)], step)
            if not (found.varied.any() or is_warned):
                is_warned = True
                progress.say(f"warning: In step {step + 1} {_NO_SIGNAL}")
            return self._batch(setting, reference, found)

        return prepare

    def warnings(self, metrics: Mapping[str, Sequence[float]]) -> list[str]:
        idle, steps = list(metrics["varied"]).count(0), len(metrics["varied"])
        return [f"In {idle:,} of {steps:,} steps {_NO_SIGNAL}"] if 2 * idle > steps else []

    def _validation(self, setting: Setting, prompts: Groups) -> Batch:
        """The policy's loss says nothing of quality. This is minus the greedy answers' reward."""
        found = Rollouts.of(prompts, 1, None, Sampler(self.max_tokens, 0), self._rewards, setting)
        batch = self._batch(setting, None, found)
        unmeasured = dict.fromkeys({"varied", "kl"} & {*self.metrics}, math.nan)
        return replace(batch, known={**batch.known, **unmeasured, "loss": -batch.known["reward"]})

    def _batch(self, setting: Setting, reference: Scorer | None, found: Rollouts) -> Batch:
        gains = advantages(found.rewards, self.scale_rewards) * found.varied[:, None]
        weights = token_weights(found.lengths, self.loss_type, self.max_tokens)
        # Without a reference, an answer with no advantage has no gradient, and is not run.
        places = list(_runs(found, (gains != 0) | bool(reference), setting.splitting.budget))
        groups = Groups.of([found.answers[prompt][i] for i in run] for prompt, run in places)

        def loss(indices: Array) -> Loss:
            answers = groups.select(indices)
            before = reference(answers) if reference else None
            now = log_probs(setting.network, answers, self.temperature)

            def by_token(values: Array) -> Tensor:
                own = np.concatenate([values[places[index]] for index in indices])
                repeated = np.repeat(own, answers.examples.targets).astype(np.float32)
                return send(torch.from_numpy(repeated), now.device)

            losses, metrics = -by_token(gains), {}
            if before is not None:
                divergences = (before - now).expm1() - (before - now)
                losses = losses + self.beta * divergences
                metrics["kl"] = divergences.sum() / int(found.lengths.sum())
            return Loss((by_token(weights) * (now - now.detach()).exp() * losses).sum(), metrics)

        tokens = sum(len(each.tokens) for own in found.answers for each in own)
        return Batch(groups, loss, found.figures(self._parts), tokens)


def advantages(rewards: np.ma.MaskedArray, scale: str) -> Array:
    """From [prompts, answers] to the same, with 0 where a reward is masked."""
    centred = rewards - rewards.mean(1, keepdims=True)
    if scale != "none" and rewards.shape[1] > 1:
        centred /= rewards.std(1 if scale == "group" else None, ddof=1, keepdims=True) + 1e-4
    return np.asarray(centred.filled(0))


def token_weights(lengths: Array, loss_type: str, max_tokens: int) -> Array:
    """What each answer's tokens count for in the loss.

    grpo gives each answer one share, and so punishes a long wrong one less for each token. dapo (Yu
    et al., 2025) gives each token one. dr_grpo (Liu et al., 2025) does too, with a fixed divisor.
    """
    divisors = {
        "grpo": lengths * lengths.size,
        "dapo": lengths.sum(),
        "dr_grpo": lengths.size * max_tokens,
    }
    return np.broadcast_to(1 / divisors[loss_type], lengths.shape)


def _runs(found: Rollouts, wanted: Array, budget: int) -> Iterator[tuple[int, Array]]:
    """Each prompt's wanted answers, in runs that fit a micro-batch."""
    for prompt, answers in enumerate(found.answers):
        if len(own := np.flatnonzero(wanted[prompt])):
            lengths = np.array([len(answers[index].tokens) for index in own])
            yield from ((prompt, own[run]) for run in micro_batches(lengths, budget))
