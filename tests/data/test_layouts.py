"""Tool calls, reasoning, and the columns that change what a row means."""

import csv
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from afinar import InputError
from afinar.data.rows import Columns, read_rows
from tests.support.rows import CALL, TOOLS, chat, write

[ASKED] = chat("Lamps?")
FUNCTION = CALL["function"]
AS_TEXT = CALL | {"function": FUNCTION | {"arguments": '{"x": 1}'}}
RESULT = {"role": "tool", "content": '{"n": 3}'}
CHOICES = "Big?\n\nA. ant\nB. whale"


def said(content, **more):
    return {"role": "assistant", "content": content} | more


def sharegpt(**turns):
    return [{"from": role, "value": value} for role, value in turns.items()]


CALLED = [ASKED, said("", tool_calls=[CALL]), RESULT, said("3")]
REASONED = [ASKED, said("3", reasoning_content="Hm.")]
LAYOUTS = {
    "openai": ({"messages": [ASKED, said(None, tool_calls=[AS_TEXT]), RESULT, said("3")]}, CALLED),
    "an older openai": (
        {
            "messages": [
                ASKED,
                said(None, function_call=FUNCTION),
                RESULT | {"role": "function"},
                said("3"),
            ]
        },
        CALLED,
    ),
    "sharegpt": (
        {
            "conversations": sharegpt(
                human="Lamps?", function_call=json.dumps(FUNCTION), observation='{"n": 3}', gpt="3"
            )
        },
        CALLED,
    ),
    "sharegpt's text and parallel calls": (
        {
            "conversations": sharegpt(
                human="Lamps?", gpt="Wait.", function_call=json.dumps([FUNCTION] * 2)
            )
        },
        [ASKED, said("Wait.", tool_calls=[CALL] * 2)],
    ),
    "turns in cells": ({"prompt": [ASKED], "completion": CALLED[1:2]}, CALLED[:2]),
    "parts with a value": (
        {
            "messages": chat(
                [{"type": "text", "value": "Lamps?"}],
                [{"type": "thinking", "value": "Hm."}, {"type": "text", "value": "3"}],
            )
        },
        REASONED,
    ),
    "thinking": ({"messages": [ASKED, said("3", thinking="Hm.")]}, REASONED),
    "a column of reasoning": ({"question": "Lamps?", "Reasoning": "Hm.", "answer": "3"}, REASONED),
    "a good label": (
        {"prompt": "a", "completion": "b", "label": True, "images": None},
        chat(*"ab"),
    ),
    "an index": (
        {"question": "Big?", "choices": ["ant", "whale"], "answer": 1},
        chat(CHOICES, "B"),
    ),
    "a choice": (
        {"question": "Big?", "options": {"A": "ant", "B": "whale"}, "answer": "whale"},
        chat(CHOICES, "whale"),
    ),
    "lettered columns": (
        {"question": "Big?", "A": "ant", "B": "whale", "answer": "B"},
        chat(CHOICES, "B"),
    ),
    "small letters": (
        {"question": "Big?", "a": "ant", "b": "whale", "c": None, "answer": "B"},
        chat(CHOICES, "B"),
    ),
    "arc": (
        {
            "question": "Big?",
            "choices": {"text": ["ant", "whale"], "label": ["A", "B"]},
            "answer": "B",
        },
        chat(CHOICES, "B"),
    ),
}


def saved(folder, record):
    """As JSON Lines and Parquet, and as Windows and a spreadsheet save a table of JSON cells."""
    cells = [json.dumps(v) if isinstance(v, list | dict) else v for v in record.values()]
    with (folder / "a.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([record, cells])
    book = openpyxl.Workbook()
    for line in (list(record), cells):
        book.active.append(line)
    book.save(folder / "a.xlsx")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), folder / "a.parquet")
    write(folder / "a.jsonl", [record])
    return sorted(folder.iterdir())


@pytest.mark.parametrize(("record", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_reads_the_same_from_each_format(tmp_path, record, expected):
    around = {"tools": TOOLS, "chat_template_kwargs": {"day": 1}, "enable_thinking": False}
    for path in saved(tmp_path, record | around):
        rows = read_rows(path)
        [row] = rows
        assert (row.messages, row.tools, rows.warnings, rows.labels) == (expected, TOOLS, [], ())
        assert row.arguments == {"day": 1, "enable_thinking": False}


def test_tools_without_their_wrapper_get_it():
    [row] = read_rows([{"messages": chat(*"ab"), "functions": [TOOLS[0]["function"]]}])
    assert row.tools == TOOLS


def test_calls_in_one_table_do_not_gain_each_others_keys(tmp_path):
    given = [{"x": 0}, {"name": "a"}, {}]
    calls = [[{"function": {"name": "f", "arguments": each}}] for each in given]
    records = [{"messages": [ASKED, said(None, tool_calls=each)]} for each in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert [row.messages[1]["tool_calls"] for row in read_rows(tmp_path / "a.parquet")] == calls


PREFERENCES = [
    {"prompt": "a", "chosen": "b", "rejected": "c"},
    {"prompt": "a", "chosen": chat(*"ab"), "rejected": chat(*"ac"), "messages": chat(*"ab")},
    {
        "conversations": sharegpt(human="a"),
        "chosen": sharegpt(gpt="b")[0],
        "rejected": sharegpt(gpt="c")[0],
    },
    {
        "input": {"messages": chat("a")},
        "preferred_output": [said("b")],
        "non_preferred_output": [said("c")],
    },
]


@pytest.mark.parametrize("record", PREFERENCES)
def test_preferences_are_refused_with_two_remedies_that_work(record):
    with pytest.raises(InputError, match=r"--objective dpo.*--completion-column \w+") as caught:
        read_rows([record])
    better = Columns(completion=str(caught.value).split()[-1].removesuffix("."))
    assert [row.messages for row in read_rows([record], better)] == [chat(*"ab")]
    [row] = read_rows([record], Columns(alternatives=("chosen", "rejected")))
    assert row.alternatives == (chat(*"ab"), chat(*"ac"))


PAIR = {"prompt": "a", "completion": "b"}
REFUSED = [
    (PAIR | {"label": False}, "marks the answer as bad"),
    ({"messages": chat(*"ab"), "kto_tag": 0}, "marks the answer as bad"),
    (PAIR | {"images": ["a.jpg"]}, "would not see its images"),
    (
        {"messages": chat([{"type": "image_url"}], [{"type": "text", "text": "b"}])},
        'not text: "image_url"',
    ),
    ({"messages": [ASKED | {"images": ["a.jpg"]}, said("b")]}, "a turn has images"),
    (PAIR | {"completion": 2, "choices": ["x", "y"]}, "no index of 2 choices, which count from 0"),
    (PAIR | {"completion": "1", "choices": ["1", "2"]}, "both a choice and an index"),
    (PAIR | {"reasoning": "on"}, "Name a switch enable_thinking"),
    (PAIR | {"tools": "stock"}, "the tools should be a JSON list"),
    ({"messages": [ASKED, said("b", train="perhaps")]}, 'train is "perhaps"'),
    (
        {"messages": [ASKED, said("", tool_calls=[{"name": "f", "arguments": "{x: 1"}])]},
        "the arguments of f should be a JSON object",
    ),
]


@pytest.mark.parametrize(("record", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_row_that_would_teach_something_else_is_refused_in_each_format(tmp_path, record, cause):
    for path in saved(tmp_path, record):
        with pytest.raises(InputError, match=cause):
            read_rows(path)


def test_a_label_of_0_among_other_classes_marks_no_answer_as_bad():
    rows = read_rows([PAIR | {"label": label} for label in (0, 1, 2)])
    assert (len(rows), rows.warnings) == (3, ["the list: not read: the column 'label'."])


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        (("sentence1", "sentence2"), {}),
        (("Premise", "Hypothesis"), {}),
        (("sentence1", "sentence2"), {"text": "sentence1"}),
        (("q", "passage"), {"text": "q", "pair": "passage"}),
    ],
)
def test_a_classifier_reads_a_pair_of_texts(tmp_path, names, columns):
    for path in saved(tmp_path, dict(zip((*names, "label"), "abc", strict=True))):
        [row] = read_rows(path, Columns("classify", **columns))
        assert (row.text, row.pair, row.label) == ("a", "b", "c")


def test_the_columns_that_are_not_read_are_named():
    rows = read_rows([PAIR | {"id": 1}, PAIR | {"source": "x"}])
    assert rows.warnings == ["the list: not read: the columns 'id', 'source'."]
