"""The commands that can be a recipe's step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from afinar.api.evaluate import EvaluateOptions, EvaluateReport, evaluate
from afinar.api.generate import GenerateOptions, GenerateReport, generate
from afinar.api.merge import MergeOptions, merge
from afinar.api.quantize import QuantizeOptions, quantize
from afinar.api.train import TrainOptions, TrainReport, train
from afinar.formats.saving import SaveReport


@dataclass(frozen=True)
class Kind:
    options: type
    function: Callable[..., Any]
    report: type
    lazy: bool = False
    """The function returns a checkpoint, which is written only if the step has an `output`."""


KINDS = {
    "train": Kind(TrainOptions, train, TrainReport),
    "merge": Kind(MergeOptions, merge, SaveReport, lazy=True),
    "quantize": Kind(QuantizeOptions, quantize, SaveReport, lazy=True),
    "eval": Kind(EvaluateOptions, evaluate, EvaluateReport),
    "generate": Kind(GenerateOptions, generate, GenerateReport),
}
