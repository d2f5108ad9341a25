"""Quantizing a model."""

from dataclasses import KW_ONLY, replace
from typing import Annotated

import pydantic

from afinar.adapters import qlora
from afinar.api.calibration import CalibrationOptions
from afinar.api.options import SEVERAL, ByteCount, InputPath, Model, command, options
from afinar.api.require_torch import require_torch
from afinar.checkpoint import Checkpoint, Json
from afinar.codecs import integer_grid, nf4
from afinar.codecs.integer_grid import Granularity, Grid, RangeMethod
from afinar.errors import InputError, OptionError, choose
from afinar.formats.loading import load
from afinar.quantization import budget, engine, imatrix, planning
from afinar.quantization.budget import Measure
from afinar.quantization.engine import Job
from afinar.quantization.planning import INTEGER_TYPES, Setting
from afinar.quantization.presets import PRESETS
from afinar.quantization.stats import QuantizeReport as QuantizeReport

_OPTIONS_OF = {
    **dict.fromkeys(PRESETS, ("imatrix", "calibrate", "save_imatrix")),
    **dict.fromkeys(
        INTEGER_TYPES,
        ("granularity", "group_size", "asymmetric", "range_method", "percentile", "calibrate"),
    ),
    "nf4": ("group_size", "double_quantization"),
}
"""Each type, with the options that apply only to it and its like."""

_BUDGETS = ("target_size", "bits_per_weight")
_DEPENDENT = dict.fromkeys(name for names in (*_OPTIONS_OF.values(), _BUDGETS) for name in names)


@options
class QuantizeOptions(CalibrationOptions):
    model: Model
    """The model to quantize."""
    type: str | None = None
    """For a .gguf file, a llama.cpp preset: f32, f16, bf16, q8_0, q6_k, q5_k_m, q5_k_s, q5_1, q5_0,
    q4_k_m, q4_k_s, q4_1, q4_0, q3_k_l, q3_k_m, q3_k_s, q2_k, iq4_nl, iq4_xs, iq3_m, iq3_s, iq3_xxs,
    iq2_m, iq2_s, iq2_xs or iq2_xxs. For a folder: int8 to int2, or nf4.
    A .safetensors file holds any of them."""
    _: KW_ONLY
    target_size: ByteCount | None = None
    """In place of a type: choose one of ggml's for each tensor, so that the model loses least and
    the file is no larger than this, such as 90MB."""
    bits_per_weight: pydantic.PositiveFloat | None = None
    """The same, for a limit on the tensors' mean bits for each parameter."""
    granularity: Granularity | None = None
    """Which values of an integer type share a scale. The default is channel for int8, and group
    for the others."""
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

    def __post_init__(self) -> None:
        super().__post_init__()
        aims = [name for name in ("type", *_BUDGETS) if getattr(self, name) is not None]
        if not aims:
            raise OptionError({"type": "is required, unless there is a size to aim for."})
        if len(aims) > 1:
            raise OptionError(dict.fromkeys(aims, "sets the types, so give only one of these."))
        allowed: tuple[str, ...] = (*_BUDGETS, "calibrate", "save_imatrix")
        if self.type is not None:
            allowed = choose(_OPTIONS_OF, self.type.lower(), "quantization type")
        if unused := [name for name in _given(self) if name not in allowed]:
            raise OptionError(dict.fromkeys(unused, f"does not apply to {self.type or 'a size'}."))
        if self.calibrate and self.imatrix:
            raise OptionError({"imatrix": "cannot go with calibration, which measures the same."})
        if self.save_imatrix and not self.calibrate:
            raise OptionError({"save_imatrix": "needs a file to calibrate on."})
        setting = _setting(self)
        try:
            for override in self.tensor_type:
                planning.parse_override(override, setting)
        except InputError as error:
            raise OptionError({"tensor_type": str(error)}) from None


@command(QuantizeOptions)
def quantize(options: QuantizeOptions) -> Checkpoint:
    """Quantize a model. Nothing is computed until the result is saved or read.

    Saving it reports the sizes, the error and each fallback.
    """
    model, setting = load(options.model), _setting(options)
    if isinstance(setting, nf4.Nf4):
        qlora.check_can_round(
            model, "Choose another type, or fold it first with afinar convert --original-base."
        )
    has_importance = bool(options.imatrix or options.calibrate)
    plan = planning.plan(model, setting, options.tensor_type, has_importance)
    if not has_importance and (needy := planning.needing_importance(plan)):
        raise InputError(
            f"Without knowing which weights matter, {', '.join(needy)} would ruin {model.name}. "
            "Add --calibrate FILE or --imatrix FILE, or take iq3_s or a larger type."
        )
    job, measure = Job(model, plan, _record(options)), None
    if path := options.imatrix:
        importance = imatrix.match(imatrix.read(path), model, plan, path)
        job = replace(job.reading({path}), importance=importance)
    if options.calibrate:
        job, measure = _calibrating(job, options)
    if options.type is None:
        size = int(options.target_size) if options.target_size else None
        job = budget.within(job, size, options.bits_per_weight, measure)
    return engine.quantize(job)


def _calibrating(job: Job, options: QuantizeOptions) -> tuple[Job, Measure]:
    """The data is checked now. The model runs only when the job's result is first read."""
    model = planning.as_written(job.model, _setting(options))
    codecs = engine.codecs_to_calibrate(model, job.plan)
    if options.type and not (codecs or options.save_imatrix):
        raise InputError(
            "Calibration would change nothing: no tensor is to be rounded to integers."
        )
    calibration = options.calibration(model)
    with require_torch():
        from afinar.calibration.quantizing import calibrating

        return calibrating(job, model, codecs, calibration, options.save_imatrix)


def _record(options: QuantizeOptions) -> Json:
    record: Json = {"type": options.type.lower()} if options.type else {}
    record |= _given(options) | options.calibration_record()
    record.pop("save_imatrix", None)  # it changes nothing in the model
    if options.tensor_type:
        record["tensor_type"] = list(options.tensor_type)
    if options.imatrix:
        record["imatrix"] = options.imatrix.name
    return record


def _given(options: QuantizeOptions) -> Json:
    values = {name: getattr(options, name) for name in _DEPENDENT}
    values |= {name: values[name] or None for name in ("asymmetric", "save_imatrix")}
    return {name: value for name, value in values.items() if value is not None}


def _setting(options: QuantizeOptions) -> Setting:
    kind, size = (options.type or budget.START).lower(), options.group_size
    if kind in PRESETS:
        return PRESETS[kind]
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
