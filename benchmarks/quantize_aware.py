"""Whether a skill survives quantizing, when it is trained through the quantizer and when it is not.

SmolLM2-135M-Instruct learns the example of orders, and each model answers the 24 held-out rows.
"""

import argparse
import json
import subprocess
from pathlib import Path

import afinar
from benchmarks.tools import ROOT, llama_program

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, HELD_OUT = (ROOT / "examples" / f"{name}.jsonl" for name in ("orders", "orders-test"))

parser = argparse.ArgumentParser("python -m benchmarks.quantize_aware", description=__doc__)
parser.add_argument("--work", type=Path, default=ROOT / "benchmarks" / "work" / "quantize-aware")
work = parser.parse_args().work
work.mkdir(parents=True, exist_ok=True)


def trained(name: str, model: str | Path, **options: str) -> Path:
    afinar.train(model, data=ROWS, lr=5e-4, output=work / name, force=True, **options)
    return work / name


def stored(name: str, model: str | Path, kind: str, **options: Path) -> Path:
    afinar.save(afinar.quantize(model, kind, **options), work / name, force=True)
    return work / name


def exact_in_llama_cpp(file: Path) -> float:
    def is_exact(row: dict[str, str]) -> bool:
        words = [llama_program("llama-completion"), "-m", file, "-p", row["prompt"], "-n", "40"]
        words += ["--single-turn", "--jinja", "--temp", "0", "--no-display-prompt", "-c", "256"]
        done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        return done.stdout.replace("[end of text]", "").strip() == row["completion"]

    rows = [json.loads(line) for line in HELD_OUT.read_text().splitlines()]
    return sum(map(is_exact, rows)) / len(rows)


def show(label: str, model: Path) -> None:
    [score] = afinar.evaluate(model, data=HELD_OUT).models[0].scores
    theirs = f"{exact_in_llama_cpp(model):.0%}" if model.suffix == ".gguf" else ""
    print(f"| {label} | {score.loss:.3f} | {score.exact_match:.0%} | {theirs} |", flush=True)


print("| Model | Held-out loss | Exact | Exact in llama.cpp |\n|---|--:|--:|--:|")
small = stored("base.gguf", MODEL, "q4_0")
aware = trained("aware-q4_0", small, quantize_aware="q4_0")
show("a q4_0 file, trained for q4_0 and stored", stored("aware.gguf", aware, "q4_0"))
plain = trained("plain", MODEL)
show("trained, and not quantized", plain)
show("trained, then int3", stored("after", plain, "int3"))
show("trained, then int3 calibrated on its rows", stored("fitted", plain, "int3", calibrate=ROWS))
aware = trained("aware-int3", MODEL, quantize_aware="int3")
show("trained for int3 and stored", stored("aware", aware, "int3"))
