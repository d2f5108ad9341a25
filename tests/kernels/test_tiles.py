"""Tiles are compiled for the processor at hand, so one test runs the others as for an older one."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from afinar.kernels.cpu.emitting import targets
from afinar.kernels.cpu.tiles import int8_product, int16_product, multiply

ROWS, WORDS = 13, 12
widths = pytest.mark.parametrize("width", [16, 32, 80])
adding = pytest.mark.parametrize("add", [False, True])


@numba.njit
def floats(left, right, out, add):
    multiply(left, right, out, add)


@numba.njit
def integers(are_bytes, left, row_scales, right, column_scales, starts, out, add):
    if are_bytes:
        int8_product(left, row_scales, right, column_scales, starts, out, add)
    else:
        int16_product(left, row_scales, right, column_scales, starts, out, add)


def whole(low, high, shape, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def assert_fills_only_its_part(fill, product, add):
    rows, columns = product.shape
    room = whole(-9, 9, (rows + 6, columns + 32), np.float32)
    expected = room.copy()
    expected[:rows, :columns] = product + add * room[:rows, :columns]
    fill(room[:rows, :columns], add)
    np.testing.assert_array_equal(room, expected)


@widths
@adding
def test_float_products_equal_numpys(width, add):
    left, right = whole(-9, 9, (7, ROWS), np.float32).T, whole(-9, 9, (7, width), np.float32)
    assert_fills_only_its_part(lambda *rest: floats(left, right, *rest), left @ right, add)


@pytest.mark.skipif(not targets("avx2"), reason="needs AVX2")
@pytest.mark.parametrize("types", [(np.uint8, np.int8), (np.int16, np.int16)])
@widths
@adding
def test_integer_products_equal_numpys(types, width, add):
    depth = 4 * WORDS // np.dtype(types[0]).itemsize
    left, right = whole(0, 160, (ROWS, depth), types[0]), whole(-25, 25, (width, depth), types[1])
    row_scales, column_scales = whole(1, 5, ROWS, np.float32), whole(1, 5, width, np.float32)
    starts = whole(-99, 99, width, np.int32)
    panels = right.view(np.int32).reshape(-1, 16, WORDS).transpose(0, 2, 1).copy()
    factors = types[0] is np.uint8, left.view(np.int32), row_scales, panels, column_scales, starts
    product = (left.astype(int) @ right.T + starts) * row_scales[:, None] * column_scales
    assert_fills_only_its_part(lambda *rest: integers(*factors, *rest), product, add)


def test_they_do_with_avx2_alone():
    if not targets("avx512vnni", "avxvnni"):
        pytest.skip("without VNNI, the tests above are that case")
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "equal_numpys"]
    done = subprocess.run(command, env=os.environ | older, capture_output=True, text=True)
    assert "18 passed" in done.stdout, done.stdout + done.stderr
