"""From a checkpoint's matrices to frozen weights. Those in NF4 stay packed."""

from collections.abc import Sequence

import numpy as np
import torch

from afinar.autograd.quantized import Nf4Weight
from afinar.checkpoint import Tensor
from afinar.codecs import nf4
from afinar.kernels.cpu.nf4_panels import RepackedNf4
from afinar.kernels.cpu.tiles import MIXED
from afinar.kernels.frozen import Frozen
from afinar.nn.inference_weights import compact
from afinar.nn.loading import to_torch
from afinar.nn.precision import Compute


def packed_scheme(tensor: Tensor, transposed: bool = False) -> nf4.Nf4 | None:
    """A linear layer's NF4 scheme, if it has one that runs along its inputs in whole blocks."""
    encoding = tensor.encoding
    scheme = encoding and encoding.transposed == transposed and nf4.Nf4.named(encoding.scheme)
    return scheme if scheme and tensor.size % scheme.block_size == 0 else None


def frozen(tensors: Sequence[Tensor], compute: Compute, transposed: bool = False) -> Frozen:
    """Projections of one input, stacked. `transposed` ones are stored [inputs, outputs]."""
    if compute.compact and (held := compact(tensors, compute, transposed)):
        return held
    schemes = {packed_scheme(tensor, transposed) for tensor in tensors}
    if len(schemes) > 1 or not (scheme := schemes.pop()):
        parts = [to_torch(tensor, compute.activations) for tensor in tensors]
        parts = [part.T if transposed else part for part in parts]
        return compute.freeze(torch.cat(parts) if len(parts) > 1 else parts[0])
    codes, scales = (
        torch.from_numpy(np.concatenate(arrays)).to(compute.device)
        for arrays in zip(*(nf4.codes_and_scales(t, scheme) for t in tensors), strict=True)
    )
    inputs = tensors[0].shape[0 if transposed else 1]
    weight = Nf4Weight(codes, scales, inputs, compute.integer_bits)
    if compute.integer_bits == 8 and not (inputs % MIXED or scheme.block_size % MIXED):
        return RepackedNf4(weight.decode(), codes, scales, compute.trains)
    return weight
