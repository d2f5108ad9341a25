"""Writing a checkpoint: plan every byte, check the destination, then pull the rows."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from afinar.adapters.config import is_adapter
from afinar.architectures import pooling
from afinar.architectures.families import family_of
from afinar.architectures.family import Head, Storage
from afinar.architectures.tensors import placements
from afinar.checkpoint import Checkpoint, Json
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.side_files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    MODEL_CARD,
    is_of_tokenizer,
)
from afinar.codecs import ggml
from afinar.errors import InputError
from afinar.formats.gguf.modelfile import modelfile as modelfile_text
from afinar.formats.huggingface import quantized, ties
from afinar.formats.huggingface.linear_layers import is_familiar
from afinar.formats.output import Output, plan_output
from afinar.formats.reports import Budget, SaveReport, reports_of
from afinar.formats.table import FOLDER, FORMATS, input_format, output_format
from afinar.storage import atomic
from afinar.storage.disk import FilePlan
from afinar.storage.disk_space import check_disk_space
from afinar.wording import counted

MODELFILE = "Modelfile"

TryLoading = Callable[[Checkpoint, Json], bool]
"""Refuses a quantized folder that would not load, or says that it cannot tell."""


def save(
    model: Checkpoint,
    path: Path,
    *,
    format: str | None = None,
    shard_bytes: int | None = None,
    force: bool = False,
    sync: bool = True,
    dry_run: bool = False,
    modelfile: bool = False,
    try_loading: TryLoading = lambda model, block: False,
) -> SaveReport:
    output, report = _plan(model, path, format, shard_bytes, force, modelfile, try_loading)
    check_disk_space(path, output.size)
    if not dry_run:
        output.write(model.prepare, sync=sync, force=force)
    return report(dry_run)


def save_together(
    models: Mapping[Path, Checkpoint],
    *,
    shard_bytes: int | None,
    force: bool,
    sync: bool,
    dry_run: bool,
) -> list[SaveReport]:
    """Files in one folder, of which all arrive or none does."""
    planned = [_plan(model, path, None, shard_bytes, force) for path, model in models.items()]
    output = Output({path: plan for own, _ in planned for path, plan in own.destinations.items()})
    check_disk_space(next(iter(models)), output.size)

    def prepare() -> None:
        for model in models.values():
            model.prepare()

    if not dry_run:
        output.write(prepare, sync=sync, force=force, in_step=True)
    return [report(dry_run) for _, report in planned]


def _plan(
    model: Checkpoint,
    path: Path,
    format: str | None,
    shard_bytes: int | None,
    force: bool,
    modelfile: bool = False,
    try_loading: TryLoading = lambda model, block: False,
) -> tuple[Output, Callable[[bool], SaveReport]]:
    """All the files, and a function that reports on them once they are written, or in a dry run."""
    started = time.perf_counter()
    kind = output_format(path, format)
    reports = reports_of(model)
    budgets = [report.budget for report in reports if report.budget]
    for budget in budgets:  # choosing the types is slow, and comes first below
        atomic.check_destination(path, model.sources, is_folder=kind == FOLDER, force=force)
        check_disk_space(path, budget.expected)
    model = _holdable(model, kind)
    is_for_transformers = (
        kind == FOLDER and model.config and any(t.encoding for t in model.values())
    )
    stored = _for_transformers(model, try_loading) if is_for_transformers else model
    output = plan_output(stored, path, kind, shard_bytes=shard_bytes, force=force)
    size = output.size
    parts = [] if path in output.destinations else list(map(str, output.destinations))
    if parts and modelfile:
        raise InputError("A Modelfile names one file. Drop --modelfile or --max-shard-size.")
    for budget in [] if parts else budgets:  # each part adds a header
        _check_fits(path, size, budget)
    others = {other: plan for report in reports for other, plan in report.sidecars(path).items()}
    warnings = list(output.warnings)
    if modelfile:
        text = modelfile_text(model, path.name, warnings.append)
        others[path.with_name(MODELFILE)] = FilePlan.of(text)
    for other in others:
        atomic.check_sidecar(other, path, model.sources, force=force)

    def finish(dry_run: bool) -> SaveReport:
        held = ties.as_configured(model) if kind == FOLDER else model
        if kind == "gguf" and not is_adapter(model):
            held = _as_gguf_holds(model)
        saved = SaveReport(
            output=parts[0] if parts else str(path),
            format=kind,
            dry_run=dry_run,
            tensors=len(held),
            parameters=held.parameters,
            size_bytes=size,
            bits_per_weight=8 * held.nbytes / max(held.parameters, 1),
            types=dict(Counter(tensor.stored_as for tensor in held.values()).most_common()),
            seconds=time.perf_counter() - started,
            warnings=[*stored.warnings, *warnings],
            not_carried=_not_carried(held, kind),
            parts=parts,
        )
        for report in reports:
            saved = report.finish(saved, held)
        return saved

    return replace(output, destinations={**output.destinations, **others}), finish


def _for_transformers(model: Checkpoint, try_loading: TryLoading) -> Checkpoint:
    stored = quantized.ungroup(model)
    classes = model.config.get("architectures")
    if not classes or is_familiar(model) or try_loading(model, stored.config[quantized.BLOCK]):
        return stored
    warning = f"Try loading the folder: no transformers with {classes[0]} is here to check it."
    return replace(stored, warnings=(*stored.warnings, warning))


def _not_carried(model: Checkpoint, kind: str) -> list[str]:
    lost = list(model.left_out)
    framework = None if kind == FOLDER else FORMATS[kind].framework
    if (container := model.container) and container.framework != framework:
        lost += container.holds
    elif container and kind == "h5" and input_format(container.path) != kind:
        lost.append("the Keras architecture")
    if kind != FOLDER:
        files = (name for name in model.files if name != MODEL_CARD)  # a merge's own
        lost += [name for name in files if not (kind == "gguf" and _fits_in_gguf(name, model))]
    if kind == "npz":
        lost += [f"the tie of {alias} to {name}" for alias, name in model.aliases.items()]
    return lost


def _fits_in_gguf(side_file: str, model: Checkpoint) -> bool:
    if family_of(model.config).head is Head.ABSENT and side_file in pooling.carried(model.files):
        return True
    return side_file in (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG) or is_of_tokenizer(side_file)


def _check_fits(path: Path, size: int, budget: Budget) -> None:
    if budget.limit and size > budget.limit:
        raise InputError(
            f"{path} would have {size:,} bytes, which is over the target: the types were chosen "
            "for another format. Write a .gguf file, or .safetensors for a model with no config."
        )


def _as_gguf_holds(model: Checkpoint) -> Checkpoint:
    """For the report: with vectors and routers in float32, and without what is left out."""
    kept = {
        name: model[name].astype(FLOAT32) if place.storage is Storage.FLOAT32 else model[name]
        for name, place in placements(model).items()
    }
    return replace(model, tensors=kept)


def _holdable(model: Checkpoint, kind: str) -> Checkpoint:
    """The model with only the encodings that go into this format.

    What `quantize` made is written as it is or not at all. What was read quantized is decoded,
    unless it goes from GGUF to GGUF.
    """
    stored_as = {name: tensor.stored_as for name, tensor in model.items() if tensor.encoding}
    if model.provenance.get("operation") == "quantize":
        for scheme in set(stored_as.values()):
            _check_holds(kind, scheme, has_config=bool(model.config))
        return model
    decoded = {
        name: replace(model[name], encoding=None)
        for name, scheme in stored_as.items()
        if not (kind == "gguf" and scheme in ggml.READABLE)
    }
    if not decoded:
        return model
    were = ", ".join(sorted({stored_as[name] for name in decoded}))
    are = ", ".join(sorted({tensor.dtype.name for tensor in decoded.values()}))
    which, verb = counted(len(decoded), "quantized tensor"), "is" if len(decoded) == 1 else "are"
    warning = f"{which} ({were}) {verb} decoded, and written as {are}."
    return replace(model, tensors={**model, **decoded}, warnings=(*model.warnings, warning))


def _check_holds(kind: str, scheme: str, has_config: bool) -> None:
    is_ggml = scheme in ggml.READABLE
    if kind == "gguf" and not is_ggml:
        raise InputError(
            f"llama.cpp cannot load {scheme}. Write a folder or a .safetensors file, or choose one "
            "of llama.cpp's types, such as q4_k_m or q8_0."
        )
    if kind == FOLDER and has_config and is_ggml:
        raise InputError(
            f"transformers cannot load {scheme} from a folder. Write a .gguf file, or choose int8, "
            "int4 or nf4."
        )
    if kind not in (FOLDER, "gguf", "safetensors"):
        raise InputError(
            f"The {kind} format cannot hold {scheme}. Write a .gguf or .safetensors file, or a "
            "folder."
        )
