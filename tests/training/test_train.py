import json
import shutil

import pytest
import torch
import transformers

import afinar
from tests.support import peers, rows, tiny


@pytest.fixture
def data(tmp_path):
    return rows.colours(tmp_path / "colours.jsonl")


def test_steps_equal_a_plain_torch_loop(base, data, tmp_path):
    """Warm-up, cosine, clipping, weight decay and a last partial batch, all against torch's own."""
    settings = {"data": data, "rank": 4, "alpha": 6, "dtype": "float32", "shuffle": False}
    settings |= {"lr": 0.01, "warmup_steps": 1, "batch_size": 3}
    settings |= {"weight_decay": 0.5, "max_grad_norm": 0.3}
    afinar.train(base, output=tmp_path / "start", steps=1, **settings)  # its one rate is 0
    report = afinar.train(base, output=tmp_path / "end", epochs=2, **settings)

    model, tokenizer = tiny.model().requires_grad_(False), tiny.tokenizer()
    factors = {k: v.requires_grad_() for k, v in tiny.weights(tmp_path / "start").items()}
    optimizer = torch.optim.AdamW(factors.values(), lr=0.01, weight_decay=0.5)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 4)
    losses = []
    for batch in [rows.COLOURS[:3], rows.COLOURS[3:]] * 2:
        weights = {}
        for key in (key for key in factors if "lora_A" in key):
            name = key.removeprefix("base_model.model.").replace(".lora_A", "")
            update = factors[key.replace("lora_A", "lora_B")] @ factors[key]
            weights[name] = model.get_parameter(name) + 1.5 * update
        each = []
        for thing, colour in batch:
            prompt = tokenizer.encode(
                f"<|im_start|>user\nThe {thing}?<|im_end|>\n<|im_start|>assistant\n"
            )
            tokens = torch.tensor(prompt + tokenizer.encode(f"{colour}<|im_end|>"))
            logits = torch.func.functional_call(model, weights, tokens[None]).logits[0]
            each += torch.nn.functional.cross_entropy(logits[:-1], tokens[1:], reduction="none")[
                len(prompt) - 1 :
            ]
        losses.append(torch.stack(each).mean())
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(factors.values(), 0.3)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    assert report.losses == pytest.approx([loss.item() for loss in losses], rel=1e-4)
    torch.testing.assert_close(tiny.weights(tmp_path / "end"), factors, rtol=0, atol=2e-4)


def test_the_seed_decides_the_bytes(base, data, tmp_path):
    def files(name, seed):
        afinar.train(base, data=data, output=tmp_path / name, steps=3, batch_size=2, seed=seed)
        return {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}

    first = files("a", 1)
    assert first == files("b", 1)
    assert first["adapter_model.safetensors"] != files("c", 2)["adapter_model.safetensors"]


def test_a_bare_adapter_finds_its_local_base_from_another_folder(base, data, tmp_path, monkeypatch):
    shutil.copytree(base, tmp_path / "project" / "base")
    monkeypatch.chdir(tmp_path / "project")
    afinar.train("base", data=data, output="adapter", steps=2, lr=0.01)
    monkeypatch.chdir(tmp_path)

    name = "model.layers.1.mlp.up_proj"
    stored = tiny.weights(tmp_path / "project" / "adapter")
    a, b = (stored[f"base_model.model.{name}.lora_{letter}.weight"] for letter in "AB")
    folded = torch.from_numpy(afinar.load("project/adapter")[f"{name}.weight"].numpy())
    torch.testing.assert_close(folded, tiny.weights(base)[f"{name}.weight"] + 2 * b @ a)
    assert str(tmp_path) not in (tmp_path / "project/adapter/afinar.json").read_text()


def test_an_adapter_of_an_adapter_finds_both_bases_and_names_neither_to_peft(base, data, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    afinar.train(base, data=data, output=first, steps=2, lr=0.01)
    report = afinar.train(first, data=data, output=second, steps=2, lr=0.01)
    assert any("For PEFT" in warning for warning in report.warnings)
    assert not json.loads((second / "adapter_config.json").read_text())["base_model_name_or_path"]

    name = "model.layers.1.mlp.up_proj"
    expected = tiny.weights(base)[f"{name}.weight"]
    for stored in map(tiny.weights, (first, second)):
        a, b = (stored[f"base_model.model.{name}.lora_{letter}.weight"] for letter in "AB")
        expected = expected + 2 * b @ a
    torch.testing.assert_close(afinar.to_state_dict(second)[f"{name}.weight"], expected)


def test_a_dry_run_reports_the_plan_and_writes_nothing(base, data, tmp_path, cli):
    words = ("train", base, "--data", data, "-o", tmp_path / "out", "--rank", 2, "--epochs", 3)
    report = cli(*words, "--batch-size", 3, "--dry-run", "--json").json
    per_layer = 2 * (2 * (64 + 64) + 2 * (64 + 16) + 3 * (64 + 96))
    assert (report["steps"], report["trainable_parameters"]) == (6, 2 * per_layer)
    assert not (tmp_path / "out").exists()


def test_a_diverging_run_stops_and_writes_nothing(base, data, tmp_path, cli):
    done = cli("train", base, "--data", data, "-o", tmp_path / "out", "--steps", 9, "--lr", 1e30)
    assert done.status == 1
    assert "lower --lr" in done.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", 1, "--epochs", 1], "--steps: cannot be given together"),
        (["--rank", 0], "--rank: should be greater than 0"),
        (["--lr-min", 1], "--lr-min: is above"),
        (["--max-length", 999], "context of 256"),
    ],
)
def test_bad_options(base, data, tmp_path, cli, flags, message):
    done = cli("train", base, "--data", data, "-o", tmp_path / "out", *flags)
    assert done.status == 2
    assert message in done.err


@pytest.mark.peer
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_the_adapter_loads_in_peft_with_equal_logits(data, tmp_path, model_type):
    peft = peers.library("peft")
    base = tiny.save(tiny.model(model_type), tmp_path / "base")
    afinar.train(base, data=data, output=tmp_path / "adapter", steps=5, lr=0.01, rank=4, alpha=6)
    afinar.save(tmp_path / "adapter", tmp_path / "folded")

    live = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(
        tiny.logits(tmp_path / "folded"), tiny.logits(live), rtol=0, atol=1e-4
    )
    assert not torch.allclose(tiny.logits(base), tiny.logits(live), atol=0.1)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 4
