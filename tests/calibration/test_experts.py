"""Calibrating and pruning a mixture's experts, beside what transformers' own modules compute."""

from collections import defaultdict

import numpy as np
import pytest
import torch

import afinar
from afinar.calibration import reap
from afinar.calibration.pruning import fewer_experts
from afinar.calibration.sensitivity import sensitivities
from afinar.calibration.windows import Calibration
from afinar.nn.loading import load_module
from tests.calibration.test_walk import CALIBRATION, WINDOWS, walked
from tests.support import mixtures, tiny


def routed(built, windows=WINDOWS):
    """For each layer with experts: that module, and all the inputs, choices and weights."""
    calls = defaultdict(list)
    for layer, block in enumerate(built.model.layers):
        for name, module in block.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(
                    lambda m, given, i=layer: calls[i, m].append(given)
                )
    with torch.no_grad():
        for window in windows:
            built(window[None])
    return {i: (m, *map(torch.cat, zip(*given, strict=True))) for (i, m), given in calls.items()}


@torch.no_grad()
def output_of(module, expert, x):
    return module(x, torch.full((len(x), 1), expert), torch.ones(len(x), 1))


def reap_by_hand(module, x, chosen, weights):
    scores = []
    for expert in range(module.num_experts):
        tokens, places = torch.where(chosen == expert)
        lengths = output_of(module, expert, x[tokens]).norm(dim=1) if len(tokens) else x[:0, 0]
        scores.append(float((weights[tokens, places] * lengths).mean().nan_to_num()))
    return scores


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_each_expert_sees_its_own_tokens_through_the_changed_model(family, tmp_path):
    built, found = mixtures.model(family), {}
    for linear in walked(tiny.save(built, tmp_path), with_original=True):
        if linear.expert is not None:
            linear.weight = linear.weight.round(decimals=1)
            found[linear.key] = linear.inputs
    for name, weight in built.named_parameters():
        if name.endswith("_proj"):
            weight.data.round_(decimals=1)
    module, x, chosen, _ = routed(built)[1]

    last = list(found.values())[-12:]
    for expert, (first, down) in enumerate(zip(last[::2], last[1::2], strict=True)):
        own = x[(chosen == expert).any(1)]
        weight = module.gate_up_proj[expert]
        both = (
            own @ weight + module.gate_up_proj_bias[expert] if module.has_bias else own @ weight.T
        )
        torch.testing.assert_close(first.windows[0], own, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(down.windows[0], module._apply_gate(both), atol=1e-3, rtol=1e-3)
        assert first.tokens == down.tokens == len(own)
        assert len(first.windows[1]) == len(down.windows[1]) == max(0, 64 - len(own))


@pytest.mark.parametrize("family", mixtures.SETTINGS)
def test_the_experts_of_most_saliency_stay(family, tmp_path):
    built = mixtures.model(family)
    model = afinar.load(tiny.save(built, tmp_path / "base"))
    scores = {layer: reap_by_hand(*given) for layer, given in routed(built).items()}
    ours = reap.saliencies(model, CALIBRATION)
    pruned, kept = fewer_experts(CALIBRATION, model, 4)
    afinar.save(pruned, tmp_path / "pruned", sync=False)

    state, groups = built.state_dict(), getattr(built.config, "n_group", 1)
    for layer, own in scores.items():
        np.testing.assert_allclose(ours[layer], own, rtol=1e-4)
        by_group = torch.tensor(own).view(groups, -1).topk(4 // groups).indices
        best = (by_group + torch.arange(groups)[:, None] * 6 // groups).flatten().sort().values
        assert kept()[layer] == best.tolist()
        state |= {n: t[best] for n, t in state.items() if f".{layer}." in n and len(t) == 6}
    torch.testing.assert_close(mixtures.loaded(tmp_path / "pruned").state_dict(), state)


def test_prune_reports_what_it_kept_and_a_dry_run_runs_nothing(text, tmp_path, monkeypatch):
    base = mixtures.save("mixtral", tmp_path / "base", fused=True)
    pruned = afinar.prune(base, experts=2, calibrate=text, calibration_tokens=600)
    with monkeypatch.context() as patch:
        patch.delattr(reap, "saliencies")
        dry = afinar.save(pruned, tmp_path / "out", dry_run=True)
    report = afinar.save(pruned, tmp_path / "out", sync=False)

    assert (dry.experts, dry.kept_experts, dry.parameters) == (2, {}, report.parameters)
    assert report.original_parameters - report.parameters == 2 * 4 * (3 * 96 + 1) * 64
    router = "model.layers.1.mlp.gate.weight"
    wanted = tiny.weights(base)[router][report.kept_experts["1"]]
    assert torch.equal(mixtures.loaded(tmp_path / "out").get_parameter(router), wanted)


def test_a_layer_that_predicts_further_tokens_goes_with_a_word(text, tmp_path):
    base = mixtures.save("glm4_moe", tmp_path / "base", num_nextn_predict_layers=1)
    model = afinar.load(base)
    extra = {name.replace(".1.", ".46.", 1): t for name, t in model.items() if "layers.1." in name}
    model = type(model)({**model, **extra}, model.files)
    report = afinar.save(afinar.prune(model, experts=4, calibrate=text), tmp_path / "out")
    assert any("predicting further tokens" in part for part in report.not_carried)
    assert afinar.load(tmp_path / "out").config["num_nextn_predict_layers"] == 0
    assert not any(".46." in name for name in tiny.weights(tmp_path / "out"))


@pytest.mark.parametrize(
    ("family", "count", "message"),
    [
        ("llama", 2, "not a mixture of experts"),
        ("mixtral", 6, "has 6 experts a layer"),
        ("mixtral", 1, "runs 2 experts for a token"),
        ("glm4_moe", 5, "a multiple of 2, and at least 4"),
    ],
)
def test_a_number_of_experts_that_cannot_be_is_refused(family, count, message, text, tmp_path):
    with pytest.raises(afinar.InputError, match=message):
        afinar.prune(mixtures.save(family, tmp_path), experts=count, calibrate=text)
    with pytest.raises(afinar.InputError, match="required for choosing the experts"):
        afinar.prune(tmp_path, experts=count)


@pytest.mark.parametrize("method", ["magnitude", "wanda"])
def test_a_pattern_runs_along_each_experts_inputs(method, text, tmp_path):
    base = mixtures.save("gpt_oss", tmp_path)
    data = {"calibrate": text} if method == "wanda" else {}
    pruned = afinar.prune(base, pattern="2:4", method=method, **data)
    for role in ("gate_up_proj", "down_proj"):
        weight = pruned[name := f"model.layers.1.mlp.experts.{role}"].numpy()
        assert ((weight != 0).reshape(6, 16, 4, -1).sum(2) == 2).all()
        assert (weight == tiny.weights(base)[name].numpy())[weight != 0].all()


@pytest.mark.parametrize(
    ("family", "kind"), [("granitemoe", "int3"), ("gpt_oss", "int8"), ("qwen3_moe", "int4")]
)
def test_calibrated_experts_are_nearer_than_rounded_ones(family, kind, text, tmp_path):
    """Their inputs are made to depend on each other, as a real model's do."""
    built = mixtures.model(family, initializer_range=0.05)
    built.model.embed_tokens.weight.data += torch.randn(tiny.VOCABULARY, 6) @ torch.randn(6, 64)
    base = tiny.save(built, tmp_path)
    spared = {"tensor_type": "self_attn=keep", "type": kind}
    module, x, chosen, weights = routed(built)[0]

    def error(model):
        ours = routed(load_module(model))[0][0]
        return (ours(x, chosen, weights) - module(x, chosen, weights)).norm()

    calibrated = afinar.quantize(base, calibrate=text, **spared)
    assert error(calibrated) < 0.8 * error(afinar.quantize(base, **spared))


def test_a_mixtures_attention_is_not_moved_to_follow_tokens_that_changed_experts(text, tmp_path):
    """Coarse experts send many tokens elsewhere. Eight bits must still be within their own step."""
    base = mixtures.save("granitemoe", tmp_path)
    name = "model.layers.1.self_attn.v_proj.weight"
    exact = tiny.weights(base)[name].numpy()
    found = afinar.quantize(base, "int2", tensor_type="self_attn=int8", calibrate=text)[name]
    assert (abs(found.numpy() - exact) < 2 * abs(exact).max(1, keepdims=True) / 127).all()


def test_an_expert_that_no_token_chose_is_still_rounded_well(tmp_path):
    base = mixtures.save("granitemoe", tmp_path / "base", num_local_experts=24)
    (sample := tmp_path / "sample.txt").write_text("The quick brown fox")
    name = "model.layers.0.block_sparse_moe.input_linear.weight"
    exact = tiny.weights(base)[name].numpy()
    plain, calibrated = (
        np.linalg.norm(afinar.quantize(base, "int4", **data)[name].numpy() - exact, axis=(1, 2))
        for data in ({}, {"calibrate": sample})
    )
    assert (calibrated < 1.6 * plain).all()


def test_a_stacks_sensitivity_is_that_of_its_single_experts(tmp_path):
    calibration = Calibration(WINDOWS, CALIBRATION.compute)
    apart, fused = (
        sensitivities(
            afinar.load(mixtures.save("mixtral", tmp_path / str(f), fused=f)), calibration
        )
        for f in (False, True)
    )
    [stack] = fused["model.layers.0.mlp.experts.gate_up_proj"]
    names = [
        f"model.layers.0.block_sparse_moe.experts.{i}.w{j}.weight" for i in range(6) for j in (1, 3)
    ]
    singles = [apart[name][0] for name in names]
    assert stack.rows.min() > 0
    np.testing.assert_allclose(stack.rows, np.concatenate([s.rows for s in singles]), rtol=1e-3)
    np.testing.assert_allclose(stack.columns, sum(s.columns for s in singles), rtol=1e-3)
