import os
import signal

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this on import, which transformers may cause
    os.environ["TRITON_INTERPRET"] = "1"

from afinar.cli import main
from tests.support import tiny
from tests.support.hub import serving
from tests.support.processes import Outcome


@pytest.fixture(autouse=True)
def _no_hub_outside_peer_tests(request, monkeypatch):
    if not request.node.get_closest_marker("peer"):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_is_heard():
    """A shell starts a background job with it ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny Llama's folder, with a tokenizer. Tests share it, so none may change it."""
    return tiny.save(tiny.model(), tmp_path_factory.mktemp("models") / "base")


@pytest.fixture(scope="session")
def fine_tunes(base):
    """Three folders of fine-tunes of `base`."""
    return [
        tiny.save(tiny.tuned(tiny.model(), seed), base.parent / f"tune{seed}") for seed in (1, 2, 3)
    ]


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs the command line in this process."""
    monkeypatch.setenv("AFINAR_TRACEBACK", "1")
    monkeypatch.setattr("afinar.cli.display._SECONDS_BETWEEN_LOOKS", 3600)  # whatever the speed

    def run(*words):
        capfd.readouterr()
        return Outcome(main([str(word) for word in words]), *capfd.readouterr())

    return run


@pytest.fixture
def fake(_no_hub_outside_peer_tests, monkeypatch, tmp_path):
    """A hub on loopback, with an empty cache, and an empty folder to work in."""
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "cache") as server:
        yield server
