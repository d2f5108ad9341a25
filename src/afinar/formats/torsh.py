"""ToRSh's TORSH_V1 files: a count, then each tensor's name, shape and float32 data."""

import math
from pathlib import Path

from afinar import limits
from afinar.checkpoint import Checkpoint
from afinar.checkpoint.dtypes import FLOAT32
from afinar.errors import InputError
from afinar.storage.disk import InputFile
from afinar.wording import counted

_MAGIC = b"TORSH_V1"
_LONGEST_NAME = 1 << 16


def recognises(start: bytes) -> bool:
    return start.startswith(_MAGIC)


def read(path: Path) -> Checkpoint:
    file = InputFile(path)
    position = len(_MAGIC)

    def take(count: int) -> bytes:
        nonlocal position
        position += count
        if position > file.size:
            raise InputError(f"{path} is truncated. Download or copy it again.")
        return file.read(position - count, count)

    def number(most: int = 2**32) -> int:
        if (value := int.from_bytes(take(4), "little")) > most:
            raise InputError(f"{path} is corrupt at byte {position - 4:,}.")
        return value

    tensors = {}
    limits.TENSORS.check(tensor_count := number(), path)
    for _ in range(tensor_count):
        name = take(number(_LONGEST_NAME)).decode(errors="replace")
        shape = tuple(number() for _ in range(number(limits.AXES.most)))
        if (count := number()) != math.prod(shape):
            raise InputError(
                f"{path} is corrupt: {name} has {counted(count, 'value')} for {list(shape)}."
            )
        if name in tensors:
            raise InputError(f"{path} is corrupt: it has two tensors named {name}.")
        tensors[name] = file.tensor(name, position, shape, FLOAT32)
        position += tensors[name].nbytes
    return Checkpoint(tensors, sources=frozenset({path}))
