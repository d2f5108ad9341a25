"""Quantizing a model."""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, cast

import pydantic

from afinar.adapters import qlora
from afinar.api.calibration import CalibrationOptions
from afinar.api.options import SEVERAL, ByteCount, InputPath, Model, command, options
from afinar.api.require_torch import require_torch
from afinar.checkpoint import Checkpoint, Json
from afinar.checkpoint.sharing import shared
from afinar.codecs import integer_grid, nf4
from afinar.codecs.fp8 import Fp8
from afinar.codecs.ggml import BLOCK_TYPES
from afinar.codecs.integer_grid import Granularity, Grid, RangeMethod
from afinar.errors import InputError, OptionError, choose
from afinar.formats.loading import load
from afinar.quantization import budget, engine, fine_tunes, imatrix, planning
from afinar.quantization.budget import Measure
from afinar.quantization.engine import Job
from afinar.quantization.file_sets import FileSet
from afinar.quantization.file_sets import QuantizeSetReport as QuantizeSetReport
from afinar.quantization.planning import INTEGER_TYPES, Setting
from afinar.quantization.presets import PRESETS
from afinar.quantization.stats import QuantizeReport as QuantizeReport

if TYPE_CHECKING:
    from afinar.calibration.windows import Calibration

_SAMPLES = ("calibrate", "self_calibrate", "refine")
_OPTIONS_OF = {
    **dict.fromkeys(PRESETS, ("imatrix", *_SAMPLES, "save_imatrix")),
    **dict.fromkeys(
        INTEGER_TYPES,
        ("granularity", "group_size", "asymmetric", "range_method", "percentile", *_SAMPLES),
    ),
    "nf4": ("group_size", "double_quantization"),
    "fp8": ("granularity",),
}
"""Each type, with the options that apply only to it and its like."""

_BUDGETS = ("target_size", "bits_per_weight")
_DEPENDENT = dict.fromkeys(name for names in (*_OPTIONS_OF.values(), _BUDGETS) for name in names)


def _joined(given: Any) -> Any:
    return ",".join(map(str, given)) if isinstance(given, list | tuple) else given


@options
class QuantizeOptions(CalibrationOptions):
    model: Model
    """The model to quantize."""
    type: Annotated[str | None, pydantic.BeforeValidator(_joined)] = None
    """For a .gguf file, a llama.cpp preset: f32, f16, bf16, q8_0, q6_k, q5_k_m, q5_k_s, q5_1, q5_0,
    q4_k_m, q4_k_s, q4_1, q4_0, q3_k_l, q3_k_m, q3_k_s, q2_k, iq4_nl, iq4_xs, iq3_m, iq3_s, iq3_xxs,
    iq2_m, iq2_s, iq2_xs, iq2_xxs or mxfp4_moe. For a folder: int8 to int2, fp8 or nf4.
    A .safetensors file holds any of them. Several presets, as q4_k_m,q8_0, make a file each."""
    _: KW_ONLY
    target_size: ByteCount | None = None
    """In place of a type: choose one of ggml's for each tensor, so that the model loses least and
    the file is no larger than this, such as 90MB."""
    bits_per_weight: pydantic.PositiveFloat | None = None
    """The same, for a limit on the tensors' mean bits for each parameter."""
    granularity: Granularity | None = None
    """Which values of an integer type or fp8 share a scale. The default is channel for 8 bits, and
    group for the others."""
    group_size: pydantic.PositiveInt | None = None
    """How many values are in a group of an integer type, or a block of nf4. The default is 64."""
    asymmetric: bool = False
    """Give an integer type zero points."""
    range_method: RangeMethod | None = None
    """How an integer type finds each range: from the extremes (the default), from a percentile, or
    by a search for the least squared error."""
    percentile: Annotated[float, pydantic.Field(gt=50, le=100)] | None = None
    """The percentile at which ranges end. The default is 99.9."""
    double_quantization: bool | None = None
    """Store nf4's scales in 8 bits. It is on by default."""
    tensor_type: Annotated[tuple[str, ...], SEVERAL] = ()
    """Exceptions, each as PATTERN=TYPE: a regular expression to find in a tensor's own or GGUF
    name, and a type such as q8_0, int8, f16 or keep. The first that matches applies."""
    imatrix: InputPath | None = None
    """An importance matrix from llama-imatrix, for a llama.cpp preset."""
    save_imatrix: bool = False
    """With calibration, also write NAME.imatrix.gguf for llama-quantize, beside the output."""
    refine: bool = False
    """After calibration, let each layer's codes and scales learn from the original model. It takes
    about seven times as long as calibration alone, and pays most at 4 bits or fewer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        aims = [name for name in ("type", *_BUDGETS) if getattr(self, name) is not None]
        if not aims:
            raise OptionError({"type": "is required, unless there is a size to aim for."})
        if len(aims) > 1:
            raise OptionError(dict.fromkeys(aims, "sets the types, so give only one of these."))
        allowed: tuple[str, ...] = (*_BUDGETS, *_SAMPLES, "save_imatrix")
        for kind in self.types:
            allowed = choose(_OPTIONS_OF, kind, "quantization type")
        if len(self.types) > 1 and not PRESETS.keys() >= set(self.types):
            raise OptionError({"type": "can be several only if all are presets for .gguf files."})
        if unused := [name for name in _given(self) if name not in allowed]:
            raise OptionError(dict.fromkeys(unused, f"does not apply to {self.type or 'a size'}."))
        if self.calibrates and self.imatrix:
            raise OptionError({"imatrix": "cannot go with calibration, which measures the same."})
        if self.save_imatrix and not self.calibrates:
            raise OptionError({"save_imatrix": "needs a file to calibrate on."})
        if self.refine and not self.calibrates:
            raise OptionError({"refine": "goes on from calibration, so it needs a sample too."})
        setting = _setting(self)
        try:
            for override in self.tensor_type:
                planning.parse_override(override, setting)
        except InputError as error:
            raise OptionError({"tensor_type": str(error)}) from None

    @property
    def types(self) -> list[str]:
        words = () if self.type is None else self.type.lower().split(",")
        return list(dict.fromkeys(word.strip() for word in words))


@command(QuantizeOptions)
def quantize(options: QuantizeOptions) -> Checkpoint:
    """Quantize a model. Nothing is computed until the result is saved or read.

    Saving it reports the sizes, the error and each fallback. With several types, the result can
    only be saved.
    """
    model = load(options.model)
    if len(options.types) > 1:
        return _to_each(model, options)
    return _to_one(model, options, partial(options.calibration, holds_out=options.refine))


def _to_each(model: Checkpoint, options: QuantizeOptions) -> Checkpoint:
    source, held_out, sample = shared(model), None, None
    if options.calibrates:
        sample = options.calibration(model, holds_out=True)
    if sample and sample.held_out:
        with require_torch():
            from afinar.evaluation.held_out import judging

            held_out = judging(model, sample.held_out)
    members = {
        kind: _to_one(source, _for_member(options, kind), lambda _: cast("Calibration", sample))
        for kind in options.types
    }
    sources = frozenset().union(*(member.sources for member in members.values()))
    return replace(
        next(iter(members.values())), tensors=FileSet(model, members, held_out), sources=sources
    )


def _for_member(options: QuantizeOptions, kind: str) -> QuantizeOptions:
    """The options that would make one file of a set alone. Some types have no use for a sample."""
    member, bulk = copy.copy(options), PRESETS[kind].bulk
    changes: Json = {"type": kind}
    if not options.tensor_type and bulk not in BLOCK_TYPES:
        changes |= {each.name: each.default for each in fields(CalibrationOptions)}
        changes |= {"save_imatrix": False, "imatrix": None, "refine": False}
    if not options.tensor_type and bulk == "q8_0":
        changes["imatrix"] = None
    vars(member).update(changes)  # `replace` would check the model and the data again
    return member


def _to_one(
    model: Checkpoint, options: QuantizeOptions, sample: Callable[[Checkpoint], "Calibration"]
) -> Checkpoint:
    setting = _setting(options)
    if isinstance(setting, nf4.Nf4):
        qlora.check_can_round(
            model, "Choose another type, or fold it first with afinar convert --original-base."
        )
    has_importance = bool(options.imatrix or options.calibrates)
    plan = planning.plan(model, setting, options.tensor_type, has_importance)
    record = _record(options)
    is_informed = has_importance or fine_tunes.is_as_trained(model, record)
    if not is_informed and (needy := planning.needing_importance(plan)):
        raise InputError(
            f"Without knowing which weights matter, {', '.join(needy)} would ruin {model.name}. "
            "Add --self-calibrate, --calibrate FILE or --imatrix FILE, or take iq3_s or a larger "
            "type."
        )
    warnings = fine_tunes.check(model, plan, record)
    if fine_tunes.is_as_trained(model, record):
        model = fine_tunes.as_rounded_in_training(model, plan)
    job, measure = Job(model, plan, record).reading(set(), warnings), None
    if path := options.imatrix:
        importance = imatrix.match(imatrix.read(path), model, plan, path)
        job = replace(job.reading({path}), importance=importance)
    if options.calibrates:
        job, measure = _calibrating(job, options, sample)
    if options.type is None:
        size = int(options.target_size) if options.target_size else None
        job = budget.within(job, size, options.bits_per_weight, measure)
    return engine.quantize(job)


def _calibrating(
    job: Job, options: QuantizeOptions, sample: Callable[[Checkpoint], "Calibration"]
) -> tuple[Job, Measure]:
    """The data is checked now. The model runs only when the job's result is first read."""
    model = planning.as_written(job.model, _setting(options))
    codecs = engine.codecs_to_calibrate(model, job.plan)
    if options.type and not codecs and (options.refine or not options.save_imatrix):
        raise InputError(
            "Calibration would change nothing: no tensor is to be rounded to integers."
        )
    calibration = sample(model)
    with require_torch():
        from afinar.calibration.quantizing import calibrating

        return calibrating(job, model, codecs, calibration, options.save_imatrix, options.refine)


def _record(options: QuantizeOptions) -> Json:
    record: Json = {"type": options.types[0]} if options.type else {}
    record |= _given(options) | options.calibration_record()
    record.pop("save_imatrix", None)  # it changes nothing in the model
    if options.tensor_type:
        record["tensor_type"] = list(options.tensor_type)
    if options.imatrix:
        record["imatrix"] = options.imatrix.name
    return record


def _given(options: QuantizeOptions) -> Json:
    values = {name: getattr(options, name) for name in _DEPENDENT}
    switches = "asymmetric", "save_imatrix", "self_calibrate", "refine"
    values |= {name: values[name] or None for name in switches}
    return {name: value for name, value in values.items() if value is not None}


def _setting(options: QuantizeOptions) -> Setting:
    kind, size = [*options.types, budget.START][0], options.group_size
    if kind in PRESETS:
        return PRESETS[kind]
    if kind == "fp8":
        if options.granularity == "group":
            raise OptionError({"granularity": "should be channel or tensor for fp8."})
        return Fp8(options.granularity or "channel")
    if kind not in INTEGER_TYPES:
        if size and size not in nf4.BLOCK_SIZES:
            raise OptionError({"group_size": "should be a power of two from 32 to 4096 for nf4."})
        return nf4.Nf4(size or nf4.DEFAULT_BLOCK_SIZE, options.double_quantization is not False)
    granularity = options.granularity or ("channel" if kind == "int8" and not size else "group")
    if size and granularity != "group":
        raise OptionError({"group_size": f"does not apply to {granularity} granularity."})
    method = options.range_method or ("percentile" if options.percentile else "minmax")
    if options.percentile and method != "percentile":
        raise OptionError({"percentile": f"does not apply to {method} ranges."})
    return Grid(
        INTEGER_TYPES[kind],
        granularity,
        size or integer_grid.DEFAULT_GROUP_SIZE if granularity == "group" else None,
        not options.asymmetric,
        method,
        options.percentile or integer_grid.DEFAULT_PERCENTILE,
    )
