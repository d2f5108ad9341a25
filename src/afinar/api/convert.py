"""Writing a model in another format or dtype."""

import os
import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

from afinar.adapters.config import is_adapter
from afinar.adapters.origin import record_for_copy
from afinar.adapters.qlora import quantized_base
from afinar.api.options import Model, command, option_names, options
from afinar.api.save import SaveOptions, claiming_output, save
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.dtypes import parse_float
from afinar.checkpoint.mapping import derive
from afinar.checkpoint.side_files import CONFIG
from afinar.errors import InputError, OptionError
from afinar.formats.loading import load, open_source, recorded_base, stored_format
from afinar.formats.reports import SaveReport
from afinar.formats.table import FOLDER, FORMATS, output_format

_WITH_SIDE_FILES = (FOLDER, "gguf")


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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype:
            parse_float(self.dtype)
        target = output_format(self.output, self.format)
        if self.as_adapter and target not in _WITH_SIDE_FILES:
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
    """What the source has and the output lacks, such as a graph or an optimizer's state."""


@command(ConvertOptions)
@claiming_output
def convert(options: ConvertOptions) -> ConvertReport:
    """Write a model in another format or dtype, and report what was not carried over."""
    started = time.perf_counter()
    target = output_format(options.output, options.format)
    if options.as_adapter:
        model = _adapter(options, target)
        record = record_for_copy(model, options.output) if target == FOLDER else {}
    else:
        model = load(options.model, key=options.key, original_base=options.original_base)
        record = {}
    if options.dtype:
        cast = model.astype(dtype := parse_float(options.dtype))
        model = derive(
            "convert",
            [model],
            {"dtype": dtype.name},
            tensors=cast.tensors,
            files=cast.files,
            name=model.name,
        )
    writing: dict[str, Any] = {name: getattr(options, name) for name in option_names(SaveOptions)}
    writing["model"] = replace(model, provenance=model.provenance | record) if record else model
    saved = save(**writing)
    return ConvertReport(
        **{field.name: getattr(saved, field.name) for field in fields(SaveReport)},
        source_format=stored_format(options.model),
        target_format=target,
        conversion_time_ms=1000 * (time.perf_counter() - started),
        unsupported_operations=_not_carried(model, target),
    )


def _adapter(options: ConvertOptions, target: str) -> Checkpoint:
    """The adapter as it is stored. GGUF's names and layout come from its base's config."""
    source = options.model
    if isinstance(source, Mapping):
        adapter = load(source, key=options.key)
    else:
        adapter = open_source(os.fspath(source), options.key)
    if not is_adapter(adapter):
        raise OptionError({"as_adapter": f"needs an adapter, and {adapter.name} is not one."})
    if target == FOLDER:
        return adapter
    try:
        base = recorded_base(adapter.name, adapter) if options.base is None else options.base
    except InputError:
        raise OptionError({"base": f"is required: {adapter.name}'s cannot be found."}) from None
    base = load(base)
    if CONFIG not in base.files:
        raise InputError(f"{base.name} has no {CONFIG}, which a GGUF adapter is laid out by.")
    warning = (
        f"{adapter.name} was trained on NF4 weights, and llama.cpp will apply it to others. "
        "For the model as it was trained, convert without --as-adapter."
    )
    return replace(
        adapter,
        warnings=(*adapter.warnings, warning) if quantized_base(adapter) else adapter.warnings,
        files=adapter.files.replacing({CONFIG: base.files[CONFIG]}),
        sources=adapter.sources | base.sources,
    )


def _not_carried(model: Checkpoint, target: str) -> list[str]:
    lost = list(model.left_out)
    framework = None if target == FOLDER else FORMATS[target].framework
    if (container := model.container) and container.framework != framework:
        lost += container.holds
    elif container and target == "h5" and stored_format(container.path) != target:
        lost.append("the Keras architecture")
    if target not in _WITH_SIDE_FILES:
        lost += model.files
    if target == "npz":
        lost += [f"the tie of {alias} to {name}" for alias, name in model.aliases.items()]
    return lost
