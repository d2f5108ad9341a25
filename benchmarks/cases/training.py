"""LoRA of rank 16 on all linear layers of SmolLM2, GPT-2, Granite or a random Gemma 3, on GSM8K.

The peers take bfloat16 where it is faster than float32. PEFT runs with both kinds of attention,
since the faster one varies with the processor. `lora-settings` tries the other settings.
"""

import functools
import itertools
import json
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.harness import Contender, Setup
from benchmarks.tools import AFINAR, ROOT, peer_program

_FIGURES = ("tokens_per_second", "final_loss")
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_SCRIPTS = {"PEFT": "peft_lora.py", "TRL": "trl_lora.py"}


@functools.cache
def fastest_float() -> str:
    """In a process of its own, since a child's peak memory starts at its parent's."""
    code = "from afinar.nn.precision import *; print(choose_compute('cpu').in_floats().name)"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


@dataclass(frozen=True)
class Job:
    """Every contender takes its arguments, and writes an adapter to `setup.output`."""

    setup: Setup
    model: str | Path = _SMOL
    """A folder, or a name on the hub."""
    steps: int = 8
    flags: tuple[str, ...] = ()
    data: Path | None = None

    def afinar(self, dtype: str = "auto", *flags: str) -> Contender:
        command = [
            *(*AFINAR, "train", *self._arguments(), "--dtype", dtype, *flags),
            *("--no-shuffle", "--warmup-steps", "0", "--no-sync", "--json"),
        ]
        return Contender(" ".join([f"afinar, {dtype}", *flags]), [command], _FIGURES, warm_up=True)

    def peer(
        self, name: str, dtype: str, attention: str, rows: int, *flags: str, script: str = ""
    ) -> Contender:
        command = [
            *(peer_program("python"), ROOT / "benchmarks" / "scripts" / (script or _SCRIPTS[name])),
            *(*self._arguments(), "--dtype", dtype, "--attention", attention),
            *("--rows-per-pass", str(rows), *flags),
        ]
        label = " ".join([f"{name}, {dtype}, {attention}, {rows} at a time", *flags])
        return Contender(label, [command], _FIGURES)

    def best(self, name: str, *flags: str, attention: str = "sdpa") -> Contender:
        if self.setup.device == "cpu":
            return self.peer(name, fastest_float(), attention, 1, *flags)
        return self.peer(name, "bfloat16", attention, 8, *flags)

    def peft(self, *flags: str) -> list[Contender]:
        return [self.best("PEFT", *flags, attention=each) for each in ("sdpa", "eager")]

    def _arguments(self) -> list[str | Path]:
        return [
            self.model if isinstance(self.model, Path) else self.setup.hub_model(self.model),
            *("--data", self.data or self.setup.data_file("gsm8k-train.jsonl")),
            *("-o", self.setup.output / "adapter", "--steps", str(self.steps)),
            *("--device", self.setup.device, *self.flags),
        ]


def lora(setup: Setup) -> list[Contender]:
    job = Job(setup)
    others = [job.best("TRL")]
    if setup.device == "cpu":
        others.append(job.afinar("int16" if fastest_float() == "float32" else "bfloat16"))
    return [job.afinar(), *job.peft(), *(replace(each, once=True) for each in others)]


def first_run(setup: Setup) -> list[Contender]:
    """One step on 64 rows, with an empty cache of kernels and with a full one."""
    with setup.data_file("gsm8k-train.jsonl").open() as file:
        (data := setup.work / "gsm8k-64.jsonl").write_text("".join(itertools.islice(file, 64)))
    [command] = Job(setup, steps=1, data=data).afinar().commands
    empty = f"NUMBA_CACHE_DIR={setup.output / 'kernels'}"
    return [
        Contender("a later run", [command], warm_up=True),
        Contender("the first run", [["env", empty, *command]]),
    ]


def qlora(setup: Setup) -> list[Contender]:
    job, nf4 = Job(setup, steps=5), ("--quantize-base", "nf4")
    return [job.afinar("auto", *nf4), *job.peft(*nf4), job.afinar()]


def full(setup: Setup) -> list[Contender]:
    job = Job(setup, steps=3, flags=("--full", "--lr", "2e-5"))
    peers = [job.peer("PEFT", fastest_float(), "sdpa", rows) for rows in (1, 2)]
    named = (replace(each, label=each.label.replace("PEFT", "transformers")) for each in peers)
    return [job.afinar(), *named]


def lora_360m(setup: Setup) -> list[Contender]:
    job = Job(setup, "HuggingFaceTB/SmolLM2-360M-Instruct", steps=3)
    return [job.afinar(), *job.peft()]


def lora_large(setup: Setup) -> list[Contender]:
    job = Job(setup, "HuggingFaceTB/SmolLM2-1.7B-Instruct", steps=2)
    return [job.afinar(), job.afinar("auto", "--quantize-base", "nf4"), job.best("PEFT")]


def lora_gpt2(setup: Setup) -> list[Contender]:
    job = Job(setup, "openai-community/gpt2", steps=5)
    return [job.afinar(), *job.peft()]


def lora_gemma(setup: Setup) -> list[Contender]:
    model, script = setup.work / "random-gemma3", ROOT / "benchmarks/scripts/random_gemma.py"
    if not model.exists():
        subprocess.run([sys.executable, script, setup.hub_model(_SMOL), model], check=True)
    job = Job(setup, model, steps=5)
    return [job.afinar(), *job.peft()]


def lora_granite(setup: Setup, *flags: str) -> list[Contender]:
    """PEFT takes several rows at a time, since each pass reads all of the experts."""
    job = Job(setup, _GRANITE, steps=2, flags=flags)
    return [job.afinar(), job.peer("PEFT", fastest_float(), "sdpa", 4)]


def lora_granite_experts(setup: Setup) -> list[Contender]:
    return lora_granite(setup, "--targets", "all-linear")


def lora_long(setup: Setup) -> list[Contender]:
    """Rows of 2,048 tokens: a question, and then the answers of the next forty."""
    with setup.data_file("gsm8k-train.jsonl").open() as file:
        rows = [json.loads(line) for line in itertools.islice(file, 120)]
    joined = [
        rows[first] | {"answer": "\n".join(row["answer"] for row in rows[first : first + 40])}
        for first in range(0, len(rows), 40)
    ]
    data = setup.work / "gsm8k-long.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in joined))
    job = Job(setup, steps=len(joined), flags=("--batch-size", "1"), data=data)
    return [job.afinar(), *job.peft()]


def lora_settings(setup: Setup) -> list[Contender]:
    job = Job(setup, steps=2)
    settings = itertools.product(_SCRIPTS, ("float32", "bfloat16"), ("eager", "sdpa"), (1, 2, 8))
    return [job.afinar(), job.afinar("float32"), *(job.peer(*each) for each in settings)]


CASES = {
    "lora": lora,
    "first-run": first_run,
    "qlora": qlora,
    "full": full,
    "lora-360m": lora_360m,
    "lora-1.7b": lora_large,
    "lora-gpt2": lora_gpt2,
    "lora-gemma": lora_gemma,
    "lora-granite": lora_granite,
    "lora-granite-experts": lora_granite_experts,
    "lora-long": lora_long,
    "lora-settings": lora_settings,
}
