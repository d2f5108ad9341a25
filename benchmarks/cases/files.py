"""Comparing, converting and inspecting SmolLM2-360M."""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Contender, Setup
from benchmarks.tools import AFINAR, ROOT

BASE, TUNED = "HuggingFaceTB/SmolLM2-360M", "HuggingFaceTB/SmolLM2-360M-Instruct"
WEIGHTS = "model.safetensors"


def diff(setup: Setup) -> list[Contender]:
    models = [setup.hub_model(name) for name in (BASE, TUNED)]
    script = [sys.executable, ROOT / "benchmarks" / "scripts" / "torch_diff.py"]
    script += [model / WEIGHTS for model in models]
    return [
        Contender("afinar", [[*AFINAR, "diff", *models, "--json"]], warm_up=True),
        Contender("safetensors + torch, a tensor at a time", [script]),
        Contender("safetensors + torch, 256 rows at a time", [[*script, "256"]]),
    ]


def convert(setup: Setup) -> list[Contender]:
    """From .pt to safetensors. The peer does not sync, so neither does afinar."""
    source, output = setup.work / "smollm2-360m.pt", setup.output / WEIGHTS
    imports = "import sys, torch; from safetensors.torch import load_file, save_file"
    if not source.exists():
        code = f"{imports}; torch.save(load_file(sys.argv[1]), sys.argv[2])"
        weights = setup.hub_model(TUNED) / WEIGHTS
        subprocess.run([sys.executable, "-c", code, weights, source], check=True)
    code = f"{imports}; save_file(torch.load(sys.argv[1], mmap=True), sys.argv[2])"
    return [
        Contender(
            "afinar", [[*AFINAR, "convert", source, "-o", output, "--no-sync"]], warm_up=True
        ),
        Contender("torch.load + save_file", [[sys.executable, "-c", code, source, output]]),
    ]


def inspect_gguf(setup: Setup) -> list[Contender]:
    path = setup.work / "smollm2-360m-bf16.gguf"
    if not path.exists():
        subprocess.run(
            [*AFINAR, "convert", setup.hub_model(TUNED), "-o", path],
            check=True,
            stdout=subprocess.DEVNULL,
        )
    return [
        Contender("afinar", [[*AFINAR, "inspect", path]], warm_up=True),
        Contender("gguf-dump", [[Path(sys.executable).with_name("gguf-dump"), path]]),
    ]


def inspect_safetensors(setup: Setup) -> list[Contender]:
    model = setup.hub_model(TUNED)
    code = (
        "import sys; from safetensors import safe_open; file = safe_open(sys.argv[1], 'numpy'); "
        "[print(name, file.get_slice(name).get_shape()) for name in file.keys()]"
    )
    return [
        Contender("afinar, the file", [[*AFINAR, "inspect", model / WEIGHTS]], warm_up=True),
        Contender("afinar, the folder with its tokenizer", [[*AFINAR, "inspect", model]]),
        Contender("safe_open, shapes only", [[sys.executable, "-c", code, model / WEIGHTS]]),
    ]


CASES = {
    "diff": diff,
    "convert": convert,
    "inspect-gguf": inspect_gguf,
    "inspect-safetensors": inspect_safetensors,
}
