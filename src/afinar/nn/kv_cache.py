"""Attention over a pack, with or without the keys and values of earlier tokens."""

import itertools
from typing import Protocol

import numpy as np
from torch import Tensor

from afinar.autograd.attention import packed_attention
from afinar.kernels.backends import backend_for
from afinar.kernels.cpu.launch import rounded_up
from afinar.kernels.cpu.tiles import COLUMNS
from afinar.nn.pack import Pack


class Attend(Protocol):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, dropout: float = 0.0
    ) -> Tensor:
        """As `packed_attention`. With a `window`, a token sees only so many, itself included."""


class KvCache:
    """Each layer's keys and values, as [2, rows, KV heads, positions, d].

    A layer's are made when it first attends, so nothing need be known of the model. How a block of
    `COLUMNS` positions is laid out is up to the back end.
    """

    extends_by_many = True

    def __init__(self, rows: int, length: int) -> None:
        self._rows, self._length = rows, rounded_up(length, COLUMNS)
        self._layers: list[Tensor] = []

    def copy(self, source: int, target: int, length: int) -> None:
        blocks = slice(rounded_up(length, COLUMNS))
        for layer in self._layers:
            layer[:, target, :, blocks] = layer[:, source, :, blocks]

    def attention(self, pack: Pack) -> Attend:
        """For one run through the layers, which must always call it in the same order."""
        spans = np.array([(span.row, span.start, len(span.tokens)) for span in pack.spans])
        if (needed := int((spans[:, 1] + spans[:, 2]).max())) > self._length:
            self._length = rounded_up(max(needed, self._length * 3 // 2), COLUMNS)
        order = itertools.count()

        def attend(
            q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, dropout: float = 0.0
        ) -> Tensor:
            assert not dropout, "a cache is for evaluation mode"
            held, backend = self._layer(next(order), k), backend_for(q, widths=[q.shape[2]])
            return backend.cached_attention(q, k, v, held, spans, scale, window or self._length)

        return attend

    def _layer(self, index: int, k: Tensor) -> Tensor:
        shape = 2, self._rows, k.shape[1], self._length, k.shape[2]
        if index == len(self._layers):
            self._layers.append(k.new_zeros(shape))
        elif (old := self._layers[index]).shape != shape:
            self._layers[index] = k.new_zeros(shape)
            self._layers[index][:, :, :, : old.shape[3]] = old
        return self._layers[index]


def attention_for(pack: Pack, cache: KvCache | None) -> Attend:
    def attend(
        q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0, dropout: float = 0.0
    ) -> Tensor:
        assert not 0 < window < pack.longest, "without a cache, every row must fit the window"
        return packed_attention(q, k, v, pack.bounds, scale, dropout=dropout, parents=pack.parents)

    return cache.attention(pack) if cache else attend
