"""Quantizing a model."""

from dataclasses import KW_ONLY, replace
from typing import Annotated

import pydantic

from afinar.api.load import load
from afinar.api.options import SEVERAL, InputPath, Model, OptionError, command, options
from afinar.checkpoint import Array, Checkpoint, Json
from afinar.codecs import integer_grid, nf4
from afinar.codecs.integer_grid import Granularity, Grid, RangeMethod
from afinar.errors import InputError, choose
from afinar.quantization import engine, imatrix, planning
from afinar.quantization.planning import INTEGER_TYPES, Setting
from afinar.quantization.presets import PRESETS

_OPTIONS_OF = {
    **dict.fromkeys(PRESETS, ("imatrix",)),
    **dict.fromkeys(
        INTEGER_TYPES, ("granularity", "group_size", "asymmetric", "range_method", "percentile")
    ),
    "nf4": ("group_size", "double_quantization"),
}
"""Each type, with the options that apply only to it and its like."""

_DEPENDENT = dict.fromkeys(name for names in _OPTIONS_OF.values() for name in names)


@options
class QuantizeOptions:
    model: Model
    """The model to quantize."""
    type: str
    """For a .gguf file, a llama.cpp preset: f32, f16, bf16, q8_0, q6_k, q5_k_m, q5_k_s, q5_1, q5_0,
    q4_k_m, q4_k_s, q4_1, q4_0, q3_k_l, q3_k_m, q3_k_s or q2_k. For a folder: int8 to int2, or nf4.
    A .safetensors file holds any of them."""
    _: KW_ONLY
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

    def __post_init__(self) -> None:
        allowed = choose(_OPTIONS_OF, self.type.lower(), "quantization type")
        if unused := [name for name in _given(self) if name not in allowed]:
            raise OptionError(dict.fromkeys(unused, f"does not apply to {self.type}."))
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
    model = load(options.model)
    plan = planning.plan(model, _setting(options), options.tensor_type, bool(options.imatrix))
    record: Json = {"type": options.type.lower(), **_given(options)}
    if options.tensor_type:
        record["tensor_type"] = list(options.tensor_type)
    importance: dict[str, Array] = {}
    if path := options.imatrix:
        importance, warnings = imatrix.match(imatrix.read(path), model, plan, path)
        model = replace(
            model, sources=model.sources | {path}, warnings=(*model.warnings, *warnings)
        )
        record["imatrix"] = path.name
    return engine.quantize(model, plan, record, importance)


def _given(options: QuantizeOptions) -> Json:
    values = {name: getattr(options, name) for name in _DEPENDENT}
    values["asymmetric"] = options.asymmetric or None
    return {name: value for name, value in values.items() if value is not None}


def _setting(options: QuantizeOptions) -> Setting:
    kind, size = options.type.lower(), options.group_size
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
