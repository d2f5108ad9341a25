"""Opening a text file, perhaps gzipped, in the encoding that was named or that chardet finds."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from afinar import limits
from afinar.data.records import reading_with
from afinar.errors import InputError

_BLOCK = 1 << 20
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # as Python escapes it
_AROUND_HIGH_BYTES = re.compile(rb"(?:.{0,32}[\x80-\xff])+.{0,32}")
"""What tells one code page from another. Much ASCII beside it would only dilute that."""
_WESTERN = "Windows-1252"
_WESTERN_LEAD = 0.03
"""Added to chardet's confidence in Windows-1252. Without it, a line or two of Western text is
now and then taken for another code page."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    is_guess: bool = False

    @staticmethod
    def at(path: Path, encoding: str | None = None) -> "TextFile":
        with _opened(path, "rb") as file:
            limit = limits.expansion(path.stat().st_size)
            while isinstance(file, gzip.GzipFile) and file.read(_BLOCK):
                limit.check(file.tell(), path)
        if encoding:
            return TextFile(path, encoding)
        if (sample := _unlike_utf8(path)) is None:
            return TextFile(path, "utf-8")
        encoding = _detected(sample, path)
        return TextFile(path, encoding, is_guess=not encoding.lower().startswith("utf"))

    @property
    def warnings(self) -> list[str]:
        warning = f"{self.path} is not UTF-8, and was read as {self.encoding}. See --encoding."
        return [warning] if self.is_guess else []

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Past any byte order mark. Every kind of line ending is read as a newline."""
        try:
            with _opened(self.path, "rt", encoding=self.encoding) as file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
        except UnicodeError:
            raise InputError(
                f"{self.path} is cut off, or is not all {self.encoding} text. Save it as UTF-8, or "
                "name its --encoding."
            ) from None


def check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is not a text encoding, such as utf-8 or cp1250.") from None
    return name


@contextmanager
def _opened(path: Path, mode: str, **settings: str) -> Iterator[IO[Any]]:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    try:
        with opener(path, mode, **settings) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}.") from None


def _unlike_utf8(path: Path) -> bytes | None:
    """A sample that shows a file not to be UTF-8. UTF-16 may show it only by its NULs."""
    decoder, line, wide = codecs.getincrementaldecoder("utf-8")("surrogateescape"), 1, 0
    with _opened(path, "rb") as file:
        if b"\0" in (block := file.read(_BLOCK)):
            return bytes(block)
        while text := decoder.decode(block, final=len(block) < _BLOCK):
            bad = [] if text.isascii() else [found.start() for found in _BAD_BYTE.finditer(text)]
            wide += len(text) - len(text.encode("ascii", "ignore")) - len(bad)
            if len(bad) > wide:
                return b" ".join(_AROUND_HIGH_BYTES.findall(block))
            if bad:  # any code page would garble the characters that are right
                line += text.count("\n", 0, bad[0])
                raise InputError(
                    f"{path}, line {line}: some bytes are not UTF-8, though most of the text is. "
                    "Correct them, or name the file's --encoding."
                )
            line, block = line + text.count("\n"), file.read(_BLOCK)
    return None


def _detected(sample: bytes, path: Path) -> str:
    with reading_with("chardet", path, "text") as chardet:
        found = chardet.detect_all(
            sample,
            ignore_threshold=True,
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            max_bytes=len(sample),
            prefer_superset=True,
        )
    best = max(found, key=lambda f: f["confidence"] + _WESTERN_LEAD * (f["encoding"] == _WESTERN))
    if best["encoding"] is None:
        raise InputError(
            f"{path} is not text; nor a spreadsheet or Parquet. If it is text, name its --encoding."
        )
    return str(best["encoding"])
