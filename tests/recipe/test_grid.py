"""A step over a grid of options, beside the same commands run one at a time."""

import json
import re

import pytest

import afinar
from tests.support import rows, tiny

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, more would spend their time waiting for each other."""
    with afinar.use_threads(1):
        yield


@pytest.fixture
def data(tmp_path):
    return rows.uneven(tmp_path / "rows.jsonl", 4)


@pytest.fixture
def recipe(tmp_path):
    def write(**steps):
        text = json.dumps({"version": 1, "steps": steps}, default=str, indent=1)
        (path := tmp_path / "recipe.yaml").write_text(text)
        return path

    return write


def statuses(report):
    return [setting.status for setting in report.steps[0].grid.settings]


def test_rates_and_ranks_are_ranked_and_only_new_settings_run(base, data, recipe, tmp_path):
    fixed = {"model": base, "data": data, "validation": data, "steps": 2, "dtype": "float32"}
    final = {"convert": {"model": "tune", "dtype": "float32"}}

    def run(rates, **options):
        grid = {"lr": rates, "rank": [2, 4]}
        return afinar.run(recipe(tune={"train": fixed, "grid": grid}, final=final), **options)

    assert statuses(run([1e-5], dry_run=True)) == ["planned"] * 2
    assert not (tmp_path / "tune").exists()
    assert statuses(run([1e-5])) == ["done"] * 2
    report = run([1e-5, 3e-3])
    assert statuses(report) == ["unchanged"] * 2 + ["done"] * 2

    grid = report.steps[0].grid
    losses = [setting.scores["validation"]["loss"].value for setting in grid.settings]
    assert grid.best == losses.index(min(losses)) > 1
    best = grid.settings[grid.best]
    assert best.output == str(tmp_path / f"tune/lr=0.003,rank={best.options['rank']}")
    alone = afinar.train(**fixed, **best.options, output=tmp_path / "alone")
    assert alone.validation_loss_after == min(losses)
    assert not afinar.diff(tmp_path / "final", alone, threshold=0).changed

    again = run([1e-5, 3e-3], dry_run=True)
    assert [step.status for step in again.steps] == ["unchanged"] * 2
    assert re.search(rf"0.003 +{best.options['rank']} +{min(losses):.3f} +best\n", str(again))


def test_lazy_merges_are_scored_and_only_the_best_is_written(
    base, fine_tunes, data, recipe, cli, tmp_path
):
    fixed, densities = {"models": fine_tunes[:2], "base": base, "method": "ties"}, [0.9, 0.1, 0.5]
    score = {"data": data.name, "reference": base}
    path = recipe(
        both={"merge": fixed, "grid": {"density": densities}, "score": score},
        final={"convert": {"model": "both"}},
    )
    grid = cli("run", path, "--json").json["steps"][0]["grid"]
    merges = [afinar.merge(**fixed, density=density) for density in densities]
    expected = [m.scores[0].kl for m in afinar.evaluate(merges, data=data, reference=base).models]
    assert [s["scores"][str(data)]["kl"]["value"] for s in grid["settings"]] == expected
    assert (grid["by"], grid["best"]) == ("kl", 1)  # the fewer changes, the nearer to the base
    assert not afinar.diff(tmp_path / "final", merges[1], threshold=0).changed
    assert not (tmp_path / "both").exists()
    assert cli("run", path).out.count("unchanged since") == 2

    score["by"] = "top_agreement"
    path = recipe(both={"merge": fixed, "grid": {"density": densities}, "score": score})
    [again] = afinar.run(path).steps
    shares = [setting.scores[str(data)]["top_agreement"].value for setting in again.grid.settings]
    assert (again.status, shares[again.grid.best]) == ("unchanged", max(shares))
    assert len(set(shares)) > 1


def test_a_setting_that_diverges_does_not_end_the_search(base, data, recipe):
    fixed = {"model": base, "data": data, "validation": data, "steps": 3, "dtype": "float32"}
    report = afinar.run(recipe(tune={"train": fixed, "grid": {"lr": [1e30, 1e-3]}}))
    assert (statuses(report), report.steps[0].grid.best) == (["diverged", "done"], 1)
    with pytest.raises(afinar.AfinarError, match="every setting diverged"):
        afinar.run(recipe(tune={"train": fixed, "grid": {"lr": [1e30]}}))


def test_each_setting_gets_a_plain_name_of_its_own(data, recipe, tmp_path):
    models = ["a+b/m.gguf", "a+b_m.gguf"]
    for name in models:
        afinar.convert(tiny.save(tiny.model(), tmp_path / "base"), tmp_path / name)
    grid = {"model": models, "type": ["q8_0"]}
    step = {"quantize": {"output": "out/small.gguf"}, "grid": grid, "score": {"data": data}}
    [planned] = afinar.run(recipe(small=step), dry_run=True).steps
    outputs = {setting.output.removeprefix(f"{tmp_path}/") for setting in planned.grid.settings}
    assert len(outputs) == 2
    assert all(re.fullmatch(r"out/small/model=a_b_m_gguf,type=q8_0-\w{8}.gguf", o) for o in outputs)


TRAIN = "train: {model: gpt2, data: rows.jsonl, validation_split: 0.5}"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([TRAIN, "grid: {lr: [0.1, -1]}"], "line 5: step a: lr: should be greater than 0"),
        ([TRAIN, "grid: {lora_r: [2]}"], "line 5: step a: lora_r: .* Did you mean 'rank'"),
        ([TRAIN, "grid: {lr: 0.1}"], "lr: should be a list"),
        ([TRAIN, "grid: {lr: [0.1, 0.1]}"], "lr: has a value twice"),
        ([TRAIN, "grid: {data: [rows.jsonl]}"], "data: is both in the grid and"),
        ([TRAIN, "grid: {output: [x, y]}"], "output: cannot vary"),
        ([TRAIN, "grid: {seed: [1, 2]}"], "seed: changes what the validation measures"),
        ([TRAIN, f"grid: {{rank: {[*range(1, 102)]}}}"], "has 101 settings, and the limit is 100"),
        ([TRAIN, "gird: {lr: [0.1]}"], "Did you mean 'grid'"),
        ([TRAIN, "score: {data: rows.jsonl}"], "grid: should map options to lists"),
        ([TRAIN, "grid: {lr: [0.1]}", "score: {data: no.jsonl}"], "line 6: step a: score.data: "),
        ([TRAIN, "grid: {lr: [0.1]}", "score: {data: rows.jsonl, by: los}"], "mean 'loss'"),
        (["prune: {model: gpt2}", "grid: {sparsity: [0.5]}"], "nothing to compare its settings by"),
        (["inspect: {model: gpt2}", "grid: {stats: [true]}"], "is for steps that make a model"),
    ],
)
def test_a_bad_grid_is_refused_before_any_step(lines, message, data, tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("\n    ".join(["version: 1\nsteps:\n  a:", *lines]))
    with pytest.raises(afinar.InputError, match=message):
        afinar.run(path)
