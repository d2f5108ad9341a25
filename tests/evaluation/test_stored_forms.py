"""Every quantized output runs, with the weights that transformers finds in its decoded copy."""

import pytest
import torch
import transformers

import afinar
from tests.support import tiny

SETTINGS = {
    "int8": {},
    "int4": {"group_size": 32, "asymmetric": True},
    "int3": {"group_size": 32},
    "int5": {"granularity": "tensor"},
    "nf4": {},
    "fp8": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_quantized_output_is_scored_as_its_values_are(kind, name, base, tmp_path):
    afinar.save(afinar.quantize(base, kind, **SETTINGS[kind]), tmp_path / name)
    stored = afinar.load(tmp_path / name)
    stored = stored if stored.config else afinar.Checkpoint(dict(stored), afinar.load(base).files)

    [score] = afinar.evaluate(stored, data=[{"text": tiny.TEXT}]).models[0].scores

    afinar.convert(stored, tmp_path / "decoded", dtype="float32")
    built = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "decoded")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokens = torch.tensor([[*tokenizer.encode(tiny.TEXT), tokenizer.eos_token_id]])
    assert score.loss == pytest.approx(built(tokens, labels=tokens).loss.item(), rel=1e-5)
