import gguf
import numpy as np
import pytest

from afinar import InputError
from afinar.checkpoint import Tensor
from afinar.codecs import ggml


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_blocks_and_values_equal_the_gguf_packages(name):
    values = np.random.default_rng(0).standard_normal((40, 96), np.float32)
    values[0], values[1], values[2] = 0, -3, np.round(values[2])
    kind = gguf.GGMLQuantizationType[name.upper()]
    expected = gguf.quantize(values, kind)

    encoded = ggml.encode(Tensor.of(values, "x"), ggml.BLOCK_TYPES[name])

    np.testing.assert_array_equal(encoded.encoding.parts[ggml.BLOCKS].numpy(), expected)
    np.testing.assert_array_equal(encoded.numpy(), gguf.dequantize(expected, kind))


@pytest.mark.parametrize("kind", ggml.BLOCK_TYPES.values(), ids=ggml.BLOCK_TYPES)
def test_a_scale_beyond_float16_is_refused(kind):
    with pytest.raises(InputError, match="too large"):
        ggml.encode(Tensor.of(np.full((1, 256), 1e12, np.float32), "x"), kind).numpy()
