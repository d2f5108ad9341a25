"""A merge from start to finish: align the inputs, merge the tensors, choose the side files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from afinar.adapters.classifiers import last_layer
from afinar.adapters.qlora import rounding_warnings
from afinar.checkpoint import Checkpoint, DType, Json, SideFiles
from afinar.checkpoint.mapping import declare_dtype, derive
from afinar.checkpoint.names import embedding_name, head_name
from afinar.checkpoint.side_files import MODEL_CARD
from afinar.errors import InputError
from afinar.formats.huggingface import cards
from afinar.merging.alignment import align_names
from afinar.merging.embeddings import VocabularyPlan, align_rows
from afinar.merging.engine import Blend, Merged, Policy, merge_tensors
from afinar.merging.heads import check_labels, with_task_head
from afinar.merging.operands import Operands
from afinar.merging.side_files import choose_files, files_lost
from afinar.merging.vocabulary import compare_tokens, lost_tokens

AUTO = "auto"


@dataclass(frozen=True)
class Merge:
    """What to merge and how, whether options or a mergekit file said it."""

    method: str
    inputs: Sequence[Checkpoint]
    """With the base, if there is one, first."""
    has_base: bool
    blends: Callable[[Sequence[Checkpoint]], Sequence[Blend]]
    """Takes the inputs once they are aligned."""
    settings: Json
    """For the record."""
    vocabulary: VocabularyPlan | None = None
    chat_template: str | None = None
    """A template, or AUTO for the commonest. None prefers that of a named vocabulary's source."""
    dtype: DType | None = None
    lenders: int = 0
    """How many inputs, at the end, only lend a tokenizer or a token's row."""
    warnings: Sequence[str] = ()
    edit_files: Callable[[SideFiles], SideFiles] = lambda files: files


@dataclass(frozen=True)
class Blended:
    result: Checkpoint
    inputs: Sequence[Checkpoint]
    """Aligned with each other."""
    operands: Mapping[str, Operands]
    """Of each tensor that the method merged."""
    averaged: Sequence[str]
    """The tensors of a classifier's head that the base lacks."""


def carry_out(merge: Merge, policy: Policy) -> Blended:
    inputs, count = list(merge.inputs), len(merge.inputs) - merge.lenders
    borrowed: list[str] = []
    if merge.has_base:
        inputs[0], borrowed = with_task_head(inputs[0], inputs[1:count])
    inputs = align_names(inputs, count)
    if merge.vocabulary:
        inputs = align_rows(inputs, merge.vocabulary, merge.has_base)
    merged = merge_tensors(merge.blends(inputs), policy, borrowed)
    if last_layer([*merged.blended, *merged.averaged]):
        check_labels(inputs[bool(borrowed) : count])

    template = merge.chat_template
    if template is None and merge.vocabulary and merge.vocabulary.source is not None:
        template = inputs[merge.vocabulary.source].files.chat_template
    donors, notes = _donors(inputs[:count], merged)
    if any(operands.base for operands in merged.blended.values()):
        notes += rounding_warnings(merge.inputs[0], merge.inputs[1:count])
    if merged.averaged and count > 2:
        notes.append(
            f"{merge.inputs[0].name} has no classifier's head to measure changes from, so these "
            f"are the models' weighted mean: {', '.join(merged.averaged)}."
        )
    files, differences = choose_files(
        donors, merge.has_base, None if template == AUTO else template
    )
    notes += lost_tokens(donors, files)

    if (promoted := _promoted(inputs[0], merged)) is not None:
        files = declare_dtype(files, promoted)

    chosen = {key: value for key, value in asdict(policy).items() if value != getattr(Policy, key)}
    result = derive(
        "merge",
        inputs,
        merge.settings | chosen | ({} if merge.dtype is None else {"dtype": merge.dtype.name}),
        tensors=merged.tensors,
        files=merge.edit_files(files),
        name=f"the {merge.method} merge",
        warnings=[*merge.warnings, *merged.warnings, *notes, *differences],
    )
    result = result if merge.dtype is None else result.astype(merge.dtype)
    files = result.files.replacing({MODEL_CARD: cards.card(result)})
    lost = (*result.left_out, *files_lost(inputs[:count], files))
    result = replace(result, files=files, left_out=tuple(dict.fromkeys(lost)))
    return Blended(result, inputs, merged.blended, merged.averaged)


def _promoted(lead: Checkpoint, merged: Merged) -> DType | None:
    """The dtype of the bulk of the result, if it is wider than the lead's config will say."""
    name = max(merged.tensors, key=lambda name: merged.tensors[name].size)
    dtype = merged.tensors[name].dtype
    return dtype if name in lead and lead[name].dtype != dtype else None


def _donors(inputs: Sequence[Checkpoint], merged: Merged) -> tuple[list[Checkpoint], list[str]]:
    """The models whose tokenizers fit the result's embedding, and so may lend it their files."""
    embedding = embedding_name(merged.tensors)
    clashes, notes = compare_tokens(inputs, merged.tensors[embedding].height if embedding else None)
    if clashes and merged.blended.keys() & {embedding, head_name(merged.tensors)}:
        raise InputError(
            f"{next(iter(clashes.values()))} To align rows by token, use --tokenizer union or base "
            "(`tokenizer:` in a YAML file)."
        )
    notes += [
        f"{clash} Its tokenizer and chat template are not used." for clash in clashes.values()
    ]
    return [model for model in inputs if model not in clashes], notes
