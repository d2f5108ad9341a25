"""What `train` makes of its sources: their rows, the model's template, and the rows' tokens."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING

from afinar.adapters.classifiers import is_classifier
from afinar.adapters.config import read_config
from afinar.adapters.folding import with_tokens_of
from afinar.api.data_options import Sources, SourceWeights, TaskOptions, check_weights
from afinar.api.options import options
from afinar.api.train_loop import UNSAID_LR, LoopOptions
from afinar.api.train_objective import ObjectiveOptions
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.side_files import with_stop_tokens
from afinar.data.labels import in_order, respellings
from afinar.data.layouts import PAIR
from afinar.data.mixture import Mixture, packed
from afinar.data.rows import Columns, Rows
from afinar.data.store import Groups
from afinar.errors import InputError, OptionError, refuse_any
from afinar.objectives.table import OBJECTIVES, Entry

if TYPE_CHECKING:
    from afinar.data.chat import Chat
    from afinar.objectives.protocol import Objective


@options
class TrainDataOptions(TaskOptions, LoopOptions, ObjectiveOptions):
    _: KW_ONLY
    data: Sources
    """The rows to train on: files, folders, globs, or hub data sets such as owner/name:train."""
    source_weights: SourceWeights = None
    """How many times an epoch takes each source's rows, such as 2,0.5. The default is once."""

    def __post_init__(self) -> None:
        if self.lr is UNSAID_LR:
            object.__setattr__(self, "lr", OBJECTIVES[self.objective].lr)
        LoopOptions.__post_init__(self)
        ObjectiveOptions.__post_init__(self)
        if not self.data:
            raise OptionError({"data": "needs at least one."})
        check_weights(self.source_weights, self.data)


@dataclass(frozen=True)
class Read:
    training: list[Rows]
    validation: list[Rows]

    @staticmethod
    def of(options: TrainDataOptions, columns: Columns) -> "Read":
        found = options.read([*options.data, *(options.validation or ())], columns)
        read = Read(found[: len(options.data)], found[len(options.data) :])
        twice = [f"'{a}' and '{b}'" for a, b in respellings(read.labels)]
        refuse_any(twice, "The sources spell a label in two ways")
        if len(read.labels) == 1:
            raise InputError(
                f"Every row of {read.name} has the label '{read.labels[0]}', and a classifier "
                "needs two or more. Check --label-column."
            )
        return read

    @property
    def name(self) -> str:
        return ", ".join(rows.name for rows in self.training)

    @property
    def labels(self) -> tuple[str, ...]:
        return in_order({label for rows in self.training for label in rows.labels})

    @property
    def everything(self) -> list[Rows]:
        return [*self.training, *self.validation]

    @property
    def has_conversations(self) -> bool:
        return any(rows.kind == "chat" for rows in self.training)


@dataclass(frozen=True)
class Encoded:
    given: Mixture
    """Each row of the sources once, before any is held out."""
    kept: Mixture
    """Those that are not held out."""
    epoch: Groups
    """Those again, each as often as its source's weight says."""
    held_out: Groups | None
    cut: int
    dropped: int
    warnings: list[str]


def objective_and_columns(
    options: TrainDataOptions, model: Checkpoint, adapter: Checkpoint | None
) -> tuple[Entry, Columns]:
    classifies = is_classifier(model) or bool(adapter and read_config(adapter).classifies)
    entry = options.entry(options.task == "classify" if options.task else classifies)
    if entry.rows == "verdicts":
        return entry, options.judged_columns()
    columns = options.columns(classifies, alternatives=PAIR if entry.rows == "pairs" else ())
    return entry, replace(columns, asks=entry.rows == "prompts" or options.on_policy == 1)


def with_vocabulary(
    options: TrainDataOptions, model: Checkpoint, adapter: Checkpoint | None, converses: bool
) -> tuple[Checkpoint, "Chat", list[int]]:
    """The model with the template that it is to learn, and the tokens whose rows are trained."""
    from afinar.data.retemplating import with_template

    model, tokens = with_tokens_of(model, adapter) if adapter else (model, [])
    if options.chat_template is not None:
        model, more = with_template(model, options.chat_template)
        tokens = sorted({*tokens, *more})
    chat = options.chat_as_it_is(model)
    if converses:  # so that other programs stop where the model learns to
        model = replace(model, files=with_stop_tokens(model.files, chat.stop_tokens))
    return model, chat, tokens


def encode(
    options: TrainDataOptions, read: Read, objective: "Objective", chat: "Chat", limit: int
) -> Encoded:
    from afinar.training.batches import split_indices

    data = {rows: objective.encode(rows, chat, limit) for rows in read.everything}

    def groups(sources: Sequence[Rows]) -> list[Groups]:
        return [
            packed(data[rows].groups, limit) if rows.are_documents else data[rows].groups
            for rows in sources
        ]

    given = kept = Mixture.of(groups(read.training), options.source_weights)
    held_out = Groups.joined(groups(read.validation)) if read.validation else None
    if share := options.validation_split:  # before any row is repeated
        rest, others = split_indices(len(given.groups), share, options.seed)
        kept, held_out = given.select(rest), given.groups.select(others)
    warnings = [
        w for rows, own in data.items() for w in (*rows.warnings, *own.warnings(rows.name, limit))
    ]
    if read.has_conversations and chat.ends_every_prompt:
        warnings.append(
            "The tokenizer puts an end token after every text, which afinar leaves out of a "
            "prompt. In transformers, load it with add_eos_token=False."
        )
    return Encoded(
        given,
        kept,
        kept.groups.select(kept.epoch(options.seed)),
        held_out,
        cut=sum(data[rows].cut for rows in read.training),
        dropped=sum(data[rows].dropped for rows in read.training),
        warnings=warnings,
    )
