import math

import numpy as np
import pytest

from afinar.codecs.error import Error, Tally


def test_measures_worked_by_hand():
    error = Error.between(np.float32([3, -4, 0, 0]), np.float32([3, -3.5, 0, 0]))
    assert (error.mean, error.largest, error.mse) == (0.125, 0.5, 0.0625)
    assert error.sqnr_db == pytest.approx(20)
    assert Error.between(np.float32([1]), np.float32([1])).sqnr_db == math.inf


def test_values_that_are_read_again_count_once():
    values, tally = np.arange(100, dtype=np.float32), Tally()
    for start, stop in [(10, 20), (40, 50), (15, 45), (10, 20), (70, 100), (0, 100)]:
        tally.observe(start, values[start:stop], np.zeros(stop - start, np.float32))
    assert (tally.error.count, tally.error.absolute, tally.error.largest) == (100, 4950, 99)
