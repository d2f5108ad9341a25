import json

import numpy as np
import peft
import pytest
import torch
import transformers

import afinar
from afinar.extraction.svd import factorize
from tests.support import multimodal, tiny

AUTO = transformers.AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Model has `tie_word")


def with_lora(built, rank=8, targets="all-linear"):
    """`built` with a random adapter folded in by PEFT."""
    config = peft.LoraConfig(r=rank, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(built, config).merge_and_unload()


def in_peft(base, adapter):
    built = AUTO.from_pretrained(base, dtype=torch.float32)
    return tiny.logits(peft.PeftModel.from_pretrained(built, adapter))


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(300, 120), (120, 300)])
def test_factors_are_nearly_as_good_as_the_exact_svd_on_a_slow_spectrum(shape):
    random = np.random.default_rng(0)
    u, _, vt = np.linalg.svd(random.standard_normal(shape), full_matrices=False)
    values = np.arange(1, 121) ** -0.3
    matrix = (u * values @ vt).astype(np.float32)
    factors = factorize(matrix, 8, random)
    error = np.square(matrix - factors.left @ factors.right).sum()
    assert error == pytest.approx(np.square(values[8:]).sum(), rel=1e-3)
    assert factors.energy == pytest.approx(np.square(values).sum() - error, rel=1e-4)


def test_weak_directions_survive_beside_strong_ones():
    random = np.random.default_rng(0)
    u, _, vt = np.linalg.svd(random.standard_normal((200, 100)), full_matrices=False)
    matrix = (u[:, :8] * np.logspace(0, -5, 8) @ vt[:8]).astype(np.float32)
    factors = factorize(matrix, 8, random)
    assert np.linalg.norm(matrix - factors.left @ factors.right) < 1e-6


def test_a_constant_matrix_has_one_direction():
    factors = factorize(np.ones((900, 700), np.float32), 400, np.random.default_rng(0))
    np.testing.assert_allclose(factors.left @ factors.right, 1, atol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_folded_adapter_comes_back(model_type, tmp_path):
    base = tiny.save(tiny.model(model_type), tmp_path / "base")
    tuned = tiny.save(with_lora(tiny.model(model_type)), tmp_path / "tuned")
    report = afinar.extract(tuned, base=base, rank=8, output=tmp_path / "adapter")
    assert report.energy_kept == pytest.approx(1, abs=1e-6)
    assert (report.not_carried, report.warnings) == ([], [])
    close(in_peft(base, tmp_path / "adapter"), tiny.logits(tuned))
    folded = afinar.load(tmp_path / "adapter")
    for name, weight in tiny.weights(tuned).items():
        np.testing.assert_allclose(folded[name].numpy(), weight, atol=3e-7)


def test_names_stored_without_their_prefix_load_in_peft(tmp_path):
    for name, built in ("base", tiny.model("gpt2")), ("tuned", tiny.tuned(tiny.model("gpt2"), 1)):
        tiny.save(built.transformer, tmp_path / name)
        config = tmp_path / name / "config.json"
        config.write_text(config.read_text().replace("GPT2Model", "GPT2LMHeadModel"))
    base, tuned, adapter = tmp_path / "base", tmp_path / "tuned", tmp_path / "adapter"
    afinar.extract(tuned, base=base, rank=64, save_modules=True, output=adapter)
    close(in_peft(base, adapter), tiny.logits(tuned))


def test_only_layers_that_changed_are_adapted(base, tmp_path):
    targets = ["q_proj", "layers.1.mlp.up_proj"]
    tuned = tiny.save(with_lora(tiny.model(), 4, targets), tmp_path / "tuned")
    report = afinar.extract(tuned, base=base, rank=6, output=tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["target_modules"] == ["model.layers.1.mlp.up_proj", "q_proj"]
    assert len(report.tensors) == 3
    close(in_peft(base, tmp_path / "adapter"), tiny.logits(tuned))


def test_energies_are_those_of_the_exact_svd(base, fine_tunes, cli, tmp_path):
    words = ("extract", fine_tunes[0], "--base", base, "--rank", 20)
    report = cli(*words, "-o", tmp_path / "adapter", "--json").json
    before, after = tiny.weights(base), tiny.weights(fine_tunes[0])
    kept = total = 0
    assert {tensor["name"] for tensor in report["tensors"]} == before.keys()
    for tensor in report["tensors"]:
        change = (after[tensor["name"]] - before[tensor["name"]]).double()
        energy, is_linear = change.square().sum().item(), "proj" in tensor["name"]
        best = torch.linalg.svdvals(change)[:20].square().sum().item() if is_linear else 0
        assert tensor["held_as"] == ("lora" if is_linear else None)
        assert tensor["energy"] == pytest.approx(energy, rel=1e-5)
        assert tensor["energy_kept"] == pytest.approx(best / energy, rel=5e-3)
        kept, total = kept + best, total + energy
    assert report["energy_kept"] == pytest.approx(kept / total, rel=5e-3)

    shown = cli(*words, "-o", tmp_path / "again")
    assert "not carried: model.layers.*.input_layernorm.weight (2 tensors)" in shown.out
    assert "6 tensors that changed are not in the adapter. --save-modules" in shown.err


@pytest.mark.parametrize(("model_type", "tied"), [("qwen2", True), ("llama", False)])
def test_saved_modules_at_full_rank_give_the_fine_tune(model_type, tied, tmp_path):
    """Qwen2 has biases. The second fine-tune has a head of its own, and its base has none."""
    base = tiny.save(tiny.model(model_type), tmp_path / "base")
    built = tiny.tuned(tiny.model(model_type, tie_word_embeddings=tied), 1)
    tuned, adapter = tiny.save(built, tmp_path / "tuned"), tmp_path / "adapter"
    report = afinar.extract(tuned, base=base, rank=64, save_modules=True, output=adapter)
    assert report.not_carried == []
    close(in_peft(base, adapter), tiny.logits(tuned))
    afinar.save(adapter, tmp_path / "folded")
    close(tiny.logits(tmp_path / "folded"), tiny.logits(tuned))


@pytest.mark.parametrize("model_type", ["llama", "distilbert", "bert", "roberta", "modernbert"])
def test_a_classifier_keeps_its_head_and_labels(model_type, tmp_path):
    settings = tiny.SIZES | {"tie_word_embeddings": True, "hidden_dim": 96}
    pretrained = AUTO if model_type == "llama" else transformers.AutoModelForMaskedLM
    config = transformers.AutoConfig.for_model(model_type, **settings)
    base = tiny.save(pretrained.from_config(config), tmp_path / "base")
    auto, labels = transformers.AutoModelForSequenceClassification, {0: "a", 1: "b", 2: "c"}
    built = with_lora(auto.from_pretrained(base, id2label=labels))
    tuned, adapter = tiny.save(built, tmp_path / "tuned"), tmp_path / "adapter"

    assert afinar.extract(tuned, base=base, rank=8, output=adapter).not_carried == []
    live = peft.PeftModel.from_pretrained(auto.from_pretrained(base, num_labels=3), adapter)
    close(tiny.logits(live), tiny.logits(built))
    afinar.save(adapter, tmp_path / "folded")
    folded = auto.from_pretrained(tmp_path / "folded")
    close(tiny.logits(folded), tiny.logits(built))
    assert folded.config.id2label == labels


def test_a_tied_head_follows_the_saved_embedding_of_a_multimodal_model(tmp_path):
    base = tiny.save(multimodal.model(), tmp_path / "base")
    built, adapter = multimodal.model(), tmp_path / "adapter"
    tiny.tuned(built.model.language_model, 1)
    tuned = tiny.save(built, tmp_path / "tuned")
    afinar.extract(tuned, base=base, rank=64, save_modules=True, output=adapter, sync=False)
    afinar.save(adapter, tmp_path / "folded", sync=False)
    close(tiny.logits(tmp_path / "folded"), tiny.logits(built))
    close(in_peft(base, adapter), tiny.logits(built))


def test_a_masked_models_head_stays_tied_to_its_saved_embedding(tmp_path):
    built = transformers.BertForMaskedLM(transformers.BertConfig(**tiny.SIZES))
    base, adapter = tiny.save(built, tmp_path / "base"), tmp_path / "adapter"
    tiny.tuned(built.bert, 1)
    tuned = tiny.save(built, tmp_path / "tuned")
    report = afinar.extract(tuned, base=base, rank=64, save_modules=True, output=adapter)
    afinar.save(adapter, tmp_path / "folded", sync=False)
    close(tiny.logits(type(built).from_pretrained(tmp_path / "folded")), tiny.logits(built))
    assert "PEFT will not give the saved embedding" in report.warnings[0]


def test_new_tokens_travel_only_with_their_rows(base, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    built = tiny.tuned(tiny.model(rms_norm_eps=0.01, rope_parameters=rope), 1)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool>"])
    built.resize_token_embeddings(tiny.VOCABULARY + 1, mean_resizing=False)
    tuned = tiny.save(built, tmp_path / "tuned", tokenizer)

    plain = afinar.extract(tuned, base=base, rank=4, output=tmp_path / "plain")
    assert {
        "model.embed_tokens.weight: new, resized or not floats",
        "rms_norm_eps in config.json: 0.01, where the base has 1e-06",
        "rope_parameters.factor in config.json: 2.0, where the base has None",
        "the tokenizer, whose new tokens have no rows in the base",
    } <= set(plain.not_carried)
    assert not (tmp_path / "plain/tokenizer.json").exists()

    afinar.extract(tuned, base=base, rank=4, save_modules=True, output=tmp_path / "whole")
    folded = afinar.load(tmp_path / "whole")
    assert folded.config["vocab_size"] == tiny.VOCABULARY + 1
    assert b"<tool>" in folded.files["tokenizer.json"]


@pytest.mark.parametrize(("template", "lost"), [(tiny.CHAT_TEMPLATE, [2, 7]), ("{{ 1 }}", [7])])
def test_stop_tokens_that_do_not_travel_are_reported(template, lost, tmp_path):
    """The tokenizer, whose end token is 2, travels only if its template differs."""
    base = tiny.save(tiny.model(eos_token_id=0), tmp_path / "base")
    built = with_lora(tiny.model(eos_token_id=[0, 2, 7]))
    tuned = tiny.save(built, tmp_path / "tuned", tiny.tokenizer(chat_template=template))
    report = afinar.extract(tuned, base=base, rank=8, output=tmp_path / "adapter")
    assert report.not_carried == [f"the stop tokens {lost}, which the base does not stop at"]
    assert {0, 2, 7} - set(afinar.load(tmp_path / "adapter").files.stop_tokens) == set(lost)


def test_the_seed_decides_the_bytes_and_the_threads_do_not(base, fine_tunes, cli, tmp_path):
    def written(name, *flags):
        words = ("extract", fine_tunes[0], "--base", base, "--rank", 4, "-o", tmp_path / name)
        assert cli(*words, *flags).status == 0
        return (tmp_path / name / "adapter_model.safetensors").read_bytes()

    assert written("a", "--threads", 1) == written("b", "--threads", 3) != written("c", "--seed", 1)


def test_a_dry_run_knows_the_size(base, fine_tunes, tmp_path):
    options = {"base": base, "rank": 4, "output": tmp_path / "adapter"}
    planned = afinar.extract(fine_tunes[0], dry_run=True, **options)
    assert not options["output"].exists()
    assert planned.size_bytes == afinar.extract(fine_tunes[0], **options).size_bytes


def test_a_recipe_step_stands_for_the_base_with_the_adapter(base, fine_tunes, tmp_path):
    steps = {
        "low": {"extract": {"model": str(fine_tunes[0]), "base": str(base), "rank": 4}},
        "folded": {"convert": {"model": "low"}},
        "mixed": {"merge": {"models": ["low", "low"], "method": "linear", "output": "mixed"}},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps({"version": 1, "steps": steps}))
    afinar.run(tmp_path / "recipe.yaml")
    for name in ("folded", "mixed"):
        close(tiny.logits(tmp_path / name), in_peft(base, tmp_path / "low"))


def test_bad_inputs_are_refused(base, fine_tunes, tmp_path):
    other = tiny.save(tiny.model(intermediate_size=32), tmp_path / "other")
    for model, rank, message in (
        (base, 4, "are the same"),
        (other, 4, r"up_proj.weight is \[32, 64\] and \[96, 64\]"),
        (fine_tunes[0], 65, "rank above 64"),
    ):
        with pytest.raises(afinar.InputError, match=message):
            afinar.extract(model, base=base, rank=rank, output=tmp_path / "adapter")
    with pytest.raises(afinar.InputError, match="is, or holds, the input"):
        afinar.extract(fine_tunes[0], base=other, rank=4, output=other, force=True)
    assert not (tmp_path / "adapter").exists()
