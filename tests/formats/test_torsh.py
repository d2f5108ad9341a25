import struct

import numpy as np
import pytest

import afinar
from tests.support.arrays import assert_holds


def torsh_bytes(tensors):
    content = b"TORSH_V1" + struct.pack("<I", len(tensors))
    for name, array in tensors.items():
        content += struct.pack("<I", len(name.encode())) + name.encode()
        content += struct.pack(f"<{array.ndim + 2}I", array.ndim, *array.shape, array.size)
        content += array.astype("<f4").tobytes()
    return content


def test_reads_a_file_spelt_out_byte_by_byte(tmp_path):
    (tmp_path / "a.torsh").write_bytes(
        b"TORSH_V1"
        + bytes.fromhex("02000000")
        + bytes.fromhex("02000000 c3b1  02000000 01000000 02000000  02000000 0000803f 000000c0")
        + bytes.fromhex("01000000 73  00000000  01000000 0000003f")
    )
    expected = {"ñ": np.float32([[1, -2]]), "s": np.float32(0.5)}
    assert_holds(afinar.load(tmp_path / "a.torsh"), expected)


def test_a_count_that_contradicts_the_shape_is_refused(tmp_path):
    content = b"TORSH_V1" + struct.pack("<IIcIII", 1, 1, b"w", 1, 3, 2) + bytes(12)
    (tmp_path / "a.torsh").write_bytes(content)
    with pytest.raises(afinar.InputError, match=r"w has 2 values for \[3\]"):
        afinar.load(tmp_path / "a.torsh")
