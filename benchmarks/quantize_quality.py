"""KL divergence from the unquantized model, for afinar's file and for llama-quantize's.

Run `python -m benchmarks.quantize_quality MODEL TEXT [PRESET ...]`.
"""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import afinar
from afinar.quantization.presets import PRESETS
from benchmarks.native_llama import fastest_program

CONTEXT = ("-c", 256)


def run(program: str, *arguments: object) -> str:
    command = [fastest_program(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def record_logits(exact: Path, text: Path, chunks: int) -> Path:
    logits = exact.with_suffix(".logits")
    words = ("-f", text, "--chunks", chunks, "--kl-divergence-base", logits)
    run("llama-perplexity", "-m", exact, *CONTEXT, *words)
    return logits


def divergence(model: Path, logits: Path) -> float:
    words = ("--kl-divergence-base", logits, "--kl-divergence")
    printed = run("llama-perplexity", "-m", model, *CONTEXT, *words)
    return float(re.findall(r"Mean\s+KLD:\s+(\S+)", printed)[0])


def squared_errors(exact: Path, quantized: Path) -> Counter[str]:
    """The squared error of a file's tensors, summed for each K type."""
    originals, sums = afinar.load(exact), Counter[str]()
    for name, tensor in afinar.load(quantized).items():
        if tensor.stored_as.endswith("_k"):
            misses = tensor.numpy() - originals[name].numpy().astype(np.float32)
            sums[tensor.stored_as] += np.square(misses).sum(dtype=float)
    return sums


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("presets", nargs="*", default=[name for name in PRESETS if name[0] == "q"])
    parser.add_argument("--imatrix", type=Path)
    parser.add_argument("--chunks", type=int, default=12)
    arguments = parser.parse_args()
    importance = ("--imatrix", arguments.imatrix) if arguments.imatrix else ()
    with tempfile.TemporaryDirectory() as folder:
        exact, ours, theirs = (Path(folder, f"{name}.gguf") for name in ("exact", "ours", "theirs"))
        afinar.save(arguments.model, exact)
        logits = record_logits(exact, arguments.text, arguments.chunks)
        print("| preset | afinar's KL | llama-quantize's | ratio | ratio of squared errors |")
        print("|---|--:|--:|--:|---|")
        for preset in arguments.presets:
            model = afinar.quantize(arguments.model, preset, imatrix=arguments.imatrix)
            afinar.save(model, ours, force=True)
            run("llama-quantize", *importance, exact, theirs, preset)
            a, b = divergence(ours, logits), divergence(theirs, logits)
            own, other = squared_errors(exact, ours), squared_errors(exact, theirs)
            errors = ", ".join(f"{kind} {own[kind] / other[kind]:.2f}" for kind in sorted(own))
            print(f"| {preset} | {a:.4f} | {b:.4f} | {a / b:.2f} | {errors} |", flush=True)


if __name__ == "__main__":
    main()
