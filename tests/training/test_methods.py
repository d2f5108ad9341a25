"""Each method from the command line, checked in transformers and PEFT."""

import json

import peft
import pytest
import torch
import transformers

import afinar
from afinar.nn.loading import load_module
from tests.support import multimodal, rows, tiny

LABELS = ["animal", "colour", "number"]
TEXTS = {"fox": 0, "the lazy dog": 0, "red": 1, "green and blue": 1, "12": 2, "345 things": 2}
ENCODERS = {
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4},
    "bert": tiny.SIZES,
    "roberta": tiny.SIZES,
}


@pytest.fixture
def labelled(tmp_path):
    records = [{"text": text, "label": LABELS[label]} for text, label in TEXTS.items()]
    return rows.write(tmp_path / "rows.jsonl", records)


def pretrained(family, path):
    if family not in ENCODERS:
        return tiny.save(tiny.model(family), path)
    settings = {"vocab_size": tiny.VOCABULARY, "initializer_range": 0.1, **ENCODERS[family]}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    return tiny.save(transformers.AutoModelForMaskedLM.from_config(config), path)


def classify(module):
    tokens = (tiny.tokenizer()(text, return_tensors="pt").input_ids for text in TEXTS)
    with torch.no_grad():
        return torch.cat([module.eval()(input_ids=row).logits for row in tokens])


def train(model, data, output, **options):
    settings = {"steps": 25, "lr": 1e-2, "dtype": "float32", "sync": False} | options
    return afinar.train(model, data=data, output=output, **settings)


@pytest.mark.parametrize("family", [*ENCODERS, "llama", "gpt2"])
def test_a_classifiers_adapter_learns_and_equals_peft(tmp_path, labelled, family):
    base, adapter = pretrained(family, tmp_path / "base"), tmp_path / "adapter"
    report = train(base, labelled, adapter, task="classify", rank=4, validation=labelled)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    expected = classify(peft.PeftModel.from_pretrained(theirs, adapter))
    afinar.convert(adapter, tmp_path / "folded", sync=False)
    folded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "folded")
    loss = torch.nn.functional.cross_entropy(expected, torch.tensor(list(TEXTS.values())))

    assert expected.argmax(1).tolist() == list(TEXTS.values())
    assert report.validation_loss_after == pytest.approx(loss.item(), abs=1e-4)
    assert folded.config.id2label == dict(enumerate(LABELS))
    torch.testing.assert_close(classify(folded), expected, atol=1e-4, rtol=1e-4)


def test_a_classifiers_adapter_from_peft_is_folded(tmp_path):
    base = pretrained("distilbert", tmp_path / "base")
    module = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=4)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin"], init_lora_weights=False)
    theirs = peft.get_peft_model(module, config)
    theirs.save_pretrained(tmp_path / "adapter")

    folded = load_module(afinar.load(f"{base}+{tmp_path / 'adapter'}"))
    torch.testing.assert_close(classify(folded), classify(theirs))


def test_a_classifier_keeps_its_head_whatever_the_order_of_its_labels(tmp_path, labelled):
    module = transformers.AutoModelForSequenceClassification.from_pretrained(
        pretrained("distilbert", tmp_path / "base"), id2label=dict(enumerate(LABELS[::-1]))
    )
    model = tiny.save(module, tmp_path / "classifier")
    train(model, labelled, tmp_path / "full", full=True, steps=1, lr=1e-12)
    ours = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "full")

    assert ours.config.id2label == dict(enumerate(LABELS))
    torch.testing.assert_close(classify(ours), classify(module).flip(1))


@pytest.mark.parametrize("options", [{"quantize_base": "nf4", "dora": True}, {"task": "classify"}])
def test_training_goes_on_from_where_an_adapter_stopped(tmp_path, base, labelled, options):
    data = labelled if "task" in options else rows.colours(tmp_path / "colours.jsonl")
    first = train(base, data, tmp_path / "first", steps=3, validation=data, **options)
    second = train(
        base, data, tmp_path / "second", steps=2, validation=data, adapter=tmp_path / "first"
    )
    [scored] = afinar.evaluate(tmp_path / "second", data=data).models[0].scores

    assert second.validation_loss_before == pytest.approx(first.validation_loss_after, rel=1e-5)
    assert scored.loss == pytest.approx(second.validation_loss_after, rel=1e-4)


def test_an_adapter_of_a_classifier_goes_on_with_its_own_head(tmp_path, labelled):
    module = transformers.AutoModelForSequenceClassification.from_pretrained(
        pretrained("distilbert", tmp_path / "base"), id2label=dict(enumerate(LABELS))
    )
    model, settings = tiny.save(module, tmp_path / "m"), {"steps": 2, "validation": labelled}
    first = train(model, labelled, tmp_path / "a", **settings)
    second = train(model, labelled, tmp_path / "b", adapter=tmp_path / "a", **settings)
    assert second.validation_loss_before == pytest.approx(first.validation_loss_after, rel=1e-5)


@pytest.mark.parametrize("adapted", [False, True], ids=["a classifier", "PEFT's adapter"])
def test_numbers_as_labels_keep_a_head_that_names_none(tmp_path, adapted):
    model = pretrained("distilbert", tmp_path / "base")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    if adapted:
        config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin"])
        theirs = peft.get_peft_model(theirs, config)
    saved, labels = tiny.save(theirs, tmp_path / "saved"), [0, 1, 1, 0, 1, 1]
    records = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]
    data, options = rows.write(tmp_path / "r.jsonl", records), {"adapter": saved} if adapted else {}
    report = train(
        model if adapted else saved, data, tmp_path / "out", steps=1, validation=data, **options
    )
    loss = torch.nn.functional.cross_entropy(classify(theirs), torch.tensor(labels))
    assert report.validation_loss_before == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_copy_of_an_adapter_folds_as_it_does(tmp_path, labelled, monkeypatch, dtype):
    monkeypatch.chdir(tmp_path)
    pretrained("llama", "base")
    train("base", labelled, "adapter", task="classify", quantize_base="nf4", steps=1)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    afinar.convert("../adapter", "copy", as_adapter=True, dtype=dtype, sync=False)
    original, copy = (load_module(afinar.load(name)) for name in ("../adapter", "copy"))

    assert copy.config.id2label == dict(enumerate(LABELS))
    torch.testing.assert_close(copy.state_dict(), original.state_dict())


def test_nf4_rounding_neither_erases_an_adapter_nor_passes_unsaid_as_a_change(tmp_path, base):
    data, (a, b, plain, folded) = rows.colours(tmp_path / "r"), (tmp_path / n for n in "abpf")
    for seed, output in enumerate([a, b]):
        train(base, data, output, steps=2, seed=seed, quantize_base="nf4")
    train(base, data, plain, steps=1)
    afinar.save(a, folded, sync=False)

    def weight(model):
        return torch.from_numpy(afinar.load(model)["model.layers.0.mlp.up_proj.weight"].numpy())

    def change(adapter):
        key, factors = "base_model.model.model.layers.0.mlp.up_proj.lora_", tiny.weights(adapter)
        return 2 * factors[f"{key}B.weight"] @ factors[f"{key}A.weight"]

    for model in (a, folded):
        torch.testing.assert_close(weight(f"{model}+{b}"), weight(a) + change(b))
        with pytest.raises(afinar.InputError, match=r"would erase most of .* --adapter"):
            train(model, data, tmp_path / "out", quantize_base="nf4")
        [warning] = afinar.merge([model, plain], method="ties", base=base).warnings
        assert warning.startswith(f"{model} was folded onto NF4 weights")
        report = afinar.extract(model, base=base, rank=2, output=tmp_path / "out", dry_run=True)
        assert report.warnings == [warning]
    with pytest.raises(afinar.InputError, match="would round to others"):
        afinar.load(f"{plain}+{b}")
    report = afinar.convert(a, tmp_path / "a.gguf", as_adapter=True, sync=False)
    assert "trained on NF4 weights" in report.warnings[0]


def test_the_options_reach_pefts_config(cli, tmp_path, base):
    flags = ["--rank", 2, "--alpha", 3, "--dropout", 0.1, "--rslora", "--targets", "q_proj,v_proj"]
    data = rows.colours(tmp_path / "rows.jsonl")
    result = cli("train", base, "--data", data, "-o", tmp_path / "out", "--steps", 1, *flags)
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())

    assert "afinar's fused decoder" in result.err
    assert [config[key] for key in ("r", "lora_alpha", "lora_dropout")] == [2, 3, 0.1]
    assert config["use_rslora"]
    assert config["target_modules"] == ["q_proj", "v_proj"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"full": True, "rank": 4}, "rank: is for training an adapter"),
        (
            {"full": True, "dtype": "int8"},
            "would round away|only on a CPU with AVX2",
        ),
        ({"adapter": "x", "dora": True}, "dora: is already settled"),
        ({"device": "cuda:99"}, "There is no device cuda:99"),
        ({"device": "gpu"}, "Unknown device 'gpu'"),
    ],
)
def test_options_that_cannot_hold_are_refused(tmp_path, base, options, message):
    with pytest.raises(afinar.InputError, match=message):
        train(base, rows.colours(tmp_path / "rows.jsonl"), tmp_path / "out", **options)


@pytest.mark.parametrize("family", ["mamba", "phimoe"])
def test_qlora_takes_linear_layers_that_are_used_in_other_ways(tmp_path, family):
    base = tiny.save(tiny.model(family, num_local_experts=3), tmp_path / "base")
    data = rows.colours(tmp_path / "r.jsonl")
    report = train(base, data, tmp_path / "out", steps=2, validation=data, quantize_base="nf4")
    [scored] = afinar.evaluate(tmp_path / "out", data=data, dtype="float32").models[0].scores
    assert scored.loss == pytest.approx(report.validation_loss_after, rel=1e-4)


def test_no_code_is_fetched_for_a_model(base):
    assert not load_module(afinar.load(base)).use_kernels


def test_a_token_that_the_model_lacks_is_named(tmp_path):
    model = tiny.save(tiny.model(vocab_size=280), tmp_path / "small")
    with pytest.raises(afinar.InputError, match=r"needs the token .* the model has only 280"):
        train(model, rows.colours(tmp_path / "r.jsonl"), tmp_path / "out")


def test_an_encoder_is_not_trained_as_a_language_model(tmp_path):
    with pytest.raises(afinar.InputError, match="Train it with --task classify"):
        train(
            pretrained("bert", tmp_path / "b"), rows.colours(tmp_path / "r.jsonl"), tmp_path / "o"
        )


@pytest.mark.parametrize("targets", [None, ["q_proj"]])
def test_a_run_warns_first_if_its_adapter_cannot_be_folded(tmp_path, targets):
    """transformers renames this model's shared experts as it loads them."""
    experts = {"num_experts": 8, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    model = tiny.save(tiny.model("laguna", head_dim=8, **experts), tmp_path / "model")
    data, adapter = rows.colours(tmp_path / "colours.jsonl"), tmp_path / "adapter"
    report = train(model, data, adapter, steps=1, targets=targets)
    try:
        folds = bool(afinar.load(adapter))
    except afinar.InputError:
        folds = False
    assert folds == bool(targets) != any("cannot fold" in line for line in report.warnings)


def qwen_with_vision():
    """Its class for causal language modelling takes only the text's config."""
    torch.manual_seed(0)
    text = tiny.SIZES | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 4}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    return transformers.Qwen3_5ForConditionalGeneration(config).eval()


@pytest.mark.parametrize("make", [multimodal.model, qwen_with_vision])
def test_an_adapter_leaves_a_vision_tower_alone(tmp_path, make):
    built = make()
    model, adapter = tiny.save(built, tmp_path / "model"), tmp_path / "adapter"
    data = rows.colours(tmp_path / "colours.jsonl")
    report = train(model, data, adapter, steps=2, rank=2, check_end_token=False)
    theirs = peft.PeftModel.from_pretrained(built, adapter)
    factors = {name: p for name, p in theirs.named_parameters() if "lora_" in name}

    assert all("language_model" in name and p.any() for name, p in factors.items())
    assert report.trainable_parameters == sum(p.numel() for p in factors.values())
    torch.testing.assert_close(tiny.logits(load_module(afinar.load(adapter))), tiny.logits(theirs))
    causal = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    torch.testing.assert_close(tiny.logits(causal), tiny.logits(theirs))


def test_an_adapter_of_the_language_model_alone_folds_and_goes_on_training(tmp_path):
    model, adapter = tiny.save(qwen_with_vision(), tmp_path / "model"), tmp_path / "adapter"
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "in_proj_z"], init_lora_weights=False)
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    theirs.save_pretrained(adapter)
    data = rows.colours(tmp_path / "colours.jsonl")
    train(model, data, tmp_path / "more", adapter=adapter, steps=1, lr=1e-9, check_end_token=False)

    for each in (adapter, tmp_path / "more"):
        folded = load_module(afinar.load(f"{model}+{each}"))
        torch.testing.assert_close(tiny.logits(folded), tiny.logits(theirs))
