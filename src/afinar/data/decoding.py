"""Opening a text file in whichever encoding people's programs saved it."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from afinar import limits
from afinar.errors import InputError

WINDOWS = "cp1252"

_BLOCK = 1 << 20
_ESCAPED = re.compile("[\udc80-\udcff]+")  # bytes that are not UTF-8, as Python escapes them
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has no unassigned bytes, no words wholly of accented letters (as Cyrillic or Chinese
# would seem), and no Š, Ž or Ÿ after a small letter (as Mac Roman's ä, é and ü would seem).
_NOT_WESTERN = re.compile(
    "[\udc81\udc8d\udc8f\udc90\udc9d]|[\udcc0-\udcff][\udca1-\udcff]{3}"
    "|[a-z][\udc87\udc88\udc8a\udc8e\udc9f]"
)


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @staticmethod
    def at(path: Path) -> "TextFile":
        with _opened(path, "rb") as file:
            encoding: str = json.detect_encoding(file.read(4))
            limit = limits.expansion(path.stat().st_size)
            while isinstance(file, gzip.GzipFile) and file.read(_BLOCK):
                limit.check(file.tell(), path)
        if encoding.startswith("utf-8") and not _is_utf8(path):
            _check_western(path)
            encoding = WINDOWS
        return TextFile(path, encoding)

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Every kind of line ending is read as a newline."""
        try:
            with _opened(self.path, "rt", encoding=self.encoding) as file:
                yield file
        except UnicodeError:
            raise InputError(f"{self.path} is cut off, or is not text. Save it as UTF-8.") from None


@contextmanager
def _opened(path: Path, mode: str, **settings: str) -> Iterator[IO[Any]]:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    try:
        with opener(path, mode, **settings) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}.") from None


def _is_utf8(path: Path) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    with _opened(path, "rb") as file:
        try:
            while block := file.read(_BLOCK):
                decoder.decode(block)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return False
    return True


def _check_western(path: Path) -> None:
    """Almost any bytes decode as Windows-1252, so look for signs that they are something else."""
    first_bad = first_good = 0
    with _opened(path, "rt", encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if _NOT_WESTERN.search(line):
                raise InputError(
                    f"{path}, line {number}: the text is not UTF-8, UTF-16 or Windows-1252. "
                    "Save the file as UTF-8."
                )
            if not first_bad and _ESCAPED.search(line):
                first_bad = number
            if not first_good and _DECODED.search(line):
                first_good = number
            if first_bad and first_good:
                raise InputError(
                    f"{path}, line {first_bad}: some bytes are not UTF-8, though line {first_good} "
                    "has UTF-8 characters. Correct them, or save the whole file as UTF-8."
                )
