"""KL divergence of the same GGUF files on the same windows, by afinar and by llama-perplexity.

llama.cpp rounds activations to 8 bits for quantized weights. A float32 copy of the decoded weights
runs without that, and so tells that cause apart from any other.

Run `python -m benchmarks.eval_gap MODEL TEXT [PRESET ...]`.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import afinar
from benchmarks.tools import llama_program

SMALL_BATCHES = ("-ub", 16)
"""From 32 tokens up, a build with BLAS decodes the weights and leaves activations in float32."""

_FIGURES = {
    "perplexity": r"Mean PPL\(Q\)\s+:\s+(\S+)",
    "kl": r"Mean\s+KLD:\s+(\S+)",
    "kl_p99": r"99\.0%\s+KLD:\s+(\S+)",
    "top_agreement": r"Same top p:\s+(\S+)",
}


def llama_perplexity(model: Path, *arguments: object) -> str:
    """With float32 attention, as afinar has."""
    words = ("-m", model, "-ctk", "f32", "-ctv", "f32", "-fa", "off", *arguments)
    command = [llama_program("llama-perplexity"), *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def figures(printed: str) -> dict[str, float]:
    """What llama-perplexity printed, under afinar's names."""
    found = {name: float(re.findall(pattern, printed)[0]) for name, pattern in _FIGURES.items()}
    return found | {"top_agreement": found["top_agreement"] / 100}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("presets", nargs="*", default=["q8_0", "q4_k_m", "q4_0"])
    parser.add_argument("--windows", type=int, default=12)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--threads", type=int, default=-1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plain, logits = Path(folder, "plain.gguf"), Path(folder, "logits")
        files = [Path(folder, f"{preset}.gguf") for preset in arguments.presets]
        for file in files:
            afinar.save(afinar.quantize(arguments.model, file.stem), file, sync=False)
        report = afinar.evaluate(
            files,
            reference=arguments.model,
            data=arguments.text,
            max_length=arguments.length,
            max_rows=arguments.windows,
            llama_windows=True,
        )
        common = ("-c", arguments.length, "-t", arguments.threads, "--kl-divergence-base", logits)
        compare = ("--kl-divergence", *common)
        afinar.convert(arguments.model, plain, dtype="float32", sync=False)
        llama_perplexity(plain, "-f", arguments.text, "--chunks", arguments.windows, *common)
        print(
            "| File | Scored by | Perplexity | KL | 99% KL | Same top |\n|---|---|--:|--:|--:|--:|"
        )
        for file, result in zip(files, report.models, strict=True):
            afinar.convert(file, plain, dtype="float32", force=True, sync=False)
            rows = {
                "afinar": vars(result.scores[0]),
                "llama.cpp, decoded": figures(llama_perplexity(plain, *compare)),
                "llama.cpp": figures(llama_perplexity(file, *SMALL_BATCHES, *compare)),
            }
            for scorer, row in rows.items():
                cells = "{perplexity:.2f} | {kl:.4f} | {kl_p99:.3f} | {top_agreement:.1%}"
                print(f"| {file.stem} | {scorer} | {cells.format(**row)} |", flush=True)


if __name__ == "__main__":
    main()
