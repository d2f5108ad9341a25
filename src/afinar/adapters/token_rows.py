"""PEFT's trainable tokens: whole rows of an embedding or a head, which may be beyond its end."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from afinar.checkpoint import Array, Tensor
from afinar.errors import InputError

ROWS = "token_adapter.trainable_tokens_delta"
"""Their name under the module. It holds the rows themselves, and not a difference."""


def with_rows(table: Tensor, tokens: Sequence[int], replacements: Tensor) -> Tensor:
    """The table grows by the tokens that follow its last, as long as none is skipped."""
    ids = np.array(tokens, np.int64)
    height = table.height + len(np.unique(ids[ids >= table.height]))
    if replacements.shape != (len(ids), table.width) or ids.max(initial=0) >= height:
        raise InputError(f"trainable_token_indices do not fit the {list(table.shape)} embedding")

    def read(rows: slice) -> Array:
        old = table.values(slice(min(rows.start, table.height - 1), min(rows.stop, table.height)))
        values = np.resize(old, (rows.stop - rows.start, table.width))  # a copy
        here = (ids >= rows.start) & (ids < rows.stop)
        values[ids[here] - rows.start] = replacements.values(slice(0, len(ids)))[here]
        return values

    return replace(table, shape=(height, table.width), read=read, encoding=None)
