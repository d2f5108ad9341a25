"""The tokens that a model is calibrated on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from afinar.adapters.classifiers import is_classifier
from afinar.calibration.own_sample import WINDOW_TOKENS, own_windows
from afinar.checkpoint import Array, Checkpoint
from afinar.checkpoint.scheduler import once
from afinar.data.chat import Chat
from afinar.data.examples import encode_rows, length_limit
from afinar.data.mixture import Mixture
from afinar.data.rows import Rows
from afinar.data.store import Examples
from afinar.errors import InputError
from afinar.nn.inference import InferencePlan
from afinar.nn.loading import running_models, skeleton_of
from afinar.nn.precision import Compute
from afinar.wording import counted

_LENGTH = 512
_FEW_TOKENS_PER_INPUT = 4
_HELD_OUT_SHARE = 1 / 8

Windows = Sequence[torch.Tensor]
"""The token ids of each."""


@dataclass(frozen=True)
class Unwritten:
    """Windows that the model writes when they are first needed, which a dry run's never are."""

    count: int = 0
    length: int = 0
    windows: Callable[[], Windows] = list


@dataclass(frozen=True)
class Calibration:
    """What a model is run on, and how."""

    from_data: Windows
    compute: Compute
    length: int = _LENGTH
    """The most tokens that a window may have."""
    warnings: Sequence[str] = ()
    sources: Sequence[Rows] = ()
    own: Unwritten = Unwritten()
    held_out: "Calibration | None" = None
    """Other windows of the same kinds, to judge the result on."""

    @property
    def windows(self) -> Windows:
        return [*self.from_data, *self.own.windows()]

    @property
    def count(self) -> int:
        return len(self.from_data) + self.own.count

    @property
    def tokens(self) -> int:
        return sum(map(len, self.from_data)) + self.own.count * self.own.length

    @property
    def name(self) -> str:
        names = [Path(rows.name).name for rows in self.sources]
        return ", ".join([*names, "the model's own text"] if self.own.count else names)

    @property
    def files(self) -> set[Path]:
        """Which no output may replace."""
        return {path for rows in self.sources for path in rows.files}


def sample(
    model: Checkpoint,
    weighted: Mapping[Rows, float],
    chat: Chat,
    budget: int,
    max_length: int | None,
    compute: Compute,
    *,
    own_seed: int | None = None,
    holds_out: bool = False,
) -> Calibration:
    """Windows of about `budget` tokens in all, from evenly spaced places in the sources.

    A window is a conversation as the model's template writes it, or a stretch of a text. With
    `own_seed` the model writes half of the tokens, and any more that the sources lack.
    """
    config = skeleton_of(model).config.get_text_config()
    if is_classifier(model):
        raise InputError(f"{model.name} is a classifier, and calibration needs a language model.")
    length = min(length_limit(config, max_length), max_length or _LENGTH)
    found = spare = Calibration([], compute, length, sources=list(weighted))
    if weighted:
        examples, rows, warnings = _examples(weighted, chat, length)
        share = budget if own_seed is None else budget // 2
        chosen = _spread(rows, round(share / examples.lengths[rows].mean()))
        if holds_out:
            chosen, others = _parted(chosen, rows)
            spare = replace(spare, from_data=_windows(examples, others))
        found = replace(found, from_data=_windows(examples, chosen), warnings=warnings)
    if own_seed is not None:
        plan = InferencePlan(model, compute)
        plan.check()
        size = min(length, WINDOW_TOKENS)
        if size <= len(chat.start_tokens):
            raise InputError(f"--max-length must be at least {size + 1} for this model.")
        count = max(1, round((budget - found.tokens) / size))
        more = _held_out_count(count) if holds_out else 0
        written = once(
            running_models()(partial(own_windows, plan, chat, count + more, size, own_seed))
        )
        found = replace(found, own=Unwritten(count, size, lambda: written()[:count]))
        spare = replace(spare, own=Unwritten(more, size, lambda: written()[count:]))
    if found.tokens < (enough := _FEW_TOKENS_PER_INPUT * config.hidden_size):
        warning = (
            f"Calibration has only {counted(found.tokens, 'token')}, and will tell little about "
            f"{model.name}. Give it {enough:,} at the least."
        )
        found = replace(found, warnings=[*found.warnings, warning])
    return replace(found, held_out=spare if spare.count else None)


def _examples(
    weighted: Mapping[Rows, float], chat: Chat, length: int
) -> tuple[Examples, Array, list[str]]:
    """All the windows, their indices as often as the weights say, and warnings."""
    parts, warnings = [], []
    for rows in weighted:
        data = encode_rows(rows, chat, length)
        parts.append(data.groups)
        warnings += [*rows.warnings, *data.notes]
        if data.dropped:  # a row that is only cut still shows the model's inputs
            which = counted(data.dropped, "row has", "rows have")
            was, it = ("was", "it") if data.dropped == 1 else ("were", "them")
            warnings.append(
                f"{rows.name}: {which} no answer within {length} tokens, and {was} left out of "
                f"calibration. Raise --max-length to use {it}."
            )
    mixture = Mixture.of(parts, list(weighted.values()))
    order = mixture.epoch(seed=0)
    sizes, ends = mixture.groups.sizes[order], np.cumsum(mixture.groups.sizes)[order]
    indices = np.repeat(ends - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
    return mixture.groups.examples, indices, warnings


def _spread(indices: Array, count: int) -> Array:
    """So many of them, evenly spaced: at least one, and at most all."""
    count = min(len(indices), max(1, count))
    return np.asarray(indices[np.arange(count) * len(indices) // max(count, 1)])


def _parted(chosen: Array, every: Array) -> tuple[Array, Array]:
    """Windows to calibrate on and to hold out. Only if none is left over are some given up."""
    count = _held_out_count(len(chosen))
    if len(unused := np.setdiff1d(every, chosen)):
        return chosen, _spread(unused, count)
    held = _spread(np.unique(chosen)[1:], count)
    return chosen[~np.isin(chosen, held)], held


def _held_out_count(count: int) -> int:
    return max(1, round(_HELD_OUT_SHARE * count))


def _windows(examples: Examples, indices: Array) -> Windows:
    return [torch.from_numpy(example.tokens).long() for example in examples.select(indices)]
