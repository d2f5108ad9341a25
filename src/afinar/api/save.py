"""Writing a model."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import KW_ONLY
from pathlib import Path
from typing import TypeVar

from afinar import distributed, progress
from afinar.api.options import ByteCount, Model, command, options
from afinar.checkpoint import Checkpoint, Json
from afinar.errors import OptionError
from afinar.formats import saving
from afinar.formats.huggingface import folder
from afinar.formats.loading import load
from afinar.formats.reports import SaveReport
from afinar.formats.table import FOLDER, output_format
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
    """Split a folder's weights into files of at most this size. The default is 5GB."""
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
        if self.max_shard_size and kind != FOLDER:
            raise OptionError({"max_shard_size": "applies only to a folder."})
        if self.modelfile and (kind != "gguf" or self.output.name == saving.MODELFILE):
            raise OptionError({"modelfile": "applies only to a .gguf file."})


@command(SaveOptions)
@claiming_output
def save(options: SaveOptions) -> SaveReport:
    """Compute a model and write it, in one pass. The output is whole or absent."""
    return saving.save(
        load(options.model),
        options.output,
        format=options.format,
        shard_bytes=int(options.max_shard_size or folder.DEFAULT_SHARD_BYTES),
        force=options.force,
        sync=options.sync,
        dry_run=options.dry_run,
        modelfile=options.modelfile,
        try_loading=_try_loading,
    )


def _try_loading(model: Checkpoint, block: Json) -> bool:
    try:
        with progress.waiting("Asking transformers whether it would load the folder"):
            from afinar.nn import trial_loading
    except ImportError:
        return False
    return trial_loading.check(model, block)
