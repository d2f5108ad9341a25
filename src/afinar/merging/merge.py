"""A merge from start to finish: align the inputs, merge the tensors, choose the side files."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from afinar.checkpoint import Checkpoint, Json, SideFiles
from afinar.checkpoint.mapping import derive
from afinar.checkpoint.names import embedding_name, head_name
from afinar.errors import InputError
from afinar.merging.alignment import align_names
from afinar.merging.embeddings import VocabularyPlan, align_rows
from afinar.merging.engine import Blend, Policy, merge_tensors
from afinar.merging.side_files import choose_files, with_card
from afinar.merging.vocabulary import compare_tokens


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
    edit_files: Callable[[SideFiles], SideFiles] = lambda files: files


def carry_out(merge: Merge, policy: Policy) -> Checkpoint:
    inputs = align_names(merge.inputs)
    if merge.vocabulary:
        inputs = align_rows(inputs, merge.vocabulary, merge.has_base)
    merged = merge_tensors(merge.blends(inputs), policy)

    clashes, unread = compare_tokens(inputs)
    if clashes and merged.blended & {embedding_name(inputs[0]), head_name(inputs[0])}:
        raise InputError(
            f"{next(iter(clashes.values()))} To align rows by token, use --tokenizer union or base "
            "(`tokenizer:` in a YAML file)."
        )
    # Where the rows are the first model's alone, a model with other tokens must lend no files.
    donors = [model for model in inputs if model not in clashes]
    files, differences = choose_files(donors, merge.has_base, merge.chat_template)

    chosen = {key: value for key, value in asdict(policy).items() if value != getattr(Policy, key)}
    result = derive(
        "merge",
        inputs,
        merge.settings | chosen,
        tensors=merged.tensors,
        files=merge.edit_files(files),
        name=f"the {merge.method} merge",
        warnings=[*merged.warnings, *unread, *differences],
    )
    return with_card(result, merge.method)
