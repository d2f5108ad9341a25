"""Turning a fine-tune into an adapter for its base."""

import re
import time
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from afinar.adapters import extraction
from afinar.adapters.classifiers import labels_of
from afinar.adapters.extraction import Change
from afinar.adapters.folding import stopping_at_its_end_token
from afinar.adapters.origin import with_base
from afinar.adapters.qlora import rounding_warnings
from afinar.analysis import side_by_side
from afinar.api.options import Model, command, options
from afinar.api.save import WriteOptions, claiming_output
from afinar.checkpoint import Checkpoint, SideFiles
from afinar.checkpoint.mapping import derive
from afinar.checkpoint.names import embedding_name, split_layer
from afinar.checkpoint.side_files import ADAPTER_CONFIG, CONFIG, dump_json
from afinar.errors import InputError, OptionError
from afinar.formats import saving
from afinar.formats.loading import load
from afinar.formats.table import FOLDER, has_model_suffix
from afinar.merging.alignment import align_names
from afinar.storage import atomic
from afinar.storage.disk_space import check_disk_space

_IDLE_SETTINGS = re.compile(r"dtype|use_cache|architectures|initializer|dropout|_token_id|label")
"""Config keys that do not change what a model computes, or that an adapter records itself."""


@options
class ExtractOptions(WriteOptions):
    model: Model
    """The fine-tune."""
    _: KW_ONLY
    base: Model
    """The model that it was trained from."""
    rank: PositiveInt
    """The rank of the update to each linear layer."""
    output: Path
    """The folder for the adapter."""
    save_modules: bool = False
    """Also store the other tensors that changed, whole: embeddings, heads, norms and biases.
    PEFT and afinar load such an adapter; llama.cpp does not."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Seeds the randomized SVD."""

    def __post_init__(self) -> None:
        if has_model_suffix(self.output):
            raise OptionError({"output": f"an adapter is a folder, not a {self.output.suffix}."})


@dataclass(frozen=True)
class ExtractedTensor:
    name: str
    held_as: Literal["lora", "whole"] | None
    energy: float | None
    """The sum of its squared changes. None if the base has no tensor to subtract."""
    energy_kept: float
    """The share of that which the adapter holds."""


@dataclass(frozen=True)
class ExtractReport:
    output: str
    dry_run: bool
    rank: int
    parameters: int
    size_bytes: int
    """A dry run reads no weights: it counts every linear layer as changed, and nothing else."""
    energy_kept: float | None
    """Over all the tensors that changed."""
    tensors: list[ExtractedTensor]
    not_carried: list[str]
    """What differs from the base and is not in the adapter, in words."""
    seconds: float
    warnings: list[str]


@command(ExtractOptions)
@claiming_output
def extract(options: ExtractOptions) -> ExtractReport:
    """Write the LoRA adapter that best turns a base into its fine-tune, in PEFT's format."""
    started = time.perf_counter()
    model, base = align_names([load(options.model), load(options.base)], 2)
    inputs = model.sources | base.sources
    atomic.check_destination(options.output, inputs, is_folder=True, force=options.force)
    linear = extraction.adaptable(model, base, options.rank)
    check_disk_space(
        options.output, 4 * options.rank * sum(sum(model[name].shape) for name in linear)
    )
    if options.dry_run:
        changes = extraction.placeholders(model, linear, options.rank)
    else:
        changes = extraction.measure(model, base, set(linear), options.rank, options.seed)
    factors = {name: change.factors for name, change in changes.items() if change.factors}
    if not factors:
        raise InputError(f"The linear layers of {model.name} and {base.name} are the same.")
    savable = extraction.savable(model, [name for name in changes if name not in factors])
    whole = {*extraction.classifier_head(model, base), *(savable if options.save_modules else ())}

    tensors, config = extraction.assemble(model, factors, whole, options.rank)
    files, settings = _side_files(model, base, whole)
    adapter = derive(
        "extract",
        [model, base],
        {"rank": options.rank, "save_modules": options.save_modules, "seed": options.seed},
        tensors=tensors,
        files=files.replacing({ADAPTER_CONFIG: dump_json(config)}),
        name=str(options.output),
        warnings=rounding_warnings(base, [model]),
    )
    if labels := labels_of(model):
        adapter.provenance["labels"] = labels
    saved = saving.save(
        with_base(adapter, base, options.output),
        options.output,
        format=FOLDER,
        force=options.force,
        sync=options.sync,
        dry_run=options.dry_run,
    )

    found = [] if options.dry_run else _outcomes(changes, whole)
    total = sum(tensor.energy or 0 for tensor in found)
    kept = sum((tensor.energy or 0) * tensor.energy_kept for tensor in found)
    if left := sum(name not in whole for name in savable):
        saved.warnings.append(
            f"{left} tensors that changed are not in the adapter. --save-modules stores them whole."
        )
    is_shared = model.config.get("is_encoder_decoder") or config.get("ensure_weight_tying")
    if is_shared and embedding_name(model) in whole:
        saved.warnings.append(
            "PEFT will not give the saved embedding to every module that shares it. Fold the "
            "adapter with afinar convert."
        )
    return ExtractReport(
        output=saved.output,
        dry_run=options.dry_run,
        rank=options.rank,
        parameters=saved.parameters,
        size_bytes=saved.size_bytes,
        energy_kept=kept / total if total else None,
        tensors=found,
        not_carried=[*_left_out(found, total), *settings, *_lost_stops(model, base, files)],
        seconds=time.perf_counter() - started,
        warnings=saved.warnings,
    )


def _outcomes(changes: Mapping[str, Change], whole: Collection[str]) -> list[ExtractedTensor]:
    def outcome(name: str, change: Change) -> ExtractedTensor:
        if change.factors and change.energy:
            share = min(change.factors.energy / change.energy, 1.0)
            return ExtractedTensor(name, "lora", change.energy, share)
        held_as: Literal["whole"] | None = "whole" if name in whole else None
        return ExtractedTensor(name, held_as, change.energy, float(name in whole))

    return [outcome(name, change) for name, change in changes.items()]


def _left_out(tensors: list[ExtractedTensor], total: float) -> list[str]:
    """A line for each kind of tensor."""
    kinds: dict[str, list[ExtractedTensor]] = {}
    for tensor in tensors:
        if tensor.held_as is None:
            part = split_layer(tensor.name)
            kinds.setdefault(f"{part[0]}*{part[2]}" if part else tensor.name, []).append(tensor)
    lines = []
    for kind, alike in kinds.items():
        which = f"{kind} ({len(alike)} tensors)" if len(alike) > 1 else alike[0].name
        share = 100 * sum(tensor.energy or 0 for tensor in alike) / total
        how = f"{share:.2g}% of the change" if share else "new, resized or not floats"
        lines.append(f"{which}: {how}")
    return lines


def _side_files(
    model: Checkpoint, base: Checkpoint, whole: Collection[str]
) -> tuple[SideFiles, list[str]]:
    """The fine-tune's tokenizer if it differs, and the settings that an adapter cannot hold."""
    lost = [
        f"{found.key} in {CONFIG}: {found.first}, where the base has {found.second}"
        for found in side_by_side.configs(model.files, base.files)
        if found.file == CONFIG and not _IDLE_SETTINGS.search(found.key)
        # An absent setting is usually one at its default, but not a rotary scaling.
        if None not in (found.first, found.second) or found.key.startswith("rope_parameters.")
    ]
    new_tokens = side_by_side.vocabularies(model.files, base.files)
    if not (new_tokens or side_by_side.templates(model.files, base.files)):
        return SideFiles(), lost
    embedding = embedding_name(model) or ""
    has_grown = embedding in base and model[embedding].size > base[embedding].size
    if has_grown and embedding not in whole:
        return SideFiles(), [*lost, "the tokenizer, whose new tokens have no rows in the base"]
    return SideFiles().with_tokenizer_of(model.files), lost


def _lost_stops(model: Checkpoint, base: Checkpoint, carried: SideFiles) -> list[str]:
    """An adapter adds only its tokenizer's end token to those at which the base stops."""
    folded = base.files
    if carried:
        folded = stopping_at_its_end_token(folded.with_tokenizer_of(carried))
    lost = [token for token in model.files.stop_tokens if token not in folded.stop_tokens]
    return [f"the stop tokens {lost}, which the base does not stop at"] if lost else []
