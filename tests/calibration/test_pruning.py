import numpy as np
import pytest
import torch

import afinar
from afinar.calibration import neurons, pruning, sparsity
from afinar.calibration.statistics import DAMPING, Inputs
from afinar.calibration.windows import Calibration
from afinar.nn.precision import choose_compute
from afinar.pruning.targets import Pattern, choose_targets
from tests.support import tiny

EXACT = choose_compute("cpu", "float32")
TOKENS = torch.randint(3, tiny.VOCABULARY, (4, 100), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def text(tmp_path):
    words = np.random.default_rng(0).choice(tiny.TEXT.split(), 600)
    (tmp_path / "text.txt").write_text(" ".join(words))
    return tmp_path / "text.txt"


def correlated(tokens, width):
    torch.manual_seed(0)
    mixing = torch.eye(width) + 0.1 * torch.randn(width, width)
    return torch.randn(tokens, width) @ mixing * torch.rand(width).add(0.2)


def inputs_of(x):
    return Inputs([x], [], EXACT, "x")


@pytest.mark.parametrize(("model_type", "amount"), [("llama", 0.25), ("gpt2", Pattern(2, 4))])
def test_wanda_equals_one_forward_pass_that_prunes_as_it_goes(model_type, amount, tmp_path):
    built = tiny.model(model_type)
    model = afinar.load(tiny.save(built, tmp_path / "source"))
    names = choose_targets(model, amount, (), ())
    pruned = pruning.sparser(Calibration(list(TOKENS), EXACT), model, names, "wanda", amount)

    def prune(module, given):
        weight = module.weight.data.T if model_type == "gpt2" else module.weight.data
        scores = weight.abs() * given[0].flatten(0, 1).norm(dim=0)
        size, share = (4, 0.5) if isinstance(amount, Pattern) else (weight.shape[1], amount)
        ranks = scores.reshape(-1, size).argsort(1).argsort(1).view(weight.shape)
        weight[ranks < size * share] = 0

    for name in names:
        built.get_submodule(name.removesuffix(".weight")).register_forward_pre_hook(prune)
    built(TOKENS)
    for name, tensor in pruned.items():
        np.testing.assert_array_equal(tensor.numpy(), built.get_parameter(name).data, name)


@pytest.mark.parametrize("amount", [0.5, Pattern(1, 4)])
def test_sparsegpt_equals_the_brain_surgeon_with_a_fresh_inverse_for_each_input(amount):
    x, weight = correlated(500, 144), torch.randn(6, 144)
    found = sparsity.sparsegpt(weight, inputs_of(x), amount)

    hessian, expected = (x.T @ x).double(), weight.double()
    hessian += DAMPING * hessian.diagonal().mean() * torch.eye(144)
    inverses = [hessian[i:, i:].inverse()[0] for i in range(144)]
    pivots = torch.stack([row[0] for row in inverses])
    span = 4 if isinstance(amount, Pattern) else 128
    for i, row in enumerate(inverses):
        if i % span == 0:
            costs = (expected.square() / pivots)[:, i : i + span]
            limit = costs.median() if span == 128 else costs.kthvalue(3, keepdim=True).values
            removed = costs <= limit
        expected[:, i:] -= torch.outer(expected[:, i] * removed[:, i % span] / row[0], row)
    torch.testing.assert_close(found, expected.float(), atol=1e-3, rtol=0)
    assert (found == 0).double().mean() == getattr(amount, "sparsity", amount)


def test_a_neuron_stands_in_for_its_twin_whatever_their_sizes():
    torch.manual_seed(0)
    x, weight = torch.randn(2000, 40), torch.randn(200, 40)
    x[:, 30:], x[:, 15] = x[:, :10], 0
    sizes = torch.logspace(-1, 3, 40)
    kept, fitted = neurons.refit(weight / sizes, inputs_of(x * sizes), 29)
    assert sorted(i % 30 for i in kept.tolist()) == [i for i in range(30) if i != 15]

    # Least squares, held towards the old weights.
    ridge, gram = neurons.DAMPING * torch.eye(29), x.T @ x / len(x)
    wanted = weight @ gram[:, kept] + weight[:, kept] @ ridge
    expected = torch.zeros_like(weight)
    expected[:, kept] = wanted @ (gram[kept][:, kept] + ridge).inverse()
    torch.testing.assert_close(fitted * sizes, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_the_layers_that_do_least_are_dropped(model_type, text, cli, tmp_path):
    """Gemma's layers are of two kinds, so its config depends on the choice."""
    built = tiny.model(model_type, num_hidden_layers=5, sliding_window=4, head_dim=8)
    for number in (1, 2):
        for name, parameter in built.model.layers[number].named_parameters():
            if "o_proj" in name or "down_proj" in name:
                parameter.data.zero_()
    source, output = tiny.save(built, tmp_path / "source"), tmp_path / "out"
    report = cli("prune", source, "--depth", 3, "--calibrate", text, "-o", output, "--json").json
    assert report["dropped_layers"] == [1, 2]
    torch.testing.assert_close(tiny.logits(output), tiny.logits(built))


@pytest.mark.parametrize("options", [{"mlp_width": 48}, {"sparsity": 0.5}, {"pattern": "2:4"}])
def test_data_brings_the_result_closer_to_the_original(options, base, text, tmp_path):
    tokens = tiny.tokenizer()(text.read_text()[:400], return_tensors="pt").input_ids

    def error(name, **more):
        afinar.save(afinar.prune(base, **options, **more), tmp_path / name)
        pruned = type(original).from_pretrained(tmp_path / name)
        return torch.dist(pruned(tokens).logits, original(tokens).logits)

    original = tiny.model()
    assert error("with", calibrate=text) < 0.9 * error("without")


def test_all_at_once_and_a_dry_run_that_runs_nothing(text, cli, monkeypatch, tmp_path):
    source = tiny.save(tiny.model("gpt2", num_hidden_layers=3), tmp_path / "source")
    words = ("prune", source, "--calibrate", text, "-o", tmp_path / "out.gguf", "--json")
    words += ("--depth", 2, "--mlp-width", 32, "--pattern", "2:4", "--method", "wanda")
    with monkeypatch.context() as patch:
        patch.delattr(pruning, "walk")
        planned = cli(*words, "--dry-run").json
    done = cli(*words).json
    assert (planned["sparsity"], done["sparsity"]) == (None, 0.5)
    assert (planned["dropped_layers"], len(done["dropped_layers"])) == (None, 1)
    assert planned["size_bytes"] == done["size_bytes"]
    assert afinar.load(tmp_path / "out.gguf")["transformer.h.1.mlp.c_fc.weight"].shape == (64, 32)


def test_what_calibration_cannot_see_is_refused_at_once(base, text, tmp_path):
    mixture = tiny.save(tiny.model("llama4_text", num_local_experts=2, head_dim=8), tmp_path)
    for model, include, culprit in ((base, ["embed"], "embed_tokens"), (mixture, [], "experts")):
        with pytest.raises(afinar.InputError, match=f"(?s)cannot reach.*{culprit}"):
            afinar.prune(model, sparsity=0.5, calibrate=text, include=include)
