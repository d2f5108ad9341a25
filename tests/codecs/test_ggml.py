import gguf
import numpy as np
import pytest

from afinar import InputError
from afinar.checkpoint import Tensor
from afinar.codecs import codebook_search, ggml


def each(kinds):
    return pytest.mark.parametrize("kind", list(kinds), ids=lambda kind: kind.name)


TYPES = ggml.BLOCK_TYPES.values()
evenly_spaced = each(kind for kind in TYPES if not kind.table)
NOT_IN_GGUFS_PACKAGE = ("q1_0", "q2_0", "f8_e4m3", "q8_1", "q8_k")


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


@each(kind for name, kind in ggml.READABLE.items() if name not in NOT_IN_GGUFS_PACKAGE)
def test_any_bytes_decode_as_in_the_gguf_package(kind):
    assert gguf.GGML_QUANT_SIZES[kind.code] == (kind.length, kind.nbytes)
    blocks = np.random.default_rng(0).integers(0, 256, (7, 3 * kind.nbytes), np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        expected = as_gguf_reads(blocks, kind)
    np.testing.assert_array_equal(ggml.decode(Tensor.of(blocks, "x"), kind).numpy(), expected)


@pytest.mark.parametrize(
    ("name", "reference_rmse"),  # of ggml's own code, on a million normal values
    [
        *(("q2_k", 0.296), ("q3_k", 0.151), ("q4_k", 0.0713), ("q5_k", 0.0361), ("q6_k", 0.0177)),
        *(("iq4_nl", 0.0749), ("iq4_xs", 0.0756), ("iq3_s", 0.137), ("iq3_xxs", 0.181)),
        *(("iq2_s", 0.248), ("iq2_xs", 0.299), ("iq2_xxs", 0.343)),
    ],
)
def test_searched_types_are_as_exact_as_ggmls(name, reference_rmse):
    values, kind = normal(131, 768), ggml.BLOCK_TYPES[name]
    miss = as_gguf_reads(blocks_of(values, kind), kind) - values
    assert np.sqrt(np.mean(miss**2)) < reference_rmse


@evenly_spaced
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


@each(kind for kind in TYPES if kind.has_zero)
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


@each(kind for kind in TYPES if kind.name not in ("q8_0", "mxfp4"))
def test_an_important_column_is_kept_more_exactly(kind):
    values = normal(64, 512)
    importance = np.ones(512, np.float32)
    importance[300] = 1e6
    plain, weighted = (
        (as_gguf_reads(blocks_of(values, kind, weights), kind) - values)[:, 300].std()
        for weights in (None, importance)
    )
    assert weighted < plain / 3


@each(kind for kind in TYPES if kind.name != "mxfp4")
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


@pytest.mark.parametrize(
    ("name", "block", "begins"),
    [
        ("q1_0", [0x00, 0x38, 0b1001, *[0] * 15], [0.5, -0.5, -0.5, 0.5, -0.5]),
        ("q2_0", [0x00, 0x38, 0b00_01_10_11, 1, *[0] * 14], [1, 0.5, 0, -0.5, 0]),
        ("f8_e4m3", [0x38, 0xC4, 0x7E, 0x01, 0], [1, -3, 448, 2**-9, 0]),
        ("q8_1", [0x00, 0x38, 9, 9, 3, 0xFF, *[0] * 30], [1.5, -0.5, 0, 0, 0]),
        ("q8_k", [0, 0, 0, 0x3F, 3, 0xFF, *[0] * 286], [1.5, -0.5, 0, 0, 0]),
    ],
)
def test_the_other_types_decode_as_worked_by_hand(name, block, begins):
    decoded = ggml.decode(Tensor.of(np.array([block], np.uint8), "x"), ggml.READABLE[name])
    assert decoded.numpy()[0, :5].tolist() == begins


@each(kind for kind in TYPES if kind.table)
@pytest.mark.parametrize("importance", [None, 0, 1e30])
def test_degenerate_rows_stay_finite_under_a_table(kind, importance):
    values = np.zeros((6, 512), np.float32)
    values[1], values[2], values[3], values[4, 300], values[5, :64] = 0.75, -0.75, 1e-42, 6, 1e-20
    weights = None if importance is None else np.full(512, importance, np.float32)

    restored = as_gguf_reads(blocks_of(values, kind, weights), kind)

    np.testing.assert_allclose(restored[[0, 3, 5]], 0, atol=1e-19)
    assert (restored[1:3] - values[1:3]).std() < 0.3  # no point of a codebook need be flat
    assert np.square(restored[4] - values[4]).sum() < 0.85 * 6**2


@each(kind for kind in TYPES if kind.codebook)
def test_the_nearest_points_are_those_that_trying_each_one_finds(kind):
    book, weights = kind.codebook, np.linspace(1, 4, 8, dtype=np.float32)
    values = np.abs(normal(70, 8)) * np.float32([1, -1, 1, 1, -1, 1, 1, 1])
    scales = np.full(70, 2.5 / book.magnitudes[-1], np.float32)
    found = scales[0] * book.levels()[codebook_search.nearest_codes(book, values, weights, scales)]

    theirs = getattr(gguf.quants, kind.name.upper())
    points = scales[0] * theirs.grid.reshape(theirs.grid_shape)
    size = points.shape[1]
    misses = np.abs(values).reshape(70, -1, 1, size) - points
    least = (weights.reshape(-1, 1, size) * misses**2).sum(3).min(2).sum(1)
    np.testing.assert_allclose((weights * (found - values) ** 2).sum(1), least, rtol=1e-3)


@each(kind for kind in TYPES if kind.codebook and kind.codebook.has_parity)
def test_the_value_that_loses_least_mends_the_parity(kind):
    book, values = kind.codebook, np.float32([[9, -9, 9, 2, 9, 1, 9, 9]])
    for heavy, flipped in ((3, 5), (5, 3)):
        weights = np.where(np.arange(8) == heavy, 5, 1).astype(np.float32)
        codes = codebook_search.nearest_codes(book, values, weights, np.ones(1, np.float32))
        assert np.flatnonzero(book.levels()[codes[0]] < 0).tolist() == [1, flipped]
