"""afinar inside another program: called from several threads, with that program's own settings."""

import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numba
import pytest
import torch
import transformers
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

import afinar
from tests.support import rows, tiny


def settings():
    with ThreadPoolExecutor(1) as new:
        threads_of_a_new_thread = new.submit(torch.get_num_threads).result()
    return {
        "threads": (torch.get_num_threads(), threads_of_a_new_thread, numba.get_num_threads()),
        "torch": (torch.get_default_dtype(), torch.is_grad_enabled(), torch.linspace),
        "random": torch.get_rng_state().tolist(),
        "tying": transformers.PreTrainedModel.tie_weights,
        "levels": [logging.getLogger(name).level for name in ("transformers", "huggingface_hub")],
        "bars": (transformers.logging.is_progress_bar_enabled(), are_progress_bars_disabled()),
    }


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """It is tied, and runs as transformers' own module."""
    built = tiny.model("gpt2", num_key_value_heads=None)
    return tiny.save(built, tmp_path_factory.mktemp("models") / "gpt2")


def test_two_threads_generate_what_two_calls_do(gpt2, monkeypatch):
    def answer(seed, on_text=None):
        with afinar.use_threads(1):
            options = {"max_tokens": 6, "temperature": 1, "seed": seed, "on_text": on_text}
            return afinar.generate(gpt2, "The quick", **options).text

    serial, before = [answer(1), answer(2)], settings()
    building, writing = threading.Barrier(2), threading.Barrier(2)
    build, met = transformers.GPT2LMHeadModel.post_init, []

    def post_init(module):  # transformers has its patches in place here
        with suppress(threading.BrokenBarrierError):
            met.append(building.wait(0.3))
        build(module)

    monkeypatch.setattr(transformers.GPT2LMHeadModel, "post_init", post_init)
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(answer, (1, 2), [lambda _: writing.wait(60)] * 2))
    assert (together, met) == (serial, [])
    assert settings() == before


FIRST_CALLS = """
import sys
from concurrent.futures import ThreadPoolExecutor
import afinar

def answer(seed):
    return afinar.generate(sys.argv[1], "The quick", max_tokens=6, temperature=1, seed=seed).text

with ThreadPoolExecutor(3) as pool:
    assert list(pool.map(answer, range(3))) == list(map(answer, range(3)))
"""


@pytest.mark.slow
def test_so_do_threads_that_are_the_first_to_import_torch(base):
    subprocess.run([sys.executable, "-c", FIRST_CALLS, base], check=True)


@pytest.mark.parametrize("command", ["train", "evaluate", "generate", "calibrate"])
def test_a_call_leaves_the_settings_as_they_were(command, base, tmp_path):
    data, out = rows.uneven(tmp_path / "rows.jsonl", 3), tmp_path / "out"
    calls = {
        "train": lambda: afinar.train(base, data=data, output=out, steps=1, dropout=0.1),
        "evaluate": lambda: afinar.evaluate(base, data=data),
        "generate": lambda: afinar.generate(base, "Hello", max_tokens=2, dtype="bfloat16"),
        "calibrate": lambda: afinar.save(afinar.quantize(base, "int8", calibrate=data), out),
    }
    with disable_progress_bars(), afinar.use_threads(1):
        before = settings()
        calls[command]()
        assert settings() == before
