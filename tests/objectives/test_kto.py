"""Rows for KTO. Its loss is held to TRL's in test_trl.py."""

import pytest

import afinar
from afinar.errors import InputError
from tests.support.rows import chat

GOOD = {"prompt": "The sky?", "completion": "blue", "label": True}


def shown(base, data, **options):
    first = afinar.train(base, data=data, objective="kto", preview=True, **options).preview.first
    return [(each.label, [span.text for span in each.spans if span.trained]) for each in first]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ([GOOD, GOOD | {"completion": "red", "label": False}], {}),
        ([GOOD | {"label": "TRUE"}, GOOD | {"completion": "red", "label": 0}], {}),
        (
            [
                {"messages": chat("a", "b", "c", text), "kto_tag": text == "blue"}
                for text in ("blue", "red")
            ],
            {},
        ),
        (
            [
                {"prompt": "a", "completion": text, "liked": text == "blue"}
                for text in ("blue", "red")
            ],
            {"label_column": "liked"},
        ),
        ([{"prompt": "a", "chosen": "blue", "rejected": "red"}] * 2, {}),
    ],
)
def test_only_the_last_answer_is_judged_in_any_layout(base, data, options):
    assert shown(base, data, **options)[:2] == [
        ("good", ["blue<|im_end|>"]),
        ("bad", ["red<|im_end|>"]),
    ]


@pytest.mark.parametrize(
    ("row", "objective", "cause"),
    [
        (GOOD | {"label": "so-so"}, "kto", 'the label is "so-so", not true or false'),
        (GOOD | {"label": None}, "kto", "the label is null"),
        ({"prompt": "a", "completion": "b"}, "kto", "no 'label' among the columns"),
        ({"text": "a", "label": True}, "kto", "plain text has no answer"),
        (GOOD | {"label": False}, "sft", "--objective kto"),
        (GOOD, "dpo", "--objective kto"),
    ],
)
def test_rows_that_do_not_suit_are_refused(base, row, objective, cause):
    with pytest.raises(InputError, match=cause):
        afinar.train(base, data=[row, row], objective=objective, preview=True)


def test_the_weight_that_would_balance_the_labels_is_named(base):
    data = [GOOD] + [GOOD | {"label": False}] * 4
    [warning] = afinar.train(base, data=data, objective="kto", preview=True).warnings
    assert "--desirable-weight 4 would balance" in warning
    assert not afinar.train(
        base, data=data, objective="kto", preview=True, desirable_weight=4
    ).warnings
