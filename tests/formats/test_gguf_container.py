import struct

import gguf
import numpy as np
import pytest

from afinar import InputError, progress
from afinar.architectures.metadata import plain
from afinar.checkpoint import Tensor
from afinar.formats.gguf import container
from afinar.storage.disk import write_files

Kind = gguf.GGMLQuantizationType
VALUES = np.random.default_rng(0).standard_normal((3, 64), np.float32)


def written(path, tensors, *, tokens=("a", "", "ñ"), **settings):
    """A file from the gguf package's writer. A tensor is given as its array and its type."""
    writer = gguf.GGUFWriter(path, "anything", **settings)
    writer.add_custom_alignment(64)
    writer.add_array("words", list(tokens))
    writer.add_array("numbers", [1, -2])
    writer.add_float32("epsilon", 1e-5)
    writer.add_bool("flag", True)
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def sample(tmp_path):
    tensors = {kind.name: (gguf.quantize(VALUES, kind), kind) for kind in (Kind.F16, Kind.Q8_0)}
    return written(tmp_path / "sample.gguf", tensors)


def test_the_gguf_packages_file_is_read(sample):
    metadata, tensors = container.read(sample)

    assert {key: plain(value) for key, value in metadata.items()} == {
        "general.architecture": "anything",
        "general.alignment": 64,
        "words": ["a", "", "ñ"],
        "numbers": [1, -2],
        "epsilon": 1e-5,
        "flag": True,
    }
    for kind in (Kind.F16, Kind.Q8_0):
        expected = gguf.dequantize(gguf.quantize(VALUES, kind), kind)
        np.testing.assert_array_equal(tensors[kind.name].numpy(), expected)


def test_the_gguf_package_reads_our_file(sample, tmp_path):
    metadata, tensors = container.read(sample)
    del metadata["general.alignment"]
    tensors = {"odd": Tensor.of(VALUES[0, :5], "odd"), **tensors}
    plan = container.plan(metadata | {"list": ["x", "é"]}, tensors)

    with progress.task("Writing", plan.size, "bytes") as task:
        write_files([(tmp_path / "copy.gguf", plan)], task)

    copy = gguf.GGUFReader(tmp_path / "copy.gguf")
    found = [copy.fields[key].contents() for key in ("words", "list", "numbers", "flag")]
    assert found == [["a", "", "ñ"], ["x", "é"], [1, -2], True]
    expected = [VALUES[0, :5], VALUES.astype(np.float16), gguf.quantize(VALUES, Kind.Q8_0)]
    np.testing.assert_equal([tensor.data for tensor in copy.tensors], expected)


def test_strings_are_found_across_megabytes_whatever_they_hold(tmp_path):
    decoys = ["", "\0", "a\0b", "\1" + "\0" * 7 + "x", "y" * 256, "z" * 300_000]
    tokens = [f"{number}{'é' * (number % 100)}" for number in range(20_000)]
    tokens[::500] = (decoys * 7)[:40]

    metadata, _ = container.read(written(tmp_path / "large.gguf", {}, tokens=tokens))

    words = metadata["words"]
    assert (list(words), metadata["flag"]) == (tokens, True)
    assert (len(words), words[-1], words[499:502]) == (20_000, tokens[-1], tokens[499:502])


def test_every_ggml_type_is_listed_with_its_size(tmp_path):
    kinds = [kind for kind in Kind if gguf.GGML_QUANT_SIZES[kind][0] > 1 and kind != Kind.Q8_1]
    blocks = {k: np.zeros(gguf.quant_shape_to_byte_shape((2, 256), k), np.uint8) for k in kinds}

    path = written(tmp_path / "all.gguf", {k.name.lower(): (blocks[k], k) for k in kinds})

    _, tensors = container.read(path)
    assert [(t.stored_as, t.shape, t.nbytes) for t in tensors.values()] == [
        (kind.name.lower(), (2, 256), blocks[kind].nbytes) for kind in kinds
    ]


def patched(path, after, skip, content):
    data = bytearray(path.read_bytes())
    start = data.index(after) + len(after) + skip
    data[start : start + len(content)] = content
    path.write_bytes(data)
    return path


def test_a_type_of_the_future_is_listed(sample):
    _, tensors = container.read(patched(sample, b"F16", 20, struct.pack("<I", 999)))

    assert (tensors["F16"].stored_as, tensors["F16"].nbytes) == ("type 999", 3 * 64 * 2)


@pytest.mark.parametrize(
    ("after", "skip", "content", "message"),
    [
        (b"GGUF", 0, b"\0\0\0\3", "little-endian"),
        (b"GGUF", 4, b"\xff" * 8, "truncated or corrupt"),
        (b"words", 8, struct.pack("<Q", 1 << 40), "truncated or corrupt"),
        (b"words", 16, b"\xff" * 8, "truncated or corrupt"),
        (b"words", 4, b"\x09", "value of type 9"),
        (b"epsilon", -7, b"numbers", "two keys named 'numbers'"),
        (b"alignment", 4, b"\x30", "alignment is 48"),
        (b"F16", 0, b"\x09", "9 axes"),
        (b"F16", 12, struct.pack("<Q", 1 << 50), "is truncated: tensor F16"),
        (b"Q8_0", 4, b"\x21", "whole number of q8_0 blocks"),
        (b"Q8_0", 24, b"\x01", "not aligned"),
        (b"Q8_0", 24, bytes(8), "overlap"),
    ],
)
def test_each_kind_of_damage_is_named(after, skip, content, message, sample):
    with pytest.raises(InputError, match=message):
        container.read(patched(sample, after, skip, content))


def test_a_file_cut_anywhere_is_refused(sample):
    data, last = sample.read_bytes(), gguf.GGUFReader(sample).tensors[-1]
    for length in range(last.data_offset + last.n_bytes - 1, 0, -7):
        sample.write_bytes(data[:length])
        with pytest.raises(InputError, match="truncated"):
            container.read(sample)


def test_a_split_file_is_read_through_its_first_part(tmp_path):
    tensors = {"first": (VALUES, Kind.F32), "second": (-VALUES, Kind.F32)}
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "anything", split_max_tensors=1)
    for name, (array, _) in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second = sorted(tmp_path.iterdir())

    np.testing.assert_array_equal(container.read(first)[1]["second"].numpy(), -VALUES)
    with pytest.raises(InputError, match="part 2 of 2"):
        container.read(second)
    second.unlink()
    with pytest.raises(InputError, match=f"missing:\n  {second.name}"):
        container.read(first)
