"""The commands that can be a recipe's step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from afinar.analysis.description import InspectReport
from afinar.analysis.differences import DiffReport
from afinar.api.convert import ConvertOptions, ConvertReport, convert
from afinar.api.diff import DiffOptions, diff
from afinar.api.evaluate import EvaluateOptions, EvaluateReport, evaluate
from afinar.api.extract import ExtractOptions, ExtractReport, extract
from afinar.api.generate import GenerateOptions, GenerateReport, generate
from afinar.api.inspect import InspectOptions, inspect
from afinar.api.merge import MergeOptions, merge
from afinar.api.predict import PredictOptions, PredictReport, predict
from afinar.api.prune import PruneOptions, prune
from afinar.api.quantize import QuantizeOptions, quantize
from afinar.api.sweep import SweepOptions, SweepReport, sweep
from afinar.api.train import TrainOptions, TrainReport, train
from afinar.api.tuned_merge import TunedMergeOptions, write_tuned
from afinar.formats.reports import SaveReport
from afinar.merge_tuning.report import TunedQuantizeReport, TunedReport
from afinar.pruning.stats import PruneReport
from afinar.quantization.stats import QuantizeReport


@dataclass(frozen=True)
class Kind:
    options: type
    function: Callable[..., Any]
    report: Any
    """Its type, for reading it back from the step cache."""
    lazy: bool = False
    """The function returns a checkpoint, which is written only if the step has an `output`."""
    by_path: bool = False
    """The function opens stored models itself, since it may want a part of one, or its format."""
    base: str | None = None
    """If its output is an adapter, the option that names the model which that is folded into."""
    table: bool = False
    """Its output is a data file, not a model."""


KINDS = {
    "train": Kind(TrainOptions, train, TrainReport, base="model"),
    "merge": Kind(MergeOptions, merge, QuantizeReport | SaveReport, lazy=True),
    "quantize": Kind(QuantizeOptions, quantize, QuantizeReport | SaveReport, lazy=True),
    "prune": Kind(PruneOptions, prune, PruneReport, lazy=True),
    "extract": Kind(ExtractOptions, extract, ExtractReport, base="base"),
    "convert": Kind(ConvertOptions, convert, ConvertReport, by_path=True),
    "sweep": Kind(SweepOptions, sweep, SweepReport),
    "inspect": Kind(InspectOptions, inspect, InspectReport, by_path=True),
    "diff": Kind(DiffOptions, diff, DiffReport, by_path=True),
    "eval": Kind(EvaluateOptions, evaluate, EvaluateReport),
    "generate": Kind(GenerateOptions, generate, GenerateReport),
    "predict": Kind(PredictOptions, predict, PredictReport, table=True),
}

TUNED_MERGE = Kind(TunedMergeOptions, write_tuned, TunedQuantizeReport | TunedReport, by_path=True)
"""A merge with `tune` is too costly to be lazy, and its configuration names models by path."""
