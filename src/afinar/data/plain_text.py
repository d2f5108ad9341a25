"""A text file with no columns: a text on each line, or one running text in pieces."""

import re
from collections.abc import Iterator

from afinar.data.contents import Row
from afinar.data.decoding import TextFile
from afinar.data.records import Record

_PIECE = 1 << 16
_LAST_WORD_END = re.compile(r".*[^\W\d_](?= \w)", re.DOTALL)


def text_lines(source: TextFile) -> Iterator[Record]:
    with source.open() as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield Record(f"line {number}", {"text": line.removesuffix("\n")})


def text_pieces(source: TextFile) -> Iterator[Row]:
    """Pieces end where a word does, since no token crosses from there into the next word."""
    line = 1
    with source.open() as file:
        text = file.read(_PIECE)
        while more := file.read(_PIECE):
            word = _LAST_WORD_END.match(text)
            end = word.end() if word else len(text)
            yield Row([], f"{source.path}, line {line}", text[:end], continued=True)
            line, text = line + text.count("\n", 0, end), text[end:] + more
    if text.strip() or line > 1:
        yield Row([], f"{source.path}, line {line}", text)
