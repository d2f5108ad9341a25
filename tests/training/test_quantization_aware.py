"""Training for a quantized type, beside transformers on the weights that are then stored."""

import numpy as np
import pytest
import torch
import transformers

import afinar
from afinar import InputError
from tests.support import tiny

TEXT = " ".join(tiny.TEXT.split()[:20])
UP = "model.layers.0.mlp.up_proj.weight"


def train(model, output, **options):
    options = {"data": [{"text": TEXT}], "steps": 3, "lr": 0.01, "dtype": "float32"} | options
    return afinar.train(model, output=output, **options)


def loss_of(model, base):
    """transformers' loss for the text, and its module."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokens = torch.tensor([[*tokenizer.encode(TEXT), tokenizer.eos_token_id]])
    module = afinar.to_transformers(model, dtype=torch.float32)
    return module(tokens, labels=tokens).loss, module


@pytest.mark.parametrize(
    ("family", "kind", "full"),
    [
        ("llama", "q4_0", False),
        ("llama", "int3", True),
        pytest.param("llama", "int3", False, marks=pytest.mark.slow),
        pytest.param("llama", "q4_k_m", True, marks=pytest.mark.slow),
        pytest.param("llama", "iq2_xs", False, marks=pytest.mark.slow),
        pytest.param("gpt2", "q4_0", False, marks=pytest.mark.slow),
    ],
)
def test_the_stored_file_has_the_loss_that_training_saw(tmp_path, family, kind, full):
    sizes = {"intermediate_size": 256} if family == "llama" else {}
    base = tiny.save(tiny.model(family, **sizes), tmp_path / "base")
    held_out = [{"text": TEXT}]
    report = train(base, tmp_path / "out", quantize_aware=kind, full=full, validation=held_out)
    output = tmp_path / ("m" if kind.startswith("int") else "m.gguf")
    stored = afinar.save(afinar.quantize(tmp_path / "out", kind), output)

    assert not stored.warnings or kind == "int3"  # which vLLM does not load
    assert loss_of(stored, base)[0].item() == pytest.approx(report.validation_loss_after, abs=2e-5)
    assert report.validation_loss_after < report.validation_loss_before - 0.1
    assert abs(loss_of(tmp_path / "out", base)[0].item() - report.validation_loss_after) > 1e-4


@pytest.mark.parametrize(
    ("family", "kind", "full"),
    [
        ("llama", "q4_0", False),
        pytest.param("llama", "q4_0", True, marks=pytest.mark.slow),
        pytest.param("llama", "int4", False, marks=pytest.mark.slow),
        pytest.param("gpt2", "q4_1", False, marks=pytest.mark.slow),
    ],
)
def test_a_quantized_model_learns_from_changes_far_below_a_step(tmp_path, family, kind, full):
    base, name = tiny.save(tiny.model(family), tmp_path / "base"), f"m{'.gguf' * (kind[0] == 'q')}"
    small = afinar.save(afinar.quantize(base, kind), tmp_path / name)
    settings = {"full": full, "lr": 1e-4 if full else 1e-3, "validation": [{"text": TEXT}]}
    plain = train(small, tmp_path / "plain", **settings)
    report = train(small, tmp_path / "out", quantize_aware=kind, **settings)
    stored = afinar.save(afinar.quantize(tmp_path / "out", kind), tmp_path / f"stored-{name}")

    before, after = report.validation_loss_before, report.validation_loss_after
    assert before == pytest.approx(loss_of(small, base)[0].item(), abs=5e-3)
    assert after == pytest.approx(loss_of(stored, base)[0].item(), abs=2e-5)
    assert before - after > 0.5 * (plain.validation_loss_before - plain.validation_loss_after)


def test_the_gradient_is_that_of_the_rounded_weights(base, tmp_path):
    step = {"steps": 1, "optimizer": "sgd", "schedule": "constant", "max_grad_norm": 0}
    train(base, tmp_path / "out", quantize_aware="q4_0", full=True, warmup_steps=0, **step)
    loss, module = loss_of(afinar.quantize(base, "q4_0"), base)
    loss.backward()
    for name in (UP, "model.embed_tokens.weight"):
        change = afinar.load(tmp_path / "out")[name].numpy() - afinar.load(base)[name].numpy()
        np.testing.assert_allclose(change, -0.01 * module.get_parameter(name).grad, atol=1e-6)


@pytest.mark.slow
def test_a_reference_is_the_rounded_start(base, tmp_path):
    pairs = [{"prompt": "The sky?", "chosen": "blue", "rejected": "red"}]
    report = train(base, tmp_path / "out", data=pairs, objective="dpo", quantize_aware="int4")
    assert report.losses[0] == pytest.approx(np.log(2), abs=1e-5)
    assert report.final_loss < 0.6


@pytest.mark.parametrize("full", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_plain_fine_tune_is_not_rounded_back_to_where_it_started(base, tmp_path, full):
    small = afinar.save(afinar.quantize(base, "q4_0"), tmp_path / "small.gguf")
    train(small, tmp_path / "plain", full=full, steps=1)
    afinar.convert(tmp_path / "plain", tmp_path / "folded")
    for name in ("plain", "folded"):
        with pytest.raises(InputError, match=r"to q4_0 again would erase .* --quantize-aware"):
            afinar.quantize(tmp_path / name, "q4_0")
    afinar.quantize(tmp_path / "plain", "q8_0")

    train(small, tmp_path / "aware", full=full, steps=1, quantize_aware="q4_0")
    afinar.quantize(tmp_path / "aware", "q4_0")
    if not full:
        afinar.convert(tmp_path / "aware", tmp_path / "folded", force=True)
        with pytest.raises(InputError, match="Quantize the adapter itself"):
            afinar.quantize(tmp_path / "folded", "q4_0")
    assert "trained for q4_0. Only" in " ".join(
        afinar.quantize(tmp_path / "aware", "q5_0").warnings
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dora": True}, "cannot go with DoRA"),
        ({"dropout": 0.1}, "cannot go with an adapter's dropout"),
        ({"quantize_base": "nf4"}, "cannot go with a base in NF4"),
        ({"quantize_aware": "f16"}, "type to train for"),
    ],
)
def test_what_would_not_be_stored_is_refused(base, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(base, tmp_path / "out", **{"quantize_aware": "q4_0"} | options)
