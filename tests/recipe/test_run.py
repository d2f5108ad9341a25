import shutil

import pytest
import torch

import afinar
from tests.support import rows, tiny

RECIPE = """version: 1
steps:
  first:  {train: {model: base, data: colours.jsonl, steps: 2, lr: 1e-2}}
  second: {train: {model: base, data: other.jsonl, steps: 2, lr: 1e-2, output: out/second}}
  both:   {merge: {models: [first, second], base: base, method: task_arithmetic}}
  small:  {quantize: {model: both, type: q8_0, output: model.gguf}}
  check:  {eval: {models: [both, small], data: colours.jsonl}}
"""


@pytest.fixture
def recipe(base, tmp_path):
    shutil.copytree(base, tmp_path / "base")
    rows.colours(tmp_path / "colours.jsonl")
    rows.write(tmp_path / "other.jsonl", [{"messages": rows.chat("Who?", "The dog")}])
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path / "recipe.yaml"


def statuses(report):
    return " ".join(step.status for step in report.steps)


def test_steps_feed_each_other_and_only_outputs_are_written(recipe, tmp_path):
    report = afinar.run(recipe, output=tmp_path / "results")

    assert statuses(report) == "done done lazy done done"
    written = {path.name for path in (tmp_path / "results").iterdir()}
    assert written == {"first", "out", "model.gguf", ".recipe.afinar.json"}
    name = "model.layers.0.self_attn.q_proj"
    expected = tiny.weights(tmp_path / "base")[f"{name}.weight"]
    for adapter in map(tiny.weights, (tmp_path / "results/first", tmp_path / "results/out/second")):
        a, b = (adapter[f"base_model.model.{name}.lora_{letter}.weight"] for letter in "AB")
        expected += 2 * b @ a
    found = torch.from_numpy(afinar.load(tmp_path / "results/model.gguf")[f"{name}.weight"].numpy())
    torch.testing.assert_close(found, expected, rtol=0, atol=expected.abs().max() / 200)
    both, small = (model.scores[0].loss for model in report.steps[-1].report.models)
    assert both != small
    assert both == pytest.approx(small, rel=0.01)


def test_a_rerun_does_only_what_changed(recipe, tmp_path, cli):
    first = afinar.run(recipe)
    again = afinar.run(recipe)
    assert statuses(again) == "unchanged unchanged lazy unchanged unchanged"
    assert [step.report for step in again.steps] == [step.report for step in first.steps]
    assert "small" in cli("run", recipe).out.splitlines()[-1]

    rows.write(tmp_path / "other.jsonl", [{"messages": rows.chat("Who?", "The fox")}])
    assert statuses(afinar.run(recipe, dry_run=True)) == "unchanged planned lazy planned planned"
    assert statuses(afinar.run(recipe)) == "unchanged done lazy done done"
    recipe.write_text(RECIPE.replace("task_arithmetic", "ties"))
    assert statuses(afinar.run(recipe)) == "unchanged unchanged lazy done done"
    (tmp_path / "model.gguf").unlink()
    assert statuses(afinar.run(recipe)) == "unchanged unchanged lazy done done"


def test_a_dry_run_writes_nothing(recipe, tmp_path, cli):
    before = sorted(tmp_path.rglob("*"))
    steps = cli("run", recipe, "--dry-run", "--json").json["steps"]
    assert [step["status"] for step in steps] == ["planned", "planned", "lazy", *["planned"] * 2]
    assert steps[0]["report"]["rows"] == 4
    assert sorted(tmp_path.rglob("*")) == before


def test_a_file_that_the_recipe_did_not_make_stops_it_before_any_work(recipe, tmp_path):
    (tmp_path / "model.gguf").write_text("mine")
    with pytest.raises(afinar.InputError, match="--force"):
        afinar.run(recipe)
    assert not (tmp_path / "first").exists()
    assert (tmp_path / "model.gguf").read_text() == "mine"
    assert statuses(afinar.run(recipe, force=True)) == "done done lazy done done"


def test_a_step_may_be_a_mergekit_configuration(recipe, fine_tunes, tmp_path):
    shutil.copytree(fine_tunes[0], tmp_path / "tune")
    (tmp_path / "half.yaml").write_text(
        "{merge_method: linear, models: [{model: base}, {model: tune}], parameters: {weight: 1}}"
    )
    recipe.write_text("{version: 1, steps: {half: {merge: {models: half.yaml, output: half}}}}")
    afinar.run(recipe)
    first, second = tiny.weights(tmp_path / "base"), tiny.weights(tmp_path / "tune")
    expected = {name: (first[name] + second[name]) / 2 for name in first}
    torch.testing.assert_close(tiny.weights(tmp_path / "half"), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", "line 1: it needs `version: 1`"),
        ("steps:\n", "step:\n", "Did you mean 'steps'"),
        (
            "{quantize:",
            "{quantise:",
            "line 6: step small: Unknown command 'quantise'. Did you mean",
        ),
        ("method:", "methd:", "line 5: step both: methd: is not an option here. Did you mean"),
        ("q8_0", "q8_9", "line 6: step small: Unknown quantization type 'q8_9'"),
        (
            "task_arithmetic",
            "task_arithmetic, t: 0.5",
            "line 5: step both: task_arithmetic does not",
        ),
        ("model: both", "model: bot", "'bot' is no step, path or hub id. Did you mean 'both'"),
        ("[first, second]", "[first, small]", "step small does not come before"),
        ("data: colours.jsonl}}", "data: gone.jsonl}}", "gone.jsonl is not a file"),
        ("out/second", "first/inner", "overlaps the output of step first"),
        ("output: out/second", "output: base", "would replace"),
        ("[first, second], base: base, method: task_arithmetic", "recipe.yaml", "merge_method"),
        ("model.gguf", "model.ggu", "Did you mean .gguf"),
        ("model.gguf", "model.gguf, force: true", "force: is an option of `afinar run`"),
        ("output: out/second", "preview: true", "preview: is for `afinar train`"),
        ("output: out/second", "resume: false", "resume: is for `afinar train`"),
        ("model.gguf", "[a.gguf, b.gguf]", "output: should be one path"),
        ("[both, small]", "[base+both]", "step both makes no adapter"),
        ("  check:", "  idle: {quantize: {model: base, type: q8_0}}\n  check:", "no step uses it"),
        ("  second:", "  first:", "line 4: not valid YAML"),
    ],
)
def test_the_whole_recipe_is_checked_before_the_first_step(recipe, cli, old, new, message):
    recipe.write_text(RECIPE.replace(old, new))
    done = cli("run", recipe)
    assert done.status == 2
    assert message in done.err
    assert not (recipe.parent / "first").exists()


def test_steps_that_convert_and_compare_are_kept_and_a_failed_check_ends_the_run(recipe, cli):
    recipe.write_text("""version: 1
steps:
  half:  {convert: {model: base, dtype: bfloat16, output: half.pt}}
  look:  {inspect: {model: half, stats: true}}
  sizes: {sweep: {model: half, types: q8_0}}
  same:  {diff: {first: base, second: half, check: true, html: pages/diff.html}}
  never: {convert: {model: half, output: never}}
""")
    first, again = afinar.run(recipe), afinar.run(recipe)
    assert (statuses(first), statuses(again)) == (
        "done " * 3 + "done",
        "unchanged " * 3 + "unchanged",
    )
    assert [step.report for step in again.steps] == [step.report for step in first.steps]
    assert first.steps[0].report.types == {"bfloat16": 20}
    (recipe.parent / "pages/diff.html").unlink()
    assert cli("run", recipe).status == 3
    assert (recipe.parent / "pages/diff.html").exists()
    assert not (recipe.parent / "never").exists()


def test_a_change_to_a_lazy_step_reaches_the_steps_that_use_it(recipe):
    text = """version: 1
steps:
  same: {merge: {models: base, method: passthrough, dtype: %s}}
  file: {convert: {model: same, output: same.safetensors}}
"""
    for dtype in ("float16", "bfloat16"):
        recipe.write_text(text % dtype)
        assert afinar.run(recipe).steps[1].report.types == {dtype: 20}


def test_an_adapter_trained_on_a_lazy_step_stands_for_the_two_folded(recipe, tmp_path):
    recipe.write_text("""version: 1
steps:
  short: {prune: {model: base, drop_layers: [1]}}
  heal:  {train: {model: short, data: colours.jsonl, steps: 2, lr: 1e-2}}
  whole: {convert: {model: heal}}
  alone: {convert: {model: heal, as_adapter: true}}
""")
    afinar.run(recipe)
    name, adapter = "model.layers.0.self_attn.q_proj", tiny.weights(tmp_path / "heal")
    a, b = (adapter[f"base_model.model.{name}.lora_{letter}.weight"] for letter in "AB")
    expected = tiny.weights(tmp_path / "base")[f"{name}.weight"] + 2 * b @ a
    torch.testing.assert_close(tiny.weights(tmp_path / "whole")[f"{name}.weight"], expected)
    torch.testing.assert_close(tiny.weights(tmp_path / "alone"), adapter)
    assert statuses(afinar.run(recipe)) == "lazy unchanged unchanged unchanged"


def test_a_dry_run_plans_on_what_a_step_would_write(recipe, monkeypatch):
    monkeypatch.chdir(recipe.parent)
    text = """version: 1
steps:
  same: {merge: {models: base, method: passthrough, dtype: %s, output: same}}
  file: {convert: {model: same, output: same.safetensors}}
"""
    for dtype in ("float16", "bfloat16"):  # with no output yet, then with an outdated one
        recipe.write_text(text % dtype)
        planned = afinar.run(recipe.name, dry_run=True)
        assert statuses(planned) == "planned planned"
        assert planned.steps[1].report.types == {dtype: 20}
        afinar.run(recipe.name)
        assert statuses(afinar.run(recipe.name, dry_run=True)) == "unchanged unchanged"


def test_a_change_to_an_adapters_base_reaches_the_step_that_names_the_adapter(
    recipe, fine_tunes, tmp_path
):
    afinar.extract(fine_tunes[0], base=tmp_path / "base", rank=2, output=tmp_path / "adapter")
    recipe.write_text("{version: 1, steps: {whole: {convert: {model: adapter}}}}")
    assert [statuses(afinar.run(recipe)) for _ in range(2)] == ["done", "unchanged"]
    shutil.copy(fine_tunes[1] / "model.safetensors", tmp_path / "base")
    afinar.run(recipe)
    name = "model.norm.weight"
    assert torch.equal(tiny.weights(tmp_path / "whole")[name], tiny.weights(fine_tunes[1])[name])
