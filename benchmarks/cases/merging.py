"""Merges of SmolLM2-360M fine-tunes in bfloat16, beside mergekit."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import Contender, Setup
from benchmarks.tools import AFINAR, ROOT, peer_program

_SCRIPTS = ROOT / "benchmarks" / "scripts"
_WEIGHT, _SPARSE = {"weight": 0.5}, {"weight": 0.5, "density": 0.5}

# Each method's parameters, and which of the base and two fine-tunes it takes.
_METHODS = {
    "linear": (_WEIGHT, "pair"),
    "slerp": ({"t": 0.5}, "base and one"),
    "nuslerp": (_WEIGHT, "pair"),
    "multislerp": (_WEIGHT, "all"),
    "karcher": ({}, "pair"),
    "task_arithmetic": (_WEIGHT, "all"),
    "ties": ({"weight": 0.5, "density": 0.2}, "all"),
    "dare_linear": (_SPARSE, "all"),
    "dare_ties": (_SPARSE, "all"),
    "della": (_SPARSE, "all"),
    "della_linear": (_SPARSE, "all"),
    "breadcrumbs": (_SPARSE, "all"),
    "breadcrumbs_ties": (_SPARSE, "all"),
    "sce": ({"select_topk": 0.5}, "all"),
    "model_stock": ({}, "all"),
    "nearswap": ({"t": 0.001}, "base and one"),
    "arcee_fusion": ({}, "base and one"),
    "ram": ({}, "all"),
    "ramplus_tl": ({}, "all"),
    "passthrough": ({}, "one"),
}


def _models(setup: Setup) -> list[Path]:
    """The base, its Instruct version, and that with a random change as large as a fine-tune's."""
    base = setup.hub_model("HuggingFaceTB/SmolLM2-360M")
    instruct = setup.hub_model("HuggingFaceTB/SmolLM2-360M-Instruct")
    return [base, instruct, _derived(setup.work / "derived-360M", instruct, "--noise", "0.05")]


def _derived(path: Path, source: Path, *options: str) -> Path:
    if not path.exists():
        subprocess.run([sys.executable, _SCRIPTS / "derive.py", source, path, *options], check=True)
    return path


def _configuration(method: str, models: list[Path], path: Path) -> Path:
    parameters, taken = _METHODS[method]
    base, first, second = map(str, models)
    listed = [first, second] if taken in ("pair", "all") else [first]
    settings = {
        "merge_method": method,
        "models": [{"model": model} for model in listed],
        "base_model": base if taken in ("base and one", "all") else None,
        "parameters": parameters,
        "dtype": "bfloat16",
    }
    path.write_text(json.dumps(settings))  # JSON is YAML
    return path


def _afinar(label: str, configuration: Path, setup: Setup, *flags: str) -> Contender:
    command = [*AFINAR, "merge", configuration, "-o", setup.output / "merged", *flags]
    return Contender(label, [command], warm_up=bool(flags))


def against_mergekit(method: str, setup: Setup) -> list[Contender]:
    models = _models(setup)
    configuration = _configuration(method, models, setup.work / f"{method}.yaml")
    mergekit = [peer_program("mergekit-yaml"), configuration, setup.output / "merged"]
    is_slow = method not in ("linear", "slerp", "ties")
    contenders = [
        _afinar("afinar", configuration, setup, "--no-sync"),
        Contender("mergekit", [[*mergekit, "--quiet", "--no-write-model-card"]], once=is_slow),
    ]
    if method in ("ties", "linear"):
        inputs = [model / "model.safetensors" for model in models[method == "linear" :]]
        copy = [sys.executable, _SCRIPTS / "read_and_write.py", setup.output / "floor", *inputs]
        contenders += [_afinar("afinar, synced", configuration, setup), Contender("floor", [copy])]
    return contenders


def scaling(setup: Setup) -> list[Contender]:
    """TIES on the same models, and on generated ones with ten times their rows in every matrix."""
    small = _models(setup)
    large = [
        _derived(setup.work / f"tenfold-{index}", model, "--repeat", "10")
        for index, model in enumerate(small)
    ]
    return [
        _afinar(
            label, _configuration("ties", models, setup.work / f"{label}.yaml"), setup, "--no-sync"
        )
        for label, models in (("360M", small), ("3.6B", large))
    ]


CASES = {name: partial(against_mergekit, name) for name in _METHODS} | {"merge-scaling": scaling}
