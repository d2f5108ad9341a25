"""The command line in real processes, which meet on loopback as torchrun's would.

They are forked from a server that has imported torch, so that each starts at once.
"""

import importlib
import json
import multiprocessing
import os
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}

_PATIENCE_SECONDS = 600
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("afinar.training.run", "afinar.cli.train", "afinar.cli.eval", "torch.distributed.fsdp"),
        "transformers.models.llama.modeling_llama",
    ]
)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def run(count, *words, prepare=None):
    """Each process's outcome. `prepare(rank)` runs in each first, and must be picklable."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = LOOPBACK | {"MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "HF_HUB_OFFLINE": 1}
    words = [*map(str, words), "--threads", "1"]
    with tempfile.TemporaryDirectory() as logs:
        processes = [
            _CONTEXT.Process(target=_work, args=(rank, shared, words, logs, prepare))
            for rank in range(count)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(_PATIENCE_SECONDS)
            return [
                Outcome(p.exitcode, *(Path(logs, f"{rank}.{fd}").read_text() for fd in (1, 2)))
                for rank, p in enumerate(processes)
            ]
        finally:
            for process in filter(multiprocessing.Process.is_alive, processes):
                process.kill()


def _work(rank, shared, words, logs, prepare):
    from afinar.cli import main

    variables = shared | {"RANK": rank, "LOCAL_RANK": rank, "AFINAR_TRACEBACK": 1}
    os.environ.update({name: str(value) for name, value in variables.items()})
    for descriptor in (1, 2):
        os.dup2(os.open(Path(logs, f"{rank}.{descriptor}"), os.O_WRONLY | os.O_CREAT), descriptor)
    if prepare:
        prepare(rank)
    sys.exit(main(words))


@dataclass(frozen=True)
class Signal:
    """A `prepare` that has one process signal itself when it takes the batch for a step."""

    number: int
    step: int
    rank: int = 0

    def __call__(self, rank, patch=setattr):
        from afinar.training.batches import batches

        def watched(*arguments):
            batch = batches(*arguments)

            def take(index):
                if (index + 1, rank) == (self.step, self.rank):
                    os.kill(os.getpid(), self.number)
                return batch(index)

            return take

        patch(importlib.import_module("afinar.training.run"), "batches", watched)


def fit_batch_norm(rank):
    """A `prepare` that takes one step, on a batch whose mean is 2 + rank, in place of a command."""
    import torch

    from afinar.training import fit

    module = torch.nn.BatchNorm1d(1)
    batch = torch.tensor([[1.0], [3.0]]) + rank
    sgd = torch.optim.SGD(module.parameters(), lr=0.1)
    fit(module, [batch], lambda module, x: module(x).sum(), optimizer=sgd, steps=1)
    print(module.running_mean.tolist(), flush=True)
    sys.exit(0)
