"""Scoring SmolLM2-135M-Instruct in q8_0 on 40 windows of 512 tokens of WikiText-2."""

import os
import subprocess
from pathlib import Path

from benchmarks.harness import Command, Contender, Setup
from benchmarks.native_llama import native_program
from benchmarks.tools import AFINAR

SMALL, _LENGTH, _WINDOWS = "HuggingFaceTB/SmolLM2-135M-Instruct", "512", 40


def quantized(setup: Setup, model: str, kind: str) -> Path:
    if not (file := setup.work / f"{Path(model).name}-{kind}.gguf").exists():
        subprocess.run([*AFINAR, "quantize", model, "--type", kind, "-o", file], check=True)
    return file


def scoring(setup: Setup, *words: str | Path, windows: int = _WINDOWS) -> Command:
    data = ("--data", setup.data_file("wikitext2-test.txt"), "--llama-windows")
    return [*AFINAR, "eval", *words, *data, "--max-length", _LENGTH, "--max-rows", str(windows)]


def _llama(setup: Setup, file: Path, *words: str | Path) -> Command:
    text = ("-f", setup.data_file("wikitext2-test.txt"), "--chunks", str(_WINDOWS))
    settings = ("-c", _LENGTH, "-t", str(os.cpu_count()))
    return [native_program("llama-perplexity"), "-m", file, *text, *settings, *words]


def perplexity(setup: Setup) -> list[Contender]:
    file = quantized(setup, SMALL, "q8_0")
    return [
        Contender("afinar, auto", [scoring(setup, file, "--dtype", "auto")]),
        Contender("afinar, float32", [scoring(setup, file)]),
        Contender("llama-perplexity", [_llama(setup, file)]),
    ]


def divergence(setup: Setup) -> list[Contender]:
    """Against the float16 file, whose logits llama-perplexity writes first."""
    exact, file = (quantized(setup, SMALL, kind) for kind in ("f16", "q8_0"))
    base = ("--kl-divergence-base", setup.output / "logits")
    theirs = [_llama(setup, exact, *base), _llama(setup, file, *base, "--kl-divergence")]
    return [
        Contender("afinar, auto", [scoring(setup, file, "--reference", exact, "--dtype", "auto")]),
        Contender("llama-perplexity", theirs),
    ]


CASES = {"perplexity": perplexity, "divergence": divergence}
