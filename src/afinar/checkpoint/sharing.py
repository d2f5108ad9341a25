"""One reading of a model for several readers that go through it at about the same pace."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from afinar.checkpoint.dtypes import Array, widen
from afinar.checkpoint.mapping import Checkpoint
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.tensor import Tensor

_TILES_KEPT = 256
"""In float32 that is 268 MB. A tensor of more tiles may be read again for each reader."""


def shared(model: Checkpoint) -> Checkpoint:
    """The same model, which keeps the tiles that were read last. Quantized tensors are as they
    were, since their blocks may be copied."""

    @lru_cache(_TILES_KEPT)
    def tile(tensor: Tensor, start: int, stop: int) -> Callable[[], Array]:
        return once(partial(tensor.read, slice(start, stop)))

    def sharing(tensor: Tensor) -> Tensor:
        step = tensor.tiles()[0].stop

        def read(rows: slice) -> Array:
            pieces = [
                tile(tensor, at, min(at + step, tensor.height))()[
                    max(rows.start - at, 0) : rows.stop - at
                ]
                for at in range(rows.start - rows.start % step, rows.stop, step)
            ]
            if len({piece.dtype for piece in pieces}) > 1:
                pieces = [widen(piece)[0] for piece in pieces]
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

        return replace(tensor, read=read)

    tensors = {name: t if t.encoding or not t.size else sharing(t) for name, t in model.items()}
    return replace(model, tensors=tensors)
