import json

import pytest

from afinar import InputError
from afinar.data.rows import Columns, read_rows
from tests.support.rows import chat, write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_layout_and_encoding_gives_the_same_conversation(tmp_path, encoding):
    messages = chat("¿Qué?\u2028", "007")
    rows = [
        {"messages": messages},
        {"prompt": "¿Qué?\u2028", "completion": "007"},
        {"prompt": messages[:1], "completion": messages[1:]},
    ]
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "rows").write_bytes(text.encode(encoding))
    assert [row.messages for row in read_rows(tmp_path / "rows")] == [messages] * 3


def test_named_columns(tmp_path):
    path = write(tmp_path / "rows", [{"q": "Who?", "a": "Me", "prompt": "no", "completion": "no"}])
    assert next(iter(read_rows(path, Columns(prompt="q", completion="a")))).messages == chat(
        "Who?", "Me"
    )


def test_every_bad_row_is_named_by_its_line(tmp_path):
    rows = [
        {"prompt": "fine", "completion": "fine"},
        {"promt": "a", "completion": "b"},
        {"prompt": "a", "completion": None},
        {"messages": chat("no answer")},
        {"messages": [{"role": "bot", "content": "a"}]},
        {"prompt": "\ud83d", "completion": "b"},
    ]
    path = write(tmp_path / "rows", rows)
    path.write_text(path.read_text() + "{oops\n")
    with pytest.raises(InputError) as caught:
        read_rows(path)
    causes = [
        "Did you mean 'promt'",
        "null",
        "no assistant answer",
        "'bot'",
        "half of",
        "not a JSON object",
    ]
    lines = str(caught.value).splitlines()[1:]
    for number, (line, cause) in enumerate(zip(lines, causes, strict=True), 2):
        assert line.startswith(f"  line {number}: ")
        assert cause in line
