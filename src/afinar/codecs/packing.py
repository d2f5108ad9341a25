"""Codes of 1 to 8 bits as a dense stream: code i starts at bit i * bits, lowest bit first."""

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.jit import kernel


def packed_size(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack(codes: Array, bits: int) -> Array:
    """Flat uint8 codes as bytes. Bits that are left over at the end are zero."""
    if bits == 8:
        return codes
    words = _padded(codes, 8).view(np.uint64)
    packed = np.empty((words.size, bits), np.uint8)
    _pack(words, packed)
    return packed.ravel()[: packed_size(codes.size, bits)]


def unpack(packed: Array, bits: int) -> Array:
    """Every code that `packed` holds, then perhaps some zeros."""
    if bits == 8:
        return packed
    eights = _padded(packed, bits).reshape(-1, bits)
    words = np.empty(len(eights), np.uint64)
    _unpack(eights, words)
    return words.view(np.uint8)


def _padded(data: Array, multiple: int) -> Array:
    return np.pad(data, (0, -data.size % multiple)) if data.size % multiple else data


@kernel
def _pack(words: Array, packed: Array) -> None:
    """A word holds eight codes, a byte each, which make `bits` bytes."""
    bits = packed.shape[1]
    for index in range(words.size):
        dense = np.uint64(0)
        for i in range(8):
            dense |= ((words[index] >> np.uint64(8 * i)) & np.uint64(0xFF)) << np.uint64(bits * i)
        for i in range(bits):
            packed[index, i] = dense >> np.uint64(8 * i)


@kernel
def _unpack(packed: Array, words: Array) -> None:
    bits = packed.shape[1]
    mask = np.uint64((1 << bits) - 1)
    for index in range(words.size):
        dense = word = np.uint64(0)
        for i in range(bits):
            dense |= np.uint64(packed[index, i]) << np.uint64(8 * i)
        for i in range(8):
            word |= ((dense >> np.uint64(bits * i)) & mask) << np.uint64(8 * i)
        words[index] = word
