"""Greedy generation from SmolLM2-Instruct, beside llama.cpp built for the processor."""

import sys
from functools import partial
from pathlib import Path

from benchmarks.cases.evaluation import SMALL, quantized, scoring
from benchmarks.harness import Contender, Setup
from benchmarks.native_llama import native_program
from benchmarks.tools import AFINAR, ROOT

_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def _batched(label: str, tool: str, model: Path, rows: int, new: int, setting: object) -> Contender:
    script = ROOT / "benchmarks" / "scripts" / "batched.py"
    command = [sys.executable, script, tool, model, str(rows), str(new), str(setting)]
    return Contender(label, [command], ("tokens_per_second", "after_prompts"))


def small(rows: int, setup: Setup) -> list[Contender]:
    file, bench = quantized(setup, SMALL, "q8_0"), native_program("llama-batched-bench")
    return [
        _batched("afinar, auto", "afinar", file, rows, 128, "auto"),
        _batched("afinar, float32", "afinar", file, rows, 128, "float32"),
        _batched("llama.cpp", "llama", file, rows, 128, bench),
        _batched("transformers", "transformers", setup.hub_model(SMALL), rows, 128, "float32"),
    ]


def large(setup: Setup) -> list[Contender]:
    file, bench = quantized(setup, _LARGE, "q4_k_m"), native_program("llama-batched-bench")
    return [
        _batched("afinar, q4_k_m", "afinar", file, 1, 32, "float32"),
        _batched("afinar, bfloat16", "afinar", setup.hub_model(_LARGE), 1, 32, "float32"),
        _batched("llama.cpp, q4_k_m", "llama", file, 1, 32, bench),
    ]


def memory(setup: Setup) -> list[Contender]:
    """The commands themselves, with their defaults, for their peaks."""
    models = {"bfloat16": setup.hub_model(_LARGE), "q4_k_m": quantized(setup, _LARGE, "q4_k_m")}
    asking = ("Name a colour.", "--max-tokens", "4")
    return [
        Contender(f"{name}, {kind}", [command])
        for kind, model in models.items()
        for name, command in {
            "generate": [*AFINAR, "generate", model, *asking],
            "eval": scoring(setup, model, windows=1),
        }.items()
    ]


CASES = {
    "generate-1": partial(small, 1),
    "generate-32": partial(small, 32),
    "generate-1.7b": large,
    "memory-1.7b": memory,
}
