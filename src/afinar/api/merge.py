"""Merging models."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from afinar import yaml_file
from afinar.api.options import (
    COMMA_SEPARATED,
    SEVERAL,
    Model,
    Models,
    command,
    option_names,
    options,
    validate,
)
from afinar.api.quantize import QuantizeOptions, quantize
from afinar.api.require_torch import require_torch
from afinar.api.tune_options import TuneOptions
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.dtypes import parse_float
from afinar.errors import InputError, OptionError
from afinar.formats.loading import load
from afinar.formats.references import found_from
from afinar.formats.reports import SaveReport
from afinar.merging import uniform
from afinar.merging.embeddings import choose_vocabulary
from afinar.merging.engine import OnMismatch, Policy
from afinar.merging.merge import Blended, Merge, carry_out
from afinar.merging.methods import METHODS, find_method
from afinar.quantization.stats import QuantizeReport

if TYPE_CHECKING:
    from afinar.merge_tuning.plan import TuningPlan

MergeReport = QuantizeReport | SaveReport
"""What saving a merge reports."""

_SAID_BY_YAML = (
    *("method", "base", "weights", "normalize", "density", "drop_prob", "t", "leaf"),
    *("parameters", "tokenizer", "tune"),
)
_ALSO_IN_YAML = ("seed", "on_mismatch", "only", "exclude", "quantize")
"""What a configuration's `afinar` section can say."""


def _assignments(value: Any) -> Any:
    """`lambda=0.5,rescale=true` as a mapping."""
    if not isinstance(value, str):
        return value
    pairs = [item.partition("=") for item in value.split(",")]
    if bare := [key for key, _, text in pairs if not text.strip()]:
        raise ValueError(f"'{bare[0]}' needs a value, as in lambda=0.8,rescale=true.")
    return {key.strip(): text.strip() for key, _, text in pairs}


@options
class MergeOptions(TuneOptions):
    models: Models
    """The models to merge, or one mergekit configuration (.yaml)."""
    _: KW_ONLY
    method: str | None = None
    """linear, slerp, task_arithmetic, ties, dare, hierarchical, or any other of mergekit's."""
    base: Model | None = None
    """The model that the others were tuned from."""
    weights: Annotated[Sequence[float] | None, COMMA_SEPARATED] = None
    """A weight for each model, such as 0.7,0.3. The default is equal weights."""
    normalize: bool | None = None
    """Divide by the sum of the weights. By default linear, ties, dare and della do."""
    density: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of each model's changes to keep. The default is 0.2 for ties."""
    drop_prob: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share to drop: 1 - density. The default is 0.5 for dare."""
    t: Annotated[float, Field(ge=0, le=1)] | None = None
    """For slerp, how far to go from the first model to the second. The default is 0.5."""
    leaf: str | None = None
    """For hierarchical, the method that merges each pair."""
    parameters: Annotated[Mapping[str, float | bool] | None, BeforeValidator(_assignments)] = None
    """The method's other parameters, by mergekit's names, such as lambda=0.8,rescale=true."""
    seed: int | None = None
    """Seeds the methods that drop at random, and the choice of rows in tuning. The default is 0."""
    tokenizer: str | None = None
    """Align embeddings by token, on the vocabulary of: union, base, or one of the models."""
    on_mismatch: OnMismatch = "error"
    """What to do with a tensor whose name or shape differs: stop, copy the base's, or omit it."""
    only: Annotated[Sequence[str], SEVERAL] = ()
    """Merge only tensors whose names contain one of these, or fit it as a wildcard pattern."""
    exclude: Annotated[Sequence[str], SEVERAL] = ()
    """Copy the tensors that these match from the base, or else from the first model."""
    dtype: str | None = None
    """Store floats as this type. The default is the inputs' own."""
    quantize: str | None = None
    """Quantize the result to this type, in the same pass."""
    strict: bool = False
    """Refuse a configuration with a key or a filter that has no effect. mergekit ignores those."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype:
            parse_float(self.dtype)
        if self.quantize and "," in self.quantize:
            raise OptionError({"quantize": "takes one type. For several, run afinar quantize."})
        if self.quantize:
            validate(QuantizeOptions, {"model": {}, "type": self.quantize})
        if self.dtype and self.quantize:
            raise OptionError({"dtype": "has no effect on a result that is quantized."})
        if self.configuration:
            if given := [name for name in _SAID_BY_YAML if _is_given(self, name)]:
                reason = "cannot be combined with a YAML configuration."
                raise OptionError(dict.fromkeys(given, reason))
        elif self.strict:
            raise OptionError({"strict": "applies only to a YAML configuration."})
        elif self.tune:
            _check_tunable(_settle(self), self.base is not None)
            if (self.seed or 0) < 0:
                raise OptionError({"seed": "cannot be negative in a tuned merge."})
        else:
            settings = _settle(self)
            thins = settings.shared.get("density", settings.own[0].get("density")) != 1
            _check_seed(self, settings.method.random and thins)

    @property
    def configuration(self) -> Path | None:
        files = [Path(str(model)) for model in self.models if yaml_file.is_yaml(model)]
        if files and len(self.models) > 1:
            raise InputError(f"{files[0]} is a configuration, which lists the models itself.")
        return files[0] if files else None


@command(MergeOptions)
def merge(options: MergeOptions) -> Checkpoint:
    """Merge models. Everything that headers can tell is checked now; nothing is computed until
    the result is saved or read. Only `tune` does its work at once."""
    if options.tune:
        return run_tuning(plan_tuning(options), options)
    if path := options.configuration:
        return _from_yaml(path, options)
    return _quantized(_blend(_from_options(options), options), options)


def plan_tuning(options: MergeOptions) -> "TuningPlan":
    from afinar.merge_tuning.plan import make_plan  # mergekit's schema takes a while to import

    settings = _settle(options)
    own = {name: getattr(options, name) for name in _ALSO_IN_YAML if _is_given(options, name)}
    if not settings.method.random:
        own.pop("seed", None)  # which then chose only the rows
    return make_plan(
        settings,
        options.models,
        options.base,
        tokenizer=options.tokenizer,
        dtype=options.dtype,
        own_keys=own,
        blend=partial(_blend, options=options),
        quantize=partial(_quantized, options=options),
    )


def run_tuning(plan: "TuningPlan", options: MergeOptions) -> Checkpoint:
    files = options.read_tasks(plan.blended.result)
    with require_torch():
        from afinar.merge_tuning.tuning import Settings, tune

        given = [name for name in option_names(Settings) if getattr(options, name)]
        settings = Settings(**{name: getattr(options, name) for name in given})
        return tune(plan, files, options.chat(plan.blended.result), settings)


def _blend(described: Merge, options: MergeOptions) -> Blended:
    if options.dtype or options.quantize:  # which quantizes the values before any rounding
        described = replace(described, dtype=parse_float(options.dtype) if options.dtype else None)
    policy = Policy(options.seed or 0, options.on_mismatch, (*options.only,), (*options.exclude,))
    return carry_out(described, policy)


def _quantized(blended: Blended, options: MergeOptions) -> Checkpoint:
    return quantize(blended.result, options.quantize) if options.quantize else blended.result


def _is_given(options: MergeOptions, name: str) -> bool:
    return getattr(options, name) not in (getattr(MergeOptions, name), [])


def _settle(options: MergeOptions) -> uniform.Uniform:
    if options.method is None:
        reason = (
            "is required, unless the input is a mergekit YAML file. For fine-tunes of one model, "
            "try ties with that model as the base; for a plain average, linear."
        )
        raise OptionError({"method": reason})
    if options.density is not None and options.drop_prob is not None:
        raise OptionError({"drop_prob": "cannot be given together with density."})
    density = options.density if options.drop_prob is None else 1 - options.drop_prob
    flags = {"normalize": options.normalize, "density": density, "t": options.t}
    given = {key: value for key, value in flags.items() if value is not None}
    if twice := {"weight", *given} & set(options.parameters or ()):
        raise OptionError({"parameters": f"{min(twice)} is set by an option of its own."})
    return uniform.settle(
        f"{options.method} {options.leaf}" if options.leaf else options.method,
        find_method(options.method, options.leaf),
        {**given, **(options.parameters or {})},
        options.weights,
        models=len(options.models),
        has_base=options.base is not None,
        copies_from_base=bool(
            options.only or options.exclude or options.on_mismatch == "keep-base"
        ),
    )


def _check_seed(options: MergeOptions, is_random: bool) -> None:
    if options.seed is not None and not is_random:
        raise OptionError({"seed": "has no effect: this merge draws no random numbers."})


def _check_tunable(settings: uniform.Uniform, has_base: bool) -> None:
    if settings.method.terms is None:
        tunable = ", ".join(name for name, method in METHODS.items() if method.terms)
        raise OptionError({"tune": f"does not apply to {settings.name}. It does to: {tunable}."})
    if has_base and settings.method.base == "unused" and not settings.base_is_model:
        raise OptionError({"base": "cannot go with a tuned linear merge. Use task_arithmetic."})
    if not all(own["weight"] for own in settings.own):
        raise OptionError({"weights": "tuning scales each weight, so none can start at 0."})


def _from_options(options: MergeOptions) -> Merge:
    models = [load(model) for model in options.models]
    base = None if options.base is None else load(options.base)
    vocabulary = choose_vocabulary(options.tokenizer, models if base is None else [base, *models])
    return uniform.describe(_settle(options), models, base, vocabulary)


def _from_yaml(path: Path, options: MergeOptions) -> Checkpoint:
    from afinar.merging.mergekit import assembly, plan  # its schema takes a while to import

    planned = plan.read_plan(path)
    if twice := [name for name in planned.options if _is_given(options, name)]:
        raise OptionError(dict.fromkeys(twice, f"is already set in {path}."))
    options = validate(MergeOptions, vars(options) | planned.options)
    _check_seed(options, planned.method.random)
    assembly.noted(planned, (), options.strict)  # a refusal should not wait for a download
    inputs = [load(found_from(path.parent, reference)) for reference in planned.references]
    described = assembly.describe(planned, inputs, strict=options.strict)
    return _quantized(_blend(described, options), options)
