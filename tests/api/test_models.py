"""Models in memory, beside what transformers and PEFT save and compute."""

import pickle

import peft
import pytest
import torch
import transformers

import afinar
from tests.support import rows, tiny

UP = "model.layers.0.mlp.up_proj.weight"


def close(first, second):
    torch.testing.assert_close(tiny.logits(first), tiny.logits(second), atol=2e-5, rtol=1e-4)


def lora(**settings):
    usual = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "up_proj"]}
    return peft.LoraConfig(**usual | {"init_lora_weights": False} | settings)


def test_a_state_dict_whose_head_is_its_embedding_is_tied():
    built = tiny.model()
    model = afinar.load(built.state_dict())
    assert model.parameters == built.num_parameters()
    assert model["lm_head.weight"] is model["model.embed_tokens.weight"]
    copies = afinar.load({name: t.clone() for name, t in built.state_dict().items()})
    assert copies.parameters == built.num_parameters() + built.lm_head.weight.numel()


def test_other_views_of_one_storage_are_not_tied():
    square = torch.arange(4.0).view(2, 2)
    model = afinar.load({"whole": square, "turned": square.T, "first": square[:1]})
    assert {name: t.numpy().tolist() for name, t in model.items()} == {
        "whole": [[0, 1], [2, 3]],
        "turned": [[0, 2], [1, 3]],
        "first": [[0, 1]],
    }


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({}, torch.bfloat16),
        ({"tie_word_embeddings": False}, torch.float32),
        ({"model_type": "mixtral", "num_local_experts": 3}, torch.float16),
        ({"model_type": "gpt2", "num_key_value_heads": None}, torch.float32),
    ],
)
def test_a_live_model_is_what_save_pretrained_writes(settings, dtype, tmp_path):
    built = tiny.model(**settings).to(dtype)
    built.generation_config.repetition_penalty = 1.25
    afinar.save(afinar.load(built, tokenizer=tiny.tokenizer()), ours := tmp_path / "ours")
    theirs = tiny.save(built, tmp_path / "theirs")
    torch.testing.assert_close(tiny.weights(ours), tiny.weights(theirs), atol=0, rtol=0)
    for file in theirs.iterdir():
        assert file.suffix == ".safetensors" or file.read_text() == (ours / file.name).read_text()


def test_a_module_is_a_model_in_any_command(base, fine_tunes, tmp_path):
    built, data = tiny.model(), rows.uneven(tmp_path / "rows.jsonl", 3)
    assert not afinar.diff(torch.nn.DataParallel(built), base).changed
    assert afinar.inspect(built).parameters == built.num_parameters()
    merged = afinar.merge([built, fine_tunes[0]], method="linear")
    mean = (built.get_parameter(UP) + tiny.weights(fine_tunes[0])[UP]) / 2
    torch.testing.assert_close(torch.from_numpy(merged[UP].numpy()), mean)

    live, stored = afinar.evaluate(
        [afinar.load(built, tokenizer=tiny.tokenizer()), base], data=data
    ).models
    assert live.scores[0].loss == stored.scores[0].loss
    with pytest.raises(afinar.InputError, match=r"afinar.load\(model, tokenizer="):
        afinar.evaluate(built, data=data)
    assert list(afinar.load(torch.nn.Linear(2, 3))) == ["weight", "bias"]


def test_a_module_that_has_changed_since_is_not_read():
    model = afinar.load(built := tiny.model())
    tiny.tuned(built, seed=1)
    with pytest.raises(afinar.InputError, match=r"has changed since afinar\.load"):
        model[UP].numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True, "modules_to_save": ["norm"]},
        {"init_lora_weights": "pissa"},
        {"target_modules": ["embed_tokens", "v_proj"]},
        {"trainable_token_indices": [16, 29]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_peft_model_computes_what_peft_does(settings):
    adapted = peft.get_peft_model(tiny.model(), lora(**settings))
    with torch.no_grad():
        for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
            weight += 0.05 * torch.randn_like(weight)
    close(afinar.to_transformers(adapted), adapted)


def test_only_the_adapters_that_act_count():
    adapted = peft.get_peft_model(tiny.model(), lora())
    adapted.add_adapter("other", lora(target_modules=["v_proj"]))
    adapted.set_adapter("other")
    close(afinar.to_transformers(adapted), adapted)
    with adapted.disable_adapter():
        close(afinar.to_transformers(adapted), tiny.model())
    adapted.merge_adapter()
    with pytest.raises(afinar.InputError, match="unmerge_adapter"):
        afinar.load(adapted)
    unloaded = adapted.merge_and_unload()
    close(afinar.to_transformers(unloaded), unloaded)

    (built := tiny.model()).add_adapter(lora())
    close(afinar.to_transformers(built), built)
    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(afinar.InputError, match="PROMPT_TUNING"):
        afinar.load(peft.get_peft_model(tiny.model(), prompted))


def test_a_peft_model_is_its_adapter_alone_where_one_is_asked_for(base, tmp_path):
    adapted = peft.get_peft_model(tiny.model(), lora(task_type="CAUSAL_LM"))
    afinar.convert(adapted, tmp_path / "ours", as_adapter=True)
    close(peft.PeftModel.from_pretrained(tiny.model(), tmp_path / "ours"), adapted)
    data = rows.uneven(tmp_path / "rows.jsonl", 3)
    plan = afinar.train(base, adapter=adapted, data=data, output=tmp_path / "more", dry_run=True)
    assert plan.trainable_parameters == adapted.get_nb_trainable_parameters()[0]


def test_a_state_dict_loads_strictly_and_keeps_its_tie(tmp_path):
    built = tiny.model().to(torch.bfloat16)
    state = afinar.to_state_dict(tiny.save(built, tmp_path))
    torch.testing.assert_close(state, dict(built.state_dict()), atol=0, rtol=0)
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny.model().to(torch.bfloat16),
        lambda: transformers.BertForMaskedLM(transformers.BertConfig(**tiny.SIZES)),
    ],
)
def test_a_transformers_model_is_what_from_pretrained_gives(build, tmp_path):
    built = build()
    if built.can_generate():
        built.generation_config.repetition_penalty = 1.25
    built.save_pretrained(tmp_path)
    ours, theirs = afinar.to_transformers(tmp_path), type(built).from_pretrained(tmp_path)
    assert (type(ours), ours.num_parameters(True)) == (type(theirs), theirs.num_parameters(True))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert not ours.can_generate() or ours.generation_config.repetition_penalty == 1.25


@pytest.mark.parametrize("is_live", [False, True])
def test_a_training_report_is_the_trained_model(is_live, base, tmp_path):
    model = afinar.load(tiny.model(), tokenizer=tiny.tokenizer()) if is_live else base
    options = {"data": rows.uneven(tmp_path / "rows.jsonl", 3), "output": tmp_path / "out"}
    with pytest.raises(afinar.InputError, match="dry run"):
        afinar.inspect(afinar.train(model, **options, dry_run=True))
    report = afinar.train(model, **options, steps=2, lr=0.01, rank=2)
    expected = peft.PeftModel.from_pretrained(tiny.model(), tmp_path / "out")
    close(afinar.to_transformers(report), expected)
    close(afinar.to_transformers(afinar.convert(report, tmp_path / "whole")), expected)
    assert pickle.loads(pickle.dumps(report)) == report
