"""The tokens that a model is calibrated on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from afinar.adapters.classifiers import is_classifier
from afinar.checkpoint import Checkpoint
from afinar.data.chat import Chat
from afinar.data.examples import encode_rows, length_limit
from afinar.data.mixture import Mixture
from afinar.data.rows import Rows
from afinar.errors import InputError
from afinar.nn.loading import skeleton_of
from afinar.nn.precision import Compute
from afinar.wording import counted

_LENGTH = 512
_FEW_TOKENS_PER_INPUT = 4


@dataclass(frozen=True)
class Calibration:
    """What a model is run on, and how."""

    windows: Sequence[torch.Tensor]
    """The token ids of each."""
    compute: Compute
    length: int = _LENGTH
    """The most tokens that a window may have."""
    warnings: Sequence[str] = ()
    sources: Sequence[Rows] = ()

    @property
    def tokens(self) -> int:
        return sum(map(len, self.windows))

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
) -> Calibration:
    """Windows of about `budget` tokens in all, from evenly spaced places in the sources.

    A window is a conversation as the model's template writes it, or a stretch of a text.
    """
    skeleton = skeleton_of(model)
    config = skeleton.config.get_text_config()
    if is_classifier(model):
        raise InputError(f"{model.name} is a classifier, and calibration needs a language model.")
    length = min(length_limit(config, max_length), max_length or _LENGTH)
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
    examples = mixture.groups.select(mixture.epoch(seed=0)).examples
    count = min(len(examples), max(1, round(budget / examples.lengths.mean())))
    chosen = examples.select(np.arange(count) * len(examples) // count)
    tokens = int(chosen.lengths.sum())
    if tokens < (enough := _FEW_TOKENS_PER_INPUT * config.hidden_size):
        warnings.append(
            f"Calibration has only {counted(tokens, 'token')}, and will tell little about "
            f"{model.name}. Give it {enough:,} at the least."
        )
    windows = [torch.from_numpy(example.tokens).long() for example in chosen]
    return Calibration(windows, compute, length, warnings, list(weighted))
