import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model

import afinar
from tests.support import tiny
from tests.support.arrays import assert_holds, every_dtype


def test_reads_every_dtype_that_the_library_writes(tmp_path):
    save_file(every_dtype(), tmp_path / "a.safetensors")
    assert_holds(afinar.load(tmp_path / "a.safetensors"), every_dtype())


def test_the_library_reads_every_dtype_that_is_written(tmp_path):
    report = afinar.save(every_dtype(), tmp_path / "a.safetensors")
    assert_holds(load_file(tmp_path / "a.safetensors"), every_dtype())
    assert report.size_bytes == (tmp_path / "a.safetensors").stat().st_size


def test_a_tie_that_the_library_recorded_resolves_and_survives(tmp_path):
    built = tiny.model()
    save_model(built, tmp_path / "a.safetensors")
    model = afinar.load(tmp_path / "a.safetensors")
    assert "model.embed_tokens.weight" in model
    assert model["lm_head.weight"] is model["model.embed_tokens.weight"]
    assert model.parameters == built.num_parameters()

    afinar.save(model, tmp_path / "b.safetensors")
    other = tiny.model(seed=1)
    load_model(other, tmp_path / "b.safetensors", strict=True)
    assert torch.equal(tiny.logits(other), tiny.logits(built))
    with safe_open(tmp_path / "b.safetensors", "pt") as file:
        assert file.metadata()["lm_head.weight"] == "model.embed_tokens.weight"


def test_a_value_too_large_for_the_output_stops_the_write(tmp_path):
    with pytest.raises(afinar.InputError, match="Tensor w has 2 values too large for float16"):
        afinar.convert({"w": np.float32([1, 7e4, -7e4])}, tmp_path / "a.safetensors", dtype="f16")
    assert not list(tmp_path.iterdir())


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(), "b": entry(offsets=(4, 12))}, "a and b overlap"),
        ({"a": entry(shape=(3,))}, r"8 bytes for F32 \[3\]"),
        ({"a": entry(shape=(-2,))}, "not a list of lengths"),
        ({"a": entry(dtype="F5")}, "has dtype F5"),
        ({"a": entry((10**12,), (0, 4 * 10**12))}, "is truncated: tensor a ends at"),
    ],
)
def test_each_kind_of_corruption_is_named(tmp_path, header, message):
    text = json.dumps(header).encode()
    (tmp_path / "a").write_bytes(len(text).to_bytes(8, "little") + text + bytes(12))
    with pytest.raises(afinar.InputError, match=message):
        afinar.load(tmp_path / "a")


def test_tensors_are_not_confused_with_the_metadata(tmp_path):
    afinar.save({"pt": np.ones(2)}, tmp_path / "a.safetensors")
    afinar.convert(tmp_path / "a.safetensors", tmp_path / "a.npz")
    assert list(np.load(tmp_path / "a.npz")) == ["pt"]
    with pytest.raises(afinar.InputError, match="keeps the name"):
        afinar.save({"__metadata__": np.ones(2)}, tmp_path / "b.safetensors")


E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@pytest.mark.parametrize("kind", ["e8m0fnu", "e4m3fnuz", "e5m2fnuz"])
@pytest.mark.parametrize("save", [save_file, torch.save])
def test_rarer_8_bit_floats_have_torchs_values(tmp_path, kind, save):
    codes = torch.tensor([1, 2, 90, 127, 129, 254], dtype=torch.uint8)
    stored = codes.view(getattr(torch, f"float8_{kind}"))
    save({"w": stored}, tmp_path / "a")
    assert afinar.inspect(tmp_path / "a", stats=True).tensors[0].stats.max == stored.float().max()
    afinar.convert(tmp_path / "a", tmp_path / "same.safetensors")
    afinar.convert(tmp_path / "a", tmp_path / "wide.safetensors", dtype="bfloat16")
    assert load_file(tmp_path / "same.safetensors")["w"].view(torch.uint8).equal(codes)
    assert load_file(tmp_path / "wide.safetensors")["w"].equal(stored.bfloat16())


def test_4_bit_floats_are_copied_or_decoded_with_any_scales(tmp_path):
    codes = torch.tensor([[0x10, 0x32], [0x54, 0xF6]], dtype=torch.uint8)
    tensors = {"fc.weight": codes.view(torch.float4_e2m1fn_x2)}
    values = np.float32([E2M1[:4], [*E2M1[4:7], -6]])
    save_file(tensors, file := tmp_path / "a.safetensors")
    [shown] = afinar.inspect(file).tensors
    assert (shown.type, shown.shape, shown.size_bytes) == ("float4_e2m1fn", (2, 4), 4)
    afinar.convert(file, tmp_path / "same.safetensors")
    assert load_file(tmp_path / "same.safetensors")["fc.weight"].view(torch.uint8).equal(codes)
    afinar.convert(file, tmp_path / "wide.npz", dtype="float32")
    assert np.load(tmp_path / "wide.npz")["fc.weight"].tolist() == values.tolist()

    powers = torch.tensor([[126], [130]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    save_file(tensors | {"fc.weight_scale": powers}, tmp_path / "mx.safetensors")
    decoded = afinar.load(tmp_path / "mx.safetensors")["fc.weight"].numpy()
    assert decoded.tolist() == (values * [[0.5], [8]]).tolist()


def test_complex_numbers_are_kept_whole(tmp_path):
    save_file(tensors := {"w": torch.tensor([1 + 2j, -3j])}, file := tmp_path / "a.safetensors")
    afinar.convert(file, tmp_path / "b.safetensors", dtype="float16")
    assert load_file(tmp_path / "b.safetensors")["w"].equal(tensors["w"])
    with pytest.raises(afinar.InputError, match="complex64"):
        afinar.merge([file, file], method="linear")


def test_6_bit_floats_are_shown_and_not_guessed_at(tmp_path):
    header = json.dumps({"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    (file := tmp_path / "a").write_bytes(len(header).to_bytes(8, "little") + header + b"abc")
    assert afinar.inspect(file).size_bytes == 3
    with pytest.raises(afinar.InputError, match="order of bits"):
        afinar.convert(file, tmp_path / "b.safetensors")
