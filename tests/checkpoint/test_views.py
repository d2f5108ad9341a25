import weakref

import numpy as np
import pytest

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


def _in_small_tiles(tensor, step=5):
    """Tiles that straddle the matrices of a stack."""
    tiles = (slice(at, min(at + step, tensor.height)) for at in range(0, tensor.height, step))
    return np.concatenate([tensor.read(rows) for rows in tiles]).reshape(tensor.shape)


STACK = np.random.default_rng(0).normal(size=(3, 8, 64)).astype(np.float32)


@pytest.mark.parametrize(
    ("counts", "rows"),
    [((3, 5), (slice(3), slice(3, 8))), ((1, 1), (slice(0, 8, 2), slice(1, 8, 2)))],
)
def test_rows_split_and_join_with_their_blocks(counts, rows):
    encoded = ggml.encode(Tensor.of(STACK, "stack"), ggml.BLOCK_TYPES["q8_0"])
    values, blocks = encoded.numpy(), encoded.encoding.parts[ggml.BLOCKS].numpy()

    parts = views.split_rows(encoded, counts)
    joined = views.join_rows(parts, counts, "joined")

    for tensor, own in (*zip(parts, rows, strict=True), (joined, slice(8))):
        np.testing.assert_array_equal(_in_small_tiles(tensor), values[:, own])
        carried = tensor.encoding.parts[ggml.BLOCKS]
        np.testing.assert_array_equal(_in_small_tiles(carried), blocks[:, own])


def test_a_stack_is_made_transposed_reshaped_and_taken_apart():
    stack = views.stacked([Tensor.of(matrix, "one") for matrix in STACK], "stack")

    np.testing.assert_array_equal(_in_small_tiles(stack), STACK)
    np.testing.assert_array_equal(_in_small_tiles(views.transposed(stack)), STACK.swapaxes(1, 2))
    np.testing.assert_array_equal(
        _in_small_tiles(views.reshaped(stack, (32, 48))), STACK.reshape(32, 48)
    )
    np.testing.assert_array_equal([_in_small_tiles(m) for m in views.unstacked(stack)], STACK)


def test_regrouped_columns_keep_their_blocks_and_note_the_order():
    matrix = np.arange(2 * 96, dtype=np.float32).reshape(2, 96)
    encoded = ggml.encode(Tensor.of(matrix, "matrix"), ggml.BLOCK_TYPES["q8_0"])

    moved = views.regrouped(encoded, (2, 3))

    order = [16 * group + column for group in (0, 3, 1, 4, 2, 5) for column in range(16)]
    np.testing.assert_array_equal(moved.numpy(), encoded.numpy()[:, order])
    assert moved.encoding.regrouped == (3, 2)
    assert views.regrouped(moved, (3, 2)).encoding == encoded.encoding
