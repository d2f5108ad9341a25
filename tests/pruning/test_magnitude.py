import json

import h5py
import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn.utils import prune as torch_prune

import afinar
from afinar.checkpoint.tensor import TILE_ELEMENTS
from tests.support import tiny


def linear_layers(built):
    return {
        f"{name}.weight": module
        for name, module in built.model.named_modules(prefix="model")
        if isinstance(module, torch.nn.Linear)
    }


@pytest.mark.parametrize("scope", ["tensor", "global"])
def test_it_equals_torch_and_spares_the_rest(scope, cli, tmp_path):
    built = tiny.model(tie_word_embeddings=False, attention_bias=True)
    built.model.layers[0].mlp.up_proj.weight.data *= 0.3
    source, layers = tiny.save(built, tmp_path / "source"), linear_layers(built)
    weights = [(module, "weight") for module in layers.values()]
    for group in [weights] if scope == "global" else [[weight] for weight in weights]:
        torch_prune.global_unstructured(group, torch_prune.L1Unstructured, amount=0.3)
    expected = tiny.weights(source) | {name: module.weight for name, module in layers.items()}

    words = ("prune", source, "--sparsity", 0.3, "--scope", scope, "-o", tmp_path / "out")
    report = cli(*words, "--json").json
    torch.testing.assert_close(tiny.weights(tmp_path / "out"), expected, atol=0, rtol=0)
    shares = {name: (expected[name] == 0).double().mean().item() for name in layers}
    assert report["tensor_sparsity"] == pytest.approx(shares)
    assert report["sparsity"] == pytest.approx(0.3, abs=1e-3)
    assert "zeros do not shrink the file" in cli(*words, "--force").out


@pytest.mark.parametrize("scope", ["tensor", "global"])
def test_equal_magnitudes_across_tiles_give_the_exact_count(scope):
    random = np.random.default_rng(0)
    shapes = {"a.weight": (TILE_ELEMENTS // 300, 701), "b.weight": (3, 5), "c.weight": (70, 9, 11)}
    arrays = {n: random.integers(-4, 5, s).astype(ml_dtypes.bfloat16) for n, s in shapes.items()}
    pruned = afinar.prune(arrays, sparsity=0.4, scope=scope)
    for names in [list(arrays)] if scope == "global" else [[name] for name in arrays]:
        expected = np.concatenate([arrays[name].ravel() for name in names]).astype(np.float32)
        order = np.argsort(-np.abs(expected), stable=True)
        expected[order[-round(0.4 * expected.size) :]] = 0
        found = np.concatenate([pruned[name].numpy().ravel() for name in names])
        np.testing.assert_array_equal(found.astype(np.float32), expected)


def test_a_pattern_keeps_n_of_every_m():
    weight = np.array([[1, -4, 3, 2, 5, 5, -5, 5], [0, 0, 1, 0, 8, -1, 2, -9]], np.float32)
    expected = {
        "2:4": [[0, -4, 3, 0, 5, 5, 0, 0], [0, 0, 1, 0, 8, 0, 0, -9]],
        "1:4": [[0, -4, 0, 0, 5, 0, 0, 0], [0, 0, 1, 0, 0, 0, 0, -9]],
        "5:8": [[0, -4, 0, 0, 5, 5, -5, 5], [0, 0, 1, 0, 8, -1, 2, -9]],
    }
    for pattern, rows in expected.items():
        assert afinar.prune({"w": weight}, pattern=pattern)["w"].numpy().tolist() == rows


def test_a_pattern_runs_down_the_columns_of_gpt2(tmp_path):
    source = tiny.save(tiny.model("gpt2"), tmp_path / "source")
    afinar.save(afinar.prune(source, pattern="2:4"), tmp_path / "out")
    before, after = tiny.weights(source), tiny.weights(tmp_path / "out")
    for name, weight in before.items():
        if ".c_" in name and weight.ndim == 2:
            groups = weight.unflatten(0, (-1, 4))
            weight = groups.scatter(1, groups.abs().argsort(1)[:, :2], 0).flatten(0, 1)
        assert torch.equal(after[name], weight), name


def test_a_pattern_runs_down_the_columns_of_a_keras_kernel(tmp_path):
    with h5py.File(tmp_path / "in.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = np.array([[1, 8], [2, 7], [3, 6], [4, 5]], np.float32)
    afinar.save(
        afinar.prune(tmp_path / "in.weights.h5", pattern="1:4"), tmp_path / "out.weights.h5"
    )
    with h5py.File(tmp_path / "out.weights.h5") as file:
        assert file["layers/dense/vars/0"][:].tolist() == [[0, 8], [0, 0], [0, 0], [4, 0]]


def test_the_sparsity_is_measured_and_not_assumed(tmp_path):
    weights = {"w": np.array([[0, 0, 0, 1], [0, 2, 3, 4]], np.float32)}
    pruned = afinar.prune(weights, sparsity=0.25)
    assert afinar.save(pruned, tmp_path / "w.npz", dry_run=True).sparsity is None
    assert afinar.save(pruned, tmp_path / "w.npz").sparsity == 0.5


def test_include_and_exclude(base, tmp_path):
    pruned = afinar.prune(base, sparsity=0.5, include="embed", exclude=["self_attn", r"\.0\."])
    assert set(afinar.save(pruned, tmp_path / "out").tensor_sparsity) == {
        "model.embed_tokens.weight",
        *(f"model.layers.1.mlp.{kind}_proj.weight" for kind in ("gate", "up", "down")),
    }


def test_a_quantized_input_is_decoded_first(base, tmp_path):
    afinar.save(afinar.quantize(base, "q8_0"), tmp_path / "in.gguf")
    report = afinar.save(afinar.prune(tmp_path / "in.gguf", pattern="1:4"), tmp_path / "out.gguf")
    assert "pruned tensors become floats" in report.warnings[0]
    weight = afinar.load(tmp_path / "out.gguf")["model.layers.0.self_attn.q_proj.weight"].numpy()
    assert np.mean(weight == 0) == 0.75


def test_it_chains_in_a_recipe(base, cli, tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "version: 1\nsteps:\n"
        f"  short: {{prune: {{model: {json.dumps(str(base))}, drop_layers: 0}}}}\n"
        "  sparse: {prune: {model: short, pattern: 2:4, output: sparse}}\n"
        "  small: {quantize: {model: sparse, type: q8_0, output: small.gguf}}\n"
    )
    for _ in range(2):  # the second time, the report comes from the recipe's record
        assert "measured sparsity: 50.0%" in cli("run", tmp_path / "recipe.yaml").out
    name = "model.layers.{}.mlp.up_proj.weight"
    groups = tiny.weights(base)[name.format(1)].abs().view(-1, 4)
    found = afinar.load(tmp_path / "small.gguf")[name.format(0)].numpy().reshape(-1, 4)
    assert not np.take_along_axis(found, groups.argsort(1)[:, :2].numpy(), 1).any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--sparsity: is required"),
        ("--sparsity 50", "less than 1"),
        ("--pattern 4:2", "should be N:M"),
        ("--pattern 2:4 --sparsity 0.7", "is 0.5 with the pattern 2:4"),
        ("--pattern 2:5", "has 96 inputs, not a multiple of 5"),
        ("--pattern 2:4 --scope global", "--scope: applies only"),
        ("--pattern 2:4 --include model.norm", "not a matrix"),
        ("--sparsity 0.5 --method wanda", "--calibrate: is required for wanda"),
        (f"--sparsity 0.5 --method magnitude --calibrate {__file__}", "has no effect on magnitude"),
        ("--sparsity 0.5 --exclude nothing", "match no tensor that is pruned"),
        ("--sparsity 0.5 --exclude (", "not a regular expression"),
        ("--sparsity 0.5 --exclude proj", "Nothing in"),
        ("--drop-layers 1 --method magnitude", "--method: has no effect"),
        ("--drop-layers 1-0", "runs backwards"),
        ("--drop-layers 2", "has layers 0 to 1"),
        ("--drop-layers 0-1", "all 2 layers"),
        ("--depth 1", "--calibrate: is required"),
        ("--mlp-width 96", "are 96 wide"),
    ],
)
def test_bad_options_are_refused(flags, message, base, cli, tmp_path):
    outcome = cli("prune", base, "-o", tmp_path / "out", *flags.split())
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "out").exists()
