import json

import pytest
import torch
from safetensors.torch import save_file

import afinar
from tests.support import peers, tiny

UP = "model.layers.1.mlp.up_proj"
EMBEDDING = ["embed_tokens", "q_proj"]


def write_adapter(path, tensors, **config):
    path.mkdir()
    stored = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(stored, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 5, "lora_alpha": 8, **config}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return path


def factors(module=UP, seed=0):
    torch.manual_seed(seed)
    return {
        f"{module}.lora_A.weight": torch.randn(5, 64),
        f"{module}.lora_B.weight": torch.randn(96, 5),
    }


def product(tensors):
    a, b = tensors.values()
    return b @ a


@pytest.mark.parametrize(
    ("config", "scale"),
    [({}, 8 / 5), ({"use_rslora": True}, 8 / 5**0.5), ({"alpha_pattern": {"up_proj": 1}}, 1 / 5)],
)
def test_folding_adds_the_scaled_product(base, tmp_path, config, scale):
    adapter = write_adapter(tmp_path / "adapter", factors(), **config)
    afinar.save(f"{base}+{adapter}", tmp_path / "out")
    expected = tiny.weights(base)
    expected[f"{UP}.weight"] += scale * product(factors())
    torch.testing.assert_close(tiny.weights(tmp_path / "out"), expected)


def test_merged_adapters_are_the_sum_of_their_deltas_with_no_cross_terms(base, tmp_path):
    first, second = (
        write_adapter(tmp_path / f"a{seed}", factors(seed=seed), base_model_name_or_path=str(base))
        for seed in (1, 2)
    )
    merged = afinar.merge([first, f"{base}+{second}"], method="linear", weights=[1, 3])
    deltas = 0.25 * product(factors(seed=1)) + 0.75 * product(factors(seed=2))
    expected = tiny.weights(base)[f"{UP}.weight"] + 8 / 5 * deltas
    torch.testing.assert_close(torch.from_numpy(merged[f"{UP}.weight"].numpy()), expected)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (factors("model.layers.9.mlp.up_proj"), {}, "layers.9.* no such tensor"),
        (factors("model.layers.0.self_attn.q_proj"), {}, r"update is \[96, 64\]"),
        (dict(list(factors().items())[:1]), {}, "factors is missing"),
        (factors(), {"r": 4}, "rank 4"),
        (factors(), {"peft_type": "IA3"}, "IA3"),
        (factors(), {"layer_replication": [[0, 2]]}, "layer_replication"),
        (factors(), {"init_lora_weights": "pissa"}, "init_lora_weights: pissa"),
    ],
)
def test_what_cannot_be_folded_is_refused_by_name(base, tmp_path, tensors, config, message):
    adapter = write_adapter(tmp_path / "adapter", tensors, **config)
    with pytest.raises(afinar.InputError, match=message):
        afinar.load(f"{base}+{adapter}")


PEFT_CASES = {
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*q_proj": 20}},
    "dora": {"use_dora": True, "target_modules": "all-linear"},
    "conv1d": {"model_type": "gpt2", "target_modules": "all-linear", "fan_in_fan_out": True},
    "conv1d dora": {"model_type": "gpt2", "target_modules": "all-linear", "use_dora": True},
    "conv1d and head": {"model_type": "gpt2", "target_modules": ["attn.c_proj", "lm_head"]},
    "embedding": {"target_modules": EMBEDDING},
    "embedding dora": {"target_modules": EMBEDDING, "use_dora": True},
    "embedding kept tied": {"target_modules": EMBEDDING, "ensure_weight_tying": True},
    "head": {"target_modules": ["lm_head"]},
    "saved modules": {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "biases": {"model_type": "qwen2", "bias": "all", "lora_bias": True},
    "token rows": {"trainable_token_indices": [16, 3, 42]},
    "added tokens": {"added": 3},
    "added and trained tokens": {"added": 3, "trainable_token_indices": [320, 321, 322]},
}


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("settings", PEFT_CASES.values(), ids=PEFT_CASES)
def test_folded_logits_equal_pefts_with_the_adapter_live(tmp_path, settings):
    peft, settings = peers.library("peft"), dict(settings)
    model, tokenizer = tiny.model(settings.pop("model_type", "llama")), tiny.tokenizer()
    base = tiny.save(model, tmp_path / "base")
    if added := settings.pop("added", 0):
        tokenizer.add_tokens([f"<new{i}>" for i in range(added)])
        model.resize_token_embeddings(len(tokenizer))
    live = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for parameter in (p for p in live.parameters() if p.requires_grad):
            parameter += 0.05 * torch.randn_like(parameter)
    tiny.save(live, tmp_path / "adapter", tokenizer, save_embedding_layers=bool(added) or "auto")

    afinar.save(f"{base}+{tmp_path / 'adapter'}", tmp_path / "out")

    torch.testing.assert_close(tiny.logits(tmp_path / "out"), tiny.logits(live), rtol=0, atol=1e-4)
    assert ("<new2>" in (tmp_path / "out/tokenizer.json").read_text()) == bool(added)


def test_a_version_1_record_leads_an_adapter_to_its_base(base, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", factors(), base_model_name_or_path="moved/away")
    (tmp_path / "base").symlink_to(base)
    (adapter / "afinar.json").write_text(
        '{"format_version": 1, "afinar": "0.1.0", "operation": "train", '
        '"inputs": [{"path": "base"}], "options": {"rank": 5}, "base_path": "../base"}'
    )
    expected = tiny.weights(base)[f"{UP}.weight"] + 8 / 5 * product(factors())
    folded = afinar.load(adapter)[f"{UP}.weight"].numpy()
    torch.testing.assert_close(torch.from_numpy(folded), expected)


def test_an_adapters_tokenizer_adds_its_end_token_and_keeps_the_bases_template(base, tmp_path):
    tokenizer = tiny.tokenizer(chat_template=None)
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(write_adapter(tmp_path / "adapter", factors()))
    files = afinar.load(f"{base}+{tmp_path / 'adapter'}").files
    assert (files.chat_template, files.stop_tokens) == (tiny.CHAT_TEMPLATE, [0, 2])
