"""GRPO's advantages, samples and messages. Its loss is held to TRL's in test_trl.py."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import afinar
from afinar.errors import InputError
from afinar.objectives.grpo import advantages, token_weights
from tests.support import rows, tiny
from tests.support.networks import overhear

PROMPTS = [{"prompt": f"The {thing}?", "letter": thing[1]} for thing, _ in rows.COLOURS]
SMALL = {"objective": "grpo", "data": PROMPTS, "max_tokens": 6, "samples": 4, "dtype": "float32"}


def letters(completion, row):
    return completion.count(row["letter"])


def test_advantages_worked_by_hand():
    rewards = np.ma.masked_invalid([[1, 0, 0, 0], [3, 3, 3, 3], [2, np.nan, 0, 1]])
    expected = [[1.4997, -0.4999, -0.4999, -0.4999], [0] * 4, [0.9999, 0, -0.9999, 0]]
    np.testing.assert_allclose(advantages(rewards, "group"), expected, atol=1e-4)
    np.testing.assert_allclose(advantages(rewards, "none")[0], [0.75, -0.25, -0.25, -0.25])


@pytest.mark.parametrize(("name", "expected"), [("grpo", 0), ("dapo", 0.5), ("dr_grpo", 0.25)])
def test_normalisations_worked_by_hand(name, expected):
    lengths, gains = np.array([[1, 3]]), np.array([[1, -1]])
    assert (-gains * lengths * token_weights(lengths, name, 4)).sum() == pytest.approx(expected)


def test_samples_come_from_the_adapter_as_it_is_in_each_step(monkeypatch, tmp_path, base):
    """Validation takes the likeliest tokens, so PEFT must write the same with the last weights."""
    heard = overhear(monkeypatch)
    report = afinar.train(
        base, output=tmp_path / "out", reward=letters, validation=PROMPTS, steps=2, lr=0.03, **SMALL
    )
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "out"
    )
    rewards = []
    for row, (prompt, [answer]) in zip(PROMPTS, heard[-1], strict=True):
        written = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        assert written[0].tolist() == prompt + answer
        rewards.append(letters(tiny.tokenizer().decode(answer, skip_special_tokens=True), row))
    assert heard[-1] != heard[0]
    assert report.validation_loss_after == pytest.approx(-np.mean(rewards))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_step_follows_the_policy_gradient_at_the_samples_temperature(
    monkeypatch, tmp_path, family
):
    heard, model = overhear(monkeypatch), tiny.model(family, final_logit_softcapping=2.0)
    afinar.train(
        tiny.save(model, tmp_path / "base"),
        output=tmp_path / "out",
        reward=lambda completion: len(completion),
        full=True,
        optimizer="sgd",
        lr=1,
        max_grad_norm=0,
        steps=1,
        **SMALL | {"temperature": 0.7, "loss_type": "dr_grpo"},
    )
    for prompt, answers in heard[0]:
        texts = [tiny.tokenizer().decode(answer).removesuffix("<|im_end|>") for answer in answers]
        rewards = np.array([*map(len, texts)])
        for answer, gain in zip(answers, rewards - rewards.mean(), strict=True):
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] / 0.7
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
            (loss * gain / (16 * 6)).backward()
    for name, weight in tiny.weights(tmp_path / "out").items():
        start = model.get_parameter(name)
        assert (start - weight - start.grad).norm() <= 1e-3 * start.grad.norm() + 1e-6, name


def test_the_command_shows_samples_and_says_when_rewards_never_differ(cli, tmp_path, base):
    data = rows.write(tmp_path / "a.jsonl", [{"prompt": "\x1b[2JThe sky?", "completion": "azure"}])
    (tmp_path / "r.py").write_text("def tenth(): return 0.1")
    flags = ("--objective", "grpo", "--reward", "match", f"{tmp_path}/r.py:tenth", "--steps", 2)
    flags += ("--reward-weights", "1,3", "--samples", 3, "--max-tokens", 4)
    done = cli("train", base, "--data", data, "-o", tmp_path / "out", *flags)
    assert "Step 1 asked '\\x1b[2JThe sky?'\n  reward 0.3: " in done.err
    assert "In 2 of 2 steps no prompt's answers differed in reward" in done.err
    record = json.loads((tmp_path / "out" / "metrics.jsonl").read_text().splitlines()[0])
    expected = {"reward": 0.3, "reward_match": 0, "reward_tenth": 0.1, "length": 4, "varied": 0}
    assert {name: record[name] for name in expected} == pytest.approx(expected)
    assert not any(
        w.any() for name, w in tiny.weights(tmp_path / "out").items() if "lora_B" in name
    )


def test_a_reward_that_fails_names_its_row(tmp_path, base):
    with pytest.raises(InputError, match=r"row \d: <lambda> failed: KeyError: 'absent'"):
        afinar.train(base, output=tmp_path / "out", reward=lambda row: row["absent"], **SMALL)


def test_a_prompt_that_leaves_no_room_is_dropped_and_an_answer_ends_at_the_limit(
    monkeypatch, tmp_path, base
):
    heard, data = overhear(monkeypatch), [PROMPTS[0], PROMPTS[0] | {"prompt": tiny.TEXT}]
    options = SMALL | {"data": data, "max_tokens": 50, "max_length": 20}
    assert afinar.train(base, output=tmp_path / "out", reward=letters, **options).rows_dropped == 1
    [[(prompt, answers)]] = heard
    assert max(map(len, answers)) == 20 - len(prompt)
