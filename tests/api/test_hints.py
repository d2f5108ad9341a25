"""What an error says of an option that is another tool's, mistyped or huge."""

import re

import numpy as np
import pytest

import afinar
from afinar.api import hints
from afinar.api.commands import COMMANDS
from afinar.cli.command import arguments_of, command_named


@pytest.mark.parametrize(
    ("command", "flag", "expected"),
    [
        ("train", "--learning-rate", " Did you mean '--lr'?"),
        ("train", "--learning_rate=1e-4", " Did you mean '--lr'?"),
        ("train", "--lora-r", " Did you mean '--rank'?"),
        ("train", "--lora_alpha", " Did you mean '--alpha'?"),
        ("train", "--max_steps", " Did you mean '--steps'?"),
        ("train", "--iters", " Did you mean '--steps'?"),
        ("train", "--eval_steps", " Did you mean '--validate-every'?"),
        ("train", "--sequence-len", " Did you mean '--max-length'?"),
        ("train", "--dataset_name", " Did you mean '--data'?"),
        ("train", "--model", " Give MODEL with no flag."),
        ("train", "--model_name_or_path", " Give MODEL with no flag."),
        ("train", "--wandb", " Give --report-to the value wandb."),
        ("train", "--bf16", " Give --dtype the value bfloat16."),
        ("train", "--gradient-accumulation-steps", " --batch-size counts the rows of a whole .*"),
        ("train", "--adapter-path", " The --output is where .*"),
        ("generate", "--adapter-path", r" Name the MODEL as BASE\+ADAPTER."),
        ("merge", "--base-model", " Did you mean '--base'?"),
        ("train", "--weight_decay", " Did you mean '--weight-decay'?"),
        ("train", "--batchsize", " Did you mean '--batch-size'?"),
        ("train", "--rnak", " Did you mean '--rank'?"),
        ("train", "--epoch", " Did you mean '--epochs'?"),
        ("train", "--min-length", ""),
        ("train", "--save-total-limit", ""),
        ("train", "--neftune-noise-alpha", ""),
        ("train", "--num-workers", ""),
        ("train", "--beta1", ""),
        ("generate", "--min-tokens", ""),
        ("generate", "--top-a", ""),
        ("quantize", "--wandb", ""),
        ("quantize", "--lora-r", ""),
    ],
)
def test_a_flag_gets_the_right_hint_or_none(cli, command, flag, expected):
    done = cli(command, flag)
    said = done.err.splitlines()[0].removeprefix(f"afinar: {flag.split('=')[0]}")
    assert done.status == 2
    assert re.fullmatch(" is not expected here." + expected.replace("?", r"\?"), said)


def test_all_of_another_tools_flags_are_answered_at_once(cli):
    done = cli("train", "--model", "m", "--train", "--data", "d", "--iters", 600)
    assert re.findall(r"(--\w+) is not expected here. \w", done.err) == [
        *("--model", "--train", "--iters")
    ]


def test_python_gets_the_same_hints_in_its_own_spelling():
    with pytest.raises(afinar.InputError) as caught:
        afinar.train("m", data=__file__, output="o", lora_r=8, warmup_ratio=0.1)
    assert str(caught.value).splitlines() == [
        "lora_r: is not an option here. Did you mean 'rank'?",
        "warmup_ratio: is not an option here. warmup_steps takes a number of steps.",
    ]


def test_every_hint_names_options_that_exist():
    known = {a.name for word in COMMANDS for a in arguments_of(command_named(word), False)}
    named = {*hints._THEIR_NAMES, *re.findall(r"{(\w+)}", "".join(hints._ADVICE.values()))}
    assert named - known == set()


HUGE = {
    "text": "a line of text " * 10_000,
    "lines": "prompt,answer\n" * 10_000,
    "rows": [{"prompt": "p" * 500, "answer": [1] * 50}] * 5000,
    "array": np.zeros((30, 30)),
    "bytes": b"x" * 100_000,
}


@pytest.mark.parametrize("kind", HUGE)
@pytest.mark.parametrize(
    "call",
    [
        lambda huge: afinar.load([huge]),
        lambda huge: afinar.inspect(huge),
        lambda huge: afinar.merge(["a", "b"], method=huge),
        lambda huge: afinar.train("m", data=__file__, output="o", lr=huge),
        lambda huge: afinar.save({"x": [1.0]}, "o", max_shard_size=huge),
        lambda huge: afinar.quantize({"x": [1.0]}, huge),
        lambda huge: afinar.quantize({"x": [1.0]}, "q4_0", imatrix=huge),
    ],
)
def test_an_error_never_repeats_a_huge_argument(call, kind):
    with pytest.raises(afinar.InputError) as caught:
        call(HUGE[kind])
    assert len(str(caught.value)) < 1000
