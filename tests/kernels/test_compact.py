"""Multiplying by weights as they are stored, against the gguf package's decoding and torch."""

import gguf
import numpy as np
import pytest
import torch

from afinar.adapters.low_rank import Update, updated
from afinar.checkpoint import Tensor
from afinar.checkpoint.dtypes import BFLOAT16, FLOAT16
from afinar.codecs import ggml, schemes
from afinar.nn.inference_weights import compact
from afinar.nn.precision import Compute

pytestmark = pytest.mark.slow

GRIDS = ["int8-channel", "int4-g64", "int3-g32-asym", "int2-g128", "int7-tensor", "nf4-g64-dq"]
BITS = ["float32", "int16"] if torch.cpu.get_capabilities().get("avx2") else ["float32"]


def stored(kind, shape, seed=0):
    """A tensor, and its values."""
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) + np.float32(0.3)
    if kind in (BFLOAT16, FLOAT16):
        return Tensor.of(values.astype(kind), "weight"), values.astype(kind).astype(np.float32)
    tensor = schemes.encode(Tensor.of(values, "weight"), schemes.named(kind))
    if kind in GRIDS:
        return tensor, tensor.numpy()
    blocks = tensor.encoding.parts[ggml.BLOCKS].numpy()
    return tensor, gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind.upper()])


def held(tensors, arithmetic="float32", transposed=False):
    return compact(tensors, Compute(torch.device("cpu"), arithmetic), transposed)


@pytest.mark.parametrize("arithmetic", BITS)
@pytest.mark.parametrize("kind", [BFLOAT16, FLOAT16, *ggml.BLOCK_TYPES, *GRIDS], ids=str)
def test_each_type_multiplies_as_its_decoded_values_whatever_the_batch(kind, arithmetic):
    width = 768 if getattr(ggml.BLOCK_TYPES.get(kind), "length", 0) == 256 else 640
    tensor, values = stored(kind, (37, width))
    weight, x = held([tensor], arithmetic), torch.randn(250, width)
    found, expected = weight.forward(x), x.double() @ torch.from_numpy(values).double().T
    tolerance = 1e-6 if arithmetic == "float32" else 3e-4
    assert (found - expected).norm() < tolerance * expected.norm()
    for tokens in (slice(0, 1), slice(5, 7), slice(240, 249)):
        assert torch.equal(weight.forward(x[tokens]), found[tokens])
    np.testing.assert_allclose(weight.rows(torch.tensor([36, 0, 17])), values[[36, 0, 17]], 0, 1e-6)


def test_projections_of_different_types_stack_and_adapters_stay_unfolded():
    shapes = [("q4_k", 32), ("q4_k", 9), ("q4_k", 7), ("q6_k", 16)]
    tensors, values = zip(*(stored(k, (n, 256), n) for k, n in shapes), strict=True)
    (a, a_values), (b, b_values) = stored(BFLOAT16, (3, 256)), stored(FLOAT16, (9, 3))
    twice = updated(updated(tensors[1], Update(a, b, 0.5, False)), Update(a, b, 0.25, False))
    weight = held([tensors[0], twice, *tensors[2:]])
    whole = torch.from_numpy(
        np.vstack([values[0], values[1] + 0.75 * b_values @ a_values, *values[2:]])
    )
    x, grad = torch.randn(5, 256), torch.randn(5, 64)
    torch.testing.assert_close(weight.forward(x), x @ whole.T, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(weight.backward(grad), grad @ whole, rtol=1e-4, atol=1e-4)


def test_a_weight_that_is_stored_across():
    tensor, values = stored(BFLOAT16, (64, 21))
    x = torch.randn(3, 64)
    torch.testing.assert_close(held([tensor], transposed=True).forward(x), x @ torch.tensor(values))


def test_values_that_are_not_yet_rounded_are_not_held_as_their_dtype():
    assert held([Tensor.of(np.ones((16, 32), np.float32), "merged").astype(BFLOAT16)]) is None
