"""Rows with several answers to one prompt."""

import json

import pytest

import afinar
from afinar.data.chat import Chat
from afinar.data.examples import encode_rows
from afinar.data.rows import Columns, read_rows

PAIRS = Columns(alternatives=("chosen", "rejected"))
ASKED = {"role": "user", "content": "Colour?"}
RED, BLUE = ({"role": "assistant", "content": text} for text in ("red", "blue sky"))
LAYOUTS = {
    "texts": {"prompt": "Colour?", "chosen": "red", "rejected": "blue sky"},
    "a question": {"Question": "Colour?", "Chosen": "red", "rejected": "blue sky", "system": ""},
    "turns": {"prompt": [ASKED], "chosen": [RED], "rejected": [BLUE]},
    "conversations": {"chosen": [ASKED, RED], "rejected": [ASKED, BLUE]},
    "a repeated prompt": {"prompt": "Colour?", "chosen": [ASKED, RED], "rejected": [ASKED, BLUE]},
    "cells of JSON": {"chosen": json.dumps([ASKED, RED]), "rejected": json.dumps([ASKED, BLUE])},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Colour?"}],
        "chosen": {"from": "gpt", "value": "red"},
        "rejected": {"from": "gpt", "value": "blue sky"},
    },
}


def read(tmp_path, *records):
    path = tmp_path / "pairs.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return read_rows(path, PAIRS)


@pytest.mark.parametrize("record", LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_the_same_pair(tmp_path, record):
    [row] = read(tmp_path, record)
    assert row.alternatives == ([ASKED, RED], [ASKED, BLUE])


def test_an_answer_that_is_json_stays_text(tmp_path):
    [row] = read(tmp_path, {"prompt": "Colour?", "chosen": '{"a": 1}', "rejected": "[]"})
    assert [turns[-1]["content"] for turns in row.alternatives] == ['{"a": 1}', "[]"]


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": [ASKED, BLUE, ASKED, RED], "rejected": [ASKED, BLUE, ASKED, BLUE]},
        LAYOUTS["texts"] | {"history": [["Colour?", "blue sky"]]},
    ],
)
def test_only_the_answers_that_differ_are_supervised(tmp_path, base, record):
    chat = Chat.of(afinar.load(base))
    examples = encode_rows(read(tmp_path, record), chat, 200).examples
    answers = [chat.tokenizer.decode(each.tokens[each.supervised]) for each in examples]
    assert answers == ["red<|im_end|>", "blue sky<|im_end|>"]
    assert all(chat.tokenizer.decode(each.tokens).count("Colour?") == 2 for each in examples)


def test_a_pair_is_dropped_or_selected_whole(tmp_path, base):
    chat = Chat.of(afinar.load(base))
    prompts = ["red", "green " * 50, "the fox"]
    records = [{"prompt": each, "chosen": f"{each}!", "rejected": "no"} for each in prompts]
    data = encode_rows(read(tmp_path, *records), chat, 40)
    assert (len(data.groups), data.dropped) == (2, 1)
    assert data.groups.lengths.tolist() == data.examples.lengths.reshape(2, 2).sum(1).tolist()
    turned = data.groups.select([1, 0]).examples
    answers = [chat.tokenizer.decode(each.tokens[each.supervised][:-1]) for each in turned]
    assert answers == ["the fox!", "no", "red!", "no"]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "Colour?", "chosen": "red"}, "no 'rejected' among the columns"),
        ({"chosen": "red", "rejected": "blue"}, "chosen and rejected have no prompt"),
        ({"prompt": "Colour?", "chosen": "red", "rejected": " "}, "the rejected answer is empty"),
        ({"prompt": "Colour?", "chosen": [], "rejected": "no"}, "the chosen answer is empty"),
        (
            {"chosen": [ASKED, RED], "rejected": [ASKED | {"content": "Size?"}, BLUE]},
            "do not answer the same prompt",
        ),
        (LAYOUTS["conversations"] | {"prompt": "Size?"}, "the prompt is not the one"),
    ],
)
def test_a_bad_pair_is_named(tmp_path, record, cause):
    with pytest.raises(afinar.InputError, match=cause):
        read(tmp_path, record)
