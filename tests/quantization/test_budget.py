import itertools
import re

import gguf
import numpy as np
import pytest

import afinar
from afinar import InputError
from afinar.quantization import budget, knapsack


def test_the_knapsack_equals_trying_everything():
    random = np.random.default_rng(0)
    for _ in range(30):
        sizes = [np.array([0, *random.integers(1, scale, 3)]) for scale in (9, 2000, 50, 50, 300)]
        losses, capacity = list(random.random((5, 4))), int(random.integers(0, 2000))
        totals = {
            picks: [
                sum(own[pick] for own, pick in zip(x, picks, strict=True)) for x in (sizes, losses)
            ]
            for picks in itertools.product(range(4), repeat=5)
        }
        best = min((loss, picks) for picks, (size, loss) in totals.items() if size <= capacity)
        assert tuple(knapsack.solve(sizes, losses, capacity)) == best[1]


def smallest(model, **aim):
    with pytest.raises(InputError, match="does not fit") as refusal:
        afinar.quantize(model, **aim)
    return float(re.findall(r"[\d,.]+(?=\.$)", str(refusal.value))[0].replace(",", ""))


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_a_file_is_never_over_its_target_and_the_smallest_is_exact(suffix, base, tmp_path):
    model = base if suffix == "gguf" else {k: t.numpy() for k, t in afinar.load(base).items()}
    path, least = tmp_path / f"m.{suffix}", int(smallest(model, target_size=1))
    assert smallest(model, target_size=least - 1) == least
    for target in (least, *range(least + 1001, least + 70000, 9973)):
        afinar.save(afinar.quantize(model, target_size=target), path, force=True, sync=False)
        assert 0.97 * target < path.stat().st_size <= target


def test_bits_per_weight_are_those_of_the_files_tensors(wide, tmp_path):
    fewest = smallest(wide, bits_per_weight=2)
    assert 2.625 < fewest < 2.7  # q2_k, and the norms in float32
    for bits in (fewest, 4.2):
        afinar.save(afinar.quantize(wide, bits_per_weight=bits), tmp_path / "m.gguf", force=True)
        tensors = gguf.GGUFReader(tmp_path / "m.gguf").tensors
        found = 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)
        assert bits - 0.02 < found <= bits


def test_bits_go_to_the_tensor_that_rounds_worst():
    random = np.random.default_rng(0)
    even = random.uniform(-1, 1, (64, 256)).astype(np.float32)
    tailed = random.standard_t(3, (64, 256)).astype(np.float32)
    fitted = afinar.quantize({"even": 100 * even, "tailed": tailed}, bits_per_weight=5)
    assert [fitted[name].stored_as for name in ("even", "tailed")] == ["q4_k", "q5_k"]


def test_a_pruned_matrix_keeps_its_zeros_where_the_size_allows():
    dense = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    pruned = dense * (np.abs(dense) > 0.4)
    fitted = afinar.quantize({"pruned": pruned}, bits_per_weight=4.3)
    assert not fitted["pruned"].numpy()[pruned == 0].any()
    assert afinar.quantize({"dense": dense}, bits_per_weight=4.3)["dense"].stored_as == "iq4_xs"


def test_a_dry_run_shows_the_plan_that_is_then_written(base, tmp_path, cli):
    words = "quantize", base, "-o", tmp_path / "m.gguf", "--target-size", "100kB"
    words += "--tensor-type", "attn_q=f32", r"blk\.1\.ffn_up=q4_1"
    shown, plan = cli(*words, "--dry-run").out, cli(*words, "--dry-run", "--json").json["plan"]
    assert re.search(r"model\.layers\.\*\.self_attn\.q_proj\.weight +float32 +0-1\n", shown)
    assert plan["model.layers.1.mlp.up_proj.weight"] == "q4_1"
    assert not list(tmp_path.iterdir())
    assert cli(*words).status == 0
    written = afinar.load(tmp_path / "m.gguf")
    assert plan == {name: t.stored_as for name, t in written.items() if len(t.shape) == 2}


def test_a_recipe_that_skips_the_step_chooses_no_types(base, tmp_path, monkeypatch):
    recipe = tmp_path / "recipe.yaml"
    step = f"{{model: {base}, target_size: 80kB, output: m.gguf}}"
    recipe.write_text(f"version: 1\nsteps:\n  small: {{quantize: {step}}}\n")
    [first] = afinar.run(recipe).steps
    monkeypatch.setattr(budget, "knapsack", None)
    [second] = afinar.run(recipe).steps
    assert (second.status, second.report) == ("unchanged", first.report)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-o m.gguf", "--type: is required, unless"),
        ("-o m.gguf --type q4_0 --target-size 1MB", "--target-size: sets the types"),
        ("-o m.gguf --bits-per-weight 5 --target-size 1MB", "--bits-per-weight: sets the types"),
        ("-o m.gguf --target-size 1MB --asymmetric", "--asymmetric: does not apply"),
        ("-o m.gguf --target-size lots", "not a size"),
        ("-o folder --target-size 80kB", "Write a .gguf file"),
    ],
)
def test_bad_budgets_are_refused(words, message, base, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = cli("quantize", base, *words.split())
    assert outcome.status == 2
    assert message in outcome.err
