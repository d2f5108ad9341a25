"""Answering prompts."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, PositiveInt, ValidationInfo

from afinar.api.data_options import ChatOptions, DataOptions, OptionalSources
from afinar.api.generation_options import DecodingOptions, RunningOptions
from afinar.api.generator import Generator, Prompts
from afinar.api.options import Model, command, given_among, option_names, options
from afinar.api.require_torch import require_torch
from afinar.api.save import WriteOptions, claiming_output
from afinar.data.rows import joined
from afinar.data.writing import check_suffix
from afinar.errors import OptionError
from afinar.formats.kinds import load_to_run
from afinar.generation.prompts import is_one
from afinar.generation.reports import Answer, AnswerFile

GenerateReport = Answer | AnswerFile

_OF_FILES = ("output", *option_names(WriteOptions), *option_names(DataOptions))


def _one_in_a_recipe(prompt: Any, info: ValidationInfo) -> Any:
    if info.context and prompt is not None and not is_one(prompt):
        raise ValueError("should be one prompt. For several, give rows as data.")
    return prompt


@options
class GenerateOptions(WriteOptions, DataOptions, RunningOptions, DecodingOptions):
    model: Model
    """The model that answers."""
    prompt: Annotated[Prompts, AfterValidator(_one_in_a_recipe)] = None
    """What the user says. A model with no chat template continues it."""
    _: KW_ONLY
    data: OptionalSources = None
    """Rows to answer, in place of a prompt: any layout of `train`, with or without answers."""
    output: Path | None = None
    """A .jsonl or .csv file, for those rows with their answers."""
    batch_size: PositiveInt | None = None
    """How many answers to write at once. The default is 32, or as many as fit in memory."""

    def __post_init__(self) -> None:
        DecodingOptions.__post_init__(self)
        if (self.prompt is None) == (not self.data):
            raise OptionError({"prompt": "or rows as data are required, and not both."})
        if self.max_length:
            raise OptionError({"max_length": "is not for prompts, which are never cut."})
        if self.data:
            if not self.output:
                raise OptionError({"output": "is required with data."})
            check_suffix(self.output)
            return
        idle = [name for name in _OF_FILES if name not in option_names(ChatOptions)]
        if given := given_among(self, [*idle, *(["batch_size"] if is_one(self.prompt) else [])]):
            raise OptionError(dict.fromkeys(given, "has no effect without data."))


@options
class _StreamOptions(GenerateOptions):
    """With what only Python can give."""

    _: KW_ONLY
    on_text: Callable[[str], object] | None = None


@command(_StreamOptions)
@claiming_output
def generate(options: _StreamOptions) -> Any:
    """Answer through the model's chat template, up to one of its stop tokens.

    `prompt` is a text or a list of messages, or a list of those, which gives a list of answers.
    `on_text` is called with each piece of a single answer as it is written.
    """
    if options.data and options.output:
        return _answer_file(options, options.data, options.output)
    loading = ["batch_size", *option_names(RunningOptions), *option_names(ChatOptions)]
    asking = ["prompt", "on_text", *option_names(DecodingOptions)]
    generator = Generator(options.model, **{name: getattr(options, name) for name in loading})
    return generator.generate(**{name: getattr(options, name) for name in asking})


def _answer_file(options: _StreamOptions, data: Sequence[Any], output: Path) -> AnswerFile:
    if options.on_text:
        raise OptionError({"on_text": "is for a single prompt."})
    rows = joined(options.read(data, replace(options.columns(), asks=True)))
    model = load_to_run(options.model)
    with require_torch():
        from afinar.generation.files import FileJob

        return FileJob(
            rows=rows,
            plan=options.plan(model),
            chat=options.chat(model),
            decoding=options.decoding(),
            system=options.system,
            batch_size=options.batch_size,
            output=output,
            dry_run=options.dry_run,
            force=options.force,
            sync=options.sync,
        ).run()
