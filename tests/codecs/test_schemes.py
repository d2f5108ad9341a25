"""Tensors of several tiles, whose rows, groups and bytes all end in different places."""

import numpy as np
import pytest

import afinar
from afinar.checkpoint import Tensor
from afinar.checkpoint.dtypes import FLOAT32
from afinar.codecs import schemes
from afinar.codecs.error import Tally
from afinar.codecs.integer_grid import Grid
from afinar.codecs.nf4 import Nf4


def through_parts(values, scheme):
    """The values as the lazy tensor gives them, as its parts decode, and the error it saw."""
    tally = Tally()
    encoded = schemes.encode(Tensor.of(values, "x"), scheme, observe=tally.observe)
    parts = {name: Tensor.of(part.numpy(), name) for name, part in encoded.encoding.parts.items()}
    error = tally.error
    decoded = schemes.decode(parts, values.shape, FLOAT32, schemes.named(scheme.name), "x")
    return encoded.numpy(), decoded.numpy(), error


@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        ((1203, 701), Grid(3, "group", 100, symmetric=False)),
        ((1203, 701), Grid(5, "channel", range_method="percentile")),
        ((1203, 701), Grid(7, "tensor", symmetric=False)),
        ((601, 503), Grid(2, "group", 33, range_method="mse")),
        ((3, 401, 701), Grid(8, "channel")),
        ((2, 600_001), Grid(4, "tensor", range_method="percentile")),
    ],
)
def test_streaming_equals_quantizing_the_whole_array(shape, grid):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    options = {key: getattr(grid, key) for key in ("granularity", "group_size", "symmetric")}
    expected = afinar.quantization.quantize_tensor(
        values, grid.bits, range_method=grid.range_method, **options
    ).dequantize()

    lazy, stored, error = through_parts(values, grid)

    np.testing.assert_array_equal(lazy, expected)
    np.testing.assert_array_equal(stored, expected)
    assert error.count == values.size
    assert error.mean == pytest.approx(np.abs(values - expected).mean(dtype=float))


@pytest.mark.parametrize("double", [True, False])
def test_nf4_streams_across_rows_and_tiles(double):
    values = np.random.default_rng(0).standard_normal((1203, 701), np.float32)
    lazy, stored, error = through_parts(values, Nf4(double=double))
    np.testing.assert_array_equal(lazy, stored)
    assert error.largest == np.abs(values - stored).max()
    assert error.mse**0.5 == pytest.approx(0.092, abs=0.001)  # as bitsandbytes has
