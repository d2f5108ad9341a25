"""Distillation's loss and gradient, against its formula on transformers' logits."""

import copy

import pytest
import torch

import afinar
from afinar.errors import InputError, OptionError
from afinar.nn.network import Network
from afinar.objectives.divergence import Divergence
from tests.support import rows, tiny
from tests.support.networks import overhear

ROWS = [{"prompt": f"The {thing}?", "completion": colour} for thing, colour in rows.COLOURS]
EXACT = {"objective": "distill", "dtype": "float32", "optimizer": "sgd", "schedule": "constant"}
EXACT |= {"max_grad_norm": 0, "lr": 0.01, "full": True}


@pytest.mark.parametrize(("beta", "expected"), [(0, 0.3681), (1, 0.5108), (0.5, 0.1017)])
def test_divergences_worked_by_hand(beta, expected):
    """At a half the mixture is (0.7, 0.3), from which the KLs are 0.1163 and 0.0872."""
    teacher = torch.tensor([[0.9, 0.1]]).log()
    figures, _ = Divergence(beta, 1, 0)(torch.zeros(1, 2), teacher, torch.tensor([0]))
    assert figures.tolist() == pytest.approx([expected] * 2, abs=1e-4)


def sequences():
    tokenizer = tiny.tokenizer()
    for row in ROWS:
        asked = tokenizer.apply_chat_template(rows.chat(row["prompt"]), add_generation_prompt=True)
        yield asked["input_ids"], tokenizer.encode(row["completion"] + "<|im_end|>")


def by_hand(student, teachers, weights, steps, beta=0, temperature=1, label_share=0):
    """Each step's loss. `steps` has each one's prompts and answers."""
    optimizer, losses = torch.optim.SGD(student.parameters(), EXACT["lr"]), []
    for step in steps:

        def logits(model, step=step):
            return torch.cat(
                [model(torch.tensor([a + b])).logits[0, len(a) - 1 : -1] for a, b in step]
            )

        own, width = logits(student), tiny.VOCABULARY
        taught = sum(
            w * logits(t).detach()[:, :width] for t, w in zip(teachers, weights, strict=True)
        )
        p, q = ((x / temperature).softmax(1) for x in (taught / sum(weights), own[:, :width]))
        m = {0: q, 1: p}.get(beta, beta * p + (1 - beta) * q)
        forward, reverse = ((x * (x / m).log()).sum(1).mean() for x in (p, q))
        apart = {0: forward, 1: reverse}.get(beta, beta * forward + (1 - beta) * reverse)
        labels = torch.nn.functional.cross_entropy(
            own, torch.tensor([t for _, b in step for t in b])
        )
        loss = (1 - label_share) * temperature**2 * apart + label_share * labels
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("family", "padding", "settings"),
    [
        ("llama", 0, {"temperature": 2, "label_share": 0.3}),
        ("llama", 16, {"beta": 1, "label_share": 0.2}),
        ("gemma2", 0, {"beta": 0.3, "temperature": 0.7}),
    ],
)
def test_all_weights_learn_from_two_teachers_with_other_padding(
    monkeypatch, tmp_path, family, padding, settings
):
    monkeypatch.setattr("afinar.objectives.divergence.chunks", lambda hidden, _: hidden.chunk(3))
    student = tiny.model(family, vocab_size=tiny.VOCABULARY + padding)
    teachers = [tiny.model("qwen2", 1, hidden_size=96), tiny.model("llama", 2, vocab_size=352)]
    folders = [tiny.save(model, tmp_path / str(i)) for i, model in enumerate([student, *teachers])]
    report = afinar.train(
        folders[0],
        data=ROWS,
        output=tmp_path / "out",
        teacher=folders[1:],
        teacher_weights=[3, 1],
        steps=2,
        **EXACT | settings,
    )
    start = copy.deepcopy(student.state_dict())
    expected = by_hand(student, teachers, [3, 1], [[*sequences()]] * 2, **settings)
    assert report.losses == pytest.approx(expected, rel=1e-4)
    for name, weight in tiny.weights(tmp_path / "out").items():
        moved = student.state_dict()[name] - start[name]
        assert (weight - start[name] - moved).norm() <= 0.01 * moved.norm() + 1e-6, name


def test_prompts_alone_serve_when_the_student_writes_every_answer(monkeypatch, tmp_path, base):
    heard, teacher = overhear(monkeypatch), tiny.model(seed=4)
    report = afinar.train(
        base,
        data=[{"prompt": row["prompt"]} for row in ROWS],
        output=tmp_path / "out",
        teacher=tiny.save(teacher, tmp_path / "teacher"),
        **EXACT | {"on_policy": 1, "max_tokens": 5, "steps": 2, "beta": 1},
    )
    steps = [[(prompt, answer) for prompt, [answer] in step] for step in heard]
    assert sorted(prompt for prompt, _ in steps[0]) == sorted(prompt for prompt, _ in sequences())
    assert report.losses == pytest.approx(by_hand(tiny.model(), [teacher], [1], steps, 1), rel=1e-4)


@pytest.mark.parametrize(("free", "runs"), [(10**12, 1), (100, 3)])
def test_a_teacher_runs_once_where_its_results_fit(
    cli, monkeypatch, tmp_path, base, fine_tunes, free, runs
):
    graded, hidden = [], Network.hidden
    monkeypatch.setattr(
        Network, "hidden", lambda self, pack: graded.append(bool(self.lora)) or hidden(self, pack)
    )
    monkeypatch.setattr("afinar.objectives.remembering._free_bytes", lambda: free)
    flags = ("--objective", "distill", "--teacher", fine_tunes[0], "--epochs", 3)
    done = cli(
        "train", base, "--data", rows.colours(tmp_path / "a.jsonl"), "-o", tmp_path / "out", *flags
    )
    assert (graded.count(False), graded.count(True)) == (runs, 3)
    assert ("The teacher is run on each row every time" in done.err) == (runs > 1)


def test_a_teacher_that_cannot_serve_is_refused(tmp_path, base):
    def train(teacher, data=ROWS, output=tmp_path / "out", **options):
        afinar.train(
            base, data=data, output=output, objective="distill", teacher=teacher, **options
        )

    with pytest.raises(InputError, match=r"another vocabulary: token \d+ is"):
        train(tiny.save(tiny.model(), tmp_path / "a", tiny.tokenizer(tiny.TEXT[::-1])))
    short = tiny.save(tiny.model(max_position_embeddings=8), tmp_path / "b")
    with pytest.raises(InputError, match="reads 8 tokens"):
        train(short)
    with pytest.raises(OptionError, match="needs prompts"):
        train(base, [{"text": tiny.TEXT}], on_policy=0.5)
    teacher = tiny.save(tiny.model(), tmp_path / "c")
    with pytest.raises(InputError, match="input"):
        train(teacher, output=teacher, force=True)
