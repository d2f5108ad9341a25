"""Rearranging each model's embedding and head, so that a row is the same token in all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from afinar.checkpoint import Array, Checkpoint, Tensor
from afinar.checkpoint.names import embedding_name, head_name
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.side_files import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    SideFiles,
    with_setting,
)
from afinar.checkpoint.views import gather, whole
from afinar.errors import InputError, choose
from afinar.merging.operands import precision_for
from afinar.merging.side_files import with_template
from afinar.merging.vocabulary import Vocabulary, extended, read_vocabulary, translated

_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class TokenRule:
    """Where one token's row comes from, for the models that lack it."""

    model: int | None = None
    """An index among the models. None leaves the usual choice, unless `zero` is set."""
    token: str | int | None = None
    """That model's token or id, if it is not the same token."""
    zero: bool = False
    force: bool = False
    """For the models that have it, too."""


@dataclass(frozen=True)
class VocabularyPlan:
    source: int | None
    """Whose tokenizer the result gets. None is the first model's, with all others' tokens."""
    rules: Mapping[str, TokenRule] = field(default_factory=dict)
    pad_to_multiple_of: int = 1


def choose_vocabulary(tokenizer: str | None, inputs: Sequence[Checkpoint]) -> VocabularyPlan | None:
    """`tokenizer` is union, base, or the name of one of the inputs."""
    if tokenizer is None:
        return None
    names = [model.name for model in inputs]
    sources = {**{name: names.index(name) for name in names}, "union": None, "base": 0}
    wanted = tokenizer if tokenizer in sources else str(Path(tokenizer))
    return VocabularyPlan(choose(sources, wanted, "tokenizer source"))


def align_rows(
    models: Sequence[Checkpoint], plan: VocabularyPlan, has_base: bool
) -> list[Checkpoint]:
    """The models on one vocabulary, and with its tokenizer. The base, if any, is the first.

    A model that lacks a token gets the base's row for it, or else the mean of those who have it.
    """
    vocabularies = [read_vocabulary(model) for model in models]
    for model, vocabulary in zip(models, vocabularies, strict=True):
        if not vocabulary:
            raise InputError(f"{model.name} has no tokenizer.json or no embedding to align.")
    tokens = [t for v in vocabularies for t in sorted(v, key=v.__getitem__) if plan.source is None]
    files, merged = extended(models[plan.source or 0], [*tokens, *plan.rules], models)
    size = max(merged.values()) + 1

    # own[m, t] is model m's row for token t, or -1 where it has none. It then gets the sum, over
    # the models k, of lent[k, t] times k's row at[k, t].
    own = np.full((len(models), size), -1)
    for rows, vocabulary in zip(own, vocabularies, strict=True):
        shared = [token for token in vocabulary if token in merged]
        rows[[merged[token] for token in shared]] = [vocabulary[token] for token in shared]
    at, lent = own.copy(), (own >= 0).astype(np.float32)
    if has_base:
        lent[1:] *= own[0] < 0
    lent /= np.maximum(lent.sum(axis=0), 1)
    for token, rule in plan.rules.items():
        if rule.zero or rule.model is not None:
            lent[:, merged[token]] = 0
        if rule.model is not None:
            row = _row(token, rule, vocabularies[rule.model], models[rule.model].name)
            lent[rule.model, merged[token]], at[rule.model, merged[token]] = 1, row
        if rule.force:
            own[:, merged[token]] = -1

    height = size + -size % plan.pad_to_multiple_of
    aligned = []
    for index, model in enumerate(models):
        tensors = dict(model)
        for name in _vocabulary_tensors(model):
            terms = [(model[name], own[index], (own[index] >= 0).astype(np.float32))]
            terms += [
                (other[name], rows, shares * (own[index] < 0))
                for other, rows, shares in zip(models, at, lent, strict=True)
                if name in other and other[name].shape[1:] == model[name].shape[1:]
            ]
            tensors[name] = _assembled(terms, height)
        new_files = _retokenized(model.files, files, vocabularies[index], merged, height)
        aligned.append(replace(model, tensors=tensors, files=new_files))
    return aligned


def _row(token: str, rule: TokenRule, vocabulary: Vocabulary, model: str) -> int:
    wanted = token if rule.token is None else rule.token
    row = wanted if isinstance(wanted, int) else vocabulary.get(wanted)
    if row is None or not 0 <= row <= max(vocabulary.values()):
        raise InputError(f"The row for {token!r} cannot come from {model}: it has no {wanted!r}.")
    return row


def _vocabulary_tensors(model: Checkpoint) -> list[str]:
    embedding = embedding_name(model) or ""
    biases = [
        n for n in model if n.endswith(".bias") and model[n].shape == (model[embedding].height,)
    ]
    heads = [name for name in biases if "head" in name or "predictions" in name]
    return [name for name in (embedding, head_name(model), *heads) if name]


def _assembled(terms: list[tuple[Tensor, Array, Array]], height: int) -> Tensor:
    """Row t is Σ share[t]·tensor[rows[t]] over the terms. Rows past the tokens' are their mean."""
    first, size = terms[0][0], len(terms[0][1])
    if len(first.shape) == 1:  # a bias, as a matrix of one column
        columns = [(Tensor.of(t.numpy()[:, None], t.label), rows, w) for t, rows, w in terms]
        return whole((height,), first.dtype, _assembled(columns, height).numpy, first.label)

    def tokens(rows: slice) -> Array:
        out = np.zeros((rows.stop - rows.start, first.width), precision_for(first.dtype))
        for tensor, sources, shares in terms:
            if (needed := np.flatnonzero(shares[rows])).size:
                values = gather(replace(tensor, read=tensor.values), sources[rows][needed])
                out[needed] += shares[rows][needed, None] * values
        return out

    unpadded = Tensor((size, first.width), first.dtype, tokens, first.label)
    mean = once(lambda: sum(unpadded.map_tiles(lambda r: tokens(r).sum(0, np.float64))) / size)

    def read(rows: slice) -> Array:
        out = tokens(slice(min(rows.start, size), min(rows.stop, size)))
        if padding := rows.stop - rows.start - len(out):
            return np.concatenate([out, np.tile(mean(), (padding, 1))], dtype=out.dtype)
        return out

    return replace(unpadded, shape=(height, first.width), read=read)


def _retokenized(
    files: SideFiles, tokenizer: SideFiles, old: Vocabulary, new: Vocabulary, height: int
) -> SideFiles:
    """A model's files on the new vocabulary. It keeps what it can of its template and stops."""
    template = files.chat_template
    added = (entry["content"] for entry in files.json(TOKENIZER).get("added_tokens", []))
    if template and any(token in template and token not in new for token in added):
        template = None
    files = with_template(files.with_tokenizer_of(tokenizer), template)
    for name in (CONFIG, GENERATION_CONFIG):
        settings = files.json(name)
        for key in (key for key in _ID_KEYS if settings.get(key) is not None):
            single = isinstance(settings[key], int)
            ids = translated([settings[key]] if single else settings[key], old, new)
            files = files.updating(name, {key: (ids[0] if single else ids) if ids else None})
    return with_setting(files, "vocab_size", height)
