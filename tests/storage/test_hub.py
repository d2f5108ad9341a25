"""The real hub client, against a hub on loopback."""

import io
import json
import traceback

import numpy as np
import pytest
import torch
from safetensors.numpy import save

import afinar
from afinar.storage import hub
from tests.support.arrays import assert_holds
from tests.support.hub import PASSWORD, TOKEN, serving

ONES, TWOS = {"w": np.ones(2, np.float32)}, {"w": np.full(2, 2, np.float32)}


@pytest.fixture
def fake(_no_hub_outside_peer_tests, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "cache") as server:
        yield server


def pickled(tensors):
    torch.save({name: torch.tensor(value) for name, value in tensors.items()}, file := io.BytesIO())
    return file.getvalue()


def index(**places):
    return json.dumps({"weight_map": places}).encode()


def test_a_revision_fetches_only_the_files_that_are_needed(fake):
    fake.publish("owner/model", {"model.safetensors": save(ONES)})
    needed = {"config.json": b"{}", "model.safetensors": save(TWOS)}
    unwanted = ("pytorch_model.bin", "pytorch_model.bin.index.json", "onnx/model.onnx", "a.gguf")
    commit = fake.publish("owner/model", needed | dict.fromkeys(unwanted, b"large"), "v2")

    model = afinar.load("owner/model@v2")
    assert_holds(model, TWOS)
    assert sorted(fake.downloaded) == sorted(needed)
    assert model.provenance == {"model": "owner/model", "revision": commit}
    assert_holds(afinar.load("owner/model"), ONES)
    assert_holds(afinar.load(f"owner/model@{commit}"), TWOS)


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors.index.json": index(w="a.safetensors"), "a.safetensors": save(ONES)},
        {"pytorch_model.bin.index.json": index(w="a.bin"), "a.bin": pickled(ONES)},
        {"pytorch_model.bin": pickled(ONES)},
    ],
)
def test_shards_and_pickles_are_fetched_without_strays(fake, files):
    fake.publish("owner/model", files | {"model-stale.safetensors": b"?", "optimizer.pt": b"?"})
    assert_holds(afinar.load("owner/model"), ONES)
    assert sorted(fake.downloaded) == sorted(files)


def test_a_pickled_adapter_is_folded_into_its_recorded_revision_of_the_base(fake):
    fake.publish("owner/base", {"model.safetensors": save({"fc.weight": np.zeros((2, 3), "f4")})})
    fake.publish(
        "owner/base", {"model.safetensors": save({"fc.weight": np.ones((2, 3), "f4")})}, "v1"
    )
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2}
    config |= {"base_model_name_or_path": "owner/base", "revision": "v1"}
    factors = {"lora_A.weight": [[1.0, 2, 3]], "lora_B.weight": [[1.0], [-1]]}
    weights = pickled({f"base_model.model.fc.{name}": value for name, value in factors.items()})
    files = {"adapter_config.json": json.dumps(config).encode(), "adapter_model.bin": weights}
    fake.publish("owner/adapter", files)
    assert_holds(afinar.load("owner/adapter"), {"fc.weight": np.float32([[3, 5, 7], [-1, -3, -5]])})


@pytest.mark.parametrize("fault", ["failing", "hanging up", "silent"])
def test_a_cached_model_opens_without_the_hub_and_another_says_why_not(
    fake, cli, monkeypatch, fault
):
    commit = fake.publish("owner/model", {"config.json": b"{}", "model.safetensors": save(ONES)})
    afinar.load("owner/model")
    hub.fetch.cache_clear()
    fake.fault = fault
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.1)
    done = cli("convert", "owner/model", "-o", "out.safetensors")
    assert f"Using the cached owner/model@{commit[:8]}" in done.err
    assert_holds(afinar.load("out.safetensors"), ONES)
    with pytest.raises(afinar.AfinarError, match="is not cached") as raised:
        afinar.load("owner/other")
    shown = done.err + "".join(traceback.format_exception(raised.value))
    assert not [secret for secret in (TOKEN, PASSWORD) if secret in shown]


def test_a_branch_that_has_moved_is_followed_and_then_remembered(fake):
    for weights, fault in ((ONES, None), (TWOS, None), (TWOS, "hanging up")):
        fake.publish("owner/model", {"model.safetensors": save(weights)})
        fake.fault = fault
        hub.fetch.cache_clear()
        assert_holds(afinar.load("owner/model"), weights)


def test_a_download_that_breaks_off_is_an_error_and_can_be_taken_up_again(fake):
    fake.publish("owner/model", {"model.safetensors": save(ONES)})
    for fake.fault in ("cutting files short", "hanging up"):
        with pytest.raises(afinar.AfinarError, match="did not supply it"):
            afinar.load("owner/model")
    fake.fault = None
    assert_holds(afinar.load("owner/model"), ONES)


@pytest.mark.parametrize(
    "name",
    [
        f"https://me:{PASSWORD}@example.invalid/owner/model",
        f"https://example.invalid/model.gguf?token={PASSWORD}&download=1",
        "owner/model@" + TOKEN.replace("3", "4"),
    ],
)
def test_a_secret_in_a_name_is_not_repeated(fake, name):
    fake.publish("owner/model", {})
    with pytest.raises(afinar.InputError, match=r"\*\*\*") as raised:
        afinar.load(name)
    assert not [secret for secret in ("s4cret", PASSWORD) if secret in repr(raised.value)]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("owner/absent", "neither a path here nor a model"),
        ("owner/model@v9", "has no revision 'v9'"),
        ("owner/gated", "is gated"),
        ("owner/model", "holds no model"),
    ],
)
def test_what_the_hub_refuses_is_explained(fake, reference, message):
    fake.publish("owner/model", {"README.md": b"Soon."})
    with pytest.raises(afinar.InputError, match=message):
        afinar.load(reference)
