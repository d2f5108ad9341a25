"""No kernel reaches outside its arrays."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

import afinar
from afinar.kernels.cpu import softmax, tiles
from afinar.kernels.cpu.emitting import I64, claim, emitted, targets

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_every_kernel_stays_inside_its_arrays_at_awkward_sizes():
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"}
    command = [sys.executable, "-m", "tests.kernels.awkward_sizes"]
    done = subprocess.run(command, cwd=ROOT, env=checked, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [], "call these kernels in tests/kernels/awkward_sizes.py"


def test_nothing_is_compiled_where_that_test_would_not_know_of_it():
    compiles = re.compile(r"\bnjit\b|numba\.(jit|(gu)?vectorize|cfunc)\b|@intrinsic|intrinsic\(")
    sources = Path(afinar.__file__).parent.rglob("*.py")
    found = {path.name for path in sources if compiles.search(path.read_text("utf-8"))}
    assert found == {"jit.py", "emitting.py"}


def checked(loop):
    return numba.njit(boundscheck=True)(lambda *arguments: loop(*arguments))


def floats(*shape):
    return np.zeros(shape, np.float32)


def words(*shape):
    return np.zeros(shape, np.int32)


def least_arguments():
    """For each emitted loop, arrays with nothing to spare."""
    scores, each_row = floats(3, 32), floats(3)
    product = {
        "left": words(3, 4),
        "row_scales": each_row,
        "right": words(2, 4, 16),
        "column_scales": floats(32),
        "starts": words(32),
        "out": scores,
        "add": True,
    }
    return {
        "multiply": {"left": floats(3, 5), "right": floats(5, 32), "out": scores, "add": True},
        "int16_product": product,
        "hadamard": {"values": floats(64)},
        "exponentiate": {"scores": scores, "before": 1, "log2_base": np.float32(1)}
        | {"tops": each_row, "sums": each_row},
        "differentiate": {"scores": scores, "gradients": scores, "before": 1}
        | {"log_sums": each_row, "offsets": each_row},
        "claim": {"taken": np.zeros(1, np.int64), "turn": np.zeros(1, np.int64)},
    }


@pytest.mark.parametrize("name", least_arguments())
def test_an_emitted_loop_refuses_any_array_that_is_one_short(name):
    if name == "int16_product" and not targets("avx2"):
        pytest.skip("needs AVX2")
    loop, arguments = (
        checked({**vars(tiles), **vars(softmax), "claim": claim}[name]),
        least_arguments()[name],
    )
    loop(*arguments.values())
    set_the_size = {("left", 1), ("out", 0), ("scores", 0)}
    for key, array in arguments.items():
        for axis in range(np.ndim(array)):
            if (key, axis) not in set_the_size:
                short = arguments | {key: np.delete(array, 0, axis).copy()}
                with pytest.raises(
                    IndexError, match=f"'s {key} (is too short along axis {axis}|has a width)"
                ):
                    loop(*short.values())


def test_an_emitted_loop_refuses_gaps_between_the_lanes_of_a_vector():
    with pytest.raises(IndexError, match="hadamard's values is not contiguous along axis 0"):
        checked(tiles.hadamard)(floats(128)[::2])


def test_the_wrong_element_type_does_not_compile_even_without_checks():
    with pytest.raises(TypeError, match="hadamard's values must be 1-d float32"):
        numba.njit(lambda values: tiles.hadamard(values))(np.zeros(64))


def test_a_loop_that_declares_nothing_does_not_compile():
    @emitted
    def clear(build, values):
        build.store(I64(0), values.address(I64))

    with pytest.raises(AssertionError, match="declare what clear's values `needs`"):
        checked(clear)(np.ones(1, np.int64))
