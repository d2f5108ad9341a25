"""Rounding error and time for each preset, in afinar and llama-quantize, with one imatrix.

Run `python -m benchmarks.quantize_types MODEL CALIBRATION PRESET...`, on a model whose rows divide
by 256. The work folder is that of `calibration_quality`, which then finds llama-quantize's files.
"""

import argparse
import subprocess
import time
from pathlib import Path

import numpy as np

from afinar.formats.gguf import container
from benchmarks.calibration_quality import Bench
from benchmarks.tools import AFINAR


def weighted_error(bench: Bench, file: Path) -> float:
    """What both tools minimise: the squared error, weighed by each input's mean square."""
    sums, originals, rounded = (
        container.read(f)[1] for f in (bench.imatrix(), bench.exact(), file)
    )
    total = 0.0
    for name, tensor in rounded.items():
        if f"{name}.in_sum2" in sums:
            misses = tensor.numpy() - originals[name].numpy().astype(np.float32)
            weights = sums[f"{name}.in_sum2"].numpy().reshape(*misses.shape[:-2], 1, -1)
            total += np.sum(weights * np.square(misses), dtype=float)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--work", type=Path)
    given = parser.parse_args()
    bench = Bench.of(given.model, given.calibration, given.work)
    ours = bench.work / "timed.gguf"
    command = [*AFINAR, "quantize", bench.exact(), "--imatrix", bench.imatrix(), "-o", ours]
    print("| preset | ratio of errors | afinar's seconds | llama-quantize's | ratio |")
    print("|---|--:|--:|--:|--:|")
    for preset in given.presets:
        (bench.work / f"llama-{preset}.gguf").unlink(missing_ok=True)
        start = time.perf_counter()
        words = "--type", preset, "--force", "--no-sync"
        subprocess.run([*command, *words], check=True, capture_output=True)
        between = time.perf_counter()
        theirs = bench.file("llama", preset)
        own, other = between - start, time.perf_counter() - between
        ratio = weighted_error(bench, ours) / weighted_error(bench, theirs)
        print(
            f"| {preset} | {ratio:.2f} | {own:.1f} | {other:.1f} | {own / other:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
