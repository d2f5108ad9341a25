import numpy as np
import pytest

from afinar.checkpoint.dtypes import BFLOAT16, FLOAT16, narrow, widen


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16])
def test_widening_matches_numpy_for_every_bit_pattern(dtype):
    stored = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        expected = stored.astype(np.float32)
    values, not_finite = widen(stored)
    np.testing.assert_array_equal(values, expected)
    assert not_finite == np.count_nonzero(~np.isfinite(expected))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16])
def test_narrowing_matches_numpy_on_and_around_every_tie(dtype):
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    with np.errstate(all="ignore"):
        expected = values.astype(dtype).astype(np.float32)
    stored, overflowed = narrow(values, dtype)
    np.testing.assert_array_equal(stored.astype(np.float32), expected)
    assert overflowed == np.count_nonzero(np.isinf(expected) & np.isfinite(values))
