import itertools
import random

import gguf
import numpy as np
import pytest
import torch

import afinar
from afinar import InputError
from afinar.api.calibration import CalibrationOptions
from afinar.calibration import learnt_rounding, refining
from afinar.calibration.learnt_rounding import LearntMatrix
from afinar.checkpoint import Tensor
from afinar.checkpoint.dtypes import BFLOAT16
from afinar.codecs import schemes
from afinar.codecs.ggml import BLOCK_TYPES, BLOCKS
from afinar.codecs.integer_grid import Grid
from afinar.nn.precision import choose_compute
from tests.architectures import examples
from tests.support import divergence, tiny

GRIDS = [Grid(8, "channel"), Grid(3, "group", 32), Grid(4, "group", 64, False), Grid(4, "tensor")]
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """More than is needed, so that holding windows out takes none from calibration."""
    path = tmp_path_factory.mktemp("data") / "long.txt"
    path.write_text(" ".join(random.Random(0).choices(tiny.TEXT.split(), k=10_000)))
    return {"calibrate": path, "max_length": 256, "calibration_tokens": 8192}


def learnt(codec):
    exact = np.random.default_rng(0).standard_normal((8, 256), np.float32)
    stored = schemes.encode(Tensor.of(exact, "W").astype(BFLOAT16), codec)
    return stored, LearntMatrix(stored, codec, torch.from_numpy(exact))


def decoded(parts, stored, codec):
    if isinstance(codec, Grid):
        return schemes.decode(parts, stored.shape, stored.dtype, codec, "W").values(slice(0, 8))
    return gguf.dequantize(parts[BLOCKS].numpy(), gguf.GGMLQuantizationType(codec.code))


@pytest.mark.parametrize("codec", [*BLOCK_TYPES.values(), *GRIDS], ids=lambda codec: codec.name)
def test_a_matrix_starts_as_it_was_stored_and_stores_what_it_learnt(codec):
    stored, matrix = learnt(codec)
    start = stored.values(slice(0, 8))
    np.testing.assert_array_equal(decoded(matrix.parts(), stored, codec), start)

    torch.manual_seed(0)
    for _ in range(8):
        matrix.take_gradient(torch.randn(8, 256))
        matrix.places -= 0.2 * matrix.places.grad.sign()
        matrix.log_gains -= 0.02 * matrix.log_gains.grad.sign()
        matrix.update()

    values, found = matrix.values.view(8, 256).numpy(), decoded(matrix.parts(), stored, codec)
    np.testing.assert_allclose(found, values, rtol=5e-3, atol=5e-3)  # by the scales' 16 bits
    assert np.abs(found - start).mean() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind", "most"),
    [
        ("gpt2", "q4_1", 0.98),
        ("gemma2", "iq4_nl", 0.98),
        ("llama", "int3", 1),  # these random models have little to gain
        ("phi3", "q4_0", 1),
        ("qwen35", "q4_0", 1),
    ],
)
def test_it_loses_less_than_calibration_by_what_it_reports(family, kind, most, sample, tmp_path):
    folder = examples.build(family, tmp_path / "model")
    refined = afinar.quantize(folder, kind, refine=True, **sample)
    reported = afinar.save(refined, tmp_path / "m.safetensors").refinement

    held = CalibrationOptions(**sample).calibration(afinar.load(folder), holds_out=True).held_out

    def logits(model):
        afinar.convert(model, tmp_path / "decoded", dtype="float32", force=True)
        built = examples.loaded(tmp_path / "decoded").requires_grad_(False)
        return torch.cat([built(window[None]).logits[0] for window in held.windows])

    original = logits(folder)
    before = divergence.between(original, logits(afinar.quantize(folder, kind, **sample)))
    after = divergence.between(original, logits(refined))
    rel = 0.03 if choose_compute().name == "bfloat16" else 0.01
    assert reported.kl_before == pytest.approx(before, rel=rel)
    assert min(reported.kl_before, reported.kl_after) == pytest.approx(after, rel=rel)
    assert reported.held_out_tokens == len(original)
    assert after <= most * before


@pytest.mark.parametrize("heeds_held_out", [True, False])
def test_learning_that_does_harm_is_undone(heeds_held_out, base, text, monkeypatch):
    """By each layer's own check, and failing that by the last one."""
    monkeypatch.setattr(learnt_rounding, "_PLACE_RATE", 5.0)
    if not heeds_held_out:
        learn, calls = refining._learn, itertools.count()

        def blind(matrices, error, windows, held):
            return learn(
                matrices, lambda w: error(w) if w in windows else -next(calls), windows, held
            )

        monkeypatch.setattr(refining, "_learn", blind)
    sample = {"calibrate": text, "max_length": 128, "calibration_tokens": 512}
    alone, refined = (afinar.quantize(base, "q4_0", refine=on, **sample) for on in (False, True))
    np.testing.assert_array_equal(refined[DOWN].numpy(), alone[DOWN].numpy())


def test_a_pruned_models_zeros_stay(base, text):
    pruned = afinar.prune(base, sparsity=0.5)
    refined = afinar.quantize(pruned, "q4_1", calibrate=text, max_length=128, refine=True)
    assert not refined[DOWN].numpy()[pruned[DOWN].numpy() == 0].any()


def test_what_cannot_be_refined_is_refused(base, text, tmp_path):
    with pytest.raises(InputError, match="needs a sample"):
        afinar.quantize(base, "q4_0", refine=True)
    (tmp_path / "short.txt").write_text("the fox")
    with pytest.raises(InputError, match="has only one"):
        afinar.quantize(base, "q4_0", refine=True, calibrate=tmp_path / "short.txt")
    for family, reason in (("mixtral", "mixture of experts"), ("gemma4", "more than a hidden")):
        folder = examples.build(family, tmp_path / family)
        with pytest.raises(InputError, match=reason):
            afinar.quantize(folder, "q4_0", refine=True, calibrate=text, max_length=64).prepare()
