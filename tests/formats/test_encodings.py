import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import afinar
from afinar import InputError
from afinar.checkpoint.dtypes import BFLOAT16
from afinar.quantization import quantize_nf4, quantize_tensor
from tests.support import tiny

VERSION_1 = Path(__file__).parent / "data" / "quantized-v1.safetensors"


def opened(path):
    with safetensors.safe_open(path, "numpy") as file:
        return safetensors.numpy.load_file(path), json.loads(file.metadata()["afinar.encoding"])


def test_version_1_still_reads():
    model = afinar.load(VERSION_1)
    assert {name: tensor.stored_as for name, tensor in model.items()} == {
        "bias": "float32",
        "ggml": "q8_0",
        "integer": "int3-g4-asym",
        "normal": "nf4-g64-dq",
    }
    assert model["integer"].numpy().tolist() == [[-1, 0, 6], [2, 14, 4]]
    assert model["normal"].numpy().tolist() == [[-2, 0, 2]]
    assert model["ggml"].numpy().tolist() == [list(range(96, 128))]


def test_the_file_decodes_as_its_documentation_says(tmp_path):
    values = 10 + np.random.default_rng(0).random((5, 3, 7), np.float32)
    model = afinar.quantize(
        {"w": values, "ids": np.arange(4)}, "int5", group_size=16, asymmetric=True
    )
    afinar.save(model, tmp_path / "m.safetensors")

    stored, encoding = opened(tmp_path / "m.safetensors")

    assert encoding["format_version"] == 1
    assert encoding["tensors"]["w"]["scheme"] == "int5-g16-asym"
    assert stored["ids"].tolist() == [0, 1, 2, 3]
    bits = np.unpackbits(stored["w:codes"], bitorder="little")[: 105 * 5].reshape(105, 5)
    scales, zeros = (np.repeat(stored[f"w:{part}"], 16)[:105] for part in ("scales", "zero_points"))
    decoded = np.float32(bits @ 2 ** np.arange(5) - zeros) * scales
    np.testing.assert_array_equal(
        afinar.load(tmp_path / "m.safetensors")["w"].numpy().ravel(), decoded
    )
    assert (np.abs(decoded - values.ravel()) <= scales * 0.5001).all()


@pytest.mark.parametrize("output", ["m.safetensors", "folder"])
@pytest.mark.parametrize(
    ("kind", "in_memory"),
    [("int8", lambda x: quantize_tensor(x, granularity="channel")), ("nf4", quantize_nf4)],
)
def test_a_state_dict_loads_back(tmp_path, output, kind, in_memory):
    values = np.random.default_rng(0).standard_normal((3, 5, 9), np.float32)
    afinar.save(afinar.quantize({"w": values, "empty": np.ones((0, 4))}, kind), tmp_path / output)
    model, expected = afinar.load(tmp_path / output), in_memory(values)
    np.testing.assert_array_equal(model["w"].numpy(), expected.dequantize())
    assert (model["w"].nbytes, model["empty"].shape) == (expected.nbytes, (0, 4))


def test_16_bit_scales_never_clip(tmp_path):
    values = (10 + np.random.default_rng(0).random((200, 64))).astype(BFLOAT16)
    afinar.save(afinar.quantize({"w": values}, "int8", asymmetric=True), tmp_path / "m.safetensors")
    tensor = afinar.load(tmp_path / "m.safetensors")["w"]
    scales = tensor.encoding.parts["scales"].numpy()
    assert tensor.dtype == scales.dtype == BFLOAT16
    misses = np.abs(tensor.values(slice(0, 200)) - values.astype(np.float32))
    assert (misses <= scales.astype(np.float32) * 0.5001).all()


def test_blocks_that_lie_across_a_tensor_load_back(tmp_path):
    model = afinar.quantize(tiny.save(tiny.model("gpt2"), tmp_path / "gpt2"), "int4")
    afinar.save(model, tmp_path / "m.safetensors")
    name = "transformer.h.0.mlp.c_fc.weight"
    columns = tiny.weights(tmp_path / "gpt2")[name].T
    expected = quantize_tensor(columns, 4, granularity="group").dequantize().T
    np.testing.assert_array_equal(afinar.load(tmp_path / "m.safetensors")[name].numpy(), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored, entries: entries.update(format_version=2), "version 2"),
        (lambda stored, entries: entries.update(tensors=[]), "lists no tensors"),
        (lambda stored, entries: stored.pop("integer:scales"), "parts do not fit"),
        (lambda stored, entries: entries["tensors"]["integer"].update(shape=[99, 9]), "do not fit"),
        (lambda stored, entries: entries["tensors"]["ggml"].update(shape=[1, 33]), "do not fit"),
        (lambda stored, entries: entries["tensors"]["normal"].update(shape=[-1]), "valid scheme"),
        (lambda stored, entries: entries["tensors"]["normal"].update(scheme="x9"), "cannot decode"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, message):
    stored, encoding = opened(VERSION_1)
    damage(stored, encoding)
    metadata = {"afinar.encoding": json.dumps(encoding)}
    safetensors.numpy.save_file(stored, tmp_path / "m.safetensors", metadata)
    with pytest.raises(InputError, match=message):
        afinar.load(tmp_path / "m.safetensors")
