"""Several processes on loopback, beside one process."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from afinar import distributed
from tests.support import processes, rows, tiny

pytestmark = pytest.mark.slow

# Seven rows in batches of three: the last batch has fewer rows than there are processes. SGD shows
# a gradient of the wrong size, which Adam would hide.
RUN = ("--epochs", 2, "--batch-size", 3, "--dtype", "float32", "--device", "cpu")
SGD = ("--optimizer", "sgd", "--lr", 0.05, "--max-grad-norm", 3)


@pytest.fixture
def words(base, tmp_path):
    data, held_out = rows.uneven(tmp_path / "rows.jsonl"), rows.uneven(tmp_path / "held.jsonl", 3)

    def make(output, *flags, model=base):
        inputs = (model, "--data", data, "--validation", held_out, "--keep-best", "--json")
        return ("train", *inputs, "-o", tmp_path / output, *RUN, *flags)

    return make


def assert_same_run(report, expected, tolerance=1e-5):
    assert report["losses"] == pytest.approx(expected["losses"], rel=tolerance)
    assert report["validation_losses"] == pytest.approx(
        expected["validation_losses"], rel=tolerance
    )
    assert report["tokens"] == expected["tokens"]
    ours, theirs = (tiny.weights(Path(run["output"])) for run in (report, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def test_rows_are_shared_out_by_tokens():
    assert distributed.share_out([30, 2, 9, 9, 9], 2) == [[0], [1, 2, 3, 4]]
    assert distributed.share_out([5], 3) == [[0], [], []]


@pytest.mark.parametrize(
    ("count", "method", "how"),
    [
        (2, ["--rank", 3], []),
        (3, ["--full"], []),
        (2, ["--rank", 3, "--dora"], ["--shard"]),
        (3, ["--full"], ["--shard"]),
    ],
)
def test_several_processes_train_the_same_model_as_one(cli, words, count, method, how):
    first, *others = processes.run(count, *words("several", *SGD, *method, *how))
    assert_same_run(first.json, cli(*words("one", *SGD, *method)).json)
    assert first.json["processes"] == count
    assert [(other.status, other.out, other.err) for other in others] == [(0, "", "")] * len(others)


def test_a_sharded_classifier_trains_in_scaled_float16(cli, base, tmp_path):
    labelled = [{"text": tiny.TEXT[: 9 * i + 5], "label": "abc"[i % 3]} for i in range(5)]
    words = ("train", base, "--data", rows.write(tmp_path / "rows.jsonl", labelled), "--json")
    words += ("--task", "classify", "--steps", 6, "--batch-size", 1, "--device", "cpu")
    words += ("--optimizer", "sgd", "--lr", 0.02, "--rank", 3, "--dtype", "float16")
    sharded = processes.run(2, *words, "-o", tmp_path / "several", "--shard")[0].json
    one = cli(*words, "-o", tmp_path / "one").json
    skipped = (tmp_path / "several/metrics.jsonl").read_text().count('"grad_norm": null')
    assert 0 < skipped < 6
    assert f"{skipped} of 6 steps overflowed float16 and" in " ".join(one["warnings"])
    assert_same_run(sharded, one, tolerance=1e-2)


def test_a_run_resumes_with_other_numbers_of_processes(cli, words):
    adam = ("--rank", 3, "--lr", 0.003, "--resume")
    stop = processes.Signal(signal.SIGTERM, step=2, rank=1)
    stopped = processes.run(2, *words("out", *adam, "--shard"), prepare=stop)
    assert [process.status for process in stopped] == [130, 130]

    death = processes.Signal(signal.SIGKILL, step=5, rank=0)
    dead, survivor = processes.run(2, *words("out", *adam, "--checkpoint-every", 1), prepare=death)
    assert (dead.status, survivor.status) == (-signal.SIGKILL, 1)
    assert "Resuming after step 2" in dead.err
    assert "lost touch with the others" in survivor.err
    assert "Traceback" not in survivor.err

    last = processes.run(3, *words("out", *adam, "--shard"))[0]
    assert "Resuming after step 3" in last.err
    assert_same_run(last.json, cli(*words("one", *adam)).json, tolerance=1e-4)


def test_every_process_ends_with_the_first_ones_running_statistics():
    means = [process.json for process in processes.run(2, prepare=processes.fit_batch_norm)]
    assert means == [pytest.approx([0.1 * 2])] * 2  # momentum × the mean of the first's batch


def test_what_the_first_process_refuses_all_refuse(words, tmp_path):
    (tmp_path / "out").write_text("")
    for process in processes.run(2, *words("out")):
        assert (process.status, "is a file" in process.err) == (2, True)


def test_a_command_for_one_process_is_refused(cli, base, tmp_path, monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "without torchrun" in cli("convert", base, "-o", tmp_path / "out").err


@pytest.mark.peer
@pytest.mark.parametrize("how", [[], ["--shard"]])
def test_two_torchrun_nodes_train_the_same_model_as_one_process(cli, words, how):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = ["-m", "afinar", *map(str, words("several", *SGD, *how, "--threads", 1))]
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={node}", *command],
            env=os.environ | processes.LOOPBACK,
            stdout=subprocess.PIPE,
        )
        for node in range(2)
    ]
    printed = [node.communicate()[0] for node in nodes]
    assert ([node.returncode for node in nodes], printed[1]) == ([0, 0], b"")
    assert_same_run(json.loads(printed[0]), cli(*words("one", *SGD)).json)
