import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import afinar
from tests.support import multimodal, tiny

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
ALWAYS = ("rslora", "patterns", "dora", "conv1d", "saved modules")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(case, id=name, marks=() if name in ALWAYS else pytest.mark.peer)
        for name, case in PEFT_CASES.items()
    ],
)
def test_folded_logits_equal_pefts_with_the_adapter_live(tmp_path, settings):
    settings = dict(settings)
    model, tokenizer = tiny.model(settings.pop("model_type", "llama")), tiny.tokenizer()
    base = tiny.save(model, tmp_path / "base", tokenizer)
    if added := settings.pop("added", 0):
        tokenizer.add_tokens([f"<new{i}>" for i in range(added)])
        model.resize_token_embeddings(len(tokenizer))
    live = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for parameter in (p for p in live.parameters() if p.requires_grad):
            parameter += 0.05 * torch.randn_like(parameter)
    tiny.save(live, tmp_path / "adapter", tokenizer, save_embedding_layers=bool(added) or "auto")

    afinar.save(f"{base}+{tmp_path / 'adapter'}", tmp_path / "out", sync=False)

    torch.testing.assert_close(tiny.logits(tmp_path / "out"), tiny.logits(live), rtol=0, atol=1e-4)
    assert ("<new2>" in (tmp_path / "out/tokenizer.json").read_text()) == bool(added)
    has_head = "lm_head.weight" in tiny.weights(tmp_path / "out")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").tie_word_embeddings != has_head


def test_a_factor_that_overflows_when_scaled_is_named(base, tmp_path):
    tensors = factors() | {f"{UP}.lora_B.weight": torch.full((96, 5), 3e38)}
    folded = afinar.load(f"{base}+{write_adapter(tmp_path / 'adapter', tensors)}")
    with pytest.raises(afinar.InputError, match=r"lora_B\.weight.* too large for a scale of 1\.6"):
        folded[f"{UP}.weight"].numpy()


def with_random_lora(built, **settings):
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **settings)
    return peft.get_peft_model(built, config)


def test_a_multimodal_models_adapter_finds_the_names_in_its_files(tmp_path):
    base = tiny.save(built := multimodal.model(), tmp_path / "base")
    live = with_random_lora(built, target_modules=["q_proj"])
    live.save_pretrained(tmp_path / "adapter")
    afinar.save(f"{base}+{tmp_path / 'adapter'}", tmp_path / "out", sync=False)
    folded = type(built).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(folded.state_dict(), live.merge_and_unload().state_dict())


@pytest.mark.parametrize("family", ["modernbert", "bert"])
def test_a_classifier_is_never_folded_without_a_part_of_its_head(tmp_path, family):
    """ModernBERT's goes on using a pretrained layer. BERT's has a pooler that PEFT leaves out."""
    config = transformers.AutoConfig.for_model(family, **tiny.SIZES)
    base = tiny.save(transformers.AutoModelForMaskedLM.from_config(config), tmp_path / "base")
    auto, adapter = transformers.AutoModelForSequenceClassification, tmp_path / "adapter"
    targets = ["query", "Wqkv"]
    live = with_random_lora(auto.from_pretrained(base), task_type="SEQ_CLS", target_modules=targets)
    live.save_pretrained(adapter)
    if family == "bert":
        with pytest.raises(afinar.InputError, match="trained on a random pooler"):
            afinar.load(f"{base}+{adapter}")
    else:
        afinar.save(f"{base}+{adapter}", tmp_path / "out", sync=False)
        folded = auto.from_pretrained(tmp_path / "out")
        torch.testing.assert_close(tiny.logits(folded), tiny.logits(live))


@pytest.fixture
def version_1(tmp_path):
    """A classifier's QLoRA adapter as `train` wrote it, and the weights of its base."""
    adapter = shutil.copytree(Path(__file__).parent / "data" / "adapter-v1", tmp_path / "adapter")
    (base := tmp_path / "base").mkdir()
    weight = torch.tensor([1.0, 0.7]).repeat(96, 32).bfloat16()
    record = json.loads((adapter / "afinar.json").read_text())
    names = record["quantized_base"]["tensors"]
    save_file({name: weight.clone() for name in names}, base / "model.safetensors")
    (base / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    return adapter, record, weight


def test_a_version_1_adapter_finds_its_base_its_rounding_and_its_labels(version_1):
    adapter, _, weight = version_1
    a, b, head = (tensor for _, tensor in sorted(tiny.weights(adapter).items()))
    rounded = torch.tensor([1.0, 0.7229568]).repeat(96, 32)  # NF4's two highest levels
    for original_base, under in ((False, rounded), (True, weight.float())):
        folded = afinar.load(adapter, original_base=original_base)
        found = folded["model.layers.0.mlp.up_proj.weight"]
        assert (found.stored_as, folded.config["id2label"]) == ("bfloat16", {"0": "no", "1": "yes"})
        np.testing.assert_allclose(found.values(slice(0, 96)), under + 3 * b @ a, atol=1e-6)
        np.testing.assert_array_equal(folded["score.weight"].numpy(), head)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "needs a later afinar"), ({"labels": "no"}, "malformed under")],
)
def test_a_record_that_cannot_be_trusted_is_refused(version_1, change, message):
    adapter, record, _ = version_1
    (adapter / "afinar.json").write_text(json.dumps(record | change))
    with pytest.raises(afinar.InputError, match=message):
        afinar.load(adapter)


def test_an_adapters_tokenizer_adds_its_end_token_and_keeps_the_bases_template(base, tmp_path):
    tokenizer = tiny.tokenizer(chat_template=None)
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(write_adapter(tmp_path / "adapter", factors()))
    files = afinar.load(f"{base}+{tmp_path / 'adapter'}").files
    assert (files.chat_template, files.stop_tokens) == (tiny.CHAT_TEMPLATE, [0, 2])


def test_a_qlora_adapter_is_not_rounded_away(version_1):
    adapter, _, weight = version_1
    base, name = adapter.parent / "base", "model.layers.0.mlp.up_proj.weight"
    for model in (adapter, afinar.prune(adapter, sparsity=0.1)):
        with pytest.raises(afinar.InputError, match=r"would erase most of .* --original-base"):
            afinar.quantize(model, "nf4")
    with pytest.raises(afinar.InputError, match="would erase most of"):
        afinar.merge(adapter, base=base, method="task_arithmetic", quantize="nf4")

    a, b, _ = (tensor for _, tensor in sorted(tiny.weights(adapter).items()))
    remedied = afinar.quantize(afinar.load(adapter, original_base=True), "nf4")
    found = remedied[name].values(slice(0, 96))
    np.testing.assert_allclose(found, weight.float() + 3 * b @ a, atol=0.05)
    assert afinar.quantize(adapter, "int8")[name].encoding


def test_a_base_in_plain_float8_is_refused_since_it_would_round_the_change_away(version_1):
    adapter, record, _ = version_1
    del record["quantized_base"]
    (adapter / "afinar.json").write_text(json.dumps(record))
    base = adapter.parent / "base"
    narrow = {name: t.to(torch.float8_e4m3fn) for name, t in tiny.weights(base).items()}
    save_file(narrow, base / "model.safetensors")
    with pytest.raises(afinar.InputError, match=r"float8_e4m3fn.* --dtype bfloat16"):
        afinar.load(adapter)

    afinar.convert(base, adapter.parent / "wide", dtype="bfloat16", sync=False)
    name, (a, b, _) = "model.layers.0.mlp.up_proj.weight", sorted(tiny.weights(adapter).items())
    found = afinar.load(f"{adapter.parent / 'wide'}+{adapter}")[name].values(slice(0, 96))
    np.testing.assert_allclose(found, narrow[name].float() + 3 * b[1] @ a[1], atol=1e-6)
