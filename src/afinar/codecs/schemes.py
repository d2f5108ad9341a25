"""Every way to store a tensor, behind one pair of functions. A scheme's name says all of it."""

from collections.abc import Mapping
from dataclasses import replace

from afinar.checkpoint import Array, DType, Tensor
from afinar.checkpoint.dtypes import FLOAT32, FLOAT64, UINT8, narrow, widen
from afinar.checkpoint.views import transposed
from afinar.codecs import fp8, ggml, integer, nf4
from afinar.codecs.error import Observer
from afinar.codecs.fp8 import Fp8
from afinar.codecs.ggml import BlockFormat, BlockType
from afinar.codecs.integer_grid import Grid
from afinar.codecs.nf4 import Nf4
from afinar.errors import InputError

Codec = BlockType | Grid | Nf4 | Fp8
Scheme = Codec | DType


def named(name: str) -> Codec | BlockFormat | None:
    return ggml.READABLE.get(name) or Grid.named(name) or Nf4.named(name) or Fp8.named(name)


def encode(
    tensor: Tensor,
    scheme: Scheme,
    *,
    across: bool = False,
    importance: Array | None = None,
    observe: Observer | None = None,
) -> Tensor:
    """`tensor` as `scheme` stores it. `observe` sees the values that are computed.

    `across` encodes its transpose, so that blocks run along the inputs of a weight like GPT-2's.
    """
    if across:
        return transposed(
            encode(transposed(tensor), scheme, importance=importance, observe=observe)
        )
    if tensor.dtype == FLOAT64:  # refuses what float32 cannot hold
        tensor = replace(tensor, read=tensor.astype(FLOAT32).stored)
    match scheme:
        case BlockType():
            return ggml.encode(tensor, scheme, importance, observe)
        case Grid():
            return integer.encode(tensor, scheme, observe)
        case Nf4():
            return nf4.encode(tensor, scheme, observe)
        case Fp8():
            return fp8.encode(tensor, scheme, observe)
    return _cast(tensor, scheme, observe)


def _cast(tensor: Tensor, dtype: DType, observe: Observer | None) -> Tensor:
    def read(rows: slice) -> Array:
        values = tensor.values(rows)
        if observe:
            stored, overflowed = narrow(values, dtype)
            if not overflowed:  # which the writer refuses
                observe(rows.start * tensor.width, values, widen(stored)[0])
        return values

    return Tensor(tensor.shape, dtype, read, tensor.label)


def decode(
    parts: Mapping[str, Tensor],
    shape: tuple[int, ...],
    dtype: DType,
    codec: Codec | BlockFormat,
    label: str,
) -> Tensor:
    """The tensor that a file's `parts` encode, once it is certain that they fit it."""
    expected: dict[str, tuple[tuple[int, ...], DType]]
    if isinstance(codec, BlockFormat):
        blocks, left_over = divmod(shape[-1] if shape else 1, codec.length)
        expected = {ggml.BLOCKS: ((*shape[:-1], -1 if left_over else blocks * codec.nbytes), UINT8)}
    elif isinstance(codec, Fp8):
        expected = fp8.part_shapes(shape, dtype, codec)
    else:
        sizes = (
            integer.part_sizes(shape, dtype, codec)
            if isinstance(codec, Grid)
            else nf4.part_sizes(shape, codec)
        )
        expected = {name: ((count, 1), kind) for name, (count, kind) in sizes.items()}
    if {name: (part.shape, part.dtype) for name, part in parts.items()} != expected:
        raise InputError(f"{label} is corrupt: its parts do not fit {codec.name} {list(shape)}.")
    match codec:
        case BlockFormat():
            tensor = ggml.decode(parts[ggml.BLOCKS], codec)
        case Grid():
            tensor = integer.decode(parts, shape, dtype, codec)
        case Nf4():
            tensor = nf4.decode(parts, shape, dtype, codec)
        case Fp8():
            tensor = fp8.decode(parts, dtype, codec)
    return replace(tensor, label=label)
