"""Turning a fine-tune into an adapter for its base."""

from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from afinar.api.models import remembering_base
from afinar.api.options import Model, command, options
from afinar.api.save import WriteOptions, claiming_output
from afinar.errors import OptionError
from afinar.extraction.adapter import write_adapter
from afinar.extraction.report import ExtractReport
from afinar.formats.loading import load
from afinar.formats.table import has_model_suffix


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


@command(ExtractOptions)
@claiming_output
def extract(options: ExtractOptions) -> ExtractReport:
    """Write the LoRA adapter that best turns a base into its fine-tune, in PEFT's format."""
    report = write_adapter(
        load(options.model),
        load(options.base),
        options.output,
        rank=options.rank,
        save_modules=options.save_modules,
        seed=options.seed,
        dry_run=options.dry_run,
        force=options.force,
        sync=options.sync,
    )
    return remembering_base(report, options.base)
