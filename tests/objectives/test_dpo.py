"""DPO's loss and gradient, against its formula on transformers and PEFT."""

import copy
import json
import math
import signal

import peft
import pytest
import torch
import transformers

import afinar
from afinar.nn.network import Network
from tests.support import processes, rows, tiny

PAIRS = [
    {"prompt": f"The {thing}?", "chosen": colour, "rejected": tiny.TEXT[: 7 * n + 3]}
    for n, (thing, colour) in enumerate(rows.COLOURS)
]
EXACT = {"objective": "dpo", "dtype": "float32", "optimizer": "sgd", "schedule": "constant"}


@pytest.fixture
def data(tmp_path):
    return rows.write(tmp_path / "pairs.jsonl", PAIRS)


def log_probability(model, pair, answer):
    tokenizer = tiny.tokenizer()
    asked = rows.chat(pair["prompt"])
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    tokens = torch.tensor(prompt + tokenizer.encode(pair[answer] + "<|im_end|>"))
    logs = model(tokens[None]).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    return logs.gather(1, tokens[len(prompt) :, None]).sum()


def by_hand(model, beta, lr, steps):
    """Each step's loss, accuracy and margin, under plain gradient descent."""
    reference, figures = copy.deepcopy(model.eval()), []
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr)
    for _ in range(steps):
        ratios = [
            [
                log_probability(model, p, a) - log_probability(reference, p, a).detach()
                for p in PAIRS
            ]
            for a in ("chosen", "rejected")
        ]
        margins = beta * (torch.stack(ratios[0]) - torch.stack(ratios[1]))
        loss = (1 + (-margins).exp()).log().mean()
        figures.append([loss.item(), (margins > 0).float().mean().item(), margins.mean().item()])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return figures


def logged(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [[record[name] for name in ("loss", "accuracy", "margin")] for record in records]


# GPT-2 has dropout, which must be off. Gemma 2's soft cap makes each answer a padded row.
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_a_continued_adapter_is_its_own_reference(tmp_path, data, family):
    base = tiny.save(tiny.model(family), tmp_path / "base")
    config = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules="all-linear", init_lora_weights=False
    )
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    theirs.save_pretrained(tmp_path / "first")
    settings = EXACT | {"beta": 0.3, "lr": 0.002, "steps": 3, "max_grad_norm": 0}
    afinar.train(base, data=data, adapter=tmp_path / "first", output=tmp_path / "out", **settings)

    expected = by_hand(theirs, 0.3, 0.002, 3)
    assert expected[0][0] == pytest.approx(math.log(2)) and expected[2][0] < 0.6  # noqa: PT018
    torch.testing.assert_close(logged(tmp_path / "out"), expected, rtol=1e-3, atol=1e-4)
    theirs.save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(tiny.weights(tmp_path / "out"), tiny.weights(tmp_path / "theirs"))


def test_all_weights_can_be_trained_and_beta_is_a_tenth(tmp_path, base, data):
    settings = EXACT | {"lr": 0.003, "steps": 3, "max_grad_norm": 0, "full": True}
    afinar.train(base, data=data, output=tmp_path / "out", **settings)
    expected = by_hand(tiny.model(), 0.1, 0.003, 3)
    torch.testing.assert_close(logged(tmp_path / "out"), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_sharded_processes_resume_with_the_reference_that_they_began_with(
    cli, tmp_path, base, data
):
    words = ("train", base, "--data", data, "--objective", "dpo", "--dtype", "float32", "--json")
    words += ("--steps", 4, "--batch-size", 3, "--rank", 3, "--optimizer", "sgd", "--lr", 0.05)
    words += ("--validation", data, "--validate-every", 1, "--device", "cpu", "--resume")
    stop = processes.Signal(signal.SIGTERM, step=2)
    processes.run(2, *words, "-o", tmp_path / "several", "--shard", prepare=stop)
    resumed = processes.run(2, *words, "-o", tmp_path / "several", "--shard")[0]
    one = cli(*words, "-o", tmp_path / "one").json
    assert "Resuming after step 2" in resumed.err
    for key in ("losses", "metrics", "validation_losses", "validation_metrics"):
        torch.testing.assert_close(resumed.json[key], one[key], rtol=1e-3, atol=1e-5)


def test_the_command_shows_the_held_out_accuracy(cli, tmp_path, base, data):
    flags = ("--objective", "dpo", "--validation", data, "--steps", 5, "--lr", 0.003)
    printed = cli("train", base, "--data", data, "-o", tmp_path / "out", *flags).out
    assert "5 steps over 4 rows" in printed
    assert "validation loss 0.693 before" in printed
    assert "validation accuracy 0.000 before, 1.000 after" in printed


def test_a_pairs_prompt_is_run_once_and_the_reference_only_in_the_first_epoch(
    monkeypatch, tmp_path, base, data
):
    seen, hidden = [], Network.hidden

    def counting(self, pack):
        seen.append((torch.is_grad_enabled(), tiny.tokenizer().decode(pack.tokens)))
        return hidden(self, pack)

    monkeypatch.setattr(Network, "hidden", counting)
    afinar.train(base, data=data, output=tmp_path / "out", objective="dpo", epochs=3)
    assert [trains for trains, _ in seen] == [False, True, True, True]
    assert {text.count(" sky?") for _, text in seen} == {1}


def test_eval_gives_the_share_of_pairs_whose_chosen_answer_is_likelier(base, tmp_path):
    pairs = [*PAIRS, PAIRS[3] | {"chosen": PAIRS[3]["rejected"], "rejected": "B"}]
    model = tiny.model()
    wins = [
        log_probability(model, p, "chosen") > log_probability(model, p, "rejected") for p in pairs
    ]
    [result] = afinar.evaluate(base, data=pairs, metric="choice").models
    assert result.scores[0].metrics["choice"] == pytest.approx(float(sum(wins)) / 5)
    assert 0 < sum(wins) < 5


def test_in_the_default_arithmetic_a_network_that_has_hardly_moved_has_no_margin(tmp_path, base):
    """In bytes, the least change draws new rounding errors, which add up over an answer."""
    long = [pair | {"chosen": tiny.TEXT[9:200], "rejected": tiny.TEXT[:150]} for pair in PAIRS]
    settings = {"objective": "dpo", "beta": 1, "lr": 1e-6, "steps": 5, "batch_size": 1}
    report = afinar.train(base, data=long, output=tmp_path / "out", **settings)
    assert report.losses == pytest.approx([math.log(2)] * 5, abs=0.02)
