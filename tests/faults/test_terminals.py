"""A terminal or a pipe that goes away loses no work."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from afinar import training
from tests.support import processes, rows
from tests.support.arrays import assert_holds

pytestmark = pytest.mark.slow

pty = pytest.importorskip("pty")

WEIGHTS = {"steps": np.arange(5, dtype=np.int32)}
RECIPE = "version: 1\nsteps: {copy: {convert: {model: in.safetensors, output: out.safetensors}}}"


def lose_the_terminal(kind):
    """Writing to it then fails, with EPIPE or EIO."""
    far, near = os.pipe() if kind == "pipe" else pty.openpty()
    os.close(far)
    os.dup2(near, 2)


@dataclass(frozen=True)
class Losing:
    """A `prepare` that also has the process signal itself, as a shell would its whole pipeline."""

    kind: str
    number: int

    def __call__(self, rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        processes.Signal(self.number, step=3)(rank)
        lose_the_terminal(self.kind)


@pytest.mark.parametrize(
    "losing", [Losing("pipe", signal.SIGINT), Losing("terminal", signal.SIGHUP)], ids=repr
)
def test_training_saves_its_step_though_nobody_hears_of_it(losing, base, tmp_path, cli):
    data = rows.uneven(tmp_path / "rows.jsonl")
    words = ("train", base, "--data", data, "--rank", 2, "--steps", 4, "-o", tmp_path / "out")
    [stopped] = processes.run(1, *words, prepare=losing)
    assert stopped.status == 130
    assert "Resuming after step 3" in cli(*words, "--resume").err


HANGING_UP = """
import os, signal, sys
from afinar import progress
from afinar.cli import program

signal.signal(signal.SIGHUP, signal.SIG_DFL)
progress.Task.advance = lambda *_: os.kill(os.getpid(), signal.SIGHUP)
sys.exit(program())
"""


@pytest.mark.parametrize(
    "lose",
    [lambda: os.close(2), lambda: lose_the_terminal("pipe"), lambda: lose_the_terminal("terminal")],
    ids=["closed", "pipe", "terminal"],
)
def test_other_work_goes_on_to_its_end(lose, tmp_path):
    save_file(WEIGHTS, tmp_path / "in.safetensors")
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    words = [sys.executable, "-c", HANGING_UP, "run", "recipe.yaml", "--json"]
    printed = subprocess.check_output(words, cwd=tmp_path, preexec_fn=lose)
    assert json.loads(printed)["steps"][0]["status"] == "done"
    assert_holds(load_file(tmp_path / "out.safetensors"), WEIGHTS)


def test_a_callback_that_fails_leaves_its_step_to_be_resumed(tmp_path):
    def fit(callback):
        module = torch.nn.Linear(2, 1)
        return training.fit(
            module,
            [torch.ones(2)],
            lambda module, x: module(x).sum(),
            optimizer=torch.optim.SGD(module.parameters(), lr=0.1),
            steps=4,
            checkpoints=training.Checkpoints(tmp_path, resume=True),
            callbacks=[callback],
        )

    def fail(history):
        if history.steps == 2:
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        fit(fail)
    seen = []
    fit(lambda history: seen.append(history.steps))
    assert seen == [3, 4]
