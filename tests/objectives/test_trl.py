"""Three steps of each objective beside TRL's trainer. The same losses and the same weights after
plain gradient descent mean the same gradients, and not only where the network is its reference."""

import json
from pathlib import Path

import pytest
import torch

import afinar
from tests.support import peers, rows, tiny
from tests.support.networks import overhear

pytestmark = pytest.mark.peer

STEPS, SAMPLES, MAX_TOKENS = 3, 4, 12
PAIRS = [
    {"prompt": f"The {thing}?", "chosen": colour, "rejected": tiny.TEXT[: 7 * n + 3]}
    for n, (thing, colour) in enumerate(rows.COLOURS)
]
ROWS = {
    "kto": [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair, side in zip(PAIRS, ("chosen", "rejected", "chosen", "chosen"), strict=True)
    ],
    "distill": [{"prompt": pair["prompt"], "completion": pair["rejected"]} for pair in PAIRS],
    "grpo": [{"prompt": pair["prompt"]} for pair in PAIRS],
}
GRPO = {"samples": SAMPLES, "max_tokens": MAX_TOKENS, "reward_weights": [1, 0.5]}
THEIR_GRPO = {
    "num_generations": SAMPLES,
    "max_completion_length": MAX_TOKENS,
    "reward_weights": [1, 0.5],
    "per_device_train_batch_size": SAMPLES * len(PAIRS),
    "shuffle_dataset": False,
}


def both(objective, lr, **settings):
    return objective, lr, settings, settings


def grpo(**settings):
    return "grpo", 0.02, GRPO | settings, THEIR_GRPO | settings


CASES = {
    "dpo": both("dpo", 0.005, beta=0.2),
    "ipo": both("dpo", 0.0002, loss_type="ipo", beta=0.4),
    "robust": both("dpo", 0.005, loss_type="robust", label_smoothing=0.2),
    "dpo with sft": (
        *("dpo", 0.005, {"sft_weight": 0.3}),
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]},
    ),
    "orpo": both("orpo", 0.005, beta=0.7),
    "simpo": (
        *("simpo", 0.005, {"gamma": 0.8, "label_smoothing": 0.1, "sft_weight": 0.2}),
        {
            "loss_type": "simpo",
            "beta": 2,
            "simpo_gamma": 0.8,
            "label_smoothing": 0.1,
            "cpo_alpha": 0.2,
        },
    ),
    "kto": both("kto", 0.05, desirable_weight=1.3, undesirable_weight=0.6),
    **{
        f"distill at {beta}": ("distill", 0.02, {"beta": beta}, {"beta": beta, "lmbda": 0})
        for beta in (0, 0.3, 1)
    },
    "dapo": grpo(temperature=0.7),
    "grpo with a reference": grpo(loss_type="grpo", beta=0.3, scale_rewards="batch"),
    "dr_grpo": grpo(loss_type="dr_grpo", scale_rewards="none"),
}


def letters(completion):
    return completion.count("e")


def evenness(completion):
    return None if "z" in completion else len(completion) % 2


def as_trl_takes(row, objective):
    """TRL would train the newline that follows an end token, so it is given the text or tokens."""
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(
        rows.chat(row["prompt"]), add_generation_prompt=True, tokenize=False
    )
    if objective != "distill":
        return row | {"prompt": prompt}
    asked, answer = tokenizer.encode(prompt), tokenizer.encode(row["completion"] + "<|im_end|>")
    return {"prompt": prompt, "input_ids": asked + answer, "labels": [-100] * len(asked) + answer}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, base, adapter):
    folder, cases, reports = tmp_path_factory.mktemp("runs"), [], {}
    teacher = tiny.save(tiny.model(seed=5, hidden_size=96), folder / "teacher")
    for name, (objective, lr, ours, theirs) in CASES.items():
        data = ROWS.get(objective, PAIRS)
        ours = ours | {
            "distill": {"teacher": teacher},
            "grpo": {"reward": [letters, evenness]},
        }.get(objective, {})
        with pytest.MonkeyPatch.context() as monkeypatch:
            heard = overhear(monkeypatch)
            reports[name] = afinar.train(
                base,
                data=data,
                adapter=adapter,
                output=folder / name,
                objective=objective,
                lr=lr,
                steps=STEPS,
                optimizer="sgd",
                schedule="constant",
                dtype="float32",
                max_grad_norm=0,
                shuffle=False,
                **ours,
            )
        settings = {"learning_rate": lr, "max_steps": STEPS, "per_device_train_batch_size": 4}
        cases.append(
            {
                "objective": objective,
                "base": base,
                "adapter": adapter,
                "settings": settings | theirs,
            }
            | {"rows": [as_trl_takes(row, objective) for row in data]}
            | {"output": folder / f"{name} by TRL"}
            | ({"teacher": teacher} if objective == "distill" else {})
            | ({"samples": heard} if heard else {})
        )
    (folder / "cases.json").write_text(json.dumps(cases, default=str))
    peers.run_peer("python", Path(__file__).with_name("run_trl.py"), folder / "cases.json")
    return folder, reports


@pytest.mark.parametrize("name", CASES)
def test_the_losses_and_the_trained_weights_are_trls(runs, adapter, name):
    folder, reports = runs
    losses = json.loads((folder / f"{name} by TRL" / "losses.json").read_text())
    assert reports[name].losses == pytest.approx(losses, rel=1e-3, abs=1e-5)

    start = tiny.weights(adapter)
    ours, theirs = (
        torch.cat([(weights[key] - start[key]).ravel() for key in start])
        for weights in map(tiny.weights, (folder / name, folder / f"{name} by TRL"))
    )
    assert theirs.norm() > 1e-3
    assert (ours - theirs).norm() < 2e-3 * theirs.norm()
