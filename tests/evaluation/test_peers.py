"""A real model's scores beside those of transformers and llama-perplexity, on the same windows."""

import pytest
import torch
import transformers

import afinar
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
