"""DPO, GRPO and distillation on SmolLM2-135M-Instruct and GSM8K rows, beside TRL's trainers.

The `-settings` cases try TRL's other settings.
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


def _contenders(job: Job, settings: list[tuple[str, int]]) -> list[Contender]:
    reward = ("--reward", f"{_SCRIPTS / 'rewards.py'}:digits") * ("grpo" in job.flags)
    ours = replace(job.afinar("auto", *reward), label="afinar")
    dtype = fastest_float() if job.setup.device == "cpu" else "bfloat16"
    theirs = [job.peer("TRL", dtype, *each, script="trl_objective.py") for each in settings]
    return [replace(each, figures=("seconds", "final_loss")) for each in (ours, *theirs)]


_JOBS = {"dpo": (_dpo, 1), "grpo": (_grpo, 2), "distill": (_distill, 1)}
"""Each with the rows at a time that suit TRL best."""
_TRIED = [("eager", 1), ("sdpa", 1), ("sdpa", 2), ("sdpa", 4)]

CASES = {
    name + suffix: lambda setup, job=job, tried=tried: _contenders(job(setup), tried)
    for name, (job, rows) in _JOBS.items()
    for suffix, tried in (("", [("sdpa", rows)]), ("-settings", _TRIED))
}
