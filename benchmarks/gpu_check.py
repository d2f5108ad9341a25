"""Check a GPU host with no network: `python -m benchmarks.gpu_check`, from a checkout.

It runs the GPU's tests, and then times training beside PEFT, generation and calibration on a random
Llama of 1B weights. Each step is stopped at its limit, and the limits add up to under 8 minutes.
A step that fails does not stop the others. It needs pytest, pytest-xdist and peft.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases.training import Job
from benchmarks.harness import Command, Setup
from benchmarks.tools import AFINAR, ROOT

_SCRIPTS = ROOT / "benchmarks" / "scripts"
_PACKAGES = ("torch", "transformers", "huggingface_hub", "peft", "numba", "triton")
_FIGURES = ("tokens_per_second", "final_loss", "device", "dtype")


def steps(work: Path, device: str) -> Iterator[tuple[str, int, Command]]:
    """Each one's name, its limit in seconds, and its command."""
    is_small, model, rows = device == "cpu", work / "model", work / "rows.jsonl"
    tests = ["tests/test_gpu.py", "tests/kernels/test_triton.py", "-m", "gpu or triton", "-n", "8"]
    if is_small:
        tests = ["tests/nn/test_precision.py"]
    yield "tests", 150, [sys.executable, "-m", "pytest", "-q", "--tb=short", *tests]
    size = "small" if is_small else "large"
    yield "model", 30, [sys.executable, _SCRIPTS / "random_job.py", work, size]

    # So many steps that building kernels, which counts, is a small part.
    job = Job(Setup(work, None, device), model, 4 if is_small else 64, data=rows)
    yield "lora", 50, job.afinar("auto", "--force").commands[0]
    yield "qlora", 50, job.afinar("auto", "--force", "--quantize-base", "nf4").commands[0]
    yield "peft", 50, job.best("PEFT").commands[0]
    where = "--device", device, "--json"
    asking = "--data", rows, "-o", work / "answers.jsonl", "--max-tokens", "4" if is_small else "64"
    yield "generation", 45, [*AFINAR, "generate", model, *asking, "--dtype", "auto", *where]
    sample = "--type", "int4", "--calibrate", rows, "-o", work / "int4"
    yield "calibration", 100, [*AFINAR, "quantize", model, *sample, *where]


def measure(command: Command, limit: float | None, peak: Path) -> dict:
    peak.unlink(missing_ok=True)
    words = [sys.executable, _SCRIPTS / "with_peak.py", peak, *command[1:]]
    started = time.perf_counter()
    try:
        done = subprocess.run(words, capture_output=True, text=True, timeout=limit, cwd=ROOT)
    except subprocess.TimeoutExpired as late:
        printed = b"".join(filter(None, (late.stdout, late.stderr))).decode(errors="replace")
        return {"failure": f"stopped after {limit} s", "printed": printed[-6000:]}
    found = {"seconds": round(time.perf_counter() - started, 1)}
    if done.returncode:
        printed = done.stdout[-20_000:] + done.stderr[-6000:]
        return found | {"failure": f"status {done.returncode}", "printed": printed}
    found["peak_mb"] = round(int(peak.read_text()) / 1e6)
    if not done.stdout.startswith("{"):
        return found | {"printed": done.stdout[-2000:]}
    report = json.loads(done.stdout)
    found |= {key: report[key] for key in _FIGURES if key in report}
    return found | {"printed": done.stderr[-2000:]}  # which tells of a kernel that was not built


def ratios(results: dict[str, dict]) -> dict[str, dict]:
    wanted = {
        "lora_speed_over_peft": ("lora", "peft", "tokens_per_second", "at least 2"),
        "lora_memory_over_peft": ("lora", "peft", "peak_mb", "at most 0.5"),
        "qlora_speed_over_lora": ("qlora", "lora", "tokens_per_second", "at least 0.8"),
    }
    return {
        name: {"ratio": round(results[ours][key] / results[other][key], 2), "gpu_target": target}
        for name, (ours, other, key, target) in wanted.items()
        if key in results.get(ours, {}) and key in results.get(other, {})
    }


def host(device: str) -> dict[str, str]:
    installed = {each.name.replace("-", "_"): each for each in importlib.metadata.distributions()}
    found = {name: installed[name].version for name in _PACKAGES if name in installed}
    found |= {"python": platform.python_version(), "cores": str(os.cpu_count()), "device": device}
    if device != "cpu":
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv"]
        found["gpus"] = subprocess.check_output(query, text=True).partition("\n")[2].strip()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu runs small")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.json"))
    given = parser.parse_args()
    paths = filter(None, (str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")))
    os.environ.update(
        AFINAR_PEERS=sys.prefix, HF_HUB_OFFLINE="1", PYTHONPATH=os.pathsep.join(paths)
    )
    machine, results = host(given.device), {}
    with tempfile.TemporaryDirectory() as folder:
        for name, limit, command in steps(Path(folder), given.device):
            found = measure(command, None if given.device == "cpu" else limit, Path(folder, "peak"))
            results[name] = found
            print(name, {key: found[key] for key in found if key != "printed"}, flush=True)
            report = {"host": machine, "steps": results, "ratios": ratios(results)}
            given.output.write_text(json.dumps(report, indent=2) + "\n")
    print(f"Wrote {given.output}: {ratios(results)}")
    sys.exit(any("failure" in found for found in results.values()))


if __name__ == "__main__":
    main()
