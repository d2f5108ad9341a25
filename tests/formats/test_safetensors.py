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
