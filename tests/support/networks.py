"""Running our networks in tests."""

import numpy as np

from afinar.data.store import Example
from afinar.objectives.samples import Sampler


def losses(network, packed):
    return -network.log_probs(network.hidden(packed), packed.targets)


def examples():
    """Rows that share five tokens, with 2, 30 and 100 supervised."""
    random, made = np.random.default_rng(0), []
    for prompt, answer in [(9, 2), (6, 30), (20, 100)]:
        tokens = np.concatenate([np.arange(5, 10), random.integers(3, 300, prompt + answer - 5)])
        made.append(Example(tokens.astype(np.int32), np.arange(len(tokens)) >= prompt))
    return made


def overhear(monkeypatch):
    """A list that gains each step's samples: every prompt with its answers, as token ids."""
    heard, own_answers = [], Sampler.own_answers

    def listening(self, setting, prompts, count, step):
        found = own_answers(self, setting, prompts, count, step)
        answers = [[each.tokens[each.supervised].tolist() for each in found[i]] for i in found]
        heard.append([*zip((prompt.tolist() for prompt in prompts), answers, strict=True)])
        return found

    monkeypatch.setattr(Sampler, "own_answers", listening)
    return heard
