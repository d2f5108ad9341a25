import math
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

from afinar import InputError
from afinar.quantization import (
    BenchmarkResult,
    BenchmarkSuite,
    benchmark,
    quantize_nf4,
    quantize_tensor,
)


def result(name="x", mse=1.0, sqnr_db=40.0, ratio=4.0):
    return BenchmarkResult(name, 4, 8, "tensor", "symmetric", mse, 0.5, sqnr_db, ratio)


def test_a_result_worked_by_hand():
    values = np.float32([7, 0.25, -3, 0])  # the scale is 1, so only 0.25 is missed
    sqnr = pytest.approx(10 * math.log10(58.0625 / 0.0625))
    expected = ("w", 4, 4, "tensor", "symmetric", 0.0625 / 4, 0.25, sqnr, 16 / (2 + 4))
    assert astuple(benchmark("w", values, quantize_tensor(values, 4))) == expected


def test_the_ratio_is_to_the_dtype_that_was_given():
    values = np.ones(64, np.float16)
    found = benchmark("w", values, quantize_nf4(values, double_quantization=False))
    assert (found.mode, found.sqnr_db, found.compression_ratio) == ("nf4", math.inf, 128 / 36)
    with pytest.raises(InputError, match="shapes differ"):
        benchmark("w", values[1:], quantize_nf4(values))


@pytest.mark.parametrize(("ratio", "score"), [(4, 10), (0.5, 40), (0, 0), (-1, 0)])
def test_quality_score(ratio, score):
    assert result(ratio=ratio).quality_score == score


def test_a_suite_ranks_its_results():
    suite = BenchmarkSuite()
    assert (suite.best_by_sqnr(), suite.best_by_mse(), suite.sorted_by_quality()) == (
        None,
        None,
        [],
    )
    for each in (result("a", 3, 50, 10), result("b", 1, 30, 4), result("c", 2, 20, 1)):
        suite.add(each)
    assert (suite.best_by_sqnr().name, suite.best_by_mse().name) == ("a", "b")
    assert [each.name for each in suite.sorted_by_quality()] == ["c", "b", "a"]


def test_version_1_is_strict_json_that_keeps_an_infinite_sqnr():
    text = (Path(__file__).parent / "data" / "suite-v1.json").read_text().strip()
    values = np.float32([127, 0, -5, 1])
    suite = BenchmarkSuite([benchmark("exact", values, quantize_tensor(values))])
    assert suite.to_json() == text
    assert BenchmarkSuite.from_json(text) == suite
    with pytest.raises(InputError, match="version 2"):
        BenchmarkSuite.from_json(text.replace(": 1,", ": 2,"))
    with pytest.raises(InputError, match="malformed"):
        BenchmarkSuite.from_json(text.replace('"mse"', '"other"'))
