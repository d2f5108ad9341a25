"""Giving a quantization the parts that run the model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from afinar.calibration import gptq, refining, sensitivity
from afinar.calibration.memory import check_memory
from afinar.calibration.statistics import STRIDE
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Checkpoint
from afinar.codecs.ggml import BlockType
from afinar.codecs.integer_grid import Grid
from afinar.nn.loading import running_models
from afinar.quantization import imatrix
from afinar.quantization.budget import Measure
from afinar.quantization.engine import Job


def calibrating(
    job: Job,
    model: Checkpoint,
    codecs: Mapping[str, BlockType | Grid],
    calibration: Calibration,
    save_imatrix: bool,
    refine: bool,
) -> tuple[Job, Measure]:
    """The job with GPTQ in it, and the measure for a budget. `model` is the job's, as written."""
    linears = gptq.linear_weights(model, codecs)
    check_memory(model, calibration, hessians=4 if codecs else 0, runs=1 + 1 / STRIDE)
    if refine:
        refining.check(model, calibration)
    method = refining.refined if refine else gptq.gptq
    header = imatrix.Header(calibration.name, calibration.count, calibration.length, linears)
    groups = {name: own.regrouped for name, own in job.plan.choices.items() if own.regrouped}
    job = replace(
        job.reading(calibration.files, calibration.warnings),
        calibrate=running_models()(partial(method, model, calibration, groups=groups)),
        imatrix_header=header if save_imatrix else None,
    )
    return job, running_models()(partial(sensitivity.sensitivities, model, calibration))
