import gguf
import numpy as np
import pytest

from afinar import InputError
from afinar.checkpoint import Tensor
from afinar.codecs import ggml

every_type = pytest.mark.parametrize("kind", ggml.BLOCK_TYPES.values(), ids=ggml.BLOCK_TYPES)
with_fine_scales = pytest.mark.parametrize(
    "kind",
    [kind for name, kind in ggml.BLOCK_TYPES.items() if name != "mxfp4"],
    ids=lambda k: k.name,
)


def blocks_of(values, kind, importance=None):
    encoded = ggml.encode(Tensor.of(values, "x"), kind, importance)
    return encoded.encoding.parts[ggml.BLOCKS].numpy()


def as_gguf_reads(blocks, kind):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind.name.upper()])


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "mxfp4"])
def test_plain_types_have_the_gguf_packages_bytes(name):
    values = normal(40, 96)
    values[0], values[1], values[2:9] = 0, -3, np.floor(values[2:9]) + 0.5
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(blocks_of(values, ggml.BLOCK_TYPES[name]), expected)


@every_type
def test_any_bytes_decode_as_in_the_gguf_package(kind):
    assert gguf.GGML_QUANT_SIZES[kind.code] == (kind.length, kind.nbytes)
    blocks = np.random.default_rng(0).integers(0, 256, (7, 3 * kind.nbytes), np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        expected = as_gguf_reads(blocks, kind)
    np.testing.assert_array_equal(ggml.decode(Tensor.of(blocks, "x"), kind).numpy(), expected)


@pytest.mark.parametrize(
    ("name", "reference_rmse"),  # of ggml's own code, on a million normal values
    [("q2_k", 0.296), ("q3_k", 0.151), ("q4_k", 0.0713), ("q5_k", 0.0361), ("q6_k", 0.0177)],
)
def test_k_types_are_as_exact_as_ggmls(name, reference_rmse):
    values, kind = normal(131, 768), ggml.BLOCK_TYPES[name]
    miss = as_gguf_reads(blocks_of(values, kind), kind) - values
    assert np.sqrt(np.mean(miss**2)) < reference_rmse


@with_fine_scales
@pytest.mark.parametrize("importance", [None, 0, 1e30])
def test_degenerate_rows_stay_finite_and_close(kind, importance):
    values = np.zeros((7, 512), np.float32)
    values[1], values[2], values[3], values[4, 300] = 0.75, -0.75, 1e-42, 5
    values[5, :64], values[6] = normal(64), 10 + np.linspace(0, 1, 512)
    weights = None if importance is None else np.full(512, importance, np.float32)

    restored = as_gguf_reads(blocks_of(values, kind, weights), kind)

    np.testing.assert_array_equal(restored[0], 0)
    np.testing.assert_array_equal(restored[5, 64:], 0)
    np.testing.assert_allclose(restored[1:5], values[1:5], atol=5e-3)
    np.testing.assert_allclose(restored[6], values[6], rtol=0.08)


@every_type
@pytest.mark.parametrize("importance", [None, np.linspace(1, 9, 512, dtype=np.float32)])
def test_a_pruned_models_zeros_stay_zeros(kind, importance):
    dense = normal(16, 512)
    pruned = np.where((np.abs(dense) < 0.67) & (np.arange(16) % 4 > 0)[:, None], 0, dense)
    restored, unpruned = (
        as_gguf_reads(blocks_of(x, kind, importance), kind) for x in (pruned, dense)
    )
    np.testing.assert_array_equal(restored[pruned == 0], 0)
    np.testing.assert_array_equal(restored[::4], unpruned[::4])
    assert (restored - pruned).std() < 1.2 * (unpruned - dense).std()


@pytest.mark.parametrize(
    "name", [name for name in ggml.BLOCK_TYPES if name not in ("q8_0", "mxfp4")]
)
def test_an_important_column_is_kept_more_exactly(name):
    values, kind = normal(64, 512), ggml.BLOCK_TYPES[name]
    importance = np.ones(512, np.float32)
    importance[300] = 1e6
    plain, weighted = (
        (as_gguf_reads(blocks_of(values, kind, weights), kind) - values)[:, 300].std()
        for weights in (None, importance)
    )
    assert weighted < plain / 3


@with_fine_scales
@pytest.mark.parametrize("value", [1e12, -3e38])
def test_a_scale_beyond_float16_is_refused(kind, value):
    with pytest.raises(InputError, match="too large"):
        blocks_of(np.full((1, 256), value, np.float32), kind)


@pytest.mark.parametrize("importance", [None, np.linspace(1, 9, 64, dtype=np.float32)])
def test_values_that_came_from_mxfp4_are_encoded_exactly(importance):
    kind, random = ggml.BLOCK_TYPES["mxfp4"], np.random.default_rng(0)
    blocks = random.integers(0, 256, (250, 2, 17), np.uint8)
    blocks[:, :, 0] = np.arange(250)[:, None]
    blocks[::2, 1, 1:] &= 0xBB  # which leaves the largest levels unused
    values = as_gguf_reads(blocks.reshape(250, -1), kind)
    np.testing.assert_array_equal(as_gguf_reads(blocks_of(values, kind, importance), kind), values)


def test_a_search_takes_mxfp4s_next_exponent_where_that_loses_less():
    values = np.array([[15.5, 8] * 16, [13, 1] * 16], np.float32)
    for types, first in ((ggml.BLOCK_TYPES, 12), (ggml.SEARCHING, 16)):
        restored = as_gguf_reads(blocks_of(values, types["mxfp4"]), types["mxfp4"])
        np.testing.assert_array_equal(restored, [[first, 8] * 16, [12, 1] * 16])
