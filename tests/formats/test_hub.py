"""The real hub client, against a hub in memory. No socket is opened."""

import hashlib
import io
import json
import re
from dataclasses import dataclass, field

import httpx2
import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub.utils._http import default_client_factory
from safetensors.numpy import save

import afinar
from afinar.formats import hub
from tests.support.arrays import assert_holds

ONES, TWOS = {"w": np.ones(2, np.float32)}, {"w": np.full(2, 2, np.float32)}


@dataclass
class FakeHub:
    commits: dict = field(default_factory=dict)
    revisions: dict = field(default_factory=dict)
    downloaded: list = field(default_factory=list)
    reachable: bool = True

    def publish(self, repository, files, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions.setdefault(repository, {}).update({revision: commit, commit: commit})
        return commit

    def answer(self, request):
        if not self.reachable:
            raise httpx2.ConnectError("no route", request=request)
        route = r"(?:/api/models)?/(\w+/\w+)(?:/(revision|tree|resolve)/(\w+)/?(.*))?"
        match = re.fullmatch(route, request.url.path)
        repository, action, revision, name = match.groups() if match else [None] * 4
        if repository == "owner/gated":
            return httpx2.Response(403, headers={"X-Error-Code": "GatedRepo"})
        if repository not in self.revisions:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if not (commit := self.revisions[repository].get(revision or "main")):
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self.commits[commit]
        oids = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "tree":
            tree = [
                {"type": "file", "path": p, "size": len(files[p]), "oid": oids[p]} for p in files
            ]
            return httpx2.Response(200, json=tree)
        if action != "resolve":
            return httpx2.Response(200, json={"id": repository, "sha": commit})
        if name not in files:
            return httpx2.Response(404)  # as a mirror does, without the hub's own error code
        if request.method == "GET":
            self.downloaded.append(name)
        headers = {"X-Repo-Commit": commit, "ETag": oids[name]}
        return httpx2.Response(200, headers=headers, content=files[name])


@pytest.fixture
def fake(_no_hub_outside_peer_tests, monkeypatch, tmp_path):
    server = FakeHub()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    monkeypatch.chdir(tmp_path)
    transport = httpx2.MockTransport(server.answer)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport))
    hub.fetch.cache_clear()
    yield server
    huggingface_hub.set_client_factory(default_client_factory)
    hub.fetch.cache_clear()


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


def test_a_cached_model_opens_without_the_hub_and_another_says_why_not(fake):
    fake.publish("owner/model", {"config.json": b"{}", "model.safetensors": save(ONES)})
    afinar.load("owner/model")
    hub.fetch.cache_clear()
    fake.reachable = False
    assert_holds(afinar.load("owner/model"), ONES)
    with pytest.raises(afinar.AfinarError, match=r"is not cached.*no route"):
        afinar.load("owner/other")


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
