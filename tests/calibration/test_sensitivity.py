import numpy as np
import pytest

import afinar
from afinar.api.calibration import CalibrationOptions
from afinar.calibration import sensitivity
from afinar.checkpoint import Tensor
from tests.architectures import examples
from tests.support import divergence, tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_it_predicts_the_divergence_that_noise_causes(family, text, tmp_path):
    model = afinar.load(folder := examples.build(family, tmp_path, pad_token_id=None))
    found = sensitivity.sensitivities(model, CalibrationOptions(calibrate=text).calibration(model))
    noise = np.random.default_rng(0)
    for role in ("embed_tokens", "0.mlp.up_proj", "1.self_attn.q_proj"):
        [name] = [name for name in found if role in name]
        weight = model[name].numpy()
        errors = [np.float32(1e-3 * noise.normal(size=weight.shape)) for _ in range(2)]
        measured = [divergence.of({name: Tensor.of(weight + e, name)}, folder) for e in errors]
        predicted = sum(use.rows.sum() for use in found[name]) * 1e-6
        # Less than all, since it leaves out the mean input, which error feedback would cancel.
        assert 0.5 < predicted / np.mean(measured) < 1.5, name


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_at_a_presets_size_a_budget_loses_less(family, text, tmp_path):
    folder = examples.build(family, tmp_path / "model", pad_token_id=None)
    preset = afinar.quantize(folder, "q4_0", calibrate=text)
    size = afinar.save(preset, tmp_path / "preset.gguf").size_bytes
    fitted = afinar.quantize(folder, target_size=size, calibrate=text)
    assert afinar.save(fitted, tmp_path / "fitted.gguf").size_bytes <= size
    assert divergence.of(fitted, folder) < 0.7 * divergence.of(preset, folder)


def test_a_layer_that_nothing_depends_on_gets_the_fewest_bits(text, tmp_path):
    built = tiny.model()
    built.model.layers[0].mlp.down_proj.weight.data *= 1e-3
    folder = tiny.save(built, tmp_path)
    ups = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in (0, 1)]
    fitted = afinar.quantize(folder, bits_per_weight=7.5, calibrate=text)
    assert [fitted[name].stored_as for name in ups] == ["mxfp4", "q8_0"]
