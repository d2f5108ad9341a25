from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers

import afinar
from afinar import InputError
from afinar.architectures.families import FAMILIES
from afinar.architectures.family import Storage
from afinar.architectures.tensors import Placement, placements
from afinar.checkpoint import SideFiles, Tensor
from tests.architectures import examples
from tests.support import tiny


def changed(folder, tensors=(), **config):
    """A folder's model with some tensors replaced (None removes one) and config keys set."""
    model = afinar.load(folder)
    kept = {name: t for name, t in {**model, **dict(tensors)}.items() if t is not None}
    return replace(model, tensors=kept, files=model.files.updating("config.json", config), ties={})


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "phi3", "gpt2", "olmo2", "glm4"])
def test_names_are_those_of_the_gguf_packages_table(name, example):
    model = afinar.load(example(name))
    family = next(row for row in FAMILIES if row.model_type == model.config["model_type"])
    architecture = next(key for key, text in gguf.MODEL_ARCH_NAMES.items() if text == family.name)
    table = gguf.get_tensor_name_map(architecture, 7)

    found = {name: place.gguf_name for name, place in placements(model).items()}

    assert found == {name: table.get_name(name, (".weight", ".bias")) for name in model}


def test_keys_are_interleaved_by_their_own_heads(example, tmp_path):
    folder = example("llama, untied with biases")  # 8 heads and 2 KV heads, of 12 rows
    weights = tiny.weights(folder)

    stored = examples.arrays(examples.to_gguf(folder, tmp_path / "m.gguf"))

    head = [0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11]
    for letter, heads in (("q", 8), ("k", 2)):
        order = [12 * number + row for number in range(heads) for row in head]
        for kind in ("weight", "bias"):
            original = weights[f"model.layers.1.self_attn.{letter}_proj.{kind}"]
            np.testing.assert_array_equal(stored[f"blk.1.attn_{letter}.{kind}"], original[order])


def test_gemmas_norms_gain_one_in_float32(example, tmp_path):
    model = afinar.load(example("gemma3")).astype(np.dtype("float16"))

    stored = examples.arrays(examples.to_gguf(model, tmp_path / "m.gguf"))

    original = tiny.weights(example("gemma3"))["model.layers.0.self_attn.q_norm.weight"]
    np.testing.assert_array_equal(stored["blk.0.attn_q_norm.weight"], original + 1)


def test_gpt2_without_its_prefix_and_with_old_buffers(example, tmp_path):
    model = afinar.load(example("gpt2"))
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in model.items()}
    tensors["h.0.attn.bias"] = Tensor.of(np.ones((1, 1, 4, 4), np.float32), "mask")
    model = replace(model, tensors=tensors)

    stored = examples.arrays(examples.to_gguf(model, tmp_path / "m.gguf"))

    found = placements(model)
    assert found.keys() == tensors.keys() - {"h.0.attn.bias"}
    assert found["h.1.mlp.c_fc.weight"] == Placement(("blk.1.ffn_up.weight",), transposed=True)
    assert found["h.1.mlp.c_fc.bias"] == Placement(("blk.1.ffn_up.bias",), False, Storage.FLOAT32)
    expected = tensors["h.1.attn.c_proj.weight"].numpy().T
    np.testing.assert_array_equal(stored["blk.1.attn_output.weight"], expected)


def test_gemma3_with_a_vision_tower_gives_its_text_model(example, tmp_path):
    text = transformers.AutoModelForCausalLM.from_pretrained(example("gemma3"))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision, mm_tokens_per_image=4
    )
    both = transformers.Gemma3ForConditionalGeneration(config)
    both.model.language_model.load_state_dict(text.model.state_dict())
    tiny.save(both, tmp_path / "both", examples.tokenizer("gemma"))

    report = afinar.save(tmp_path / "both", tmp_path / "both.gguf", sync=False)

    assert "vision tower" in report.warnings[0]
    assert "--mmproj" in report.warnings[0]
    alone = examples.to_gguf(example("gemma3"), tmp_path / "text.gguf")
    np.testing.assert_equal(examples.arrays(tmp_path / "both.gguf"), examples.arrays(alone))


@pytest.mark.parametrize(
    ("name", "tensor"), [("qwen35", "mtp.fc.weight"), ("glm4moe", "model.layers.3.enorm.weight")]
)
def test_a_head_that_drafts_tokens_is_left_out_with_a_word(name, tensor, example, tmp_path):
    model = changed(example(name), {tensor: Tensor.of(np.ones(64, np.float32), tensor)})

    report = afinar.save(model, tmp_path / "m.gguf", sync=False)

    assert any("multi-token prediction head (1 tensor)" in text for text in report.warnings)


def test_qwen3_vls_experts_may_be_transposed(tmp_path):
    folder = examples.build("qwen3vlmoe", tmp_path / "model", fused=True)
    stacks = {name: t for name, t in afinar.load(folder).items() if ".experts." in name}
    across = {name: Tensor.of(t.numpy().swapaxes(1, 2), name) for name, t in stacks.items()}

    stored = examples.arrays(examples.to_gguf(changed(folder, across), tmp_path / "m.gguf"))

    gate_up = tiny.weights(folder)["model.language_model.layers.1.mlp.experts.gate_up_proj"]
    np.testing.assert_array_equal(stored["blk.1.ffn_up_exps.weight"], gate_up[:, 96:])


def test_an_explicit_head_size_is_carried(example, tmp_path):
    fields = examples.fields(examples.to_gguf(example("qwen3"), tmp_path / "m.gguf"))

    assert fields["qwen3.embedding_length"] // fields["qwen3.attention.head_count"] == 8
    assert fields["qwen3.attention.key_length"] == fields["qwen3.attention.value_length"] == 16


def test_a_window_that_llama_cpp_ignores_bounds_the_context(example, tmp_path):
    report = afinar.save(changed(example("mistral"), sliding_window=100), tmp_path / "m.gguf")

    assert examples.fields(tmp_path / "m.gguf")["llama.context_length"] == 100
    assert "sliding window" in report.warnings[0]


@pytest.mark.parametrize("order", [1, -1])
def test_a_tie_is_one_tensor_under_whichever_name_it_is_stored(order, example, tmp_path):
    name, alias = ("model.embed_tokens.weight", "lm_head.weight")[::order]
    embedding = afinar.load(example("llama"))["model.embed_tokens.weight"]
    model = changed(example("llama"), {alias: None, name: embedding}, tie_word_embeddings=False)
    model = replace(model, ties={alias: name})

    stored = examples.arrays(examples.to_gguf(model, tmp_path / "m.gguf"))

    assert placements(model)[name].gguf_name == "token_embd.weight"
    assert "output.weight" not in stored
    np.testing.assert_array_equal(stored["token_embd.weight"], embedding.numpy())


def test_gemma2s_head_must_be_its_embedding(example):
    model = afinar.load(example("gemma2"))
    copy = changed(example("gemma2"), {"lm_head.weight": model["model.embed_tokens.weight"]})
    other = Tensor.of(np.ones((examples.VOCABULARY, 64), np.float32), "head")

    assert placements(copy) == placements(model)
    with pytest.raises(InputError, match=r"ties its head, and lm_head\.weight differs"):
        placements(changed(example("gemma2"), {"lm_head.weight": other}))


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba' cannot.*llama, mistral, .*phi3, gpt2"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is relu"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"num_attention_heads": "8"}, "num_attention_heads is 8"),
        ("llama", {"num_hidden_layers": 1000}, "too few for 1000 layers"),
        ("llama", {"num_hidden_layers": 10**9}, "limit of 2,000 layers"),
        ("llama", {"num_hidden_layers": 1}, r"model\.layers\.1\..* has no place"),
        ("llama", {"num_key_value_heads": 4}, r"k_proj.weight is \[16, 64\].*\[32, 64\]"),
        ("llama", {"tie_word_embeddings": False}, r"lm_head\.weight is missing"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window is True"),
        ("qwen2", {"head_dim": 4}, "the heads add up to 32"),
        ("gemma2", {"query_pre_attn_scalar": 8}, "from 3 layers llama.cpp infers 16"),
        ("gemma2", {"layer_types": ["full_attention"] + ["sliding_attention"] * 2}, "irregular"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping is missing"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping is 5.0"),
        ("qwen3moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen2moe", {"norm_topk_prob": True}, "norm_topk_prob is True"),
        ("qwen2moe", {"num_experts": 6}, r"experts\.5\.gate_proj\.weight is missing"),
        ("qwen35, text alone", {"linear_value_head_dim": 8}, "one size for both"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier is 0"),
        ("granite 4", {"layer_types": ["mamba", "attention"]}, "Mamba layers"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 1, 1]}, "no_rope_layers differs"),
        ("gpt-oss", {"swiglu_limit": 9.0}, "swiglu_limit is 9.0"),
        ("deepseek2", {"scoring_func": "softmax"}, "scoring_func is softmax"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx is True"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(name, config, message, example, tmp_path):
    with pytest.raises(InputError, match=message):
        afinar.save(changed(example(name), **config), tmp_path / "m.gguf", dry_run=True)


def test_all_stray_and_missing_tensors_are_listed(example):
    stray = afinar.load({"x": torch.ones(64)})["x"]
    tensors = {"model.norm.bias": stray, "model.layers.1.self_attn.k_proj.bias": None}

    with pytest.raises(InputError, match=r"(?s)norm\.bias has no place.*k_proj\.bias is missing"):
        placements(changed(example("qwen2"), tensors))


def test_a_model_without_a_config_is_refused(example):
    with pytest.raises(InputError, match=r"needs the model's config\.json"):
        placements(replace(afinar.load(example("llama")), files=SideFiles()))
