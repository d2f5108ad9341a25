"""Logits with a cache, against transformers on whole rows with none."""

import numpy as np
import pytest
import torch

import afinar
from afinar.nn.building import build_network
from afinar.nn.kv_cache import KvCache
from afinar.nn.pack import Pack, Span
from afinar.nn.precision import choose_compute
from tests.nn.test_network import CAPS, GPT2, UNUSUAL
from tests.support import tiny

WINDOW = {"sliding_window": 19, "sliding_window_pattern": 2}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [3.0] * 4,
    "original_max_position_embeddings": 22,
}
MODELS = {
    # settings, and whether the cache is ours
    "llama": ({}, True),
    "heads that the kernel takes": ({"model_type": "qwen3", "head_dim": 16}, True),
    "a window": ({"model_type": "gemma3_text", "head_dim": 8, **WINDOW}, True),
    "a window in the kernel": ({"model_type": "gemma3_text", "head_dim": 32, **WINDOW}, True),
    "learnt positions": (GPT2, True),
    "experts": ({"model_type": "mixtral", "num_local_experts": 3}, True),
    "soft caps": ({"model_type": "gemma2", "head_dim": 8, "sliding_window": 19, **CAPS}, False),
    "angles that follow the length": (
        {
            "model_type": "phi3",
            "original_max_position_embeddings": 22,
            "rope_parameters": LONG_ROPE,
        },
        False,
    ),
    "convolutions": ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, False),
    "a recurrent state": (UNUSUAL["an infinity in the config"], False),
}


@pytest.mark.parametrize(("settings", "ours"), MODELS.values(), ids=MODELS)
def test_cached_logits_equal_uncached_ones(tmp_path, settings, ours):
    built = tiny.model(**settings)
    built.save_pretrained(tmp_path)
    built.set_attn_implementation("eager")
    network = build_network(afinar.load(tmp_path), choose_compute("cpu", "float32"))
    cache, random, held = network.new_cache(3, 4), np.random.default_rng(0), [[], [], []]
    assert isinstance(cache, KvCache) == ours

    def extend(*changes):
        """Each change is a row, a position and a count of new tokens."""
        spans = [Span(*place, random.integers(3, 300, count).tolist()) for *place, count in changes]
        [found] = network.logits(network.hidden(Pack.continuing(spans), cache))
        for span, logits in zip(spans, found, strict=True):
            held[span.row][span.start :] = span.tokens
            with torch.no_grad():
                expected = built(torch.tensor([held[span.row]]), use_cache=False).logits[0, -1]
            torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)

    extend((2, 0, 21), (0, 0, 3))
    extend((0, 3, 1), (2, 21, 1))
    extend((2, 22, 1))
    extend((0, 4, 30), (2, 23, 1))  # a prompt goes on while an answer does
    cache.copy(0, 1, 18)
    held[1] = held[0][:18]
    extend((1, 18, 2), (2, 5, 1), (0, 34, 1))  # the last row is wound back
    extend((1, 20, 1), (2, 6, 1))
