"""Which token each row of an embedding stands for, and the tokenizer of a merge."""

from collections.abc import Iterable, Mapping, Sequence

from afinar.checkpoint import Checkpoint, SideFiles
from afinar.checkpoint.names import embedding_name
from afinar.checkpoint.side_files import TOKENIZER, TOKENIZER_CONFIG, dump_json, listed_tokens
from afinar.errors import InputError

Vocabulary = dict[str, int]

_VOCABULARY_FILES = (TOKENIZER, "vocab.json", "vocab.txt", "added_tokens.json", "tokenizer.model")


def read_vocabulary(model: Checkpoint) -> Vocabulary:
    """The tokens that have a row in the embedding; none if the files do not tell."""
    embedding = embedding_name(model)
    rows = model[embedding].height if embedding else 0
    return {token: index for token, index in _tokens(model.files).items() if index < rows}


def _tokens(files: SideFiles) -> Vocabulary:
    tokens = listed_tokens(files)
    return tokens and files.json("added_tokens.json") | tokens


def compare_tokens(
    models: Sequence[Checkpoint], rows: int | None
) -> tuple[dict[Checkpoint, str], list[str]]:
    """The models that give an id to another token than an earlier one does, or have ids beyond
    `rows`, each with an example; and a warning for each that cannot be compared."""
    models = [model for model in models if any(name in model.files for name in _VOCABULARY_FILES)]
    if all(
        _same_files(models[0].files, model.files) for model in models[1:]
    ):  # which needs no parsing
        return {}, []
    seen: dict[int, tuple[str, Checkpoint]] = {}
    clashes: dict[Checkpoint, str] = {}
    warnings = []
    for model in models:
        vocabulary = read_vocabulary(model)
        if not vocabulary and embedding_name(model):
            warnings.append(f"{model.name} has no {TOKENIZER}, so its tokens were not compared.")
        if rows and model is not models[0] and max(vocabulary.values(), default=0) >= rows:
            clashes[model] = f"{model.name} has tokens beyond the result's {rows} embedding rows."
        for token, index in vocabulary.items():
            other, owner = seen.setdefault(index, (token, model))
            if other != token and owner is not model:
                clash = f"Token {index} is {other!r} in {owner.name} and {token!r} in {model.name}."
                clashes.setdefault(model, clash)
    return clashes, warnings


def lost_tokens(models: Sequence[Checkpoint], files: SideFiles) -> list[str]:
    """A warning for each model with tokens that the result's `files` lack. An embedding with spare
    rows takes new tokens and keeps its shape, so nothing else shows them."""
    others = [model for model in models if not _same_files(model.files, files)]
    if not (others and (kept := _tokens(files))):
        return []
    lost = {model: [t for t in read_vocabulary(model) if t not in kept] for model in others}
    return [
        f"The result's tokenizer lacks {len(tokens)} of {model.name}'s tokens, such as "
        f"{tokens[0]!r}. To keep them, use --tokenizer union (`tokenizer:` in a YAML file)."
        for model, tokens in lost.items()
        if tokens
    ]


def _same_files(first: SideFiles, second: SideFiles) -> bool:
    return all(first.get(name) == second.get(name) for name in _VOCABULARY_FILES)


def extended(
    donor: Checkpoint, tokens: Iterable[str], models: Sequence[Checkpoint]
) -> tuple[SideFiles, Vocabulary]:
    """The donor's tokenizer, with those of `tokens` that it lacks appended as added tokens."""
    vocabulary = read_vocabulary(donor)
    new = [token for token in dict.fromkeys(tokens) if token not in vocabulary]
    if not new:
        return donor.files, vocabulary
    if TOKENIZER not in donor.files:
        raise InputError(f"Tokens cannot be added to {donor.name}, which has no {TOKENIZER}.")
    ids = {token: index for index, token in enumerate(new, max(vocabulary.values()) + 1)}
    definition = donor.files.json(TOKENIZER)
    known = {
        entry["content"]: entry
        for model in reversed(models)
        for entry in model.files.json(TOKENIZER).get("added_tokens", [])
    }
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added = [
        entry for entry in definition.get("added_tokens", []) if entry["content"] in vocabulary
    ]
    added += [{**known.get(token, plain), "id": ids[token], "content": token} for token in new]
    files = donor.files.replacing(
        {TOKENIZER: dump_json(definition | {"added_tokens": added}), "added_tokens.json": None}
    )
    if "added_tokens_decoder" in files.json(TOKENIZER_CONFIG):
        decoder = {str(e["id"]): {k: v for k, v in e.items() if k != "id"} for e in added}
        files = files.updating(TOKENIZER_CONFIG, {"added_tokens_decoder": decoder})
    return files, vocabulary | ids


def translated(ids: Iterable[int], old: Mapping[str, int], new: Mapping[str, int]) -> list[int]:
    """The same tokens' ids in another vocabulary, without those that it lacks."""
    tokens = {index: token for token, index in old.items()}
    return [new[tokens[index]] for index in ids if tokens.get(index) in new]
