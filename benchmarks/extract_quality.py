"""The error of afinar's extracted adapter, beside that of mergekit's exact SVD.

Run `python -m benchmarks.extract_quality MODEL BASE [RANK ...]`, with two local folders.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import afinar
from benchmarks.tools import peer_program


def errors(model: Path, base: Path, adapter: Path) -> dict[str, float]:
    """For each adapted weight, the norm of the change that is left. Both tools' scale is 1."""
    tuned, original = afinar.load(model), afinar.load(base)
    factors = afinar.load(adapter / "adapter_model.safetensors").astype(np.dtype(np.float32))
    norms = {}
    for key in (key for key in factors if key.endswith(".lora_A.weight")):
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        change = tuned[name].numpy().astype(np.float32) - original[name].numpy().astype(np.float32)
        change -= factors[key.replace("lora_A", "lora_B")].numpy() @ factors[key].numpy()
        norms[name] = float(np.sqrt(np.square(change).sum(dtype=np.float64)))
    return norms


def ratios(model: Path, base: Path, rank: int) -> tuple[float, float]:
    """afinar's error over mergekit's: of all the weights together, and of the worst one."""
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
        afinar.extract(model, base=base, rank=rank, output=ours)
        words = ["--model", model, "--base-model", base, "--max-rank", str(rank)]
        command = [peer_program("mergekit-extract-lora"), *words, "--out-path", theirs]
        subprocess.run(command, check=True, capture_output=True)
        own, other = errors(model, base, ours), errors(model, base, theirs)
    pairs = np.array([(own[name], other[name]) for name in other])
    return float(np.divide(*np.linalg.norm(pairs, axis=0))), float(np.divide(*pairs.T).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("base", type=Path)
    parser.add_argument("ranks", type=int, nargs="*", default=[16, 128])
    arguments = parser.parse_args()
    print("| rank | afinar's error over mergekit's | in the worst tensor |\n|--:|--:|--:|")
    for rank in arguments.ranks:
        overall, worst = ratios(arguments.model, arguments.base, rank)
        print(f"| {rank} | {overall:.4f} | {worst:.4f} |", flush=True)


if __name__ == "__main__":
    main()
