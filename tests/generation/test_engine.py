"""The engine, against transformers on one prompt at a time."""

import numpy as np
import pytest
import torch

import afinar
from afinar.generation import engine as engine_module
from afinar.generation.engine import Engine, Request
from afinar.generation.sampling import Sampling
from afinar.nn.building import build_network
from afinar.nn.network import Network
from afinar.nn.precision import choose_compute
from tests.nn.test_cache import MODELS
from tests.support import tiny

SHARED = list(range(10, 40))
PROMPTS = [SHARED + np.random.default_rng(n).integers(3, 300, n).tolist() for n in (9, 1, 25, 4, 6)]
STOPS = list(range(0, tiny.VOCABULARY, 9))  # so that answers end at different times


def engine_of(folder, rows):
    network = build_network(afinar.load(folder), choose_compute("cpu", "float32"))
    return Engine(network, STOPS, rows)


def answers(engine, requests):
    list(engine.run(requests))
    return [request.tokens for request in requests]


@pytest.mark.parametrize("name", ["heads that the kernel takes", "a window", "convolutions"])
def test_greedy_answers_in_a_batch_equal_transformers(tmp_path, monkeypatch, name):
    monkeypatch.setattr(engine_module, "_PROMPT_TOKENS", 16)
    built = tiny.model(**MODELS[name][0], tie_word_embeddings=False)
    built.save_pretrained(tmp_path)
    settings = {"do_sample": False, "max_new_tokens": 12, "eos_token_id": STOPS}
    expected = [
        built.generate(torch.tensor([p]), **settings)[0, len(p) :].tolist() for p in PROMPTS
    ]
    assert len(set(map(len, expected))) > 1

    engine = engine_of(tmp_path, 3)
    assert answers(engine, [Request(prompt, 12) for prompt in PROMPTS]) == expected


def test_a_shared_prefix_is_run_once_and_a_finished_rows_place_is_taken(base, monkeypatch):
    packs, hidden = [], Network.hidden
    monkeypatch.setattr(Network, "hidden", lambda *a: packs.append(a[1]) or hidden(*a))
    network = build_network(afinar.load(base), choose_compute("cpu", "float32"))
    engine, limits = Engine(network, [], 2), [10, 2, 2, 2, 3]
    answers(engine, [Request(*each) for each in zip(PROMPTS, limits, strict=True)])
    own_tokens = sum(len(prompt) - len(SHARED) for prompt in PROMPTS)
    written = sum(limits) - len(limits)  # an answer's last token is never run
    assert sum(len(pack.tokens) for pack in packs) == len(SHARED) + own_tokens + written
    assert [len(pack.spans) for pack in packs] == [1] + [2] * 9


def test_a_seeded_sample_does_not_depend_on_its_batch(base):
    def sampled(rows):
        engine = engine_of(base, rows)
        return answers(engine, [Request(SHARED, 8, Sampling(2, seed=n)) for n in range(5)])

    assert sampled(1) == sampled(4)
    assert len(set(map(tuple, sampled(4)))) == 5
