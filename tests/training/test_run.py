"""A run of `afinar train`: its rates, validation, memory, logs and checkpoints."""

import json
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import afinar
from afinar.cli.curve import loss_curve
from afinar.data.splitting import Splitting
from afinar.data.store import Example, Groups
from afinar.training.memory import MicroBatches, plan_micro_batches
from tests.support import processes, rows, tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def data(tmp_path):
    return rows.uneven(tmp_path / "rows.jsonl")


@pytest.fixture
def train(cli, base, data, tmp_path):
    def run(*flags, output="out", model=base):
        return cli("train", model, "--data", data, "-o", tmp_path / output, "--rank", 2, *flags)

    return run


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        (["--schedule", "cosine", "--lr-min", 0.002], [8, 6.5, 3.5]),
        (["--schedule", "linear", "--warmup-steps", 1], [0, 8, 4]),
        (["--schedule", "constant", "--warmup-steps", 2], [0, 4, 8]),
        (["--schedule", "step"], [8, 0.8, 0.08]),
        (["--schedule", "step", "--decay-every", 2, "--decay-factor", 0.5], [8, 8, 4]),
    ],
)
def test_schedules_by_name(train, tmp_path, flags, rates):
    assert train("--steps", 3, "--lr", 0.008, "--batch-size", 1, *flags).status == 0
    assert [1000 * record["lr"] for record in metrics(tmp_path / "out")] == pytest.approx(rates)


def test_sgd_lora_plus_and_clipping_set_the_length_of_a_step(train, tmp_path):
    def moved(*flags):
        train("--steps", 1, "--optimizer", "sgd", "--lr", 0.1, "--force", *flags)
        factors = [w.ravel() for k, w in tiny.weights(tmp_path / "out").items() if "lora_B" in k]
        return torch.cat(factors).norm().item()  # B starts at zero, so A has no gradient yet

    assert moved("--max-grad-norm", 0.5, "--lora-plus", 4) == pytest.approx(0.1 * 0.5 * 4, 1e-4)
    assert moved("--max-grad-norm", 0) == pytest.approx(
        0.1 * metrics(tmp_path / "out")[0]["grad_norm"], 1e-4
    )


def test_validation_stops_early_and_the_best_weights_are_written(train, base, tmp_path):
    held_out = rows.colours(tmp_path / "held-out.jsonl")
    flags = ("--steps", 60, "--lr", 0.01, "--dtype", "float32", "--validation", held_out)
    flags += ("--validate-every", 2, "--patience", 2, "--keep-best", "--tensorboard")
    report = train(*flags, "--json").json
    curve = {int(step): loss for step, loss in report["validation_losses"].items()}
    assert 0 < report["kept_step"] == min(curve, key=curve.get) == report["steps"] - 4
    assert report["stopped_early"]

    scored = afinar.evaluate([base, tmp_path / "out"], data=held_out).models
    assert [report["validation_loss_before"], report["validation_loss_after"]] == pytest.approx(
        [model.scores[0].loss for model in scored], rel=1e-4
    )
    logged = metrics(tmp_path / "out")
    assert [record["loss"] for record in logged[1:]] == report["losses"]
    assert {r["step"]: r["validation_loss"] for r in logged if "validation_loss" in r} == curve
    board = EventAccumulator(str(tmp_path / "out.tensorboard")).Reload()
    assert {e.step: e.value for e in board.Scalars("validation_loss")} == pytest.approx(curve)


def test_rows_that_are_held_out_are_not_trained_on(train):
    whole = train("--json", "--dtype", "float32").json
    report = train("--json", "--dtype", "float32", "--validation-split", 0.3, "--force").json
    assert (report["rows"], report["validation_rows"]) == (5, 2)
    assert report["tokens"] < whole["tokens"]
    assert min(pair := (report["losses"][0], report["validation_loss_before"])) < whole["losses"][0]
    assert whole["losses"][0] < max(pair)


def test_the_curve():
    lines = loss_curve([3.0, 2.0, 1.0, 1.0], {0: 3.0, 4: 2.0})
    assert lines[0].startswith("3.000 ┤●")
    assert lines[7].startswith("1.000 ┤" + " " * 26)
    assert lines[4][-1] == "●"
    assert lines[8].endswith("step 4")
    assert len(lines[4]) == len(lines[8]) == 67


@pytest.mark.parametrize(
    ("room", "expected"),
    [(20_000, (512, False)), (4_000, (256, False)), (1_000, (1, False)), (999, (256, True))],
)
def test_micro_batches_shrink_before_activations_are_recomputed(room, expected):
    def activation_bytes(tokens, recompute):
        return tokens * (2 if recompute else 10)

    best, cpu = MicroBatches(512, False), torch.device("cpu")
    assert plan_micro_batches(activation_bytes, room, 100, best, cpu) == expected


@pytest.mark.parametrize(
    ("flags", "recomputes"),
    [("", False), ("--quantize-base nf4", True), ("--quantize-base nf4 --max-memory 1GB", False)],
)
def test_a_large_base_in_nf4_recomputes_unless_a_limit_is_given(
    base, tmp_path, cli, monkeypatch, flags, recomputes
):
    monkeypatch.setattr("afinar.training.memory._NF4_ACTIVATIONS", 1)
    rows.uneven(data := tmp_path / "rows.jsonl", 3)
    done = cli("train", base, "--data", data, "-o", tmp_path / "out", *flags.split())
    assert (done.status, "Activations are recomputed" in done.err) == (0, recomputes)


def test_padding_counts_towards_a_micro_batch():
    """On a GPU, one long row would otherwise make each short row beside it as dear."""
    lengths = [10, 150, 10, 12, 60, 10, 30]
    batch = Groups.of([Example(np.arange(n, dtype=np.int32), np.arange(n) > 1)] for n in lengths)
    parts = [batch.lengths[part].tolist() for part, _ in Splitting(100, padded=True).own(batch)]
    assert parts == [[10, 10, 10, 12], [30], [60], [150]]


def test_a_classifiers_frozen_weights_are_planned_for_in_float32(train, data):
    rows.write(data, [{"text": "red", "label": "warm"}, {"text": "blue", "label": "cold"}])
    flags = ("--task", "classify", "--max-memory", "0.01MB", "--dtype")
    needs = [train(*flags, name).err.split("need about ")[1] for name in ("bfloat16", "float32")]
    assert needs[0] == needs[1]


def test_a_run_in_little_memory_trains_the_same_adapter(train, tmp_path):
    flags = ("--steps", 2, "--optimizer", "sgd", "--lr", 0.1, "--dtype", "float32")
    assert "recomputed" not in train(*flags, output="roomy").err
    needed = 0.01
    for culprit in ("The weights and the optimizer need", "tokens needs"):
        refusal = train(*flags, "--max-memory", f"{needed}MB").err
        needed += float(refusal.split(f"{culprit} about ")[1].split(" MB")[0]) + 0.01
    assert "recomputed" in train(*flags, "--max-memory", f"{needed}MB").err
    torch.testing.assert_close(tiny.weights(tmp_path / "out"), tiny.weights(tmp_path / "roomy"))


RESUMABLE = ("--epochs", 3, "--batch-size", 2, "--dropout", 0.2, "--lr", 0.01)
RESUMABLE += ("--validation-split", 0.15, "--keep-best", "--threads", 1)
"""Three steps to an epoch, so step 5 is in the middle of the second."""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes_to_the_same_bytes(train, tmp_path, monkeypatch, number):
    processes.Signal(number, step=5)(0, monkeypatch.setattr)
    stopped = train(*RESUMABLE)
    assert (stopped.status, "Saved step 5" in stopped.err) == (130, True)
    assert not (tmp_path / "out").exists()
    assert "Resuming after step 5" in train(*RESUMABLE, "--resume").err
    assert not (tmp_path / "out.run").exists()

    monkeypatch.undo()
    assert "starts from step 0" in train(*RESUMABLE, "--resume", output="unbroken").err
    assert files(tmp_path / "out") == files(tmp_path / "unbroken")


def test_a_killed_run_resumes_to_the_same_bytes(train, base, data, tmp_path):
    words = ("train", base, "--data", data, "-o", tmp_path / "out", "--rank", 2, *RESUMABLE[:-2])
    kill = processes.Signal(signal.SIGKILL, step=7)
    [killed] = processes.run(1, *words, "--checkpoint-every", 2, prepare=kill)
    assert killed.status == -signal.SIGKILL
    assert metrics(tmp_path / "out.run")[-1]["step"] == 6
    assert "Resuming after step 4" in train(*RESUMABLE, "--resume").err
    train(*RESUMABLE, output="unbroken")
    assert files(tmp_path / "out") == files(tmp_path / "unbroken")


def test_a_changed_run_is_not_resumed(train, data, fine_tunes, tmp_path, monkeypatch):
    processes.Signal(signal.SIGINT, step=2)(0, monkeypatch.setattr)
    assert train("--steps", 4).status == 130
    monkeypatch.undo()
    saved = files(tmp_path / "out.run")

    def refusal(*flags, **settings):
        done = train("--steps", 4, *flags, **settings)
        assert (done.status, files(tmp_path / "out.run")) == (2, saved)
        return done.err

    assert "unfinished run" in refusal()
    assert "lr: 0.0002 against 0.1" in refusal("--resume", "--force", "--lr", 0.1)
    assert "model: " in refusal("--resume", model=fine_tunes[0])
    data.write_text(data.read_text().replace("lazy", "busy", 1))
    assert "data: " in refusal("--resume")
    assert "Resuming" not in train("--steps", 4, "--force").err
    assert len(metrics(tmp_path / "out")) == 4


def test_the_end_token_check_can_be_turned_off_and_is_no_part_of_a_run(
    train, tmp_path, monkeypatch
):
    built = tiny.model(tie_word_embeddings=False)
    with torch.no_grad():
        built.lm_head.weight[2] = built.lm_head.weight[1] + 1e-4  # the end token is like the BOS
    model = tiny.save(built, tmp_path / "model")
    refused = train("--steps", 1, model=model)
    assert (refused.status, "--no-check-end-token" in refused.err) == (2, True)
    assert train("--steps", 1, "--no-check-end-token", model=model, output="anyway").status == 0

    processes.Signal(signal.SIGINT, step=1)(0, monkeypatch.setattr)
    assert train("--steps", 2).status == 130
    assert "Resuming after step 1" in train("--steps", 2, "--resume", "--no-check-end-token").err


def test_a_recipe_resumes_by_itself_and_chains_its_training(base, data, tmp_path, cli, monkeypatch):
    common = {"data": data.name, "steps": 3, "lr": 0.01, "dtype": "float32"}
    steps = {
        "full": {"train": {"model": str(base), "full": True, **common}},
        "first": {"train": {"model": "full", **common}},
        "second": {
            "train": {"model": "full", "adapter": "first", "validation": data.name, **common}
        },
        "check": {"eval": {"models": ["first", "second"], "data": data.name}},
    }
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps({"version": 1, "steps": steps}))
    processes.Signal(signal.SIGINT, step=2)(0, monkeypatch.setattr)
    assert cli("run", recipe).status == 130
    monkeypatch.undo()
    done = cli("run", recipe, "--json")
    assert "Resuming after step 2" in done.err
    second, check = (step["report"] for step in done.json["steps"][2:])
    assert [second["validation_loss_before"], second["validation_loss_after"]] == pytest.approx(
        [model["scores"][0]["loss"] for model in check["models"]], rel=1e-4
    )
    assert cli("run", recipe).out.count("unchanged since") == 4


@pytest.mark.parametrize(
    "settings",
    [{}, {"model_type": "glm4_moe", "n_routed_experts": 8, "moe_intermediate_size": 8}],
    ids=["llama", "a model with buffers"],
)
def test_a_diverging_run_leaves_its_last_good_weights_as_an_adapter(train, tmp_path, settings):
    built = tiny.model(**settings)
    flags = ("--steps", 9, "--lr", 1e30, "--warmup-steps", 2, "--checkpoint-every", 1)
    done = train(*flags, "--dtype", "float32", model=tiny.save(built, tmp_path / "model"))
    assert done.status == 1
    assert f"from step 1. To go on from there, give --adapter {tmp_path}/out.run/step-1" in done.err
    assert not (tmp_path / "out").exists()
    good = afinar.load(tmp_path / "out.run/step-1")  # the rate of step 1 is 0
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(torch.from_numpy(good[name].numpy()), built.get_parameter(name))
    assert all(".lora_" in key for key in tiny.weights(tmp_path / "out.run/step-1"))


def test_the_room_for_a_full_fine_tune_counts_its_output_in_float32(
    cli, data, tmp_path, monkeypatch
):
    built = tiny.model().bfloat16()
    model = tiny.save(built, tmp_path / "model")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=10**9, free=10))
    done = cli("train", model, "--data", data, "-o", tmp_path / "out", "--full")
    copies = 1 + 2 * 3  # the output, and two checkpoints with Adam's moments
    assert f"needs {4 * copies * built.num_parameters() / 1e6:.1f} MB" in done.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--patience", 2], "--patience: has no effect"),
        (["--decay-every", 2], "--decay-every: has no effect"),
        (["--schedule", "constant", "--lr-min", 1e-5], "--lr-min: has no effect"),
        (["--schedule", "cosin"], "'cosine'"),
        (["--validation-split", 0.99], "leaves none to train on"),
        (["--shard"], "torchrun"),
    ],
)
def test_bad_options(train, flags, message):
    done = train(*flags)
    assert done.status == 2
    assert message in done.err


def test_only_a_preview_needs_no_output(cli, base, tmp_path):
    words = ("train", base, "--data", rows.colours(tmp_path / "colours.jsonl"))
    assert "assistant\n⟦blue<|im_end|>⟧" in cli(*words, "--preview").out
    assert "--output: is required" in cli(*words).err


def test_one_label_is_no_classification(train, data):
    rows.write(data, [{"text": "red", "label": "warm"}] * 2)
    assert "has the label 'warm'" in train("--task", "classify").err
