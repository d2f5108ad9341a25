"""Small unsigned numbers that lie at fixed bits of every block, lowest bit first."""

from dataclasses import dataclass

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.jit import kernel


@dataclass(frozen=True)
class Bits:
    """`width` bits of each of a block's numbers. They reach into the next byte at most."""

    byte: int
    width: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bits. The numbers are in the order of an array with this shape and these strides."""
    bit: int = 0
    """Where the first begins, from the start of `byte`."""

    @property
    def places(self) -> Array:
        steps = np.array(self.strides) @ np.indices(self.shape).reshape(len(self.shape), -1)
        return np.asarray(8 * self.byte + self.bit + steps, np.uint32)


def packed(byte: int, width: int, count: int) -> Bits:
    """Numbers with no gaps between them."""
    return Bits(byte, width, (count,), (width,))


def get(blocks: Array, *pieces: Bits) -> Array:
    """uint16 [block, number] from uint8 [block, byte]. The first piece has the lowest bits."""
    numbers, shift = np.zeros((len(blocks), len(pieces[0].places)), np.uint16), 0
    for piece in pieces:
        _get(blocks, piece.places, piece.width, shift, numbers)
        shift += piece.width
    return numbers


def put(blocks: Array, numbers: Array, *pieces: Bits) -> None:
    """Bits beyond those of the pieces are dropped."""
    numbers, shift = numbers.reshape(len(blocks), -1).astype(np.uint16), 0
    for piece in pieces:
        _put(blocks, piece.places, piece.width, shift, numbers)
        shift += piece.width


@kernel
def _get(blocks: Array, places: Array, width: int, shift: int, numbers: Array) -> None:
    mask = (1 << width) - 1
    for index in range(len(blocks)):
        for i in range(places.size):
            byte, bit = places[i] >> 3, places[i] & 7
            window = np.int64(blocks[index, byte])
            if bit + width > 8:
                window |= np.int64(blocks[index, byte + 1]) << 8
            numbers[index, i] |= (window >> bit & mask) << shift


@kernel
def _put(blocks: Array, places: Array, width: int, shift: int, numbers: Array) -> None:
    mask = (1 << width) - 1
    for index in range(len(blocks)):
        for i in range(places.size):
            byte, bit = places[i] >> 3, places[i] & 7
            window, kept = (numbers[index, i] >> shift & mask) << bit, ~(mask << bit)
            blocks[index, byte] = blocks[index, byte] & kept | window
            if bit + width > 8:
                blocks[index, byte + 1] = blocks[index, byte + 1] & kept >> 8 | window >> 8
