"""How far quantized files are from their original, on windows that calibration did not see."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from afinar.calibration.windows import Calibration
from afinar.checkpoint import Checkpoint
from afinar.data.store import Example, Examples
from afinar.evaluation.reference import Remembered
from afinar.evaluation.scoring import predictor, score
from afinar.formats.loading import load
from afinar.nn.inference import InferencePlan
from afinar.nn.loading import running_models
from afinar.quantization.file_sets import HeldOut


def judging(original: Checkpoint, sample: Calibration) -> HeldOut:
    """Memory is checked now. It holds one model at a time, and the original's head."""
    compute = sample.compute
    if compute.device.type == "cpu":  # integer arithmetic would hide what 8 bits lose
        compute = replace(compute, name="float32")
    plan = InferencePlan(original, compute)
    plan.check()

    @running_models()
    @torch.no_grad()
    def divergences(files: Sequence[Path]) -> list[float]:
        rows = [window.numpy().astype(np.int32) for window in sample.windows]
        examples = Examples.of(Example(row, np.arange(len(row)) > 0) for row in rows)
        reference = Remembered(plan.load())
        score(reference, examples, f"Scoring {original.name}", compute.device)
        reference.network = None

        def of(file: Path) -> float:
            model = predictor(InferencePlan(load(file), compute).load())
            scores = score(model, examples, f"Scoring {file.name}", compute.device, reference)
            return float(np.hstack([np.asarray(row.divergences) for row in scores]).mean())

        return [of(file) for file in files]

    return HeldOut(sample.tokens - sample.count, divergences)
