"""Running our networks in tests."""

import numpy as np

from afinar.data.store import Example


def losses(network, packed):
    return -network.log_probs(network.hidden(packed), packed.targets)


def examples():
    """Rows that share five tokens, with 2, 30 and 100 supervised."""
    random, made = np.random.default_rng(0), []
    for prompt, answer in [(9, 2), (6, 30), (20, 100)]:
        tokens = np.concatenate([np.arange(5, 10), random.integers(3, 300, prompt + answer - 5)])
        made.append(Example(tokens.astype(np.int32), np.arange(len(tokens)) >= prompt))
    return made
