import zipfile

import ml_dtypes
import numpy as np
import pytest

import afinar
from tests.support.arrays import as_numpy, assert_holds, every_dtype

ARRAYS = {
    name: as_numpy(tensor)
    for name, tensor in every_dtype().items()
    if not name.startswith(("bfloat16", "float8"))
} | {"complex": np.complex64([1 + 2j, 3j]), "nested/name": np.ones(2)}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_reads_what_numpy_writes_in_any_order(tmp_path, save):
    cube = np.arange(24.0).reshape(2, 3, 4)
    save(tmp_path / "a.npz", **ARRAYS, fortran=np.asfortranarray(cube), big=cube.astype(">f8"))
    assert_holds(afinar.load(tmp_path / "a.npz"), ARRAYS | {"fortran": cube, "big": cube})


def test_numpy_reads_what_is_written_and_the_checksums_hold(tmp_path):
    real = {name: array for name, array in ARRAYS.items() if name != "complex"}
    afinar.save(real, tmp_path / "a.npz")
    assert_holds(dict(np.load(tmp_path / "a.npz")), real)
    assert zipfile.ZipFile(tmp_path / "a.npz").testzip() is None


def test_pickled_objects_and_text_are_skipped_and_reported(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(2), config=np.array({"lr": 1}), note=np.array("hi"))
    report = afinar.convert(tmp_path / "a.npz", tmp_path / "a.safetensors")
    assert report.tensors == 1
    assert report.unsupported_operations == ["config.npy", "note.npy"]


def test_bfloat16_is_refused_both_ways_since_numpy_forgets_the_type(tmp_path):
    weights = {"w": np.ones(3, ml_dtypes.bfloat16)}
    with pytest.raises(afinar.InputError, match=r"cannot hold bfloat16.*--dtype float32"):
        afinar.save(weights, tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", **weights)
    with pytest.raises(afinar.InputError, match="does not say what numbers it holds"):
        afinar.load(tmp_path / "a.npz")


@pytest.mark.parametrize("kind", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_float8_is_written_once_it_is_cast(tmp_path, kind, dtype):
    values = [0.0, -0.375, 1.5, 448.0]
    afinar.convert({"w": np.array(values).astype(kind)}, tmp_path / "a.npz", dtype=dtype)
    assert_holds(dict(np.load(tmp_path / "a.npz")), {"w": np.array(values, dtype)})
