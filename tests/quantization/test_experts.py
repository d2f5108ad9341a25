"""Integer types and NF4 on a mixture's experts, however they are stored."""

import numpy as np
import pytest
import torch

import afinar
from afinar.checkpoint import Checkpoint, Tensor
from afinar.nn.loading import load_module
from tests.support import mixtures, peers, tiny


def rounded(matrices, top, group):
    """Symmetric rounding of [..., outputs, inputs], by hand."""
    groups = matrices.reshape(-1, group)
    scales = groups.abs().amax(1, keepdim=True) / top
    return ((groups / scales).round() * scales).view(matrices.shape)


@pytest.mark.parametrize(
    ("family", "fused", "options", "top", "group"),
    [
        ("granitemoe", False, {"type": "int8"}, 127, None),
        ("gpt_oss", False, {"type": "int4", "group_size": 32}, 7, 32),
        ("qwen3_moe", True, {"type": "int4"}, 7, 32),  # 64 does not divide the down projection
        ("qwen3_moe", False, {"type": "int4"}, 7, 32),
    ],
)
def test_groups_run_along_each_experts_inputs(tmp_path, family, fused, options, top, group):
    base = mixtures.save(family, tmp_path / "base", fused=fused)
    model = afinar.quantize(base, **options)
    report = afinar.save(model, tmp_path / "out.safetensors")
    stored = afinar.load(tmp_path / "out.safetensors")
    ours = load_module(Checkpoint(dict(stored), model.files)).state_dict()

    covered = 0
    for name, exact in mixtures.loaded(base).state_dict().items():
        if name.endswith("_proj"):
            found, exact = (t.mT if family == "gpt_oss" else t for t in (ours[name], exact))
            expected = rounded(exact, top, group or exact.shape[-1])
            assert (~torch.isclose(found, expected, atol=1e-6)).float().mean() < 1e-3  # ties
        elif ".router." in name or ".gate." in name:
            assert torch.equal(ours[name], exact)
        covered += exact.numel() * name.endswith(("_proj", "_proj.weight"))
    assert (report.parameters_quantized, report.warnings) == (covered, [])


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_nf4_has_bitsandbytes_values_for_each_expert(tmp_path, family):
    functional, base = peers.library("bitsandbytes").functional, mixtures.save(family, tmp_path)
    model = afinar.quantize(base, "nf4", double_quantization=False)
    stacks = {n: t for n, t in tiny.weights(base).items() if t.ndim == 3}
    for name, exact in stacks.items():
        ours = torch.from_numpy(model[name].numpy())
        ours, exact = (t.mT if family == "gpt_oss" else t for t in (ours, exact))
        packed = functional.quantize_4bit(exact.reshape(-1, 64), blocksize=64, quant_type="nf4")
        torch.testing.assert_close(ours.reshape(-1, 64), functional.dequantize_4bit(*packed))
    assert len(stacks) == 4


@pytest.mark.peer
@pytest.mark.parametrize(
    ("family", "fused", "options"),
    [
        ("mixtral", False, {"type": "int4"}),
        ("mixtral", True, {"type": "int8"}),
        ("qwen3_moe", True, {"type": "int4", "tensor_type": "self_attn=int8"}),
        ("glm4_moe", False, {"type": "int8", "tensor_type": r"\.experts=int4"}),
    ],
)
def test_transformers_runs_a_folder_with_integer_experts(tmp_path, family, fused, options):
    peers.library("compressed_tensors")
    model = afinar.quantize(mixtures.save(family, tmp_path / "base", fused=fused), **options)
    afinar.save(model, tmp_path / "out")
    assert not any(t.ndim == 3 for t in tiny.weights(tmp_path / "out").values())
    for each in (tmp_path / "out", load_module(afinar.load(tmp_path / "out"))):
        found, expected = tiny.logits(each), tiny.logits(load_module(model))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"asymmetric": True}, "zero points. Leave out --asymmetric"),
        ({"tensor_type": "w2=int8"}, "partly int4-g32 and int8-g32"),
    ],
)
def test_experts_that_transformers_would_misread_are_refused(tmp_path, options, message):
    model = afinar.quantize(mixtures.save("mixtral", tmp_path / "base"), "int4", **options)
    with pytest.raises(afinar.InputError, match=message):
        afinar.save(model, tmp_path / "out")


def test_the_report_says_what_a_type_leaves_out(base, tmp_path):
    model = afinar.load(base)
    kernels = Tensor.of(np.ones((model.parameters, 3, 1, 1), np.float32), "kernels")
    model = Checkpoint({**model, "tower.stem.weight": kernels}, model.files)
    [warning] = afinar.save(afinar.quantize(model, "int8"), tmp_path / "out.safetensors").warnings
    assert warning.startswith("82% of the weights stay as they are")
    assert "75% are convolutions, such as tower.stem.weight; 7% are embeddings" in warning
