"""Held-out loss after the same LoRA run by PEFT and by afinar, all scored in float32."""

import argparse
import json
import shutil
import subprocess
from pathlib import Path

from benchmarks.cases.training import Job
from benchmarks.harness import Setup
from benchmarks.tools import AFINAR, ROOT

parser = argparse.ArgumentParser("python -m benchmarks.train_quality", description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="has gsm8k-{train,test}.jsonl")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--no-peft", action="store_true")
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--rows", default="48", help="how many held-out rows to score")
parser.add_argument("--dtypes", nargs="+", default=["auto"])
parser.add_argument("--work", type=Path, default=ROOT / "benchmarks" / "work" / "train-quality")
arguments = parser.parse_args()

setup = Setup(arguments.work.resolve(), arguments.data)
job = Job(setup, arguments.model, steps=arguments.steps)


def show(label, model):
    command = [*AFINAR, "eval", model, "--data", setup.data_file("gsm8k-test.jsonl")]
    report = json.loads(subprocess.check_output([*command, "--max-rows", arguments.rows, "--json"]))
    print(f"| {label} | {report['models'][0]['scores'][0]['loss']:.4f} |", flush=True)


print("| Trained by | Held-out loss |\n|---|--:|")
show("Nothing", setup.hub_model(arguments.model))
peers = [] if arguments.no_peft else [job.best("PEFT")]
for contender in (*map(job.afinar, arguments.dtypes), *peers):
    shutil.rmtree(setup.output, ignore_errors=True)
    subprocess.run(contender.commands[0], check=True, capture_output=True)
    show(contender.label, setup.output / "adapter")
