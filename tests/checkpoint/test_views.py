import weakref

import numpy as np

from afinar.checkpoint import Tensor, views
from afinar.checkpoint.dtypes import FLOAT32
from afinar.checkpoint.scheduler import thread_count
from afinar.codecs import ggml

VALUES = np.random.default_rng(0).standard_normal((32, 64), np.float32)


def test_taken_rows_keep_an_encoding_by_rows_and_lose_one_by_columns():
    encoded = ggml.encode(Tensor.of(VALUES, "x"), ggml.BLOCK_TYPES["q8_0"])
    square = views.take_rows(encoded, np.arange(64) % 32)
    order = np.array([5, 3, 3, 31])

    by_rows, by_columns = (views.take_rows(t, order) for t in (square, views.transposed(square)))

    blocks = encoded.encoding.parts[ggml.BLOCKS].numpy()
    np.testing.assert_array_equal(by_rows.encoding.parts[ggml.BLOCKS].numpy(), blocks[order])
    assert by_columns.encoding is None
    np.testing.assert_array_equal(by_columns.numpy(), square.numpy().T[order])


def counted():
    """A whole tensor, and a weak reference to each array that it has computed."""
    computed = []

    def compute():
        array = VALUES.copy()
        computed.append(weakref.ref(array))
        return array

    return views.whole(VALUES.shape, FLOAT32, compute, "x"), computed


def test_a_whole_tensor_is_computed_once_and_dropped_when_every_row_is_read():
    tensor, computed = counted()

    for start in (0, 0, 0, 8, 16):
        tensor.read(slice(start, start + 8))
    assert computed[0]() is not None
    np.testing.assert_array_equal(tensor.read(slice(24, 32)), VALUES[24:])

    assert [array() for array in computed] == [None]


def test_an_abandoned_whole_tensor_is_dropped_as_others_are_read():
    (abandoned, computed), (other, _) = counted(), counted()
    abandoned.read(slice(0, 1))

    for _ in range(32 * thread_count()):
        other.read(slice(0, 1))

    assert computed[0]() is None
