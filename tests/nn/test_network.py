"""Loss and gradients of packed rows, against transformers and PEFT on one row at a time."""

import numpy as np
import peft
import pytest
import torch

import afinar
from afinar.adapters.method import Method
from afinar.adapters.origin import with_base
from afinar.checkpoint import Tensor
from afinar.data.packing import pack
from afinar.data.store import Example
from afinar.nn import loading
from afinar.nn.building import build_network
from afinar.nn.peft import stored_key
from afinar.nn.precision import choose_compute
from afinar.training.plan import plan_model
from tests.support import tiny
from tests.support.networks import examples, losses

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
WINDOW = {"head_dim": 8, "sliding_window": 8}
GPT2 = {"model_type": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
MODELS = {
    "llama": ({}, True),
    "llama3": ({"tie_word_embeddings": False, "head_dim": 16, "rope_parameters": LLAMA3}, True),
    "llama with biases": ({"attention_bias": True, "mlp_bias": True}, True),
    "mistral": ({"model_type": "mistral"}, True),
    "mistral with a window": ({"model_type": "mistral", **WINDOW}, False),
    "qwen2": ({"model_type": "qwen2"}, True),
    "qwen3": ({"model_type": "qwen3", "head_dim": 16}, True),
    "phi3": ({"model_type": "phi3"}, True),
    "phi3, partly rotated": ({"model_type": "phi3", "partial_rotary_factor": 0.5}, False),
    "gemma2": ({"model_type": "gemma2", **WINDOW, **CAPS}, False),
    "gemma3": ({"model_type": "gemma3_text", **WINDOW, "sliding_window_pattern": 2}, False),
    "gemma3, within its window": ({"model_type": "gemma3_text", "head_dim": 16}, False),
    "gpt2": (GPT2, False),
    "granite, whose logits are scaled": ({"model_type": "granite", "logits_scaling": 3.0}, False),
    "phi, whose head has a bias": ({"model_type": "phi", "tie_word_embeddings": False}, False),
}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
UNUSUAL = {
    "an infinity in the config": {
        "model_type": "mamba2",
        "num_heads": 8,
        "head_dim": 16,
        "state_size": 4,
        "chunk_size": 16,
        "tie_word_embeddings": False,
    },
    "a width for each layer": {
        "model_type": "gemma3n_text",
        "head_dim": 8,
        "vocab_size_per_layer_input": tiny.VOCABULARY,
        "hidden_size_per_layer_input": 16,
        "num_kv_shared_layers": 0,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "a linear layer in groups": {
        "model_type": "deepseek_v4",
        "head_dim": 16,
        "q_lora_rank": 16,
        "o_lora_rank": 8,
        **EXPERTS,
    },
}
METHODS = {
    "rslora": {"rslora": True},
    "some targets": {"targets": ("v_proj", "layers.1.*.up_proj")},
    "dora": {"dora": True, "targets": ("q_proj", "v_proj", "down_proj")},
}


def summed_loss(built):
    total = 0
    for example in examples():
        tokens = torch.from_numpy(example.tokens).long()[None]
        labels = tokens.where(torch.from_numpy(example.supervised), -100)
        total = total + built(tokens, labels=labels).loss * int(example.supervised.sum())
    return total


def trained(network):
    return {name: p for name, p in network.named_parameters() if p.requires_grad}


def export(plan, network, model, path):
    weights = {name: Tensor.of(p.detach().numpy(), name) for name, p in trained(network).items()}
    made = plan.export(weights, {})
    afinar.save(with_base(made, model, path) if plan.lora else made, path, sync=False)
    return path


def setup(tmp_path, settings, **method):
    """A network some way into training, and the same as PEFT loads it from our files."""
    built = tiny.model(**settings)
    built.set_attn_implementation("eager")  # the only one that applies soft caps
    model = afinar.load(tiny.save(built, tmp_path / "base"))
    plan = plan_model(model, Method(**{"rank": 4, "alpha": 6, "dtype": "float32"} | method), 0)
    network = plan.build()
    with torch.no_grad():
        for parameter in trained(network).values():
            parameter += 0.05 * torch.randn_like(parameter)
    adapter = export(plan, network, model, tmp_path / "adapter")
    return plan, network, built, adapter


def assert_equals_peft(plan, network, built, adapter, tolerance=1e-4):
    reference = peft.PeftModel.from_pretrained(built, adapter, is_trainable=True).eval()
    expected = summed_loss(reference)
    expected.backward()
    gradients = {
        name.replace(".default", "").replace("_vector.weight", "_vector"): parameter.grad
        for name, parameter in trained(reference).items()
    }
    loss = losses(network.train(), pack(examples())).sum()
    loss.backward()

    assert loss.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    for name, parameter in trained(network).items():
        wanted = gradients.pop(stored_key(name, list(plan.lora)))
        assert (parameter.grad - wanted).norm() < tolerance * wanted.norm(), name
    assert not gradients


@pytest.mark.parametrize(("settings", "fused"), MODELS.values(), ids=MODELS)
def test_each_family_equals_peft(tmp_path, settings, fused):
    plan, *rest = setup(tmp_path, settings)
    assert plan.fused == fused
    assert_equals_peft(plan, *rest)


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_each_method_equals_peft(tmp_path, family, method):
    assert_equals_peft(*setup(tmp_path, MODELS[family][0], **method))


def test_dora_on_transposed_weights_with_biases(tmp_path):
    assert_equals_peft(*setup(tmp_path, GPT2, dora=True))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_recomputing_activations_still_reaches_the_adapter(tmp_path, family):
    plan, network, *rest = setup(tmp_path, MODELS[family][0])
    network.recompute = True
    assert_equals_peft(plan, network, *rest)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("int16", 2e-3), ("float16", 1e-2), ("bfloat16", 8e-2), ("int8", 0.2)]
)
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_narrow_arithmetic_stays_close(tmp_path, family, dtype, tolerance):
    if dtype.startswith("int") and not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("needs AVX2")
    assert_equals_peft(*setup(tmp_path, MODELS[family][0], dtype=dtype), tolerance)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_qlora_equals_peft_on_the_weights_that_bitsandbytes_restores(tmp_path, family):
    from bitsandbytes import functional

    plan, network, built, adapter = setup(tmp_path, MODELS[family][0], quantize_base="nf4")
    exact = tiny.logits(peft.PeftModel.from_pretrained(tiny.model(**MODELS[family][0]), adapter))
    for name in plan.lora:
        weight = built.get_parameter(f"{name}.weight").data
        weight = weight.T if family == "gpt2" else weight
        packed = functional.quantize_4bit(  # its AVX-512 code misreads a block that spans two rows
            weight.reshape(-1, 64), blocksize=64, quant_type="nf4", compress_statistics=True
        )
        weight.copy_(functional.dequantize_4bit(*packed).view(weight.shape))
    assert_equals_peft(plan, network, built, adapter, 1e-3)

    for original_base, expected in [(False, tiny.logits(built)), (True, exact)]:
        folded = loading.load_module(afinar.load(adapter, original_base=original_base))
        assert (tiny.logits(folded) - expected).norm() < 0.01 * (tiny.logits(built) - exact).norm()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_dropout_keeps_the_updates_mean_and_acts_only_in_training(tmp_path, family):
    _, network, built, adapter = setup(tmp_path, MODELS[family][0], dropout=0.25)
    reference = peft.PeftModel.from_pretrained(built, adapter)
    rows = pack(examples())
    assert reference.peft_config["default"].lora_dropout == 0.25
    with torch.no_grad():
        plain = losses(network, rows).sum().item()
        dropped = [losses(network.train(), rows).sum().item() for _ in range(8)]
        assert plain == pytest.approx(summed_loss(reference).item(), rel=1e-5)
    assert len({plain, *dropped}) == 9
    assert np.mean(dropped) == pytest.approx(plain, rel=0.01)


@pytest.mark.parametrize(
    "settings",
    [{}, GPT2, MODELS["gemma2"][0], {"model_type": "mixtral", "num_local_experts": 3}],
    ids=["llama", "gpt2", "soft caps", "experts that the loader fuses"],
)
def test_a_full_fine_tune_has_every_gradient_and_is_written_back(tmp_path, settings):
    _, network, built, folder = setup(tmp_path, settings, full=True)
    written = type(built).from_pretrained(folder, attn_implementation="eager")
    expected = summed_loss(written)
    expected.backward()
    losses(network, pack(examples())).sum().backward()

    assert tiny.weights(folder).keys() == tiny.weights(tmp_path / "base").keys()
    for name, parameter in written.named_parameters():
        ours = network.module.get_parameter(name)
        assert torch.equal(ours, parameter)
        torch.testing.assert_close(ours.grad, parameter.grad, rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
@pytest.mark.parametrize("settings", [{}, GPT2], ids=["llama", "gpt2"])
def test_a_full_fine_tune_in_int16_has_the_gradients_of_float32(tmp_path, settings):
    _, _, built, folder = setup(tmp_path, settings, full=True)
    rows = pack([*examples(), *examples(), *examples(), *examples()])
    assert len(rows.predictors) >= 64, "or the products would be in floats"
    network = plan_model(afinar.load(folder), Method(full=True, dtype="int16"), 0).build()
    written = type(built).from_pretrained(folder, attn_implementation="eager")
    (4 * summed_loss(written)).backward()
    losses(network, rows).sum().backward()

    for name, parameter in written.named_parameters():
        miss = (network.module.get_parameter(name).grad - parameter.grad).norm()
        assert 1e-6 < miss / parameter.grad.norm() < 3e-3, name
    with pytest.raises(afinar.InputError, match="int8 would round away what --full learns"):
        plan_model(afinar.load(folder), Method(full=True, dtype="int8"), 0)


def test_an_adapter_from_peft_is_continued_as_it_is(tmp_path, base):
    config = peft.LoraConfig(
        r=4,
        lora_alpha=6,
        target_modules=["q_proj", "v_proj", "up_proj"],
        rank_pattern={"v_proj": 2},
        alpha_pattern={"up_proj": 3},
        use_dora=True,
        init_lora_weights=False,
    )
    theirs = peft.get_peft_model(loading.load_module(afinar.load(base)), config)
    theirs.save_pretrained(tmp_path / "theirs")
    stored = afinar.formats.loading.open_source(str(tmp_path / "theirs"))
    plan = plan_model(afinar.load(base), Method(adapter=stored, dtype="float32"), 0)
    network = plan.build()

    ours = export(plan, network, afinar.load(base), tmp_path / "ours")
    torch.testing.assert_close(tiny.weights(ours), tiny.weights(tmp_path / "theirs"))
    assert_equals_peft(plan, network, loading.load_module(afinar.load(base)), ours)


def test_a_target_that_matches_nothing_is_refused(base):
    with pytest.raises(afinar.InputError, match=r"'qproj'. Did you mean 'q_proj'"):
        plan_model(afinar.load(base), Method(targets=("v_proj", "qproj")), 0)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_changing_one_packed_row_leaves_the_others_alone(tmp_path, family):
    model = afinar.load(tiny.save(tiny.model(**MODELS[family][0]), tmp_path))
    network = build_network(model, choose_compute("cpu", "float32"))
    network.padding = np.inf
    rows, changed = examples(), examples()
    changed[1].tokens[5:] = 77
    before, after = (losses(network, pack(batch)).split([2, 30, 100]) for batch in (rows, changed))
    assert pack(rows).bounds[0] == 5
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, True]
    logits = torch.cat(list(network.logits(network.hidden(pack(rows)))))
    expected = torch.nn.functional.cross_entropy(logits, pack(rows).targets, reduction="none")
    torch.testing.assert_close(torch.cat(before), expected)


def test_hollow_parameters_are_not_read(base):
    model = afinar.load(base)
    names = ["model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"]
    unreadable = {name: Tensor(model[name].shape, model[name].dtype, None, name) for name in names}
    module = loading.load_module(
        afinar.Checkpoint({**model, **unreadable}, model.files), hollow=names
    )
    assert [name for name, p in module.named_parameters() if p.is_meta] == names
    assert module.lm_head.weight is module.model.embed_tokens.weight


def test_what_transformers_keeps_in_float32_is_not_rounded(tmp_path):
    built = tiny.model("glm4_moe", **EXPERTS)
    for tensor in built.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)
    built.save_pretrained(tmp_path)
    expected = type(built).from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    ours = loading.load_module(afinar.load(tmp_path), torch.bfloat16).state_dict()
    assert torch.float32 in {tensor.dtype for tensor in expected.values()}
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@pytest.mark.parametrize("settings", UNUSUAL.values(), ids=UNUSUAL)
def test_an_unusual_model_is_planned_for_and_scored(tmp_path, settings):
    built = tiny.model(**settings)
    built.save_pretrained(tmp_path)
    network = plan_model(afinar.load(tmp_path), Method(rank=2, dtype="float32"), 0).build()
    assert (
        0
        < network.activation_bytes(100, recompute=True)
        < network.activation_bytes(100, recompute=False)
    )
    with torch.no_grad():
        loss = losses(network, pack(examples())).sum().item()
        assert loss == pytest.approx(summed_loss(built).item(), rel=1e-5)


def test_weights_that_do_not_fit_the_config_are_listed(base):
    model = afinar.load(base)
    tensors = {name: tensor for name, tensor in model.items() if name != "model.norm.weight"}
    tensors["model.layers.0.mlp.up_proj.weight"] = model["model.layers.0.mlp.down_proj.weight"]
    with pytest.raises(
        afinar.InputError, match=r"norm.weight is missing\n.*up_proj.* another shape"
    ):
        loading.load_module(afinar.Checkpoint(tensors, model.files))


def test_the_plan_for_an_attention_that_keeps_its_scores_grows_as_the_tape_does(tmp_path):
    tiny.model("gemma2", max_position_embeddings=1024).save_pretrained(tmp_path)
    network = plan_model(afinar.load(tmp_path), Method(rank=2, dtype="float32"), 0).build()
    row, kept = Example(np.arange(1024, dtype=np.int32) % 300, np.arange(1024) > 1000), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        losses(network, pack([row]))
    assert 1 <= network.activation_bytes(1024, False, longest=1024) / sum(kept.values()) <= 3
