"""Writing the adapter: its factors, the tensors that it holds whole, and its side files."""

import math
import re
import time
from collections.abc import Collection
from pathlib import Path

from afinar.adapters.classifiers import labels_of
from afinar.adapters.folding import stopping_at_its_end_token
from afinar.adapters.origin import with_base
from afinar.adapters.qlora import rounding_warnings
from afinar.analysis import side_by_side
from afinar.checkpoint import Checkpoint, SideFiles
from afinar.checkpoint.mapping import derive
from afinar.checkpoint.names import embedding_name
from afinar.checkpoint.side_files import (
    ADAPTER_CONFIG,
    CONFIG,
    dump_json,
    is_of_modules,
    is_of_processor,
)
from afinar.errors import InputError
from afinar.extraction.changes import (
    adaptable,
    assemble,
    classifier_head,
    measure,
    placeholders,
    savable,
)
from afinar.extraction.report import ExtractReport, left_out, outcomes
from afinar.formats import saving
from afinar.formats.huggingface import expert_layouts
from afinar.formats.table import FOLDER
from afinar.merging.alignment import align_names
from afinar.storage import atomic
from afinar.storage.disk_space import check_disk_space
from afinar.wording import counted

_IDLE_SETTINGS = re.compile(r"dtype|use_cache|architectures|initializer|dropout|_token_id|label")
"""Config keys that do not change what a model computes, or that an adapter records itself."""


def write_adapter(
    model: Checkpoint,
    base: Checkpoint,
    output: Path,
    *,
    rank: int,
    save_modules: bool,
    seed: int,
    dry_run: bool,
    force: bool,
    sync: bool,
) -> ExtractReport:
    started = time.perf_counter()
    model, base = map(expert_layouts.fused, align_names([model, base], 2))
    inputs = model.sources | base.sources
    atomic.check_destination(output, inputs, is_folder=True, force=force)
    linear = adaptable(model, base, rank)
    shapes = [model[name].shape for name in linear]
    check_disk_space(output, 4 * rank * sum(math.prod(s[:-2]) * sum(s[-2:]) for s in shapes))
    if dry_run:
        changes = placeholders(model, linear, rank)
    else:
        changes = measure(model, base, set(linear), rank, seed)
    factors = {name: change.factors for name, change in changes.items() if change.factors}
    if not factors:
        raise InputError(f"The linear layers of {model.name} and {base.name} are the same.")
    others = savable(model, [name for name in changes if name not in factors])
    whole = {*classifier_head(model, base), *(others if save_modules else ())}

    tensors, config = assemble(model, factors, whole, rank)
    files, settings = _side_files(model, base, whole)
    adapter = derive(
        "extract",
        [model, base],
        {"rank": rank, "save_modules": save_modules, "seed": seed},
        tensors=tensors,
        files=files.replacing({ADAPTER_CONFIG: dump_json(config)}),
        name=str(output),
        warnings=rounding_warnings(base, [model]),
    )
    if labels := labels_of(model):
        adapter.provenance["labels"] = labels
    saved = saving.save(
        with_base(adapter, base, output),
        output,
        format=FOLDER,
        force=force,
        sync=sync,
        dry_run=dry_run,
    )

    found = [] if dry_run else outcomes(changes, whole)
    total = sum(tensor.energy or 0 for tensor in found)
    kept = sum((tensor.energy or 0) * tensor.energy_kept for tensor in found)
    if left := sum(name not in whole for name in others):
        saved.warnings.append(
            f"{counted(left, 'tensor that changed is', 'tensors that changed are')} not in the "
            f"adapter. --save-modules stores {'it' if left == 1 else 'them'} whole."
        )
    is_shared = model.config.get("is_encoder_decoder") or config.get("ensure_weight_tying")
    if is_shared and embedding_name(model) in whole:
        saved.warnings.append(
            "PEFT will not give the saved embedding to every module that shares it. Fold the "
            "adapter with afinar convert."
        )
    return ExtractReport(
        output=saved.output,
        dry_run=dry_run,
        rank=rank,
        parameters=saved.parameters,
        size_bytes=saved.size_bytes,
        energy_kept=kept / total if total else None,
        tensors=found,
        not_carried=[*left_out(found, total), *settings, *_lost_stops(model, base, files)],
        seconds=time.perf_counter() - started,
        warnings=saved.warnings,
    )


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
    lost += [
        name
        for name in model.files
        if (is_of_modules(name) or is_of_processor(name) or name.endswith(".py"))
        and model.files[name] != base.files.get(name)
    ]
    lost += [part for part in model.left_out if part not in base.left_out]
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
