"""Random masks from a hash of a stream's name and an entry's index.

No generator has state, so a mask is the same for any tiling, thread count or order of work.
"""

import hashlib

import numpy as np

from afinar.checkpoint import Array
from afinar.checkpoint.jit import inline, kernel


def drop(values: Array, first_index: int, stream: str, chances: Array | float) -> Array:
    """`values`, each kept with its chance and otherwise zero."""
    keys = np.frombuffer(hashlib.blake2b(stream.encode(), digest_size=8).digest(), "<u4")
    kept = np.empty_like(values)
    place = (np.uint32(first_index & 0xFFFFFFFF), keys[0], keys[1])
    if isinstance(chances, np.ndarray):
        _drop_unevenly(values.ravel(), chances.ravel(), *place, kept.ravel())
    else:
        _drop_evenly(values.ravel(), np.float32(chances), *place, kept.ravel())
    return kept


@inline
def uniform(index: np.uint32, first_key: np.uint32, second_key: np.uint32) -> np.float32:
    """A number in [0, 1). Three multiply-xorshift rounds, in 32 bits so that they vectorise."""
    x = np.uint32(np.uint32(index ^ first_key) * np.uint32(0x9E3779B1))
    x = np.uint32(np.uint32((x ^ (x >> 16)) + second_key) * np.uint32(0x85EBCA6B))
    x = np.uint32(np.uint32(x ^ (x >> 13)) * np.uint32(0xC2B2AE35))
    return np.float32(np.int32(x >> 8)) * np.float32(2.0**-24)


@kernel
def _drop_evenly(
    values: Array, chance: np.float32, first: np.uint32, a: np.uint32, b: np.uint32, out: Array
) -> None:
    for i in range(values.size):
        out[i] = values[i] if uniform(np.uint32(first + i), a, b) < chance else np.float32(0)


@kernel
def _drop_unevenly(
    values: Array, chances: Array, first: np.uint32, a: np.uint32, b: np.uint32, out: Array
) -> None:
    for i in range(values.size):
        out[i] = values[i] if uniform(np.uint32(first + i), a, b) < chances[i] else np.float32(0)
