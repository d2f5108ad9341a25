import argparse
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import afinar
from tests.support import tiny
from tests.support.arrays import assert_holds, every_dtype


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def saved(request, tmp_path):
    def save(contents, **options):
        path = tmp_path / "saved.pt"
        torch.save(contents, path, _use_new_zipfile_serialization=request.param, **options)
        return path

    return save


def network():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.ReLU())
    layers[1].register_buffer("scratch", torch.ones(2), persistent=False)
    return torch.nn.Sequential(layers, torch.nn.Linear(5, 2, bias=False))


@pytest.mark.parametrize("protocol", [2, 5])
def test_reads_every_dtype(saved, protocol):
    tensors = every_dtype() | {"complex": torch.tensor([1 + 2j])}
    assert_holds(afinar.load(saved(tensors, pickle_protocol=protocol)), tensors)


def test_reads_views_of_one_storage_and_parameters(saved):
    whole = torch.arange(120.0).reshape(4, 5, 6)
    tagged = torch.nn.Parameter(torch.ones(2))
    tagged.note = "an attribute"
    tensors = {
        "whole": whole,
        "slice": whole[2],
        "transposed": whole[1].T,
        "stepped": whole[1:, ::2, 3],
        "permuted": whole.permute(2, 0, 1),
        "expanded": whole[0, 1].expand(3, 6),
        "parameter": torch.nn.Parameter(torch.rand(2, 3)),
        "tagged": tagged,
    }
    assert_holds(afinar.load(saved(tensors)), tensors)


def test_reads_an_archive_that_was_compressed_afterwards(tmp_path):
    torch.save(every_dtype(), tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as source,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    assert_holds(afinar.load(tmp_path / "b.pt"), every_dtype())


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_finds_the_weights_in_a_training_checkpoint_and_runs_nothing(saved, cli, tmp_path):
    built = network()
    optimizer = torch.optim.Adam(built.parameters())
    built(torch.rand(4, 3)).sum().backward()
    optimizer.step()
    path = saved(
        {
            "args": argparse.Namespace(lr=0.1, hook=Touches(tmp_path / "ran")),
            "best": np.float64(0.5),
            "loss": torch.tensor(0.25),
            "state_dict": built.state_dict(),
            "optimizer": optimizer.state_dict(),
            "rng": torch.get_rng_state(),
        }
    )
    assert_holds(afinar.load(path), built.state_dict())
    outcome = cli("convert", path, "-o", tmp_path / "out.safetensors", "--json")
    assert outcome.json["unsupported_operations"] == ["args", "best", "loss", "optimizer", "rng"]
    assert "read the tensors under 'state_dict', and not args" in outcome.err
    assert not (tmp_path / "ran").exists()

    torch.load(path, weights_only=False)
    assert (tmp_path / "ran").exists(), "the file does run code under pickle's own rules"


def test_reading_needs_no_torch(saved):
    code = (
        "import afinar, sys; print(afinar.load(sys.argv[1])['w'].numpy(), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, saved({"w": torch.ones(2)})])
    assert printed.strip() == b"[1. 1.] False"


def test_key_chooses_among_several_state_dicts(saved):
    model, ema = {"w": torch.ones(2)}, {"w": torch.zeros(2)}
    path = saved({"model": model, "shadow": {"ema": ema, "decay": 0.9}})
    with pytest.raises(afinar.InputError, match=r"several sets of tensors: model, shadow\.ema"):
        afinar.load(path)
    assert_holds(afinar.load(path, key="shadow.ema"), ema)
    assert_holds(afinar.load(path, key="."), {"model.w": model["w"], "shadow.ema.w": ema["w"]})
    assert afinar.diff(path, path, key="model,shadow.ema").overall.mean_absolute_diff == 1
    assert not afinar.diff(path, ema, key="shadow.ema").differs
    with pytest.raises(afinar.InputError, match="Did you mean 'model'"):
        afinar.load(path, key="modle")


def test_a_pickled_module_gives_its_state_dict(saved):
    assert_holds(afinar.load(saved(network())), network().state_dict())
    assert_holds(afinar.load(saved({"model": network(), "epoch": 3})), network().state_dict())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_gives_its_weights(tmp_path):
    built = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5))
    torch.jit.script(built).save(tmp_path / "a.pt")
    assert_holds(afinar.load(tmp_path / "a.pt"), built.state_dict())


def test_tensors_that_cannot_be_read_are_refused_and_not_dropped(saved):
    with pytest.raises(afinar.InputError, match=r"(?s)sparse, quantized or meta.*adjacency"):
        afinar.load(saved({"w": torch.ones(2), "adjacency": torch.eye(3).to_sparse()}))


def test_a_file_without_weights_and_one_that_contains_itself_are_refused(saved):
    with pytest.raises(afinar.InputError, match="holds no model's tensors"):
        afinar.load(saved(argparse.Namespace(lr=0.1)))
    loop = {"w": torch.ones(2)}
    loop["again"] = loop
    with pytest.raises(afinar.InputError, match="levels of nesting"):
        afinar.load(saved(loop))


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_what_is_written(tmp_path, mmap):
    afinar.save(every_dtype(), tmp_path / "a.pt")
    assert_holds(torch.load(tmp_path / "a.pt", weights_only=True, mmap=mmap), every_dtype())
    assert zipfile.ZipFile(tmp_path / "a.pt").testzip() is None


def test_two_keys_on_one_storage_stay_tied_through_a_cast(saved, tmp_path):
    shared = torch.rand(4, 3)
    model = afinar.load(saved({"encoder": shared, "decoder": shared, "twin": shared.clone()}))
    assert model.parameters == 24
    np.testing.assert_array_equal(model["decoder"].numpy(), shared)

    afinar.convert(model, tmp_path / "b.pt", dtype="float16")
    loaded = torch.load(tmp_path / "b.pt")
    assert_holds(loaded, dict.fromkeys(("encoder", "decoder", "twin"), shared.half()))
    assert loaded["encoder"].data_ptr() == loaded["decoder"].data_ptr() != loaded["twin"].data_ptr()

    afinar.convert(model, tmp_path / "b.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "b.npz")["decoder"], shared)


def test_a_tie_survives_a_merge(tmp_path):
    for value in (1.0, 3.0):
        torch.save(dict.fromkeys(("a", "b"), torch.full((2,), value)), tmp_path / f"{value}.pt")
    afinar.save(afinar.merge(sorted(tmp_path.iterdir()), method="linear"), tmp_path / "mean.pt")
    loaded = torch.load(tmp_path / "mean.pt")
    assert loaded["b"].tolist() == [2, 2]
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()


def test_a_tied_folder_becomes_a_state_dict_that_loads_strictly(base, tmp_path):
    afinar.save(base, tmp_path / "a.pt")
    other = tiny.model(seed=1)
    other.load_state_dict(torch.load(tmp_path / "a.pt"), strict=True)
    assert torch.equal(tiny.logits(other), tiny.logits(tiny.model()))


def test_two_tensors_that_would_get_one_name_are_refused(saved):
    path = saved({"fc.weight": torch.ones(2), "fc": {"weight": torch.zeros(2)}})
    with pytest.raises(afinar.InputError, match=r"same name:\n  fc\.weight"):
        afinar.load(path, key=".")
