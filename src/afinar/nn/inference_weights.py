"""Frozen weights for a network that never trains, which stay as small as they are stored."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from afinar.adapters.low_rank import Folded, Update
from afinar.adapters.qlora import Decoded
from afinar.checkpoint import Tensor, views
from afinar.codecs.forms import HALF_FLOAT, Stored, as_stored, held_bytes
from afinar.kernels.backends import backend_for
from afinar.kernels.cpu import byte_weights
from afinar.kernels.cpu.byte_weights import ByteWeights
from afinar.kernels.cpu.compact import Compact
from afinar.kernels.cpu.launch import rounded_up
from afinar.kernels.cpu.tiles import COLUMNS
from afinar.kernels.cpu.widening import HAS_HALF_FLOATS
from afinar.kernels.frozen import Frozen
from afinar.nn.loading import to_torch
from afinar.nn.precision import Compute


def compact(tensors: Sequence[Tensor], compute: Compute, transposed: bool = False) -> Frozen | None:
    """Projections of one input, stacked, if all can be held so. Adapters are left unfolded."""
    bases, updates = zip(*map(_unfolded, tensors), strict=True)
    matrices = [views.transposed(base) if transposed else base for base in bases]
    found = [stored for matrix in matrices if (stored := _stored(matrix))]
    if len(found) < len(matrices) or any(
        u.transposed != transposed for u in itertools.chain(*updates)
    ):
        return None
    groups: list[list[tuple[Stored, int]]] = []
    for stored, matrix in zip(found, matrices, strict=True):
        before, height = groups[-1][-1] if groups else (None, 0)
        if not before or before.form != stored.form or height % COLUMNS:
            groups.append([])
        groups[-1].append((stored, matrix.height))
    parts = [_held(group, matrices[0].width, compute.integer_bits == 16) for group in groups]
    weight: Frozen = parts[0] if len(parts) == 1 else _Stacked(parts)
    return _Updated.of(weight, matrices, updates) if any(updates) else weight


def stays_compact(tensor: Tensor, transposed: bool = False) -> bool:
    """Told from one row, for a plan of memory."""
    base = _unfolded(tensor)[0]
    is_across = transposed and base.encoding is not None  # floats are alike either way round
    return _stored(views.transposed(base) if is_across else base) is not None


def stored_bytes(tensor: Tensor) -> int:
    return held_bytes(_unfolded(tensor)[0])


def _held(parts: Sequence[tuple[Stored, int]], inputs: int, in_shorts: bool) -> Frozen:
    if in_shorts and byte_weights.takes(parts[0][0].form):
        return ByteWeights(parts, inputs)
    return Compact(parts, inputs, in_shorts)


def _stored(matrix: Tensor) -> Stored | None:
    stored = as_stored(matrix)
    return stored if stored and (HAS_HALF_FLOATS or stored.form.kind != HALF_FLOAT) else None


def _unfolded(tensor: Tensor) -> tuple[Tensor, list[Update]]:
    """A tensor with an encoding was quantized after any folding."""
    if isinstance(tensor.read, Decoded) and not tensor.encoding:
        return tensor.read.encoded, []
    if tensor.encoding or not isinstance(tensor.read, Folded):
        return tensor, []
    base, updates = _unfolded(tensor.read.weight)
    return base, [*updates, tensor.read.update]


@dataclass(frozen=True)
class _Stacked:
    """Projections that are stored in different types."""

    parts: Sequence[Frozen]

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([part.forward(x) for part in self.parts], 1)

    def backward(self, grad: torch.Tensor) -> torch.Tensor:
        pairs = zip(self.parts, grad.split([part.outputs for part in self.parts], 1), strict=True)
        return torch.stack([part.backward(own) for part, own in pairs]).sum(0)


@dataclass(frozen=True)
class _Updated:
    """W + B·A, with the factors laid out once as the kernel reads them."""

    weight: Frozen
    a: torch.Tensor
    b: torch.Tensor

    @staticmethod
    def of(
        weight: Frozen, matrices: Sequence[Tensor], updates: Sequence[Sequence[Update]]
    ) -> "_Updated":
        ranks = sum(update.a.height for own in updates for update in own)
        a = torch.zeros(matrices[0].width, rounded_up(ranks, COLUMNS)).T
        b, first_output, first_rank = torch.zeros(len(a), weight.outputs).T, 0, 0
        for matrix, own in zip(matrices, updates, strict=True):
            outputs = slice(first_output, first_output := first_output + matrix.height)
            for update in own:
                rank = slice(first_rank, first_rank := first_rank + update.a.height)
                a[rank] = to_torch(update.a, torch.float32)
                b[outputs, rank] = to_torch(update.b, torch.float32) * update.scale
        return _Updated(weight, a, b)

    @property
    def outputs(self) -> int:
        return self.weight.outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        backend = backend_for(x, widths=[x.shape[1], self.outputs])
        return backend.lora_linear(x, self.weight, self.a, self.b, [self.outputs], None)

    def backward(self, grad: torch.Tensor) -> torch.Tensor:
        return self.weight.backward(grad).addmm_(grad @ self.b, self.a)
