"""Loss and gradients of packed rows, against transformers on one row at a time."""

import numpy as np
import pytest
import torch

import afinar
from afinar.data.examples import Example
from afinar.data.packing import pack
from afinar.nn import llama, loading, precision
from afinar.nn.lora import NO_LORA, new_lora
from afinar.nn.network import build_network
from afinar.training.loop import accumulate_gradient
from tests.support import tiny

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MODELS = {
    "llama": ({}, True),
    "untied, scaled": (
        {"tie_word_embeddings": False, "head_dim": 16, "rope_parameters": LLAMA3},
        True,
    ),
    "biases": ({"attention_bias": True}, False),
    "gemma2": ({"model_type": "gemma2", "head_dim": 8, "sliding_window": 8}, False),
    "gpt2": ({"model_type": "gpt2"}, False),
}


def examples():
    """Rows that share five tokens, with 2, 30 and 100 supervised."""
    random, made = np.random.default_rng(0), []
    for prompt, answer in [(9, 2), (6, 30), (20, 100)]:
        tokens = np.concatenate([np.arange(5, 10), random.integers(3, 300, prompt + answer - 5)])
        made.append(Example(tokens.astype(np.int32), np.arange(len(tokens)) >= prompt))
    return made


def reference(built, lora):
    """The mean loss and its gradient, with each update added to its weight."""
    weights = {}
    for name, (a, b) in lora.factors.items():
        update = lora.scale * b @ a
        original = built.get_parameter(f"{name}.weight").detach()
        weights[f"{name}.weight"] = original + (update.T if lora.fan_in_fan_out else update)
    total = 0
    for example in examples():
        tokens = torch.from_numpy(example.tokens).long()[None]
        labels = tokens.where(torch.from_numpy(example.supervised), -100)
        loss = torch.func.functional_call(built, weights, (tokens,), {"labels": labels}).loss
        total = total + loss * int(example.supervised.sum()) / 132
    return total.item(), torch.autograd.grad(total, lora.parameters)


def prepare(tmp_path, settings):
    built = tiny.model(**settings)
    model = afinar.load(tiny.save(built, tmp_path))
    skeleton = loading.skeleton(loading.load_config(model))
    lora = new_lora(skeleton, rank=4, alpha=6, seed=0)
    for _, b in lora.factors.values():
        torch.nn.init.normal_(b, std=0.05)
    return built, model, skeleton, lora


@pytest.mark.parametrize("budget", [1000, 40])
@pytest.mark.parametrize(("settings", "fused"), MODELS.values(), ids=MODELS)
def test_loss_and_gradient_equal_transformers_however_a_batch_is_split(
    tmp_path, settings, fused, budget
):
    built, model, skeleton, lora = prepare(tmp_path, settings)
    network = build_network(model, skeleton, lora, precision.FLOAT32)
    loss, gradients = reference(built, lora)

    assert isinstance(network, llama.Llama) == fused
    assert accumulate_gradient(network, examples(), budget) == pytest.approx(loss, rel=1e-5)
    for factor, expected in zip(lora.parameters, gradients, strict=True):
        torch.testing.assert_close(factor.grad, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("name", "tolerance"), [("int16", 1e-3), ("bfloat16", 5e-2)])
def test_sixteen_bit_arithmetic_stays_close(tmp_path, name, tolerance):
    if name == "int16" and not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("needs AVX2")
    built, model, skeleton, lora = prepare(tmp_path, {})
    network = build_network(model, skeleton, lora, precision.choose_precision(name, True))
    loss, gradients = reference(built, lora)

    assert accumulate_gradient(network, examples()) == pytest.approx(loss, rel=tolerance / 10)
    for factor, expected in zip(lora.parameters, gradients, strict=True):
        assert (factor.grad - expected).norm() < tolerance * expected.norm()


def test_changing_one_packed_row_leaves_the_others_alone(base):
    model = afinar.load(base)
    network = build_network(
        model, loading.skeleton(loading.load_config(model)), NO_LORA, precision.FLOAT32
    )
    rows, changed = examples(), examples()
    changed[1].tokens[5:] = 77
    before, after = (network(pack(batch)).losses.split([2, 30, 100]) for batch in (rows, changed))
    assert pack(rows).bounds[0] == 5
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, True]


def test_weights_that_do_not_fit_the_config_are_listed(base):
    model = afinar.load(base)
    tensors = {name: tensor for name, tensor in model.items() if name != "model.norm.weight"}
    tensors["model.layers.0.mlp.up_proj.weight"] = model["model.layers.0.mlp.down_proj.weight"]
    with pytest.raises(
        afinar.InputError, match=r"norm.weight is missing\n.*up_proj.* another shape"
    ):
        loading.load_module(afinar.Checkpoint(tensors, model.files))
