import pytest

from afinar.errors import InputError
from afinar.storage import protobuf
from afinar.storage.disk import InputFile

# Worked by hand: 1 is the varint 300, 2 is "hi", 3 is four bytes, and 16 has a tag of two bytes.
MESSAGE = bytes.fromhex("08ac02 12026869 1d0000803f 800107")


def in_a_file(path, content):
    path.write_bytes(content)
    return protobuf.Message(protobuf.FileSource(InputFile(path)), 0, len(content))


def test_a_message_reads_the_same_in_memory_and_in_a_file(tmp_path):
    assert protobuf.decode(MESSAGE, "it") == [(1, 300), (2, b"hi"), (3, b"\0\0\x80\x3f"), (16, 7)]
    message = in_a_file(tmp_path / "it", MESSAGE)
    assert (message.integer(1), message.text(2), message.integer(16)) == (300, "hi", 7)


@pytest.mark.parametrize("damaged", ["08ac", "120568", "1d0000", "0001", "0b00", "08" + "ff" * 11])
def test_damage_is_refused_by_name(damaged, tmp_path):
    with pytest.raises(InputError, match="it is truncated or corrupt"):
        protobuf.decode(bytes.fromhex(damaged), "it")
    with pytest.raises(InputError, match="it is truncated or corrupt"):
        in_a_file(tmp_path / "it", bytes.fromhex(damaged)).having(1)
