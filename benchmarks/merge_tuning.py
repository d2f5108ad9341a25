"""A tuned merge of three fine-tunes against the best single coefficient of a grid.

For each seed, three adapters are trained on the example tasks. Tuning and the grid then choose
from the same training files, and both are judged on the test files, whose words neither has seen.

Run `python -m benchmarks.merge_tuning FOLDER`. The folder keeps adapters and results between runs.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import afinar
from benchmarks.tools import ROOT

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = ("orders", "tickets", "dates")
TRAINING = [ROOT / "examples" / f"{task}.jsonl" for task in TASKS]
TEST = [ROOT / "examples" / f"{task}-test.jsonl" for task in TASKS]
GRID = (0.4, 0.55, 0.7, 0.85, 1.0, 1.15)
GRID_ROWS = 24
TUNING = {"steps": 12, "held_out": 8}


def fine_tunes(folder: Path, seed: int) -> list[Path]:
    adapters = [folder / f"{task}-{seed}" for task in TASKS]
    for adapter, data in zip(adapters, TRAINING, strict=True):
        if not adapter.exists():
            afinar.train(BASE, data=data, output=adapter, lr=5e-4, seed=seed)
    return adapters


def sample(folder: Path) -> list[Path]:
    """Rows spread evenly through each training file, so that the grid has its mix of them."""
    files = [folder / data.name for data in TRAINING]
    for file, data in zip(files, TRAINING, strict=True):
        lines = data.read_text().splitlines(keepends=True)
        file.write_text("".join(lines[:: len(lines) // GRID_ROWS]))
    return files


def judged(model: afinar.Checkpoint, output: Path) -> dict[str, list[float]]:
    afinar.save(model, output, force=True, sync=False)
    scores = afinar.evaluate(output, data=TEST).models[0].scores
    return {"losses": [s.loss for s in scores], "exact": [s.exact_match for s in scores]}


def trial(folder: Path, seed: int) -> dict[str, dict[str, list[float]]]:
    adapters, output = fine_tunes(folder, seed), folder / "merged"

    def merge(**settings: object) -> afinar.Checkpoint:
        return afinar.merge(adapters, base=BASE, method="task_arithmetic", **settings)

    merges = [merge(parameters={"lambda": scale}) for scale in GRID]
    results = afinar.evaluate(merges, data=sample(folder), dtype="auto").models
    losses = [fmean(score.loss for score in result.scores) for result in results]
    best = losses.index(min(losses))
    return {
        f"grid, {GRID[best]}": judged(merges[best], output) | {"grid": losses},
        "tuned": judged(merge(tune=TRAINING, seed=seed, **TUNING), output),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    print(f"| Seed | Merge | {' | '.join(TASKS)} | Mean loss | Exact |")
    print("|--:|---" + "|--:" * (len(TASKS) + 2) + "|")
    for seed in arguments.seeds:
        kept = arguments.folder / f"results-{seed}.json"
        if not kept.exists():
            kept.write_text(json.dumps(trial(arguments.folder, seed)))
        for name, found in json.loads(kept.read_text()).items():
            losses = " | ".join(
                f"{loss:.3f}" for loss in (*found["losses"], fmean(found["losses"]))
            )
            print(f"| {seed} | {name} | {losses} | {fmean(found['exact']):.0%} |", flush=True)


if __name__ == "__main__":
    main()
