"""Files written by Keras 3, on PyTorch. Its legacy writer gives Keras 2's .h5 layout."""

import os
import sys
import zipfile

import h5py
import numpy as np
import pytest
import torch

import afinar
from tests.support.arrays import assert_holds

os.environ["KERAS_BACKEND"] = "torch"
import keras  # the backend must be chosen first

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

INPUT = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
KERAS_3_NAMES = [
    *(f"layers/sequential/layers/dense/vars/{number}" for number in range(2)),
    *(f"layers/sequential/layers/batch_normalization/vars/{number}" for number in range(4)),
    *(f"layers/dense/vars/{number}" for number in range(2)),
]
KERAS_2_NAMES = [
    *(f"inner/outer/inner/hidden/{name}" for name in ("kernel", "bias")),
    *(f"inner/outer/inner/norm/{n}" for n in ("gamma", "beta", "moving_mean", "moving_variance")),
    *(f"out/outer/out/{name}" for name in ("kernel", "bias")),
]
NAMES = {".keras": KERAS_3_NAMES, ".weights.h5": KERAS_3_NAMES, ".h5": KERAS_2_NAMES}


def network(seed):
    layers = [keras.layers.Dense(5, name="hidden"), keras.layers.BatchNormalization(name="norm")]
    inner = keras.Sequential(layers, name="inner")
    built = keras.Sequential(
        [keras.Input((6,)), inner, keras.layers.Dense(2, name="out")], name="outer"
    )
    random = np.random.default_rng(seed)
    built.set_weights([random.uniform(0.1, 1, weight.shape) for weight in built.weights])
    return built


def save(built, path):
    (built.save_weights if path.name.endswith(".weights.h5") else built.save)(path)
    return path


def predictions(path):
    if path.name.endswith(".weights.h5"):
        (built := network(9)).load_weights(path)
    else:
        built = keras.saving.load_model(path, compile=False)
    return built(INPUT).detach()


@pytest.mark.parametrize("suffix", NAMES)
def test_nested_layers_keep_their_stored_names_and_an_average_runs(tmp_path, suffix):
    first, second = network(0), network(1)
    paths = [save(built, tmp_path / f"{n}{suffix}") for n, built in enumerate((first, second))]
    assert_holds(afinar.load(paths[0]), dict(zip(NAMES[suffix], first.get_weights(), strict=True)))

    report = afinar.save(afinar.merge(paths, method="linear"), tmp_path / f"mean{suffix}")
    pairs = zip(first.get_weights(), second.get_weights(), strict=True)
    first.set_weights([(a + b) / 2 for a, b in pairs])
    torch.testing.assert_close(predictions(tmp_path / f"mean{suffix}"), first(INPUT).detach())
    assert not report.warnings


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_converting_for_pytorch_says_what_was_lost_and_that_nothing_was_laid_out(tmp_path, suffix):
    built = network(0)
    built.compile("adam", "mse")
    built.optimizer.build(built.trainable_weights)
    report = afinar.convert(save(built, tmp_path / f"a{suffix}"), tmp_path / "a.pt")
    assert report.unsupported_operations == ["the Keras architecture", "the optimizer's state"]
    assert "not laid out for another framework" in report.warnings[0]
    expected = dict(zip(NAMES[suffix], built.get_weights(), strict=True))
    assert_holds(torch.load(tmp_path / "a.pt"), expected)


def test_an_archive_gives_a_weights_file_but_layouts_are_never_mixed(tmp_path):
    path = save(network(0), tmp_path / "a.keras")
    report = afinar.convert(path, tmp_path / "b.weights.h5")
    assert report.unsupported_operations == ["the Keras architecture"]
    assert torch.equal(predictions(tmp_path / "b.weights.h5"), predictions(path))
    with pytest.raises(afinar.InputError, match=r"needs one that ends in \.weights\.h5"):
        afinar.convert(path, tmp_path / "c.h5")
    with pytest.raises(afinar.InputError, match=r"is no \.keras archive"):
        afinar.convert(tmp_path / "b.weights.h5", tmp_path / "c.keras")
    with pytest.raises(afinar.InputError, match="comes from none"):
        afinar.convert({"w": np.ones(2)}, tmp_path / "c.keras")


def test_bfloat16_is_read_and_quantized_codes_are_refused(tmp_path):
    built = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, dtype="bfloat16")])
    model = afinar.load(save(built, tmp_path / "a.weights.h5"))
    assert_holds(model, {f"layers/dense/vars/{n}": w.value for n, w in enumerate(built.weights)})
    (built := network(0)).get_layer("out").quantize("int8")
    with pytest.raises(afinar.InputError, match=r"layers/dense/vars/0 .* is quantized"):
        afinar.load(save(built, tmp_path / "b.weights.h5"))


def test_compressed_files_are_read_but_cannot_be_a_container(tmp_path):
    weights = {"dense/dense/kernel:0": INPUT}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("dense/dense/kernel:0", data=INPUT, compression="gzip")
    with zipfile.ZipFile(tmp_path / "a.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "a.h5", "model.weights.h5")
    for suffix in (".h5", ".keras"):
        assert_holds(afinar.load(tmp_path / f"a{suffix}"), weights)
        with pytest.raises(afinar.InputError, match="compressed or chunked"):
            afinar.save(tmp_path / f"a{suffix}", tmp_path / f"b{suffix}")


def test_a_dataset_in_another_file_is_not_followed(tmp_path):
    (tmp_path / "other").write_bytes(bytes(8))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("w", (2,), "f4", external=[(tmp_path / "other", 0, 8)])
    with pytest.raises(afinar.InputError, match="keeps its data in another file"):
        afinar.load(tmp_path / "a.h5")


def test_version_1_of_the_record_after_the_hdf5_data_is_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["w"] = INPUT
    with (tmp_path / "a.h5").open("ab") as file:
        file.write(b'{"format_version":1}\x14\0\0\0\0\0\0\0afinar.1')
    assert afinar.load(tmp_path / "a.h5").provenance["made"] == {"format_version": 1}


def test_a_missing_extra_gives_its_install_command(tmp_path, monkeypatch):
    path = save(network(0), tmp_path / "a.weights.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(afinar.InputError, match=r'pip install ".\[keras\]"'):
        afinar.load(path)
