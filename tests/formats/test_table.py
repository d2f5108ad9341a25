"""What every format does, by being a row of the table."""

import pickle
import zipfile
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import save_file

import afinar
from afinar.formats import table
from tests.formats.test_torsh import torsh_bytes
from tests.support.arrays import assert_holds

WEIGHTS = {"w": np.arange(12, dtype=np.float32).reshape(3, 4), "b": np.float32([1, -2, 3])}


def write_h5(path):
    with h5py.File(path, "w") as file:
        file.update(WEIGHTS)


def write_keras(path):
    write_h5(inner := path.with_name("inner"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(inner, "model.weights.h5")
    inner.unlink()


def write_npz(path):
    with path.open("wb") as file:
        np.savez(file, **WEIGHTS)


def write_onnx(path):
    tensors = [onnx.numpy_helper.from_array(value, name) for name, value in WEIGHTS.items()]
    graph = onnx.helper.make_graph([], "graph", [], [], tensors)
    path.write_bytes(onnx.helper.make_model(graph).SerializeToString())


def write_pytorch(path, **options):
    with path.open("wb") as file:
        torch.save({name: torch.tensor(value) for name, value in WEIGHTS.items()}, file, **options)


WRITERS = {
    "safetensors": lambda path: save_file(WEIGHTS, path),
    "pytorch": write_pytorch,
    "pytorch legacy": lambda path: write_pytorch(path, _use_new_zipfile_serialization=False),
    "keras": write_keras,
    "h5": write_h5,
    "npz": write_npz,
    "torsh": lambda path: path.write_bytes(torsh_bytes(WEIGHTS)),
    "onnx": write_onnx,
}


@pytest.fixture(params=WRITERS)
def sample(request, tmp_path):
    """A file from each format's own library, under a name that says nothing true."""
    WRITERS[request.param](path := tmp_path / "model.torsh")
    return request.param.split()[0], path


def test_every_format_has_a_sample():
    assert {name.split()[0] for name in WRITERS} == table.FORMATS.keys() - {"gguf"}


def test_a_file_is_recognised_by_its_content(sample):
    format, path = sample
    model = afinar.load(path)
    assert model.format == format
    assert_holds(model, WEIGHTS)


def test_a_file_cut_anywhere_is_refused_on_opening(sample):
    _, path = sample
    content = path.read_bytes()
    for length in [*range(0, len(content) - 8, max(len(content) // 60, 1)), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(afinar.InputError, match=r"model\.torsh"):
            afinar.load(path)


def test_an_output_records_its_origin_and_is_the_same_on_any_number_of_threads(sample, tmp_path):
    format, path = sample
    if format == "torsh":
        with pytest.raises(afinar.InputError, match="does not write them"):
            afinar.save(path, tmp_path / "copy.torsh")
        return
    for threads in (1, 3):
        with afinar.use_threads(threads):
            report = afinar.save(path, tmp_path / str(threads), format=format)
    written = (tmp_path / "1").read_bytes()
    assert written == (tmp_path / "3").read_bytes()
    assert len(written) == report.size_bytes
    copy = afinar.load(tmp_path / "1")
    assert_holds(copy, WEIGHTS)
    assert copy.provenance["made"]["path"] == "model.torsh"

    afinar.save(copy, tmp_path / "again", format=format)
    assert afinar.load(tmp_path / "again").provenance["made"]["path"] == "1"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>404</title>", "is an HTML page"),
        (b"TORSH001" + bytes(40), "no real weights"),
        (b'{"layers": [1, 2]}', "is JSON"),
        (pickle.dumps({"w": [1.0]}), "not one that torch.save wrote"),
        (b"plain words, and nothing else", "in no format that afinar reads"),
    ],
)
def test_what_is_not_a_model_is_named(cli, tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        outcome = cli("inspect", path)
        assert outcome.status == 2
        assert message in outcome.err


@pytest.mark.parametrize(
    ("name", "format"),
    [("a.PT", "pytorch"), ("a.weights.h5", "h5"), ("llama-3.1", "folder"), ("run.5", "folder")],
)
def test_an_outputs_name_chooses_its_format(name, format):
    assert table.output_format(Path(name)) == format


@pytest.mark.parametrize("suffix", [".ggu", ".safetensor", ".onx", ".kera"])
def test_a_near_miss_is_refused_unless_the_format_is_given(suffix):
    with pytest.raises(afinar.InputError, match="Did you mean"):
        table.output_format(Path(f"model{suffix}"))
    assert table.output_format(Path(f"model{suffix}"), "folder") == "folder"
