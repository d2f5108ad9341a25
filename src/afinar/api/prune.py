"""Pruning a model."""

import re
from collections.abc import Iterable
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from afinar.api.calibration import CalibrationOptions
from afinar.api.options import SEVERAL, Model, command, option_names, options
from afinar.checkpoint import Checkpoint, Json
from afinar.errors import OptionError
from afinar.formats.loading import load
from afinar.pruning import engine
from afinar.pruning.stats import PruneReport as PruneReport
from afinar.pruning.targets import Amount, Pattern


def _layer_numbers(value: Any) -> Any:
    """3,20-22 as [3, 20, 21, 22]. A list may hold such ranges too."""
    numbers: list[Any] = []
    items = value.split(",") if isinstance(value, str) else value
    for item in items if isinstance(items, Iterable) else [items]:
        span = isinstance(item, str) and re.fullmatch(r"\s*(\d{1,5})-(\d{1,5})\s*", item)
        if span and int(span[1]) > int(span[2]):
            raise ValueError(f"{item} runs backwards.")
        numbers += range(int(span[1]), int(span[2]) + 1) if span else [item]
    return numbers


def _expression(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"'{text}' is not a regular expression: {error}.") from None


_Expression = Annotated[str, AfterValidator(_expression)]


@options
class PruneOptions(CalibrationOptions):
    model: Model
    """The model to prune."""
    _: KW_ONLY
    method: Literal["magnitude", "wanda", "sparsegpt"] | None = None
    """How to choose the weights that become zero. The default is sparsegpt with calibration, and
    magnitude without."""
    sparsity: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of weights to set to zero."""
    pattern: str | None = None
    """N:M, such as 2:4, keeps N of every M weights along the inputs. It needs no --sparsity."""
    scope: Literal["tensor", "global"] | None = None
    """For magnitude: a threshold for each tensor (the default), or one for all."""
    include: Annotated[tuple[_Expression, ...], SEVERAL] = ()
    """Also give zeros to the tensors in whose names these regular expressions are found.
    Embeddings, heads, norms and biases are spared otherwise."""
    exclude: Annotated[tuple[_Expression, ...], SEVERAL] = ()
    """Spare the tensors in whose names these regular expressions are found."""
    drop_layers: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_layer_numbers)] = ()
    """Remove these layers, counted from 0: such as 12,20-23."""
    depth: PositiveInt | None = None
    """Keep this many layers, dropping those that change the hidden state least on --calibrate."""
    experts: PositiveInt | None = None
    """Keep this many of each layer's experts: those that add most on --calibrate (REAP)."""
    mlp_width: PositiveInt | None = None
    """Narrow every MLP to this many neurons. --calibrate chooses them far better, and fits the
    rest to make up for them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        amount, method, is_reshaped = self.amount, self.chosen_method, self.depth or self.mlp_width
        if not (amount or is_reshaped or self.drop_layers or self.experts):
            raise OptionError(
                {"sparsity": "is required, unless there is a pattern, or parts to remove."}
            )
        of_zeros = ("method", "scope", "include", "exclude")
        if not amount and (idle := [name for name in of_zeros if getattr(self, name)]):
            raise OptionError(dict.fromkeys(idle, "has no effect without a sparsity or pattern."))
        if self.scope and (self.pattern or method != "magnitude"):
            raise OptionError({"scope": "applies only to magnitude pruning with no pattern."})
        if self.depth and self.drop_layers:
            raise OptionError({"depth": "cannot be given together with the layers to drop."})
        needs_data = self.depth or self.experts or (amount and method != "magnitude")
        if needs_data and not self.calibrates:
            what = "choosing the experts to keep" if self.experts else method
            what = "choosing the layers to drop" if self.depth else what
            raise OptionError({"calibrate": f"is required for {what}, or else self-calibration."})
        if self.calibrates and not (needs_data or self.mlp_width):
            what = "magnitude pruning" if amount else "dropping given layers"
            given = "calibrate" if self.calibrate else "self_calibrate"
            raise OptionError({given: f"has no effect on {what}."})

    @property
    def chosen_method(self) -> str:
        return self.method or ("sparsegpt" if self.calibrates else "magnitude")

    @property
    def amount(self) -> Amount | None:
        if self.pattern is None:
            return self.sparsity
        match = re.fullmatch(r"(\d+):(\d+)", self.pattern)
        if not (match and 0 < int(match[1]) < int(match[2])):
            raise OptionError({"pattern": f"should be N:M with 0 < N < M, not '{self.pattern}'."})
        pattern = Pattern(int(match[1]), int(match[2]))
        if self.sparsity and abs(self.sparsity - pattern.sparsity) > 0.005:
            raise OptionError(
                {"sparsity": f"is {pattern.sparsity:.3g} with the pattern {pattern}."}
            )
        return pattern


@command(PruneOptions)
def prune(options: PruneOptions) -> Checkpoint:
    """Drop layers and experts, narrow MLPs and set weights to zero, in that order, as asked.

    Nothing is computed until the result is saved or read. Saving it reports the sparsity.
    """
    model, calibrated = load(options.model), None
    if options.calibrates:
        calibration = options.calibration(model)
        from afinar.calibration.pruning import pruners

        calibrated = pruners(calibration)
    cuts = engine.Cuts(
        drop_layers=options.drop_layers,
        depth=options.depth,
        experts=options.experts,
        mlp_width=options.mlp_width,
        amount=options.amount,
        method=options.chosen_method,
        is_global=options.scope == "global",
        include=options.include,
        exclude=options.exclude,
    )
    return engine.prune(model, cuts, calibrated, _record(options))


def _record(options: PruneOptions) -> Json:
    others = {"model", *option_names(CalibrationOptions)}
    given = {name: value for name, value in vars(options).items() if value and name not in others}
    method = {"method": options.chosen_method} if options.amount else {}
    return method | given | options.calibration_record()
