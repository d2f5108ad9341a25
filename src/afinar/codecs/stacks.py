"""Between a stack of matrices and the single ones, without decoding those that are quantized."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from afinar.checkpoint import Array, Checkpoint, Encoding, Tensor
from afinar.checkpoint.dtypes import FLOAT32, widen
from afinar.checkpoint.experts import Stack, stacked_tensors
from afinar.checkpoint.scheduler import once
from afinar.codecs import ggml, nf4, schemes
from afinar.codecs.integer_grid import Grid
from afinar.codecs.nf4 import Nf4
from afinar.codecs.schemes import Codec


@dataclass(frozen=True)
class Joined:
    """The reader of tensors of one shape that lie end to end, which shows them."""

    pieces: Sequence[Tensor]

    def __call__(self, rows: slice) -> Array:
        height = self.pieces[0].height
        first, last = rows.start // height, (rows.stop - 1) // height
        tiles = [
            piece.read(slice(max(rows.start - i * height, 0), min(rows.stop - i * height, height)))
            for i, piece in enumerate(self.pieces[first : last + 1], first)
        ]
        if len({tile.dtype for tile in tiles}) > 1:  # some are stored, and some computed
            tiles = [widen(tile)[0] for tile in tiles]
        return np.concatenate(tiles) if len(tiles) > 1 else tiles[0]


def joined(pieces: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor:
    """Tensors of one shape, end to end. The result is written as plain values."""
    return Tensor(shape, pieces[0].dtype, Joined(pieces), pieces[0].label)


def stacked(matrices: Sequence[Tensor]) -> Tensor:
    return joined(matrices, (len(matrices), *matrices[0].shape))


def stacked_codes(
    matrices: Sequence[Mapping[str, Tensor]], shape: tuple[int, ...], like: Tensor, codec: Codec
) -> Tensor:
    """The stack of this shape, from the parts that encode each matrix. No run may span two."""
    parts = {}
    for key, first in matrices[0].items():
        own = [matrix[key] for matrix in matrices]
        parts[key] = stacked(own) if key == ggml.BLOCKS else joined(own, (len(own) * first.size, 1))
    return schemes.decode(parts, shape, like.dtype, codec, like.label)


def taken(tensor: Tensor, indices: Sequence[int]) -> Tensor:
    """`tensor[indices]`, of two axes or more. ggml's blocks are carried along."""
    pieces, encoding = _shares(tensor, tensor.shape[0]), tensor.encoding
    result = joined([pieces[i] for i in indices], (len(indices), *tensor.shape[1:]))
    if not (encoding and len(tensor.shape) == 3 and encoding.scheme in ggml.BLOCK_TYPES):
        return result
    parts = {key: taken(part, indices) for key, part in encoding.parts.items()}
    return replace(result, encoding=replace(encoding, parts=parts))


def split(tensor: Tensor, count: int) -> list[Tensor]:
    """So many matrices, each of an equal share of the rows."""
    if isinstance(tensor.read, Joined) and len(tensor.read.pieces) == count and not tensor.encoding:
        pieces = tensor.read.pieces
        return [
            each if each.dtype == tensor.dtype else each.astype(tensor.dtype) for each in pieces
        ]
    matrices = _shares(tensor, count)
    if not (encoding := _divisible(tensor, count)):
        return matrices
    parts = {key: _shares(part, count) for key, part in encoding.parts.items()}
    return [
        replace(matrix, encoding=replace(encoding, parts={k: p[i] for k, p in parts.items()}))
        for i, matrix in enumerate(matrices)
    ]


def matrices_of(model: Checkpoint, stack: Stack) -> list[list[Tensor]]:
    """Each expert's, as they are stored. Where there are two, they are its gate and its up."""
    if stack.is_apart:
        return [[model[name] for name in stack.names_of(expert)] for expert in range(stack.count)]
    return [[matrix] for matrix in split(model[stack.names[0]], stack.count)]


def unstacked(model: Checkpoint) -> list[tuple[str, Tensor]]:
    """The model's tensors, with each expert's matrix in the place of a stack, under its name."""
    stacks = stacked_tensors(model)
    return [
        (name, each)
        for name, tensor in model.items()
        for each in (split(tensor, stacks[name].count) if name in stacks else [tensor])
    ]


def _shares(tensor: Tensor, count: int) -> list[Tensor]:
    height = tensor.height // count

    def share(above: int) -> Tensor:
        def read(rows: slice) -> Array:
            return tensor.read(slice(above + rows.start, above + min(rows.stop, height)))

        return Tensor((height, tensor.width), tensor.dtype, read, tensor.label)

    return [share(index * height) for index in range(count)]


def _divisible(tensor: Tensor, count: int) -> Encoding | None:
    """The tensor's encoding, in a form whose parts split as evenly as its rows. None if none is."""
    encoding, each = tensor.encoding, tensor.size // count
    if not encoding or (encoding.transposed and count != math.prod(tensor.shape[:-2])):
        return None
    if scheme := Nf4.named(encoding.scheme):
        return None if each % scheme.block_size else _with_plain_scales(tensor, encoding, scheme)
    if grid := Grid.named(encoding.scheme):
        is_even = grid.group_size and not (each % grid.group_size or each * grid.bits % 8)
        return encoding if is_even else None
    return encoding if encoding.scheme in ggml.READABLE else None


def _with_plain_scales(tensor: Tensor, encoding: Encoding, scheme: Nf4) -> Encoding:
    """Double quantization ties the scales of a whole tensor together."""
    whole = once(lambda: nf4.codes_and_scales(tensor, scheme)[1][:, None])
    shape = encoding.parts[nf4.SCALES].size, 1
    scales = Tensor(shape, FLOAT32, lambda rows: whole()[rows], tensor.label)
    parts = {nf4.CODES: encoding.parts[nf4.CODES], nf4.SCALES: scales}
    return Encoding(replace(scheme, double=False).name, parts, encoding.transposed)
