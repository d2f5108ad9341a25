import numpy as np
import pytest

from afinar.checkpoint import Tensor
from afinar.checkpoint.selection import find_cuts, keep_between

RANDOM = np.random.default_rng(0)
SHAPE = (701, 1003)  # three tiles


@pytest.mark.parametrize(
    "values",
    [
        RANDOM.standard_normal(SHAPE, np.float32),
        RANDOM.integers(-3, 4, SHAPE).astype(np.float32),
        np.full(SHAPE, -0.25),
    ],
    ids=["distinct", "few magnitudes", "one magnitude in float64"],
)
@pytest.mark.parametrize(("skipped", "kept"), [(0, 1), (0, 400_001), (270_000, 99), (7, 703_096)])
def test_a_band_is_that_of_a_stable_sort(values, skipped, kept):
    tensor = Tensor.of(values, "x")
    cuts = find_cuts(tensor, [skipped, skipped + kept])
    tiles = [keep_between(values[rows], rows.start * SHAPE[1], *cuts) for rows in tensor.tiles()]

    chosen = np.argsort(-np.abs(values), axis=None, kind="stable")[skipped : skipped + kept]
    expected = np.zeros_like(values)
    expected.flat[chosen] = values.flat[chosen]
    assert len(tiles) == 3
    np.testing.assert_array_equal(np.concatenate(tiles), expected)
