"""A step's prompts, answered by the network and scored."""

from collections import ChainMap
from dataclasses import dataclass

import numpy as np

from afinar import distributed, progress
from afinar.checkpoint import Array
from afinar.data.store import Example, Groups
from afinar.objectives.protocol import Setting
from afinar.objectives.rewards import Rewards, text_of
from afinar.objectives.samples import Sampler
from afinar.wording import shortened

_SHOWN_CHARACTERS = 160


@dataclass(frozen=True)
class Rollouts:
    """Each field is by prompt, and then by answer."""

    answers: list[list[Example]]
    texts: list[list[str]]
    scores: np.ma.MaskedArray
    """[prompts, answers, functions], masked where a function does not apply."""
    rewards: np.ma.MaskedArray
    """Their weighted sums, masked where none applies."""

    @staticmethod
    def of(
        prompts: Groups,
        count: int,
        step: int | None,
        sampler: Sampler,
        rewards: Rewards,
        setting: Setting,
    ) -> "Rollouts":
        asked, own = list(prompts.examples), {}
        written = sampler.own_answers(setting, [each.tokens for each in asked], count, step)
        for index, examples in written.items():
            texts = [text_of(each, setting.job.chat) for each in examples]
            own[index] = examples, texts, rewards.scores(asked[index], texts)
        found = ChainMap(*distributed.gather(own))
        answers, said, scored = zip(*map(found.__getitem__, range(len(asked))), strict=True)
        scores = np.ma.masked_invalid(np.stack(scored))
        return Rollouts([*answers], [*said], scores, (scores * rewards.weights).sum(2))

    @property
    def lengths(self) -> Array:
        return np.array([[each.targets for each in own] for own in self.answers])

    @property
    def varied(self) -> Array:
        """For each prompt, whether its answers' rewards differ."""
        return np.asarray((self.rewards.max(1) > self.rewards.min(1)).filled(False))

    def figures(self, parts: list[str]) -> dict[str, float]:
        """`parts` are names for the functions' means, if those are wanted."""
        means = self.scores.mean((0, 1)).filled(0).tolist()
        return dict(zip(parts, means, strict=False)) | {
            "reward": float(np.ma.filled(self.rewards.mean(), 0)),
            "length": float(self.lengths.mean()),
            "finished": float(np.mean([[not each.cut for each in own] for own in self.answers])),
            "varied": float(self.varied.mean()),
        }

    def show(self, questions: list[str], step: int) -> None:
        """The best and the worst answer to the prompt where they differ most."""
        rewards = self.rewards.filled(0)
        index = int(np.ptp(rewards, axis=1).argmax())
        progress.say(f"Step {step + 1} asked {shortened(questions[index], _SHOWN_CHARACTERS)!r}")
        for answer in rewards[index].argsort()[[-1, 0]]:
            text = shortened(self.texts[index][answer], _SHOWN_CHARACTERS)
            progress.say(f"  reward {rewards[index, answer]:.3g}: {text!r}")
