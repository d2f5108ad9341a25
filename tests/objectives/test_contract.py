"""What every objective must do, by being in the table."""

import signal

import pytest
import torch

import afinar
from afinar.objectives.table import OBJECTIVES
from tests.support import processes, rows, tiny

PAIRS = [
    {"prompt": f"The {thing}?", "chosen": colour, "rejected": tiny.TEXT[: 7 * n + 3]}
    for n, (thing, colour) in enumerate(rows.COLOURS)
]
NAMES = [name for name, entry in OBJECTIVES.items() if entry.task == "generate" and name != "sft"]
each_objective = pytest.mark.parametrize("name", [*NAMES, "distill on policy"])


@pytest.fixture
def words(name, tmp_path, base, fine_tunes):
    """Four steps of three rows, which are two epochs."""
    objective = name.split()[0]
    reads_pairs = OBJECTIVES[objective].rows != "answers"
    data = (
        rows.write(tmp_path / "a.jsonl", PAIRS)
        if reads_pairs
        else rows.uneven(tmp_path / "a.jsonl", 4)
    )
    (tmp_path / "reward.py").write_text("def es(completion): return sum(map(ord, completion)) % 7")
    own = {
        "distill": ["--teacher", fine_tunes[0]],
        "distill on policy": ["--teacher", fine_tunes[0], "--on-policy", 0.5, "--max-tokens", 6],
        "grpo": [
            "--reward",
            f"{tmp_path}/reward.py:es",
            "--samples",
            3,
            "--max-tokens",
            6,
            "--beta",
            0.1,
        ],
    }
    return [
        *("train", base, "--data", data, "--objective", objective, *own.get(name, ())),
        *("--steps", 4, "--batch-size", 3, "--rank", 3, "--device", "cpu", "--json"),
        *("--validation", data, "--validate-every", 2),
    ]


@each_objective
def test_a_resumed_run_on_a_base_in_nf4_ends_with_the_same_bytes(cli, monkeypatch, tmp_path, words):
    words += ["--quantize-base", "nf4", "--lr", 0.01, "--checkpoint-every", 1, "--resume"]
    whole = cli(*words, "-o", tmp_path / "whole").json
    assert whole["validation_losses"]["4"] != whole["validation_losses"]["0"]

    def interrupt(self, task):
        if self._history.steps == 3:
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr("afinar.training.loop._Run.report", interrupt)
        assert cli(*words, "-o", tmp_path / "broken").status == 130
    assert "Resuming after step 3" in cli(*words, "-o", tmp_path / "broken").err
    for file in ("adapter_model.safetensors", "metrics.jsonl"):
        assert (tmp_path / "broken" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()


EXACT = ["--dtype", "float32", "--optimizer", "sgd", "--lr", 0.02]


@each_objective
def test_how_a_batch_is_split_changes_nothing(cli, monkeypatch, tmp_path, words):
    together = cli(*words, *EXACT, "-o", tmp_path / "together").json
    monkeypatch.setattr("afinar.training.memory._CPU_TOKENS", 1)
    apart = cli(*words, *EXACT, "-o", tmp_path / "apart").json
    for key in ("losses", "validation_losses"):
        torch.testing.assert_close(apart[key], together[key], rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(*(tiny.weights(tmp_path / each) for each in ("apart", "together")))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["kto", "distill on policy", "grpo"]
)  # those that exchange results
def test_two_processes_train_as_one_does(cli, tmp_path, words):
    several = processes.run(2, *words, *EXACT, "-o", tmp_path / "several")[0].json
    one = cli(*words, *EXACT, "-o", tmp_path / "one").json
    for key in ("losses", "validation_losses"):
        torch.testing.assert_close(several[key], one[key], rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(*(tiny.weights(tmp_path / each) for each in ("several", "one")))


@pytest.mark.parametrize(
    ("given", "rate"),
    [
        ({"objective": "dpo"}, 5e-5),
        ({"objective": "dpo", "lr": 2e-4}, 2e-4),
        ({"objective": "orpo"}, 2e-4),
    ],
)
def test_an_objective_has_its_own_rate_unless_one_is_given(tmp_path, base, given, rate):
    rates = []
    afinar.train(
        base,
        data=PAIRS,
        output=tmp_path / "out",
        callbacks=[lambda history: rates.extend(history.rates)],
        **given,
    )
    assert rates == [rate]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--beta 0.2", "--beta: has no effect on the objective sft"),
        ("--objective dpo --task classify", "is for language models"),
        ("--objective dpo --completion-column chosen", "the answers are in the columns"),
        ("--objective dpo --beta 0", "must be above 0"),
        ("--objective dpo --loss-type dapo", "for dpo is one of sigmoid, ipo, robust"),
        ("--objective dpo --label-smoothing 0.1", "unless the loss type is robust"),
        ("--objective orpo --loss-type ipo", "has no effect on the objective orpo"),
        ("--objective kto --batch-size 1", "at least 2 for kto"),
        ("--objective distill", "--teacher: is required"),
        ("--objective distill --teacher a --beta 2", "at most 1"),
        ("--objective distill --teacher a b --teacher-weights 1", "has 1 for 2"),
        ("--objective distill --teacher a --max-tokens 9", "unless some steps are on policy"),
        ("--objective distill --teacher a --on-policy 1 --label-share 0.5", "student's own"),
        ("--objective grpo", "--reward: is required"),
        ("--objective grpo --reward numbers", "Did you mean 'number'"),
        ("--objective grpo --reward number", "the expected answer has no number"),
        ("--objective grpo --reward match --samples 1", "greater than or equal to 2"),
        ("", "Train on them with --objective dpo"),
    ],
)
def test_options_that_do_not_suit_are_refused(cli, tmp_path, base, flags, cause):
    data = rows.write(tmp_path / "pairs.jsonl", PAIRS)
    assert cause in cli("train", base, "--data", data, "-o", tmp_path / "out", *flags.split()).err
