"""The IQ2 and IQ3 types, in which 8 or 4 values take their magnitudes from a point of a codebook.

A block has 256 values, and begins with a float16 `d`. Each run of 16 or 32 values has a count from
0 to 15, and value = d * unit * (2 * count + 1) * sign * magnitude. Where 8 values have only 7 bits
for their signs, an even number of them are negative.

Unpacked, a value's code is its magnitude's rank, plus 8 if it is negative.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from afinar.checkpoint import Array
from afinar.codecs import bit_fields
from afinar.codecs.bit_fields import Bits, packed
from afinar.codecs.ggml_tables import SIZE, halves, published

LENGTH = 256
GROUP = 8
"""So many values have their codes chosen together: they share a point, or a parity."""

NEGATIVE = SIZE // 2
TOP_COUNT = 15

_SIGN_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")


@dataclass(frozen=True)
class Codebook:
    name: str
    nbytes: int
    unit: float
    indices: tuple[Bits, ...]
    signs: Bits
    counts: Bits

    @cached_property
    def magnitudes(self) -> Array:
        return np.unique(published(self.name))

    @cached_property
    def points(self) -> Array:
        """uint8 [point, 8 or 4]: ranks among the magnitudes."""
        return np.searchsorted(self.magnitudes, published(self.name)).astype(np.uint8)

    @property
    def run(self) -> int:
        return LENGTH // self.counts.shape[0]

    @property
    def has_parity(self) -> bool:
        return self.signs.width < GROUP

    def levels(self) -> Array:
        positive = np.resize(self.magnitudes, NEGATIVE)
        return np.concatenate([positive, -positive])

    def unpack(self, blocks: Array) -> tuple[Array, Array]:
        signs = bit_fields.get(blocks, self.signs)
        if self.has_parity:
            signs |= np.bitwise_count(signs) << 7
        codes = self.points.take(bit_fields.get(blocks, *self.indices), axis=0).ravel()
        codes |= (NEGATIVE * _SIGN_BITS).take(signs, axis=0).ravel()
        odd = 2 * bit_fields.get(blocks, self.counts) + 1
        with np.errstate(invalid="ignore"):  # a corrupt block's NaNs are reported by its reader
            return codes, halves(blocks, 0) * np.float32(self.unit) * odd

    def put_codes(self, packed: Array, codes: Array) -> None:
        """The codes must be those of points, with signs that the type can store."""
        blocks, ranks = packed.reshape(-1, self.nbytes), codes & NEGATIVE - 1
        bit_fields.put(blocks, self._index_of[self._keys(ranks)], *self.indices)
        bit_fields.put(blocks, np.packbits(codes >= NEGATIVE, bitorder="little"), self.signs)

    def _keys(self, ranks: Array) -> Array:
        """Each point's ranks, read as the digits of a number."""
        digits = self.magnitudes.size ** np.arange(self.points.shape[1], dtype=np.uint16)
        return np.asarray(np.einsum("pi,i", ranks.reshape(-1, digits.size), digits))

    @cached_property
    def _index_of(self) -> Array:
        found = np.zeros(self.magnitudes.size ** self.points.shape[1], np.uint16)
        found[self._keys(self.points)] = np.arange(len(self.points))
        return found


IQ2_XXS = Codebook(
    "iq2_xxs",
    nbytes=66,
    unit=1 / 8,
    indices=(Bits(2, 8, (8, 4), (64, 8)),),
    signs=Bits(6, 7, (8, 4), (64, 7)),
    counts=Bits(6, 4, (8,), (64,), bit=28),
)
IQ2_XS = Codebook(
    "iq2_xs",
    nbytes=74,
    unit=1 / 8,
    indices=(Bits(2, 9, (32,), (16,)),),
    signs=Bits(2, 7, (32,), (16,), bit=9),
    counts=packed(66, 4, 16),
)
IQ2_S = Codebook(
    "iq2_s",
    nbytes=82,
    unit=1 / 8,
    indices=(packed(2, 8, 32), packed(66, 2, 32)),
    signs=packed(34, 8, 32),
    counts=packed(74, 4, 16),
)
IQ3_XXS = Codebook(
    "iq3_xxs",
    nbytes=98,
    unit=1 / 4,
    indices=(packed(2, 8, 64),),
    signs=Bits(66, 7, (8, 4), (32, 7)),
    counts=Bits(66, 4, (8,), (32,), bit=28),
)
IQ3_S = Codebook(
    "iq3_s",
    nbytes=110,
    unit=1,
    indices=(packed(2, 8, 64), packed(66, 1, 64)),
    signs=packed(74, 8, 32),
    counts=packed(106, 4, 8),
)
