"""Scoring SmolLM2-135M-Instruct on 12 windows of 512 tokens of WikiText-2."""

import subprocess
from pathlib import Path

from benchmarks.harness import Command, Contender, Setup
from benchmarks.tools import AFINAR, ROOT, llama_program, peer_program

_MODEL, _LENGTH, _WINDOWS = "HuggingFaceTB/SmolLM2-135M-Instruct", "512", "12"


def _eval(setup: Setup, *words: str | Path) -> Command:
    data = ("--data", setup.data_file("wikitext2-test.txt"))
    return [*AFINAR, "eval", *words, *data, "--max-length", _LENGTH, "--max-rows", _WINDOWS]


def perplexity(setup: Setup) -> list[Contender]:
    model, text = setup.hub_model(_MODEL), setup.data_file("wikitext2-test.txt")
    script = ROOT / "benchmarks" / "scripts" / "transformers_perplexity.py"
    peer = [peer_program("python"), script, model, text, _LENGTH, _WINDOWS]
    return [
        Contender("afinar", [_eval(setup, model)], warm_up=True),
        Contender("afinar, --dtype auto", [_eval(setup, model, "--dtype", "auto")], warm_up=True),
        Contender("transformers, float32", [peer]),
    ]


def divergence(setup: Setup) -> list[Contender]:
    """Two quantized files against the original, whose logits llama-perplexity writes first."""
    exact, *files = (setup.work / f"eval-{kind}.gguf" for kind in ("f16", "q8_0", "q4_k_m"))
    for file in (exact, *files):
        if not file.exists():
            kind = file.stem.removeprefix("eval-")
            subprocess.run([*AFINAR, "quantize", _MODEL, "--type", kind, "-o", file], check=True)
    ours = _eval(setup, *files, "--reference", exact, "--llama-windows")
    llama = [llama_program("llama-perplexity"), "-c", _LENGTH]
    llama += ["--kl-divergence-base", setup.output / "logits", "-m"]
    theirs = [[*llama, exact, "-f", setup.data_file("wikitext2-test.txt"), "--chunks", _WINDOWS]]
    theirs += [[*llama, file, "--kl-divergence"] for file in files]
    return [
        Contender("afinar", [ours], warm_up=True),
        Contender("afinar, --dtype auto", [[*ours, "--dtype", "auto"]]),
        Contender("llama-perplexity", theirs),
    ]


CASES = {"perplexity": perplexity, "divergence": divergence}
