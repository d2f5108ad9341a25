"""Where ggml's block types keep their bits.

A block is one or more runs of values. In a run, value = scale * (code - zero) + offset. A plain
type has one run of 32, whose scale `d` and offset `m` are float16. A K type has 256 values, and
each of its runs has small integers that multiply the block's `d` and `-m`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.jit import kernel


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

    least: int
    greatest: int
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

    @property
    def record(self) -> np.dtype[np.void]:
        fields = [field.partition(":") for field in self.fields.split()]
        return np.dtype([(name, f"({n},)u1" if n else "<f2") for name, _, n in fields])

    @property
    def levels(self) -> int:
        return 1 << sum(plane.bits for plane in self.planes)

    @property
    def has_offset(self) -> bool:
        return "m" in self.fields.split()

    @property
    def zero(self) -> int:
        return 0 if self.has_offset else self.levels // 2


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


def _pack_six_bit_pairs(scales: Array, offsets: Array) -> Array:
    """Runs 0-3 have bytes of their own, whose top two bits are lent to runs 4-7."""
    first_scales = scales[:, :4] | (scales[:, 4:] >> 4 << 6)
    first_offsets = offsets[:, :4] | (offsets[:, 4:] >> 4 << 6)
    return np.hstack([first_scales, first_offsets, (scales[:, 4:] & 15) | (offsets[:, 4:] << 4)])


def _unpack_six_bit_pairs(packed: Array) -> tuple[Array, Array]:
    scales, offsets, rest = packed[:, :4], packed[:, 4:8], packed[:, 8:]
    return (
        np.hstack([scales & 63, (rest & 15) | (scales >> 6 << 4)]),
        np.hstack([offsets & 63, (rest >> 4) | (offsets >> 6 << 4)]),
    )


def _pack_six_bits(scales: Array, _: Array) -> Array:
    """Eight bytes of low nibbles, then four of the top two bits. 32 stands for zero."""
    codes = scales + np.uint8(32)
    top = codes.reshape(-1, 4, 4) >> 4
    high = top[:, 0] | (top[:, 1] << 2) | (top[:, 2] << 4) | (top[:, 3] << 6)
    return np.hstack([(codes[:, :8] & 15) | (codes[:, 8:] << 4), high])


def _unpack_six_bits(packed: Array) -> tuple[Array, Array]:
    low = np.hstack([packed[:, :8] & 15, packed[:, :8] >> 4])
    top = np.hstack([(packed[:, 8:] >> shift) & 3 for shift in (0, 2, 4, 6)])
    return (low | (top << 4)).view(np.int8) - np.int8(32), _NONE


_NONE = np.zeros((1, 1), np.uint8)
_NIBBLE_PAIRS = Multipliers(0, 15, lambda d, m: d | (m << 4), lambda both: (both & 15, both >> 4))
_SIX_BIT_PAIRS = Multipliers(0, 63, _pack_six_bit_pairs, _unpack_six_bit_pairs)
_SIX_BITS = Multipliers(-32, 31, _pack_six_bits, _unpack_six_bits)
_BYTES = Multipliers(-128, 127, lambda d, _: d, lambda packed: (packed.view(np.int8), _NONE))

_NIBBLES, _FIFTH_BITS = Plane("low", 4, 16), Plane("high", 1, 1, shift=4)
_K_NIBBLES, _K_PAIRS = Plane("low", 4, 32), Plane("low", 2, 32)

Q4_0 = Layout("d low:16", (_NIBBLES,))
Q4_1 = Layout("d m low:16", (_NIBBLES,))
Q5_0 = Layout("d high:4 low:16", (_NIBBLES, _FIFTH_BITS))
Q5_1 = Layout("d m high:4 low:16", (_NIBBLES, _FIFTH_BITS))
Q2_K = Layout("runs:16 low:64 d m", (_K_PAIRS,), 256, 16, _NIBBLE_PAIRS)
Q3_K = Layout("high:32 low:64 runs:12 d", (_K_PAIRS, Plane("high", 1, 32, 2)), 256, 16, _SIX_BITS)
Q4_K = Layout("d m runs:12 low:128", (_K_NIBBLES,), 256, 32, _SIX_BIT_PAIRS)
Q5_K = Layout(
    "d m runs:12 high:32 low:128", (_K_NIBBLES, Plane("high", 1, 32, 4)), 256, 32, _SIX_BIT_PAIRS
)
Q6_K = Layout(
    "low:128 high:64 runs:16 d", (Plane("low", 4, 64), Plane("high", 2, 32, 4)), 256, 16, _BYTES
)
