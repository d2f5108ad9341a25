"""LoRA of rank 16 on all linear layers of SmolLM2-135M-Instruct, on GSM8K, 8 rows a step."""

from dataclasses import replace

from benchmarks.harness import Contender, Setup
from benchmarks.tools import AFINAR, ROOT, peer_program

_STEPS = "8"
_FIGURES = ("tokens_per_second", "final_loss")


def _afinar(setup: Setup, label: str, *flags: str) -> Contender:
    command = [
        *(*AFINAR, "train", setup.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")),
        *("--data", setup.data_file("gsm8k-train.jsonl"), "-o", setup.output / "adapter"),
        *("--prompt-column", "question", "--completion-column", "answer", "--steps", _STEPS),
        *("--no-shuffle", "--warmup-steps", "0", "--no-sync", "--json", *flags),
    ]
    return Contender(label, [command], _FIGURES)


def _peft(setup: Setup, dtype: str, attention: str, rows: int, *flags: str) -> Contender:
    command = [
        *(peer_program("python"), ROOT / "benchmarks" / "scripts" / "peft_lora.py"),
        setup.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"),
        *(setup.data_file("gsm8k-train.jsonl"), "--steps", _STEPS, "--dtype", dtype),
        *("--attention", attention, "--rows-per-pass", str(rows), *flags),
    ]
    label = " ".join([f"PEFT, {dtype}, {attention}, {rows} a pass", *flags])
    return Contender(label, [command], _FIGURES)


def lora(setup: Setup) -> list[Contender]:
    """Beside the PEFT loop's best settings on a processor without bfloat16 arithmetic."""
    return [
        _afinar(setup, "afinar"),
        _peft(setup, "float32", "eager", 2),
        replace(_peft(setup, "float32", "eager", 1), once=True),
        replace(_peft(setup, "float32", "sdpa", 1, "--default-allocator"), once=True),
    ]


def lora_settings(setup: Setup) -> list[Contender]:
    """Finds which settings are the best on this processor."""
    return [
        *(_afinar(setup, f"afinar, {dtype}", "--dtype", dtype) for dtype in ("auto", "float32")),
        *(
            _peft(setup, dtype, attention, rows, "--steps", "2")
            for dtype in ("float32", "bfloat16")
            for attention in ("eager", "sdpa")
            for rows in (1, 2)
        ),
    ]


CASES = {"lora": lora, "lora-settings": lora_settings}
