"""DPO, GRPO and distillation on SmolLM2-135M-Instruct and GSM8K rows, beside TRL's trainers.

TRL runs with two sizes of micro-batch, since the faster one varies with the processor.
"""

import itertools
import json
from dataclasses import replace

from benchmarks.cases.training import Job, fastest_float
from benchmarks.harness import Contender, Setup
from benchmarks.tools import ROOT

_SCRIPTS = ROOT / "benchmarks" / "scripts"


def _dpo(setup: Setup) -> Job:
    """A row's own solution is chosen, and the next row's rejected."""
    with setup.data_file("gsm8k-train.jsonl").open() as file:
        rows = [json.loads(line) for line in itertools.islice(file, 200)]
    pairs = (
        {"question": row["question"], "chosen": row["answer"], "rejected": other["answer"]}
        for row, other in itertools.pairwise(rows)
    )
    data = setup.work / "gsm8k-pairs.jsonl"
    data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return Job(setup, steps=2, flags=("--objective", "dpo", "--lr", "5e-5"), data=data)


def _grpo(setup: Setup) -> Job:
    flags = ("--objective", "grpo", "--lr", "1e-4", "--samples", "8", "--max-tokens", "96")
    return Job(setup, steps=1, flags=(*flags, "--batch-size", "4"))


def _distill(setup: Setup) -> Job:
    teacher = setup.hub_model("HuggingFaceTB/SmolLM2-360M-Instruct")
    return Job(setup, steps=3, flags=("--objective", "distill", "--teacher", str(teacher)))


def _contenders(job: Job, sizes: tuple[int, ...], *dtypes: str) -> list[Contender]:
    reward = ("--reward", f"{_SCRIPTS / 'rewards.py'}:digits") * ("grpo" in job.flags)
    ours = [
        replace(job.afinar(dtype, *reward), label=f"afinar, {dtype}")
        for dtype in ("auto", *dtypes * (job.setup.device == "cpu"))
    ]
    dtype = fastest_float() if job.setup.device == "cpu" else "bfloat16"
    theirs = [job.peer("TRL", dtype, "sdpa", rows, script="trl_objective.py") for rows in sizes]
    return [replace(each, figures=("seconds", "final_loss")) for each in (*ours, *theirs)]


CASES = {
    "dpo": lambda setup: _contenders(_dpo(setup), (1, 2), "int8"),
    "grpo": lambda setup: _contenders(_grpo(setup), (1, 4)),
    "distill": lambda setup: _contenders(_distill(setup), (1, 2)),
}
