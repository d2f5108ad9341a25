"""Giving a model another chat template, with the tokens that it needs."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import AddedToken

from afinar.adapters.token_rows import with_rows
from afinar.checkpoint import Checkpoint, SideFiles, Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.names import embedding_name, head_name, split_layer
from afinar.checkpoint.side_files import (
    NAMED_TEMPLATES,
    with_setting,
    with_stop_tokens,
)
from afinar.checkpoint.tying import settle_tie
from afinar.checkpoint.views import take_rows
from afinar.data import named_templates
from afinar.data.chat import Chat
from afinar.data.decoding import TextFile
from afinar.data.end_tokens import is_untrained
from afinar.data.templates import ANSWERED, ASKED
from afinar.data.turns import ROLES
from afinar.errors import InputError
from afinar.formats.loading import load_side_files

_CONTROL_TOKEN = re.compile(r"<\|[\w:|-]+\|>|<\uff5c[\w\u2581]+\uff5c>|<(?:start|end)_of_turn>")
"""How they look in a template that comes with no tokenizer."""
_SUPERSEDED = ("chat_template.", NAMED_TEMPLATES, "special_tokens_map.json", "added_tokens.json")
_SAMPLE = 4096


class Retemplated(NamedTuple):
    model: Checkpoint
    tokens: list[int]
    """Those whose rows must be trained."""


class _Offer(NamedTuple):
    source: str | Mapping[str, str]
    """A template, or several by name."""
    tokens: Sequence[AddedToken]
    stops: Sequence[str] = ()


def with_template(model: Checkpoint, choice: Any, adds_tokens: bool = True) -> Retemplated:
    """`choice` is a template's name, its file, or a model that has it.

    A row cannot be told to be untrained for sure, so those of all the template's tokens are to be
    trained, but for the model's own BOS and end tokens.
    """
    model = settle_tie(model) if adds_tokens else model
    before = Chat.of(model)
    tokenizer, own = before.tokenizer, {*before.known_stops, *before.start_tokens}
    offer, size, end = _offer(choice, before), len(tokenizer), before.known_stops[:1]
    missing = [token for token in offer.tokens if token.content not in tokenizer.get_added_vocab()]
    tokenizer.add_tokens(missing)
    if len(tokenizer) > size and not adds_tokens:
        raise InputError(
            f"The chat template needs {', '.join(token.content for token in missing)}, which "
            f"{model.name} lacks. `afinar train --chat-template` adds them."
        )
    tokenizer.chat_template = offer.source
    offered = tokenizer.convert_tokens_to_ids(list(offer.stops))
    chat = Chat(tokenizer, [*dict.fromkeys([*before.known_stops, *offered])])
    _check_renders(chat)
    new_stops = [token for token in chat.stop_tokens if token not in before.known_stops]
    if new_stops and "eos_token" not in str(offer.source):  # for tools that know only this stop
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(new_stops[0])
    files = with_stop_tokens(_with_tokenizer(model.files, tokenizer), chat.stop_tokens)
    if not adds_tokens:
        return Retemplated(replace(model, files=files), [])

    used = tokenizer.convert_tokens_to_ids([token.content for token in offer.tokens])
    untrained = {t for t in (*used, *end) if t >= size or is_untrained(model, t, tokenizer)}
    # A new stop token starts as the end token, which the model already writes where a text ends.
    likes: dict[int, list[int]] = {t: [] for t in used if t >= min(size, before.vocabulary or size)}
    likes |= {token: end for token in untrained if token in new_stops}
    model, filled = _with_starting_rows(replace(model, files=files), likes)
    return Retemplated(model, sorted({*used} - own | untrained | filled))


def _offer(choice: Any, chat: Chat) -> _Offer:
    if isinstance(choice, Path) and named_templates.is_file(choice):
        with TextFile.at(choice).open() as file:
            source = file.read()
    elif isinstance(choice, str) and choice in named_templates.NAMES:
        source = named_templates.named(choice, with_bos=bool(chat.start_tokens))
    else:
        return _offer_of(load_side_files(choice))
    known = _spelt_in(source, chat.tokenizer)
    others = dict.fromkeys(each for each in _CONTROL_TOKEN.findall(source) if each not in known)
    new = [AddedToken(each, special=True, normalized=False) for each in others]
    return _Offer(source, [*known.values(), *new])


def _offer_of(donor: Checkpoint) -> _Offer:
    chat = Chat.of(donor)
    if not (source := chat.tokenizer.chat_template):
        raise InputError(f"{donor.name} has no chat template to give.")
    tokens = _spelt_in(
        source if isinstance(source, str) else "".join(source.values()), chat.tokenizer
    )
    stops = chat.tokenizer.convert_ids_to_tokens(chat.known_stops)
    return _Offer(source, list(tokens.values()), [stop for stop in stops if stop in tokens])


def _spelt_in(source: str, tokenizer: Any) -> dict[str, AddedToken]:
    """The added tokens that a template spells, or that it puts together from a role."""
    whole = source + "".join(f"<|{role}|>" for role in ROLES if re.search(r"<\|['\"{]", source))
    added = tokenizer.added_tokens_decoder.values()
    return {each.content: each for each in added if each.content.strip() and each.content in whole}


def _check_renders(chat: Chat) -> None:
    """A file that is no template would otherwise be blamed on the first row."""
    for template, _ in chat.prompter.templates:
        if template.shows([ASKED, ANSWERED]):
            return
    for template, _ in chat.prompter.templates:
        template.render([ASKED, ANSWERED])  # which may say why
    raise InputError("The template of --chat-template does not write a conversation's turns.")


def _with_tokenizer(files: SideFiles, tokenizer: Any) -> SideFiles:
    """Several templates go in the tokenizer's settings, and a lone one in a file."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder, save_jinja_files=isinstance(tokenizer.chat_template, str))
        saved = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    superseded = (name for name in files if name.startswith(_SUPERSEDED))
    return files.replacing({**dict.fromkeys(superseded), **saved})


def _with_starting_rows(
    model: Checkpoint, likes: Mapping[int, Sequence[int]]
) -> tuple[Checkpoint, set[int]]:
    """Each token's row as the mean of those that it is like, or of the whole table. Also gives the
    tokens whose rows were set, which include any that the tables had to grow by."""
    if not (embedding := embedding_name(model)):
        raise InputError(f"{model.name} has no embedding that afinar can find.")
    if not likes:
        return model, set()
    tables, height = [embedding, *filter(None, [head_name(model)])], model[embedding].height
    tokens = sorted({*likes, *range(height, max(likes) + 1)})
    if tokens[-1] >= height:
        _check_can_grow(model, tables)
        model = replace(model, files=with_setting(model.files, "vocab_size", tokens[-1] + 1))
    usual = np.linspace(0, height - 1, min(height, _SAMPLE), dtype=np.int64)

    def started(table: Tensor) -> Tensor:
        def mean(rows: Any) -> Any:
            return take_rows(table, np.asarray(rows)).astype(FLOAT32).numpy().mean(axis=0)

        center = mean(usual)
        rows = np.stack([mean(likes[token]) if likes.get(token) else center for token in tokens])
        return with_rows(table, tokens, Tensor.of(rows, table.label))

    return replace(model, tensors={**model, **{n: started(model[n]) for n in tables}}), {*tokens}


def _check_can_grow(model: Checkpoint, tables: Sequence[str]) -> None:
    height = model[tables[0]].height
    for name, tensor in model.items():
        if tensor.shape[:1] == (height,) and name not in tables and not split_layer(name):
            raise InputError(
                f"The chat template needs new tokens, and {model.name}'s {name} cannot grow for "
                "them. Choose a template that needs none, such as alpaca."
            )
