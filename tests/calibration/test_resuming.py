"""A stopped calibration goes on from its last finished layer. One that cannot fit is refused."""

import os
import re
import shutil
import signal
from dataclasses import dataclass

import pytest
import torch

from afinar import memory
from afinar.calibration import journal, refining, skipping
from afinar.calibration.layered import Layered
from tests.faults.disks import contents
from tests.support import processes, tiny

pytestmark = pytest.mark.slow

DEPTH = 4
COMMANDS = {
    "gptq": "quantize --type int4 --group-size 32",
    "sparsegpt": "prune --sparsity 0.5",
    "width": "prune --mlp-width 64",
    "depth": "prune --depth 2",
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """In bfloat16, so that a kept weight is a rounded one."""
    built = tiny.model(num_hidden_layers=DEPTH).to(torch.bfloat16)
    return tiny.save(built, tmp_path_factory.mktemp("models") / "deep")


@dataclass(frozen=True)
class Stop:
    """A `prepare` that has the process signal itself as it begins a layer, counted from 0."""

    number: int
    layer: int

    def __call__(self, rank=0, patch=setattr):
        load = Layered.load

        def watched(layered, stage):
            if stage is layered.stages[1 + self.layer]:
                os.kill(os.getpid(), self.number)
            load(layered, stage)

        patch(Layered, "load", watched)
        patch(journal, "_SECONDS_BETWEEN_STATES", 0)


@pytest.fixture
def words(deep, text, tmp_path):
    def of(command, output="out", model=deep):
        name, *flags = COMMANDS[command].split()
        sample = ("--calibrate", text, "--calibration-tokens", 96, "--max-length", 32)
        return (name, model, *flags, *sample, "-o", tmp_path / output, "--threads", 1)

    return of


@pytest.fixture
def stop(cli, monkeypatch):
    def run(words, layer=2):
        with monkeypatch.context() as patch:
            Stop(signal.SIGINT, layer)(patch=patch.setattr)
            assert cli(*words).status == 130

    return run


@pytest.fixture
def layers_run(monkeypatch):
    """The numbers of the layers whose weights are read."""
    found, load = [], Layered.load

    def noting(layered, stage):
        found.extend(i for i, layer in enumerate(layered.stages[1:]) if layer is stage)
        load(layered, stage)

    monkeypatch.setattr(Layered, "load", noting)
    return found


@pytest.mark.parametrize("command", COMMANDS)
def test_a_stopped_run_goes_on_to_the_same_bytes(command, words, stop, layers_run, cli, tmp_path):
    stop(words(command))
    layers_run.clear()
    assert "Resuming calibration after layer 2" in cli(*words(command)).err
    assert layers_run == [2, 3]
    assert "Resuming" not in cli(*words(command, "unbroken")).err
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "unbroken"]


def test_so_does_one_that_was_refining(words, cli, monkeypatch, tmp_path):
    learn, learnt = refining._learn, []

    def stopping(*arguments):
        learnt.append(True)
        if len(learnt) == 3:
            raise KeyboardInterrupt
        return learn(*arguments)

    monkeypatch.setattr(refining, "_learn", stopping)
    assert cli(*words("gptq"), "--refine").status == 130
    assert "refining took the KL divergence from" in cli(*words("gptq"), "--refine").out
    assert len(learnt) == DEPTH + 1
    cli(*words("gptq", "unbroken"), "--refine")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_so_does_a_killed_one(words, cli, tmp_path):
    [killed] = processes.run(1, *words("gptq")[:-2], prepare=Stop(signal.SIGKILL, 3))
    assert killed.status == -signal.SIGKILL
    assert "after layer 3" in cli(*words("gptq")).err
    cli(*words("gptq", "unbroken"))
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("command", ["gptq", "sparsegpt"])
@pytest.mark.parametrize(("damaged", "finished"), [("states", 2), ("2", 1)])
def test_without_states_finished_layers_run_with_their_kept_weights(
    command, damaged, finished, words, stop, layers_run, cli, tmp_path
):
    stop(words(command))
    [file] = tmp_path.glob(f"out.afinar-calibration/*-{damaged}.safetensors")
    os.truncate(file, file.stat().st_size - 1)
    layers_run.clear()
    assert f"after layer {finished}" in cli(*words(command)).err
    assert layers_run == [0, 1, 2, 3]
    cli(*words(command, "unbroken"))
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_other_weights_data_or_options_start_again(words, stop, deep, cli, tmp_path):
    weights = shutil.copytree(deep, tmp_path / "other") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000] + bytes(2) + weights.read_bytes()[-998:])
    stop(words("gptq"))
    kept = shutil.move(tmp_path / "out.afinar-calibration", tmp_path / "kept")
    same = words("gptq")
    for changed in (
        words("gptq", model=weights.parent),
        [{96: 128}.get(word, word) for word in same],
        [*same, "--asymmetric"],
    ):
        shutil.copytree(kept, tmp_path / "out.afinar-calibration")
        done = cli(*changed, "--force")
        assert (done.status, "Resuming" in done.err) == (0, False)


@pytest.mark.parametrize(
    ("extra", "is_plain"), [((torch.ones(1), None, 2), True), ({}, False), ([], False)]
)
def test_layers_that_can_share_more_than_a_state_are_never_skipped(extra, is_plain):
    layer = torch.nn.Module()
    layer.forward = lambda hidden, shared: hidden + 1
    chain = skipping.Chain([layer])
    layer(torch.ones(2), shared=extra)
    assert chain.is_plain == is_plain


@pytest.mark.parametrize(
    ("command", "floats"),
    [
        # The last norm, a layer, what waits for each token, and the Hessians of the widest input.
        ("gptq", 64 + 28_800 + 1.5 * 96 * (2 * 64 + 96) + 4 * 96**2),
        ("sparsegpt", 64 + 28_800 + 96 * (2 * 64 + 96) + 4 * 96**2),
        ("depth", 64 + 28_800 + 96 * (2 * 64 + 96)),
    ],
)
def test_too_little_memory_is_refused_before_any_weight_is_read(
    command, floats, words, layers_run, cli, monkeypatch
):
    monkeypatch.setattr(memory, "_machine", lambda: memory.MemoryLimit(10**5, "this machine has"))
    done = cli(*words(command), "--device", "cpu")
    needed = re.search(r"needs about (.*) kB of memory, and this machine has 100.0 kB", done.err)
    assert (done.status, layers_run) == (2, [])
    assert float(needed[1]) == pytest.approx(4 * floats / 1000, rel=0.03)
