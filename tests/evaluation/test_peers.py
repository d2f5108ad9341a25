"""A real model's scores beside those of transformers and llama-perplexity, on the same windows."""

import numpy as np
import pytest
import torch
import transformers

import afinar
from afinar.data.packing import pack
from afinar.data.store import Example
from afinar.evaluation.scoring import predictor
from afinar.nn.inference import InferencePlan
from afinar.nn.precision import choose_compute
from benchmarks.eval_gap import SMALL_BATCHES, figures
from benchmarks.tools import ROOT
from tests.support import peers

pytestmark = pytest.mark.peer

LENGTH, WINDOWS = 128, 2


@pytest.fixture(scope="module")
def model():
    return peers.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def text(tmp_path):
    """Without runs of spaces, which the two tokenizers split differently before a digit."""
    (tmp_path / "licence.txt").write_text(" ".join((ROOT / "LICENSE").read_text().split()))
    return tmp_path / "licence.txt"


def test_perplexity_equals_transformers(model, text):
    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(text.read_text())
    windows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH - 1)[:WINDOWS]
    module = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        expected = module(windows, labels=windows).loss.exp().item()
    report = afinar.evaluate(model, data=text, max_length=LENGTH, max_rows=WINDOWS)
    assert report.models[0].scores[0].perplexity == pytest.approx(expected, rel=1e-4)


def test_divergence_equals_llama_perplexity_but_for_its_rounded_activations(model, text, tmp_path):
    exact, small, decoded = (tmp_path / f"{name}.gguf" for name in ("exact", "small", "decoded"))
    afinar.convert(model, exact, dtype="float32", sync=False)
    afinar.save(afinar.quantize(model, "q4_0"), small, sync=False)
    afinar.convert(small, decoded, dtype="float32", sync=False)
    windows = {"max_length": LENGTH, "max_rows": WINDOWS, "llama_windows": True}
    [ours] = afinar.evaluate(small, reference=model, data=text, **windows).models[0].scores

    def run(file, *words):
        common = ("-c", LENGTH, "-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off")
        logits = ("--kl-divergence-base", tmp_path / "logits")
        done = peers.run_llama("llama-perplexity", "-m", file, *common, *logits, *words)
        return done.stdout + done.stderr

    run(exact, "-f", text, "--chunks", WINDOWS)
    for name, value in figures(run(decoded, "--kl-divergence")).items():
        assert getattr(ours, name) == pytest.approx(value, rel=5e-3), name
    rounded = figures(run(small, "--kl-divergence", *SMALL_BATCHES))
    assert ours.kl == pytest.approx(rounded["kl"], rel=0.1)


def test_batched_greedy_answers_equal_transformers(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    module = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    prompts, expected = ["What is 12 times 3?", "Name three rivers of Europe.", "Say hi."], []
    for prompt in prompts:
        asked = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        written = module.generate(torch.tensor([tokens]), do_sample=False, max_new_tokens=16)
        expected.append(tokenizer.decode(written[0, len(tokens) :], skip_special_tokens=True))
    answers = afinar.generate(model, prompts, max_tokens=16, batch_size=2)
    assert [answer.text for answer in answers] == expected


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
@pytest.mark.parametrize("kind", ["q8_0", "q4_k_m"])
def test_int16_adds_next_to_no_divergence(model, text, tmp_path, kind):
    """llama.cpp's own arithmetic adds about 0.003."""
    afinar.save(afinar.quantize(model, kind), tmp_path / "model.gguf")
    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(text.read_text())[:512]
    packed, logs = pack([Example(np.array(tokens), np.arange(len(tokens)) > 0)]), []
    for dtype in ("int16", "float32"):
        plan = InferencePlan(afinar.load(tmp_path / "model.gguf"), choose_compute("cpu", dtype))
        with torch.no_grad():
            logs.append(torch.cat([*predictor(plan.load())(packed)]).log_softmax(1))
    assert 0 < torch.nn.functional.kl_div(*logs, reduction="batchmean", log_target=True) < 1e-4
