"""Folders, globs, data sets on the hub, and tables in memory."""

import gzip
import json

import datasets
import pandas
import pyarrow
import pytest

from afinar import InputError
from afinar.data.chat import Chat
from afinar.data.examples import encode_rows
from afinar.data.mixture import packed
from afinar.data.rows import read_rows
from tests.support import hub, tiny
from tests.support.rows import chat


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def folder_of(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def texts(source):
    return "".join(row.text for row in read_rows(source))


def test_a_folder_gives_its_data_files_in_order_and_names_the_others(tmp_path):
    files = {
        "b.csv": b"text\nb\n",
        "a.jsonl": lines("a"),
        "c/d.jsonl.gz": gzip.compress(lines("c")),
    }
    others = {"README.md": b"x", "x.png": b"x", ".git/x.json": b"x", "~$b.xlsx": b"x"}
    rows = read_rows(folder_of(tmp_path, files | others))
    assert [row.text for row in rows] == ["a", "b", "c"]
    assert rows.warnings == [f"{tmp_path}: left out, as not data: README.md, x.png."]
    assert (texts(f"{tmp_path}/*.jsonl"), texts(f"{tmp_path}/**/*.jsonl*")) == ("a", "ac")


def test_a_file_is_no_glob(tmp_path):
    assert (
        texts(folder_of(tmp_path, {"[a].jsonl": lines("x"), "a.jsonl": b""}) / "[a].jsonl") == "x"
    )


def test_a_folder_of_several_splits_is_remarked_on(tmp_path):
    [warning] = read_rows(
        folder_of(tmp_path, {"train.jsonl": lines("a"), "test.jsonl": lines("b")})
    ).warnings
    assert "the splits test and train" in warning


def test_bad_rows_are_listed_with_their_files(tmp_path):
    folder_of(tmp_path, {"a.jsonl": lines("a", ""), "b.jsonl": b"{oops\n"})
    with pytest.raises(InputError, match=r"a.jsonl, line 2: the text is empty\n.*b.jsonl, line 1"):
        read_rows(tmp_path)
    with pytest.raises(InputError, match="no file matches it"):
        read_rows(f"{tmp_path}/*.csv")


def test_short_documents_share_a_row_and_stay_sequences_of_their_own(tmp_path):
    documents = {"a.txt": b"1" * 3, "b.md": b"1" * 5, "c/d.txt": b"1" * 2, "e.txt": b"1" * 12}
    model = Chat(tiny.tokenizer(), [2])
    groups = packed(encode_rows(read_rows(folder_of(tmp_path, documents)), model, 10).groups, 10)
    assert groups.examples.lengths.tolist() == [4, 6, 3, 10, 4]
    assert groups.sizes.tolist() == [2, 1, 1, 1]


CALLS = [[{"function": {"name": "f", "arguments": each}}] for each in ({"x": [1]}, {"y": "a"})]
CONVERSATIONS = [
    [*chat("q"), {"role": "assistant", "content": "", "tool_calls": each}] for each in CALLS
]
RECORDS = [
    {"messages": CONVERSATIONS[0], "system": None},
    {"messages": CONVERSATIONS[1], "system": "s"},
]
TABLES = {
    "list": list,
    "pandas": pandas.DataFrame,
    "arrow": pyarrow.Table.from_pylist,
    "pandas from arrow": lambda records: pyarrow.Table.from_pylist(records).to_pandas(),
    "datasets": lambda records: (
        datasets.Dataset.from_list(records[::-1]).select([1, 0]).with_format("numpy")
    ),
}


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_a_table_in_memory_gives_its_rows(make):
    expected = [CONVERSATIONS[0], [{"role": "system", "content": "s"}, *CONVERSATIONS[1]]]
    assert [row.messages for row in read_rows(make(RECORDS))] == expected


CARD = b"""---
configs:
- config_name: easy
  data_files:
  - {split: train, path: "easy/a-*"}
  - {split: held, path: [easy/b.jsonl]}
- config_name: hard
  data_dir: hard
---
"""


@pytest.fixture
def fake(tmp_path):
    with hub.serving(tmp_path / "cache") as server:
        shards = {f"data/train-0000{i}-of-00002.jsonl": lines(text) for i, text in enumerate("ab")}
        server.publish("owner/named", shards | {"data/test.csv": b"text\nc\n", "README.md": b"Hi"})
        server.publish("owner/named", {"rows.jsonl": lines("old")}, "v1")
        files = {"easy/a-1.jsonl": "a", "easy/b.jsonl": "b", "hard/dev.jsonl": "c"}
        server.publish("owner/card", {"README.md": CARD} | {k: lines(v) for k, v in files.items()})
        yield server


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("owner/named", "ab"),
        ("owner/named:test", "c"),
        ("owner/named@v1", "old"),
        ("owner/card:easy/train", "a"),
        ("owner/card:easy/held", "b"),
        ("hf://datasets/owner/card:hard/validation", "c"),
    ],
)
def test_one_split_of_a_hub_data_set_is_fetched_and_then_cached(fake, source, expected):
    rows = read_rows(source)
    assert "".join(row.text for row in rows) == expected
    assert len(set(fake.downloaded) - {"README.md"}) == len(rows.files)
    fake.fault = "hanging up"
    assert texts(source) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("owner/named:tset", "Did you mean 'test'"),
        ("owner/card", "the subsets easy, hard. Name one .* owner/card:easy/train"),
        ("owner/nothing", "nor a data set on the Hugging Face Hub"),
        ("owner/gated", "is gated"),
    ],
)
def test_a_data_set_that_cannot_be_had_is_refused_with_the_cause(fake, source, cause):
    with pytest.raises(InputError, match=cause):
        read_rows(source)
