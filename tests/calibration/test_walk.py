from dataclasses import replace

import pytest
import torch
import transformers

import afinar
from afinar.calibration.journal import Journal
from afinar.calibration.layered import Layered
from afinar.calibration.walk import walk
from afinar.calibration.windows import Calibration
from afinar.nn.precision import choose_compute
from tests.support import tiny

WINDOWS = [torch.arange(3 + n, 300, 7 + 2 * n) for n in range(3)]
CALIBRATION = Calibration(WINDOWS, choose_compute("cpu", "float32"))
MODELS = {
    "llama": {},
    "gpt2": {"num_key_value_heads": None},
    "gemma2": {"head_dim": 8, "sliding_window": 9},
    "qwen2": {"tie_word_embeddings": False},
    "falcon": {},
}


def walked(path, calibration=CALIBRATION, **settings):
    model = afinar.load(path)
    return walk(model, calibration, Journal(model, calibration, "test", 0), **settings)


def inputs_of(built):
    """By weight name, from hooks on transformers' own model."""
    names = {id(weight): name for name, weight in built.named_parameters()}
    seen, hooks = {}, []
    for module in built.modules():
        if isinstance(module, torch.nn.Linear | transformers.pytorch_utils.Conv1D):
            found = seen[names[id(module.weight)]] = []
            keep = lambda _, given, found=found: found.append(given[0].flatten(0, -2))  # noqa: E731
            hooks.append(module.register_forward_pre_hook(keep))
    with torch.no_grad():
        for window in WINDOWS:
            built(window[None])
    for hook in hooks:
        hook.remove()
    return seen


@pytest.mark.parametrize("model_type", MODELS)
def test_each_layer_sees_the_inputs_of_the_changed_model(model_type, tmp_path):
    built = tiny.model(model_type, **MODELS[model_type])
    built.save_pretrained(tmp_path)
    originals, found = inputs_of(built), {}
    for linear in walked(tmp_path, with_original=True):
        found[linear.name] = linear.inputs.hessian, linear.inputs.squares, linear.inputs.drift
        own = built.get_parameter(linear.name).data
        assert torch.equal(linear.weight, own.T if linear.transposed else own)
        if not linear.is_head:
            linear.weight = linear.weight.round(decimals=1)
            own.round_(decimals=1)
    assert linear.is_head
    changed = inputs_of(built)
    assert found.keys() == changed.keys()
    for name, windows in changed.items():
        x, half, original = map(torch.cat, (windows, windows[::2], originals[name][::2]))
        expected = x.T @ x / len(x), x.square().mean(0), (original - half).T @ half / len(half)
        torch.testing.assert_close(found[name], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
def test_products_take_the_chosen_arithmetic(base):
    *_, exact = walked(base)
    *_, rounded = walked(base, Calibration(WINDOWS, choose_compute("cpu", "int16")))
    assert 1e-5 < (exact.inputs.windows[0] - rounded.inputs.windows[0]).abs().max() < 1e-2


def test_projections_of_one_input_share_its_statistics(base):
    inputs = {linear.name: linear.inputs for linear in walked(base)}
    assert len({id(each) for each in inputs.values()}) == 2 * 4 + 1


def test_watching_gives_transformers_hidden_states(base):
    seen = {}
    for _ in walked(base, watch=lambda i, *pair: seen.setdefault(i, pair)):
        pass
    with torch.no_grad():
        states = tiny.model()(WINDOWS[0][None], output_hidden_states=True).hidden_states
    torch.testing.assert_close(seen[0], states[:2])
    torch.testing.assert_close(seen[1][0], states[1])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model_type": "mixtral", "num_local_experts": 3},
        {"model_type": "qwen3_moe", "num_experts": 11, "moe_intermediate_size": 24},
    ],
    ids=["llama", "mixtral", "qwen3_moe"],
)
def test_only_one_layer_is_in_memory(settings, tmp_path):
    built, read = tiny.model(**settings), set()
    built.save_pretrained(tmp_path)
    model = afinar.load(tmp_path)
    watched = {
        name: replace(t, read=lambda rows, name=name, t=t: read.add(name) or t.read(rows))
        for name, t in model.items()
    }
    layered = Layered(replace(model, tensors=watched), CALIBRATION.compute)
    assert read == {"model.norm.weight"}
    for stage, original in zip(layered.stages[1:], built.model.layers, strict=True):
        layered.load(stage)
        held = {id(p) for p in layered.module.parameters() if p.ndim > 1 and not p.is_meta}
        assert held == {id(p) for p in stage.parameters() if p.ndim > 1}
        others = {name: t for name, t in original.state_dict().items() if ".experts." not in name}
        torch.testing.assert_close(stage.state_dict(), others, atol=0, rtol=0)
    assert not any(".experts." in name for name in read)
