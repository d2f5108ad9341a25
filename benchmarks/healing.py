"""A model with a quarter of its layers dropped, healed by plain training and by distillation.

Both see the same GSM8K rows with the same settings, and are scored on test rows by their KL from
the whole model.
"""

import argparse
from pathlib import Path

import afinar
from benchmarks.tools import ROOT

parser = argparse.ArgumentParser("python -m benchmarks.healing", description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="has gsm8k-{train,test}.jsonl")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--drop-layers", default="18-25")
parser.add_argument("--steps", type=int, default=16)
parser.add_argument("--rows", type=int, default=24, help="how many held-out rows to score")
parser.add_argument("--work", type=Path, default=ROOT / "benchmarks" / "work" / "healing")
arguments = parser.parse_args()

whole, shallow = arguments.model, arguments.work / "shallow"
arguments.work.mkdir(parents=True, exist_ok=True)
afinar.save(afinar.prune(whole, drop_layers=arguments.drop_layers), shallow, force=True)
ways = {"plain": {}, "distilled": {"objective": "distill", "teacher": whole}}
for name, options in ways.items():
    afinar.train(
        shallow,
        data=arguments.data / "gsm8k-train.jsonl",
        steps=arguments.steps,
        lr=5e-4,
        output=arguments.work / name,
        force=True,
        **options,
    )
models = [arguments.work / name for name in ("shallow", *ways)]
held_out = arguments.data / "gsm8k-test.jsonl"
print(afinar.evaluate(models, reference=whole, data=held_out, max_rows=arguments.rows))
