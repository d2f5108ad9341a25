"""Inputs that are known to give wrong models without a complaint, from end to end."""

import json

import numpy as np
import pytest
import torch
from bitsandbytes import functional
from safetensors.numpy import save_file

import afinar
from afinar.adapters.method import Method
from afinar.data.splitting import Splitting
from afinar.data.store import Example, Groups
from afinar.objectives.supervised import supervised_batch
from afinar.training.batches import BatchLoss
from afinar.training.plan import plan_model
from tests.architectures import examples
from tests.formats.test_quantized import CODES, folder_of
from tests.support import tiny


def reloaded(weight, path, kind, **options):
    afinar.save(afinar.quantize({"fc.weight": weight}, kind, **options), path, sync=False)
    assert afinar.load(path)["fc.weight"].stored_as.startswith(kind)
    return afinar.load(path)["fc.weight"].numpy()


@pytest.mark.parametrize("budget", [1, 1000])
def test_a_batchs_gradient_is_its_tokens_mean_however_it_is_split(base, budget):
    rows = [Example(np.arange(3, 8 + n, dtype=np.int32), np.arange(5 + n) >= 5) for n in (2, 30)]
    network = plan_model(afinar.load(base), Method(full=True, dtype="float32"), 0).build()
    batch = supervised_batch(network, Groups.of(zip(rows)))
    for part in BatchLoss(network.compute.device, Splitting(budget)).parts(batch):
        part.value.backward()

    built = tiny.model()
    for row in rows:
        tokens = torch.from_numpy(row.tokens).long()
        logits = built(tokens[None]).logits[0, 4:-1]
        (torch.nn.functional.cross_entropy(logits, tokens[5:], reduction="sum") / 32).backward()
    for name, parameter in built.named_parameters():
        found = network.module.get_parameter(name).grad
        torch.testing.assert_close(found, parameter.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama, linear", {"type": "linear", "factor": 3}),
        ("qwen2, yarn", {"type": "yarn", "factor": 4, "original_context_length": 64}),
    ],
)
def test_a_rotary_scaling_and_the_split_rule_reach_the_gguf_file(name, expected, tmp_path):
    path = examples.to_gguf(examples.build(name, tmp_path / "model"), tmp_path / "model.gguf")
    fields, family = examples.fields(path), name.partition(",")[0]
    assert {key: fields[f"{family}.rope.scaling.{key}"] for key in expected} == expected
    assert fields[f"{family}.rope.freq_base"] == 500
    assert fields["tokenizer.ggml.pre"] == {"llama": "default", "qwen2": "qwen2"}[family]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("nf4", {}), ("int8", {}), ("int4", {}), ("int2", {"asymmetric": True, "group_size": 32})],
)
def test_zero_constant_and_pruned_rows_survive_in_a_file(kind, options, tmp_path):
    weight = np.zeros((3, 128), np.float32)
    weight[1], weight[2, ::2] = -0.3, np.random.default_rng(0).standard_normal(64)
    found = reloaded(weight, tmp_path / "a.safetensors", kind, **options)
    assert np.isfinite(found).all()
    np.testing.assert_array_equal(found[weight == 0], 0)
    np.testing.assert_allclose(found[1], -0.3, rtol=0.05)  # NF4 rounds its scales too


@pytest.mark.parametrize(
    ("kind", "options"), [("nf4", {"double_quantization": False}), ("int4", {"group_size": 64})]
)
def test_an_odd_count_of_values_comes_back_with_a_last_group_of_its_own_scale(
    kind, options, tmp_path
):
    weight = np.float32([[100] * 64 + [-0.001]])
    found = reloaded(weight, tmp_path / "a.safetensors", kind, **options)
    np.testing.assert_allclose(found, weight, rtol=1e-3, strict=True)


def test_nf4_is_decoded_as_in_bitsandbytes_and_leaves_no_trace(tmp_path):
    weight = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
    codes, state = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    parts = {f"fc.weight.{key}": part for key, part in state.as_dict(packed=True).items()}
    block = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    source = folder_of(tmp_path / "source", {"fc.weight": codes, **parts}, block)
    afinar.save(source, tmp_path / "out", sync=False)
    expected = {"fc.weight": functional.dequantize_4bit(codes, state)}
    torch.testing.assert_close(tiny.weights(tmp_path / "out"), expected)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


def test_fp8_is_merged_by_its_values_and_leaves_no_trace(tmp_path):
    def folder(scale):
        tensors = {
            "fc.weight": CODES.to(torch.float8_e4m3fn),
            "fc.weight_scale": torch.tensor(scale),
        }
        return folder_of(tmp_path / str(scale), tensors, {"quant_method": "fp8"})

    merged = afinar.merge([folder(1.0), folder(4.0)], method="linear")
    afinar.save(merged, tmp_path / "out", sync=False)
    torch.testing.assert_close(tiny.weights(tmp_path / "out"), {"fc.weight": 2.5 * CODES})
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


@pytest.mark.parametrize("damage", [lambda _: b"", lambda _: b"<html>", lambda data: data[:-4]])
def test_a_failed_download_comes_with_its_remedy(damage, tmp_path):
    save_file({"w": np.ones(4)}, path := tmp_path / "model.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(afinar.InputError, match=r"is (empty|an HTML page|truncated).*[Dd]ownload"):
        afinar.load(path)
