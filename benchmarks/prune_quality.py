"""Perplexity after each method of pruning, at 50% and at 2:4.

Run `python -m benchmarks.prune_quality MODEL CALIBRATION_TEXT TEST_TEXT [CASE ...]`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import afinar

WINDOW = 512
CASES = {"dense": {}} | {
    f"{method}-{name}": {"method": method, **amount}
    for name, amount in (("50%", {"sparsity": 0.5}), ("2:4", {"pattern": "2:4"}))
    for method in ("magnitude", "wanda", "sparsegpt")
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--calibration-tokens", type=int, default=8192)
    parser.add_argument("--test-tokens", type=int, default=4096)
    arguments = parser.parse_args()
    dense = afinar.load(arguments.model)
    print("| case | parameters | perplexity | CPU seconds to prune |\n|---|--:|--:|--:|")
    for name in arguments.cases:
        options = dict(CASES[name])
        if name.startswith(("wanda", "sparsegpt")):
            options |= {"calibrate": arguments.calibration, "max_length": WINDOW}
            options |= {"calibration_tokens": arguments.calibration_tokens}
        with tempfile.TemporaryDirectory() as folder:
            started, output = time.process_time(), Path(folder, "pruned")
            saved = afinar.save(afinar.prune(dense, **options) if options else dense, output)
            seconds = time.process_time() - started
            windows = arguments.test_tokens // WINDOW
            report = afinar.evaluate(
                output, data=arguments.test, max_length=WINDOW, max_rows=windows
            )
        [score] = report.models[0].scores
        perplexity = f"{score.perplexity:.1f} ± {score.errors['perplexity']:.1f}"
        print(f"| {name} | {saved.parameters:,} | {perplexity} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
