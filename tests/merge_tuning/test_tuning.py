import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import afinar
from afinar.api.merge import MergeOptions, plan_tuning
from afinar.cli.merge import render
from afinar.data.packing import pack
from afinar.data.store import Example
from afinar.merge_tuning import fitting
from afinar.merge_tuning.learned_merge import LearnedMerge
from afinar.nn.precision import choose_compute
from tests.support import rows, tiny
from tests.support.networks import losses

pytestmark = pytest.mark.slow

TOKENS = np.arange(3, 300, 13)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    """Two that differ in rank and scale, and share only some of their modules."""
    folders, weights = [], tiny.weights(base)
    for seed, rank, targets in ((1, 2, ["q_proj", "up_proj"]), (2, 5, ["up_proj", "down_proj"])):
        torch.manual_seed(seed)
        tensors, folder = {}, tmp_path_factory.mktemp("adapter")
        for name, weight in weights.items():
            if name.split(".")[-2] in targets:
                module = f"base_model.model.{name.removesuffix('.weight')}"
                tensors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(rank, weight.shape[1])
                tensors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], rank)
        save_file(tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": 3, "target_modules": targets}
        config["base_model_name_or_path"] = str(base)
        (folder / "adapter_config.json").write_text(json.dumps(config))
        folders.append(folder)
    return folders


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """The second has more rows, and longer answers."""
    folder, words = tmp_path_factory.mktemp("tasks"), tiny.TEXT.split()
    made = {"short": ("red", 6), "long": ("the lazy dog jumps over the fox", 15)}
    return [
        rows.write(
            folder / f"{name}.jsonl", [{"prompt": w, "completion": answer} for w in words[:count]]
        )
        for name, (answer, count) in made.items()
    ]


def loaded(model, dtype=torch.float64):
    module = tiny.model().to(dtype)
    weights = {name: torch.tensor(t.numpy().astype(np.float64)) for name, t in model.items()}
    assert module.load_state_dict(weights, strict=False).missing_keys == ["lm_head.weight"]
    return module


@pytest.mark.parametrize(
    ("settings", "of_adapters", "low_rank"),
    [
        ({"method": "task_arithmetic"}, True, True),
        ({"method": "task_arithmetic", "normalize": True}, True, True),
        ({"method": "linear"}, True, True),
        ({"method": "linear", "normalize": False}, True, False),
        ({"method": "linear"}, False, False),
        ({"method": "task_arithmetic", "parameters": {"lambda": 0.7}}, False, False),
        ({"method": "ties", "density": 0.6}, True, False),
        ({"method": "ties", "density": 0.6, "normalize": False}, False, False),
        ({"method": "dare", "seed": 7}, True, False),
        ({"method": "dare_ties", "seed": 7, "normalize": True}, False, False),
    ],
)
def test_the_network_is_the_real_merge_and_its_gradient_the_real_slope(
    settings, of_adapters, low_rank, base, adapters, fine_tunes, tasks
):
    settings = settings | ({} if settings["method"] == "linear" else {"base": base})
    models, weights = (adapters, [0.7, 0.4]) if of_adapters else (fine_tunes, [0.7, 0.4, -0.2])
    weights = [*map(abs, weights)] if settings.get("normalize") else weights
    plan = plan_tuning(MergeOptions(models, weights=weights, tune=tasks, **settings))
    method, compute = plan.draft.settings.method, choose_compute("cpu", "float32")
    learned = LearnedMerge(plan.blended.result, method, plan.blended.operands, compute)
    assert learned.low_rank == low_rank

    packed = pack([Example(TOKENS, np.arange(len(TOKENS)) > 0)])
    total = losses(learned.network(), packed).sum()
    total.backward()
    learned.pull_back()

    # transformers' gradient at the untuned merge, along the real merge's change with each number.
    real = afinar.merge(models, weights=weights, **settings)
    module, tokens = loaded(real), torch.tensor(TOKENS)
    loss = torch.nn.functional.cross_entropy(
        module(tokens[None]).logits[0, :-1], tokens[1:], reduction="sum"
    )
    loss.backward()
    assert total.item() == pytest.approx(loss.item(), rel=1e-5)

    step, slopes = 1e-3, np.zeros(learned.table.shape)
    learns_lambda = "base" in settings and plan.draft.settings.shared["normalize"]
    for column in range(len(weights) + learns_lambda):
        ends = []
        for sign in (1, -1):
            factors = 1 + sign * step * (np.arange(len(weights) + 1) == column)
            scaled = {"parameters": {"lambda": factors[-1]}} if learns_lambda else {}
            ends.append(
                afinar.merge(models, weights=[*weights * factors[:-1]], **settings | scaled)
            )
        for name in real:
            up, down, here = (model[name].numpy() for model in (*ends, real))
            smooth = np.abs(up + down - 2 * here) < 1e-4  # where no election has turned
            change = np.where(smooth, up - down, 0) / (2 * step)
            layer = int(name.split(".")[2]) + 1 if ".layers." in name else 0
            slopes[layer, column] += (module.get_parameter(name).grad.numpy() * change).sum()
    np.testing.assert_allclose(learned.gains.grad, slopes, atol=0.02 * np.abs(slopes).max())


@pytest.mark.parametrize(
    ("output", "flags"),
    [
        ("merged", ["--method", "dare", "--seed", 3, "--exclude", "q_proj", "--dtype", "bfloat16"]),
        ("merged.gguf", ["--method", "task_arithmetic", "--quantize", "q4_0"]),
    ],
)
def test_the_model_that_was_scored_is_written_and_its_configuration_repeats_it(
    output, flags, base, adapters, tasks, tmp_path, cli
):
    written, again = tmp_path / output, tmp_path / "again" / output
    words = ("merge", *adapters, "--base", base, "--tune", *tasks, "--steps", 4, "--lr", 0.3)
    report = cli(*words, *flags, "-o", written, "--json").json
    tuning = report["tuning"]
    assert tuning["tuned"]["loss"] < tuning["untuned"]["loss"]

    code = "import sys, afinar.cli as c; assert not c.main(sys.argv[1:]) + ('torch' in sys.modules)"
    repeat = ["merge", report["configuration_file"], "-o", again]
    subprocess.run([sys.executable, "-c", code, *repeat], check=True, capture_output=True)
    first, second = ([p.read_bytes() for p in sorted(o.glob("*")) or [o]] for o in (written, again))
    assert first == second

    seed = 3 if "--seed" in flags else 0
    for task, (index, score) in zip(tasks, enumerate(tuning["tuned"]["scores"]), strict=True):
        lines = task.read_text().splitlines(keepends=True)
        held_out = np.random.default_rng(seed).permutation(len(lines))[: score["rows"]]
        (data := tmp_path / task.name).write_text("".join(lines[i] for i in held_out))
        found = afinar.evaluate([written, adapters[1]], data=data).models
        assert found[0].scores[0].loss == pytest.approx(score["loss"], rel=2e-6)
        parent = tuning["parents"][2]["scores"][index]["loss"]
        assert found[1].scores[0].loss == pytest.approx(parent, rel=2e-6)


@pytest.mark.parametrize("method", ["task_arithmetic", "ties"])
def test_tasks_count_equally_and_the_best_step_is_kept(
    method, base, adapters, tasks, tmp_path, monkeypatch
):
    runs, fit = [], fitting.fit
    monkeypatch.setattr(fitting, "fit", lambda *a, **k: runs.append(fit(*a, **k)) or runs[-1])
    monkeypatch.setattr("afinar.nn.precision._fastest", lambda device: "float32")
    same = [
        rows.write(tmp_path / task.name, [json.loads(task.read_text().split("\n")[0])] * count)
        for task, count in zip(tasks, (3, 12), strict=True)
    ]
    settings = {"base": base, "method": method}
    tuned = afinar.merge(adapters, tune=same, steps=8, **settings)
    untuned = afinar.evaluate(afinar.merge(adapters, **settings), data=same).models[0].scores
    assert runs[0].losses[0] == pytest.approx((untuned[0].loss + untuned[1].loss) / 2, rel=1e-5)
    assert tuned.tuning.tuned.loss == pytest.approx(
        min(runs[0].validation_losses.values()), rel=1e-4
    )
    assert tuned.tuning.tuned.loss < tuned.tuning.untuned.loss


def test_a_recipe_tunes_once_and_a_bad_output_is_refused_before_tuning(
    base, adapters, tasks, tmp_path, cli, monkeypatch
):
    step = {"models": adapters, "method": "linear", "tune": tasks, "steps": 1}
    steps = {"both": {"merge": step}, "check": {"eval": {"models": "both", "data": tasks}}}
    (recipe := tmp_path / "recipe.yaml").write_text(
        json.dumps({"version": 1, "steps": steps}, default=str)
    )
    printed = cli("run", recipe).out
    table = printed.split("held-out loss")[1].split("\n\n")[0].splitlines()
    assert "both.tuned.yaml makes the same model again" in printed
    assert table[0].split() == ["short", "long", "mean"]
    assert [line.split()[0] for line in table[2:]] == [*map(str, adapters), "untuned", "tuned"]

    monkeypatch.setattr("afinar.merge_tuning.tuning.tune", None)
    assert [step.status for step in afinar.run(recipe).steps] == ["unchanged"] * 2
    words = ("merge", *adapters, "--method", "linear", "--tune", *tasks, "-o")
    assert "both already exists" in cli(*words, tmp_path / "both").err
    assert cli(*words, tmp_path / "new", "--dry-run").out.startswith("Would write")
    (tmp_path / "new.tuned.yaml").write_text("mine")
    assert "new.tuned.yaml already exists" in cli(*words, tmp_path / "new").err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "slerp"}, "does not apply to slerp. It does to: linear, task_arithmetic"),
        ({"method": "linear", "weights": [1, 0]}, "none can start at 0"),
        ({"method": "linear", "held_out": 6}, "short.jsonl: Holding out 6 of 6 rows"),
        ({"method": "linear", "tune": [], "lr": 1}, "lr: has no effect unless the merge is tuned"),
        ({"method": "linear", "only": "norm"}, "do not differ"),
    ],
)
def test_what_cannot_be_tuned_is_refused(settings, message, adapters, tasks):
    with pytest.raises(afinar.InputError, match=message):
        afinar.merge(adapters, **{"tune": tasks} | settings)


def test_models_in_memory_are_tuned_but_cannot_be_named_in_the_configuration(
    fine_tunes, tasks, tmp_path, capsys
):
    models = [afinar.load(folder) for folder in fine_tunes[:2]]
    tuned = afinar.merge(models, method="linear", tokenizer="union", tune=tasks, steps=2, lr=0.3)
    assert tuned.tuning.tuned.loss < tuned.tuning.untuned.loss
    assert "cannot name it" in tuned.warnings[0]
    render(afinar.save(tuned, tmp_path / "out", sync=False))
    assert f"of 2 are in {tmp_path}/out.tuned.yaml\n" in capsys.readouterr().out
