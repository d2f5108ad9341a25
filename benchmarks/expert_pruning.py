"""KL divergence from a mixture after dropping a quarter of its experts, by REAP and at random.

Run `python -m benchmarks.expert_pruning MODEL CALIBRATION_TEXT TEST_TEXT`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import afinar
from afinar.calibration import reap
from afinar.checkpoint.experts import stacks_of

WINDOW = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    parser.add_argument("--windows", type=int, default=4, help="how many to judge on")
    parser.add_argument("--draws", type=int, default=3, help="how many random choices to try")
    given = parser.parse_args()
    model = afinar.load(given.model)
    present = next(iter(stacks_of(model).values())).count
    count, models = present - present // 4, {}
    with tempfile.TemporaryDirectory() as folder:
        sample = {"calibrate": given.calibration, "calibration_tokens": given.calibration_tokens}
        models["REAP"] = Path(folder, "pruned")
        afinar.save(afinar.prune(model, experts=count, **sample), models["REAP"], sync=False)
        cut = reap.plan(model, count)
        for seed in range(given.draws):
            random = np.random.default_rng(seed)
            scores = {layer: random.random(present) for layer in cut.layers}
            models[f"random, seed {seed}"] = cut.keeping(cut.best(scores))
        test = {"data": given.test, "max_length": WINDOW, "max_rows": given.windows}
        report = afinar.evaluate(list(models.values()), reference=model, **test)
    print(f"| {count} of {present} experts | KL | perplexity |\n|---|--:|--:|")
    print(f"| all | | {report.reference.scores[0].perplexity:.1f} |")
    for label, result in zip(models, report.models, strict=True):
        [score] = result.scores
        print(f"| {label} | {score.kl:.3f} ± {score.errors['kl']:.3f} | {score.perplexity:.1f} |")


if __name__ == "__main__":
    main()
