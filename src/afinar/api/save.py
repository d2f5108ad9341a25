"""Writing a model."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any, TypeVar

from afinar import distributed, progress
from afinar.api.options import ByteCount, Model, command, options
from afinar.checkpoint import Checkpoint, Json
from afinar.errors import OptionError
from afinar.formats import saving
from afinar.formats.loading import load
from afinar.formats.table import FOLDER, output_format
from afinar.quantization.file_sets import FileSet, QuantizeSetReport
from afinar.storage import atomic
from afinar.storage.run_dir import calibrating_for

T = TypeVar("T")
R = TypeVar("R")


def claiming_output(function: Callable[[T], R]) -> Callable[[T], R]:
    """A command that claims its `output` or `html` first, so that a second run stops at once."""

    @functools.wraps(function)
    def claimed(options: T) -> R:
        given = vars(options)
        writes = not (given.get("dry_run") or given.get("preview") or distributed.rank())
        with ExitStack() as stack:
            for name in ("output", "html"):
                if writes and given.get(name):
                    stack.enter_context(atomic.claim(given[name]))
            if writes and given.get("output"):
                stack.enter_context(calibrating_for(given["output"]))
            return function(options)

    return claimed


@options
class WriteOptions:
    """What every command that writes a model accepts."""

    _: KW_ONLY
    dry_run: bool = False
    """Check everything and report the plan, but compute and write nothing."""
    force: bool = False
    """Replace an existing output."""
    sync: bool = True
    """Wait until the output is on the disk."""


@options
class LayoutOptions(WriteOptions):
    _: KW_ONLY
    format: str | None = None
    """The output's format, such as folder or gguf, whatever its name suggests."""
    max_shard_size: ByteCount | None = None
    """Split a folder's weights, or a .gguf file, into files of at most this size. The default is
    5GB for a folder."""
    modelfile: bool = False
    """Also write an Ollama Modelfile beside a .gguf output."""


@options
class SaveOptions(LayoutOptions):
    model: Model
    """The model to write."""
    output: Path
    """A file, if it ends in a format's suffix; otherwise a Hugging Face folder."""

    def __post_init__(self) -> None:
        atomic.check_local(self.output)
        kind = output_format(self.output, self.format)
        if self.max_shard_size and kind not in (FOLDER, "gguf"):
            raise OptionError({"max_shard_size": "applies only to a folder or a .gguf file."})
        if self.modelfile and (kind != "gguf" or self.output.name == saving.MODELFILE):
            raise OptionError({"modelfile": "applies only to a .gguf file."})


@command(SaveOptions)
@claiming_output
def save(options: SaveOptions) -> Any:
    """Compute a model and write it, in one pass. The output is whole or absent.

    Gives a `SaveReport` or, for a model that is quantized to several types, a `QuantizeSetReport`.
    """
    model, limit = load(options.model), int(options.max_shard_size or 0) or None
    if isinstance(model.tensors, FileSet):
        return _save_set(model.tensors, limit, options)
    return saving.save(
        model,
        options.output,
        format=options.format,
        shard_bytes=limit,
        force=options.force,
        sync=options.sync,
        dry_run=options.dry_run,
        modelfile=options.modelfile,
        try_loading=_try_loading,
    )


def _save_set(files: FileSet, limit: int | None, options: SaveOptions) -> QuantizeSetReport:
    if options.modelfile:
        raise OptionError({"modelfile": "names one file, and there are several types."})
    if (kind := output_format(options.output, options.format)) not in (FOLDER, "gguf"):
        raise OptionError({"output": "should be a folder, or end in .gguf, for several types."})
    together = functools.partial(
        saving.save_together,
        shard_bytes=limit,
        force=options.force,
        sync=options.sync,
        dry_run=options.dry_run,
    )
    return files.save(options.output, kind == FOLDER, together)


def _try_loading(model: Checkpoint, block: Json) -> bool:
    try:
        with progress.waiting("Asking transformers whether it would load the folder"):
            from afinar.nn import trial_loading
    except ImportError:
        return False
    return trial_loading.check(model, block)
