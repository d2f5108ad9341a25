import json

import gguf
import numpy as np
import pytest
import torch
import transformers

import afinar
from tests.architectures import examples
from tests.support import tiny


def skipping(built, numbers):
    """The model with those layers' outputs replaced by their inputs."""
    layers = built.transformer.h if hasattr(built, "transformer") else built.model.layers
    for number in numbers:
        layers[number].register_forward_hook(lambda module, inputs, output: inputs[0])
    return built


def loaded(folder):
    auto = transformers.AutoModelForCausalLM
    built, found = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return built


@pytest.mark.parametrize(
    ("model_type", "settings", "unstated"),
    [
        ("llama", {}, None),
        ("gpt2", {}, None),
        ("gemma2", {"sliding_window": 4, "head_dim": 8}, None),
        ("gemma2", {"sliding_window": 4, "head_dim": 8}, "layer_types"),
        (
            "qwen2",
            {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 3},
            "layer_types",
        ),
    ],
)
def test_dropping_layers_is_skipping_them(model_type, settings, unstated, tmp_path):
    built = tiny.model(model_type, num_hidden_layers=6, **settings)
    source = tiny.save(built, tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    config.pop(unstated, None)  # as transformers 4 wrote it
    (source / "config.json").write_text(json.dumps(config))

    report = afinar.save(afinar.prune(source, drop_layers="0,3-4"), tmp_path / "out")
    found = loaded(tmp_path / "out")
    torch.testing.assert_close(tiny.logits(found), tiny.logits(skipping(built, [0, 3, 4])))
    assert report.dropped_layers == [0, 3, 4]
    assert (report.original_parameters, report.parameters) == (
        built.num_parameters(),
        found.num_parameters(),
    )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("scale_attn_by_inverse_layer_idx", True, "depend on their numbers"),
        ("attn_layer_indices", [1], "depend on their numbers"),
        ("n_layer", 1, "stores 2 layers, and its config counts 1"),
    ],
)
def test_layers_that_cannot_be_renumbered_are_refused(key, value, message, tmp_path):
    built = tiny.model("gpt2")
    setattr(built.config, key, value)
    source = tiny.save(built, tmp_path / "source")
    with pytest.raises(afinar.InputError, match=message):
        afinar.prune(source, drop_layers=[0])


@pytest.mark.parametrize(
    ("model_type", "settings", "harmless"),
    [
        ("modernbert-decoder", {}, [1]),
        ("qwen3_moe", {"decoder_sparse_step": 2, "num_experts": 2}, [0, 1]),
        ("llama4_text", {"num_local_experts": 2, "head_dim": 8}, None),
    ],
)
def test_no_layer_lands_where_other_parts_are_expected(model_type, settings, harmless, tmp_path):
    source = tiny.save(tiny.model(model_type, num_hidden_layers=4, **settings), tmp_path / "source")
    with pytest.raises(afinar.InputError, match="depend on their numbers"):
        afinar.prune(source, drop_layers=[0])
    if harmless:
        afinar.save(afinar.prune(source, drop_layers=harmless), tmp_path / "out")
        assert loaded(tmp_path / "out").config.num_hidden_layers == 4 - len(harmless)


@pytest.mark.parametrize(
    ("model_type", "key", "experts"),
    [
        ("glm4_moe", "first_k_dense_replace", {"n_routed_experts": 2}),
        ("lfm2_moe", "num_dense_layers", {"num_experts": 4, "layer_types": ["full_attention"] * 2}),
    ],
)
def test_a_dense_first_layer_can_go_where_the_config_counts_them(
    model_type, key, experts, tmp_path
):
    built = tiny.model(model_type, moe_intermediate_size=16, **experts, **{key: 1})
    source = tiny.save(built, tmp_path / "source")
    afinar.save(afinar.prune(source, drop_layers=[0]), tmp_path / "out")
    assert getattr(loaded(tmp_path / "out").config, key) == 0


@pytest.mark.parametrize(
    ("model_type", "settings", "reader"),
    [
        ("llama", {"mlp_bias": True}, "down_proj"),
        ("phi3", {}, "down_proj"),
        ("gpt2", {}, "mlp.c_proj"),
        ("gpt_neox", {}, "dense_4h_to_h"),
        ("opt", {"ffn_dim": 96}, "fc2"),
    ],
)
def test_narrowing_removes_the_neurons_that_do_nothing(model_type, settings, reader, tmp_path):
    built = tiny.model(model_type, **settings)
    for name, module in built.named_modules():
        if name.endswith(reader):
            by_neuron = module.weight.data if model_type == "gpt2" else module.weight.data.T
            by_neuron[torch.randperm(len(by_neuron))[40:]] = 0
    source = tiny.save(built, tmp_path / "source")
    afinar.save(afinar.prune(source, mlp_width=40), tmp_path / "out")
    found = loaded(tmp_path / "out")
    assert found.num_parameters() < built.num_parameters()
    torch.testing.assert_close(tiny.logits(found), tiny.logits(built))


def test_a_neuron_counts_by_the_product_of_its_largest_weights(base):
    mlp = tiny.model().model.layers[1].mlp.requires_grad_(False)
    gate, up, down = mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight
    scores = gate.abs().amax(1) * up.abs().amax(1) * down.abs().amax(0)
    kept = scores.topk(32).indices.sort().values
    found = afinar.prune(base, mlp_width=32)["model.layers.1.mlp.up_proj.weight"]
    assert torch.equal(torch.from_numpy(found.numpy()), up[kept])


def test_a_mixture_of_experts_is_not_narrowed(tmp_path):
    source = tiny.save(tiny.model("mixtral", num_local_experts=2), tmp_path / "source")
    with pytest.raises(afinar.InputError, match="no dense MLP"):
        afinar.prune(source, mlp_width=32)


def test_the_result_goes_to_gguf(base, cli, tmp_path):
    output = tmp_path / "out.gguf"
    printed = cli("prune", base, "--drop-layers", 0, "--mlp-width", 32, "-o", output).out
    assert "dropped layers: 0\n  MLPs narrowed to 32 neurons" in printed
    file = gguf.GGUFReader(output)
    assert file.fields["llama.block_count"].contents() == 1
    assert file.fields["llama.feed_forward_length"].contents() == 32
    shapes = {tensor.name: tensor.data.shape for tensor in file.tensors}
    assert shapes["blk.0.ffn_down.weight"] == (64, 32)


@pytest.mark.peer
@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_llama_cpp_gives_transformers_logits(name, tmp_path):
    pruned = afinar.prune(examples.build(name, tmp_path / "source"), drop_layers=0, mlp_width=32)
    afinar.save(pruned, tmp_path / "out")
    tokens, logits = examples.llama_logits(examples.to_gguf(pruned, tmp_path / "out.gguf"))
    np.testing.assert_allclose(logits, examples.logits(tmp_path / "out", tokens), atol=2e-4)
