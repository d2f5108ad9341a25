"""Writing a model in another format or dtype."""

import time
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

import pydantic

from afinar.adapters.origin import record_for_copy
from afinar.api.models import as_source
from afinar.api.options import Model, command, option_names, options
from afinar.api.save import SaveOptions, claiming_output, save
from afinar.checkpoint.dtypes import parse_float
from afinar.errors import OptionError
from afinar.formats.conversion import WITH_SIDE_FILES, cast, stored_adapter
from afinar.formats.loading import load, stored_format
from afinar.formats.reports import SaveReport
from afinar.formats.table import FOLDER, output_format


@options
class ConvertOptions(SaveOptions):
    _: KW_ONLY
    dtype: str | None = None
    """Store floats as this type: bfloat16, float16, float32 or float64. It decodes quantized
    tensors."""
    key: str | None = None
    """Which state dict to take from a PyTorch checkpoint that has several."""
    original_base: bool = False
    """Fold a QLoRA adapter onto its base's own weights, and not onto their NF4 rounding."""
    as_adapter: bool = False
    """Write an adapter by itself, to a .gguf file or a folder, and do not fold it into its base."""
    base: Model | None = None
    """The adapter's base, for --as-adapter to a .gguf file. The default is the recorded one."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _unfolded(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("as_adapter") is True and "model" in values:
            return values | {"model": as_source(values["model"], adapter_alone=True)}
        return values

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype:
            parse_float(self.dtype)
        target = output_format(self.output, self.format)
        if self.as_adapter and target not in WITH_SIDE_FILES:
            raise OptionError({"as_adapter": "needs a .gguf file or a folder as the output."})
        for name in ("max_shard_size", "modelfile", "original_base"):
            if self.as_adapter and getattr(self, name):
                raise OptionError({name: "applies to a whole model, and not to --as-adapter."})
        if self.base is not None and not (self.as_adapter and target == "gguf"):
            raise OptionError(
                {"base": "applies only to --as-adapter with a .gguf output. Write BASE+ADAPTER."}
            )


@dataclass(frozen=True)
class ConvertReport(SaveReport):
    source_format: str
    target_format: str
    conversion_time_ms: float
    unsupported_operations: list[str]
    """The same as `not_carried`."""


@command(ConvertOptions)
@claiming_output
def convert(options: ConvertOptions) -> ConvertReport:
    """Write a model in another format or dtype, and report what was not carried over."""
    started = time.perf_counter()
    target = output_format(options.output, options.format)
    if options.as_adapter:
        model = stored_adapter(options.model, options.key, options.base, target)
        record = record_for_copy(model, options.output) if target == FOLDER else {}
    else:
        model = load(options.model, key=options.key, original_base=options.original_base)
        record = {}
    if options.dtype:
        model = cast(model, parse_float(options.dtype))
    writing: dict[str, Any] = {name: getattr(options, name) for name in option_names(SaveOptions)}
    writing["model"] = replace(model, provenance=model.provenance | record) if record else model
    saved = save(**writing)
    return ConvertReport(
        **{field.name: getattr(saved, field.name) for field in fields(SaveReport)},
        source_format=stored_format(options.model),
        target_format=target,
        conversion_time_ms=1000 * (time.perf_counter() - started),
        unsupported_operations=saved.not_carried,
    )
