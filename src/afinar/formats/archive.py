"""Zip archives, which is what .pt, .npz and .keras files are.

zipfile reads them. Writing is by hand, because zipfile takes one entry's bytes after another, and
here every entry has its offset before any thread has computed it.
"""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from afinar import limits
from afinar.checkpoint import Array, DType, Tensor
from afinar.checkpoint.dtypes import UINT8
from afinar.checkpoint.scheduler import parallel_map
from afinar.checkpoint.views import whole
from afinar.errors import InputError
from afinar.storage.disk import FilePlan, InputFile, Piece, Window

MAGIC = b"PK\x03\x04"
LONGEST_COMMENT = 0xFFFF

_ALIGNMENT = 64
_CHECKSUM_CHUNK = 1 << 20
_ZIP64_VERSION, _UTF8_NAMES, _JANUARY_1980 = 45, 0x800, 0x21
_IN_ZIP64_FIELD = 0xFFFFFFFF
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile unpacks the others without bound
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    RuntimeError,
    OSError,
    OverflowError,
)


class Archive:
    def __init__(self, path: Path) -> None:
        self.file = InputFile(path)
        try:
            self._zip = zipfile.ZipFile(io.BufferedReader(Window(self.file)))
        except _DAMAGE:
            raise InputError(
                f"{path} is truncated or corrupt: it starts as a zip archive, and has no valid "
                "list of contents at its end. Download or copy it again."
            ) from None
        self.entries = {entry.filename: entry for entry in self._zip.infolist()}
        self.comment = self._zip.comment
        unpacked = sum(entry.file_size for entry in self.entries.values())
        limits.expansion(self.file.size).check(unpacked, path)
        for name, entry in self.entries.items():
            if entry.compress_type not in _METHODS:
                raise InputError(f"{path} has {name} compressed, and not by deflate. Zip it again.")
            if not 0 <= entry.header_offset < self.file.size:
                raise InputError(f"{path} is corrupt at {name}.")

    def read_small(self, name: str) -> bytes:
        """All of an entry that holds no weights."""
        limits.HEADER.check(size := self.entries[name].file_size, f"{name} in {self.file.path}")
        return self.read(name, size)

    def read(self, name: str, count: int, offset: int = 0) -> bytes:
        """Up to `count` bytes: fewer at the end of the entry."""
        try:
            with self._zip.open(name) as entry:
                entry.seek(offset)
                content = entry.read(count)
        except _DAMAGE as error:
            self.file.check_unchanged()
            raise InputError(f"{self.file.path} is corrupt at {name}: {error}.") from None
        self.file.check_unchanged()
        return content

    def start(self, name: str) -> int | None:
        """Where an entry's bytes lie in the file; None if they are compressed."""
        entry = self.entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            return None
        header = self.file.read(entry.header_offset, 30)
        if len(header) < 30 or not header.startswith(MAGIC):
            raise InputError(f"{self.file.path} is corrupt at {name}.")
        return entry.header_offset + 30 + int(sum(struct.unpack("<HH", header[26:])))

    def tensor(
        self, name: str, entry: str, offset: int, shape: tuple[int, ...], dtype: DType
    ) -> Tensor:
        """The row-major tensor at `offset` of an entry. A compressed one is inflated whole."""
        label = f"Tensor {name} in {self.file.path}"
        nbytes = math.prod(shape) * dtype.itemsize
        misfit = InputError(f"{label} is corrupt: {entry} does not hold all of its data.")
        if entry not in self.entries or offset + nbytes > self.entries[entry].file_size:
            raise misfit
        if (start := self.start(entry)) is not None:
            return self.file.tensor(name, start + offset, shape, dtype)

        def inflate() -> Array:
            if len(data := self.read(entry, nbytes, offset)) < nbytes:
                raise misfit
            return np.frombuffer(data, dtype).reshape(shape)

        return whole(shape, dtype, inflate, label)


@dataclass(frozen=True)
class _Entry:
    name: bytes
    header_offset: int
    start: int
    size: int

    def local_header(self, checksum: int) -> bytes:
        sizes = struct.pack("<HHQQ", 1, 16, self.size, self.size)
        padding = self.start - self.header_offset - _local_header_size(self.name)
        extra = sizes + struct.pack("<2sH", b"FB", padding) + bytes(padding)  # as torch pads
        return MAGIC + self._fields(checksum, extra) + self.name + extra

    def directory_header(self, checksum: int) -> bytes:
        extra = struct.pack("<HHQQQ", 1, 24, self.size, self.size, self.header_offset)
        start = struct.pack("<4sH", b"PK\x01\x02", _ZIP64_VERSION)
        place = struct.pack("<10xI", _IN_ZIP64_FIELD)
        return start + self._fields(checksum, extra) + place + self.name + extra

    def _fields(self, checksum: int, extra: bytes) -> bytes:
        method = (_ZIP64_VERSION, _UTF8_NAMES, zipfile.ZIP_STORED, 0, _JANUARY_1980)
        sizes = (_IN_ZIP64_FIELD, _IN_ZIP64_FIELD, len(self.name), len(extra))
        return struct.pack("<5H3I2H", *method, checksum, *sizes)


def plan(contents: Mapping[str, FilePlan], comment: bytes = b"") -> FilePlan:
    """An uncompressed archive with aligned entries. It is always Zip64, so any size takes the
    same path."""
    entries: list[_Entry] = []
    pieces: list[tuple[int, Piece]] = []
    end = 0
    for name, content in contents.items():
        start = end + _local_header_size(name.encode())
        start += -start % _ALIGNMENT
        entries.append(_Entry(name.encode(), end, start, content.size))
        pieces += [(start + offset, piece) for offset, piece in content.pieces]
        end = start + content.size

    def seal(written: InputFile) -> Iterator[tuple[int, bytes]]:
        checksums = parallel_map(lambda entry: _checksum(written, entry), entries)
        for entry, checksum in zip(entries, checksums, strict=True):
            yield entry.header_offset, entry.local_header(checksum)
        yield end, _directory(entries, checksums, end, comment)

    return FilePlan(end + len(_directory(entries, [0] * len(entries), end, comment)), pieces, seal)


def _local_header_size(name: bytes) -> int:
    return 30 + len(name) + 20 + 4  # the fixed part, the Zip64 field, and the padding's own header


def _checksum(file: InputFile, entry: _Entry) -> int:
    checksum = 0
    for done in range(0, entry.size, _CHECKSUM_CHUNK):
        chunk = file.array(entry.start + done, min(_CHECKSUM_CHUNK, entry.size - done), UINT8)
        checksum = zlib.crc32(chunk.data, checksum)
    return checksum


def _directory(entries: list[_Entry], checksums: list[int], offset: int, comment: bytes) -> bytes:
    listing = b"".join(map(_Entry.directory_header, entries, checksums))
    count, size = len(entries), len(listing)
    versions = (_ZIP64_VERSION, _ZIP64_VERSION)
    short = (min(count, 0xFFFF), min(count, 0xFFFF), size, min(offset, _IN_ZIP64_FIELD))
    return b"".join(
        (
            listing,
            struct.pack("<4sQ2H8x4Q", b"PK\x06\x06", 44, *versions, count, count, size, offset),
            struct.pack("<4s4xQI", b"PK\x06\x07", offset + size, 1),
            struct.pack("<4s4x2H2IH", b"PK\x05\x06", *short, len(comment)),
            comment,
        )
    )
