"""Where ggml's block types keep their bits.

A block is one or more runs of values. In a run, value = scale * (code - zero) + offset. A plain
type has one run of 32, whose scale `d` and offset `m` are float16. A K type has 256 values, and
each of its runs has small integers that multiply the block's `d` and `-m`. In the IQ4 types,
a level from a table takes the place of code - zero.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.jit import kernel
from afinar.codecs import bit_fields
from afinar.codecs.ggml_tables import published


@dataclass(frozen=True)
class Plane:
    """Some bits of every code. A byte holds those of codes that are `stride` apart."""

    field: str
    bits: int
    stride: int
    shift: int = 0


@dataclass(frozen=True)
class Multipliers:
    """How a K type stores the integers of its runs, as arrays [block, run]."""

    counts: range
    pack: Callable[[Array, Array], Array]
    unpack: Callable[[Array], tuple[Array, Array]]
    """From the block's bytes to the multipliers of `d` and of `-m`."""


@dataclass(frozen=True)
class Layout:
    fields: str
    """The block's fields in order: `d` and `m` are float16, and `name:n` is n bytes."""
    planes: tuple[Plane, ...]
    length: int = 32
    run: int = 32
    multipliers: Multipliers | None = None
    table: Callable[[], Array] | None = None
    """Gives the levels, least first."""

    @cached_property
    def record(self) -> np.dtype[np.void]:
        fields = [field.partition(":") for field in self.fields.split()]
        return np.dtype([(name, f"V{n}" if n else "<f2") for name, _, n in fields])

    @property
    def levels(self) -> int:
        return 1 << sum(plane.bits for plane in self.planes)

    @property
    def has_offset(self) -> bool:
        return "m" in self.fields.split()

    @property
    def zero(self) -> int:
        return 0 if self.has_offset else self.levels // 2


def get_bytes(blocks: Array, field: str) -> Array:
    """One field of every block, as uint8 [block, byte]."""
    return np.ascontiguousarray(blocks[field]).view(np.uint8).reshape(len(blocks), -1)


def put_bytes(blocks: Array, field: str, content: Array) -> None:
    blocks[field] = content.ravel().view(blocks[field].dtype)


def pack_plane(codes: Array, plane: Plane) -> Array:
    """The plane's bytes, from flat uint8 codes."""
    if plane.stride == 1:
        return np.packbits(codes & (1 << plane.shift), bitorder="little")
    packed = np.empty(codes.size * plane.bits // 8, np.uint8)
    _pack(*_as_words(codes, packed, plane), plane.bits, plane.shift)
    return packed


def unpack_plane(packed: Array, plane: Plane, codes: Array) -> None:
    """Set the plane's bits in `codes`."""
    if plane.stride == 1:
        codes |= np.unpackbits(packed.ravel(), bitorder="little") * np.uint8(1 << plane.shift)
    else:
        _unpack(*_as_words(codes, packed.ravel(), plane), plane.bits, plane.shift)


def _as_words(codes: Array, packed: Array, plane: Plane) -> tuple[Array, Array]:
    """Eight bytes go through each shift at once: [group, place in a byte, word], [group, word]."""
    words = plane.stride // 8
    return (
        codes.view(np.uint64).reshape(-1, 8 // plane.bits, words),
        packed.view(np.uint64).reshape(-1, words),
    )


@kernel
def _pack(codes: Array, packed: Array, bits: int, shift: int) -> None:
    mask = np.uint64(0x0101010101010101) * np.uint64((1 << bits) - 1)
    for group in range(codes.shape[0]):
        for word in range(codes.shape[2]):
            gathered = np.uint64(0)
            for place in range(codes.shape[1]):
                field = (codes[group, place, word] >> np.uint64(shift)) & mask
                gathered |= field << np.uint64(place * bits)
            packed[group, word] = gathered


@kernel
def _unpack(codes: Array, packed: Array, bits: int, shift: int) -> None:
    mask = np.uint64(0x0101010101010101) * np.uint64((1 << bits) - 1)
    for group in range(codes.shape[0]):
        for word in range(codes.shape[2]):
            gathered = packed[group, word]
            for place in range(codes.shape[1]):
                field = (gathered >> np.uint64(place * bits)) & mask
                codes[group, place, word] |= field << np.uint64(shift)


def _fours(content: Array) -> Array:
    """Rows of bytes as columns of 32-bit words, so that each step below handles four runs."""
    return content.view(np.uint32).T


def _rows(*fours: Array) -> Array:
    return np.stack(fours, axis=1).view(np.uint8)


def _pack_six_bit_pairs(scales: Array, offsets: Array) -> Array:
    """Runs 0-3 have bytes of their own, whose top two bits are lent to runs 4-7."""
    (scale, late_scale), (offset, late_offset) = _fours(scales), _fours(offsets)
    return _rows(
        scale | (late_scale >> 4 & _TWO_BITS) << 6,
        offset | (late_offset >> 4 & _TWO_BITS) << 6,
        late_scale & _FOUR_BITS | (late_offset & _FOUR_BITS) << 4,
    )


def _unpack_six_bit_pairs(packed: Array) -> tuple[Array, Array]:
    scale, offset, late = _fours(packed)
    return (
        _rows(scale & _SIX_BITS, late & _FOUR_BITS | (scale >> 6 & _TWO_BITS) << 4),
        _rows(offset & _SIX_BITS, late >> 4 & _FOUR_BITS | (offset >> 6 & _TWO_BITS) << 4),
    )


def _pack_signed_sixes(scales: Array, _: Array) -> Array:
    """Eight bytes of low nibbles, then four of the top two bits. 32 stands for zero."""
    fours = _fours(scales + np.uint8(32))
    low = [fours[i] & _FOUR_BITS | (fours[i + 2] & _FOUR_BITS) << 4 for i in range(2)]
    return _rows(
        *low, np.bitwise_or.reduce([(fours[i] >> 4 & _TWO_BITS) << 2 * i for i in range(4)])
    )


def _unpack_signed_sixes(packed: Array) -> tuple[Array, Array]:
    *low, top = _fours(packed)
    fours = [
        low[i % 2] >> 4 * (i // 2) & _FOUR_BITS | (top >> 2 * i & _TWO_BITS) << 4 for i in range(4)
    ]
    return _rows(*fours).view(np.int8) - np.int8(32), _NONE


def _pack_split_sixes(scales: Array, _: Array) -> Array:
    packed = np.zeros((len(scales), 6), np.uint8)
    bit_fields.put(packed, scales + np.uint8(32), *_LOW_THEN_HIGH)
    return packed


def _unpack_split_sixes(packed: Array) -> tuple[Array, Array]:
    return bit_fields.get(packed, *_LOW_THEN_HIGH).astype(np.int8) - np.int8(32), _NONE


_LOW_THEN_HIGH = bit_fields.packed(2, 4, 8), bit_fields.packed(0, 2, 8)
_TWO_BITS, _FOUR_BITS, _SIX_BITS = 0x03030303, 0x0F0F0F0F, 0x3F3F3F3F
_NONE = np.zeros((1, 1), np.uint8)
_NIBBLE_PAIRS = Multipliers(
    range(16), lambda d, m: d | (m << 4), lambda both: (both & 15, both >> 4)
)
_SIX_BIT_PAIRS = Multipliers(range(64), _pack_six_bit_pairs, _unpack_six_bit_pairs)
_SIGNED_SIXES = Multipliers(range(-32, 32), _pack_signed_sixes, _unpack_signed_sixes)
_SPLIT_SIXES = Multipliers(range(-32, 32), _pack_split_sixes, _unpack_split_sixes)
_BYTES = Multipliers(range(-128, 128), lambda d, _: d, lambda packed: (packed.view(np.int8), _NONE))

NIBBLES, _FIFTH_BITS = Plane("low", 4, 16), Plane("high", 1, 1, shift=4)
_K_NIBBLES, _K_PAIRS = Plane("low", 4, 32), Plane("low", 2, 32)

Q4_0 = Layout("d low:16", (NIBBLES,))
Q4_1 = Layout("d m low:16", (NIBBLES,))
Q5_0 = Layout("d high:4 low:16", (NIBBLES, _FIFTH_BITS))
Q5_1 = Layout("d m high:4 low:16", (NIBBLES, _FIFTH_BITS))
Q2_K = Layout("runs:16 low:64 d m", (_K_PAIRS,), 256, 16, _NIBBLE_PAIRS)
Q3_K = Layout(
    "high:32 low:64 runs:12 d", (_K_PAIRS, Plane("high", 1, 32, 2)), 256, 16, _SIGNED_SIXES
)
Q4_K = Layout("d m runs:12 low:128", (_K_NIBBLES,), 256, 32, _SIX_BIT_PAIRS)
Q5_K = Layout(
    "d m runs:12 high:32 low:128", (_K_NIBBLES, Plane("high", 1, 32, 4)), 256, 32, _SIX_BIT_PAIRS
)
Q6_K = Layout(
    "low:128 high:64 runs:16 d", (Plane("low", 4, 64), Plane("high", 2, 32, 4)), 256, 16, _BYTES
)

_IQ4_LEVELS = partial(published, "iq4_nl")
IQ4_NL = Layout("d low:16", (NIBBLES,), table=_IQ4_LEVELS)
IQ4_XS = Layout("d runs:6 low:128", (NIBBLES,), 256, 32, _SPLIT_SIXES, _IQ4_LEVELS)
