"""gpt-oss as it is published, with its experts in MXFP4."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import afinar
from afinar import InputError
from tests.architectures import examples
from tests.support import tiny

GATE_UP = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.fixture(scope="module")
def folders(example, tmp_path_factory):
    """A folder with random codes and scales, and one with transformers' decoding of those."""
    root, packed = tmp_path_factory.mktemp("gpt-oss"), tiny.weights(example("gpt-oss"))
    plain = dict(packed)
    torch.manual_seed(0)
    for name in [name for name in packed if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    for name, tensors in (("packed", packed), ("plain", plain)):
        shutil.copytree(example("gpt-oss"), root / name)
        save_file(tensors, root / name / "model.safetensors", {"format": "pt"})
    examples.edit(root / "packed" / "config.json", quantization_config={"quant_method": "mxfp4"})
    return root / "packed", root / "plain"


def test_the_experts_decode_as_in_transformers(folders):
    model, expected = afinar.load(folders[0]), tiny.weights(folders[1])

    assert (model[GATE_UP].stored_as, model.keys()) == ("mxfp4", expected.keys())
    for name, tensor in model.items():
        np.testing.assert_array_equal(tensor.numpy().astype(np.float32), expected[name])


@pytest.mark.parametrize("preset", [None, "q8_0", "q4_k_m"])
def test_a_gguf_file_gets_the_experts_with_no_second_rounding(preset, folders, tmp_path):
    source = afinar.quantize(folders[0], preset) if preset else folders[0]

    path = examples.to_gguf(source, tmp_path / "model.gguf")

    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    stored, expected = examples.arrays(path), tiny.weights(folders[1])[GATE_UP].transpose(1, 2)
    assert {types[name] for name in types if name.endswith("exps.weight")} == {"MXFP4"}
    np.testing.assert_array_equal(stored["blk.1.ffn_gate_exps.weight"], expected[:, 0::2])
    np.testing.assert_array_equal(stored["blk.1.ffn_up_exps.weight"], expected[:, 1::2])
    again = examples.to_gguf(path, tmp_path / "again.gguf")
    assert afinar.load(again)[GATE_UP].stored_as == "mxfp4"
    np.testing.assert_equal(examples.arrays(again), stored)


@pytest.mark.peer
def test_llama_cpp_runs_the_published_experts(folders, tmp_path):
    tokens, logits = examples.llama_logits(examples.to_gguf(folders[0], tmp_path / "model.gguf"))

    misses = np.abs(logits - examples.logits(folders[1], tokens))
    assert np.median(misses) < 0.01  # it rounds the experts' inputs to 8 bits


@pytest.mark.parametrize(
    ("scales", "message"),
    [(None, "corrupt.*None"), (lambda s: s[:, :5], "corrupt"), (lambda s: s | 255, "NaN")],
)
def test_damaged_scales_are_refused(scales, message, folders, tmp_path):
    folder, tensors = shutil.copytree(folders[0], tmp_path / "model"), tiny.weights(folders[0])
    own = tensors.pop(f"{GATE_UP}_scales")
    tensors |= {f"{GATE_UP}_scales": scales(own).contiguous()} if scales else {}
    save_file(tensors, folder / "model.safetensors")

    with pytest.raises(InputError, match=f"gate_up_proj.*{message}"):
        examples.to_gguf(folder, tmp_path / "model.gguf")
