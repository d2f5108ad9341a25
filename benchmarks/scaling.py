"""Bytes sent in a step, and peak memory, for each process of a run on loopback. Linux only.

python -m benchmarks.scaling [MODEL]
"""

import json
import os
import resource
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.tools import ROOT

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RUNS = [  # all the weights trained, processes, sharded
    *((False, 1, False), (False, 2, False), (False, 2, True)),
    *((True, 1, False), (True, 2, False), (True, 2, True), (True, 4, True)),
]
_STEPS = 2
_BYTES_ACKED = struct.Struct("120xQ")  # in Linux's struct tcp_info


def main(model: str = _MODEL) -> None:
    print("| Method | Processes | Weights | Trained | MB sent in a step | Peak MB | Last loss |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for full, count, shard in _RUNS:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"model": model, "output": f"{folder}/out", "full": full, "shard": shard}
            row = _launch(count, settings)
        print(
            f"| {'`--full`' if full else 'LoRA'} | {count} | {'sharded' if shard else 'whole'} "
            f"| {row['trained'] / 1e6:.1f}M | {row['sent'] / 1e6:,.1f} "
            f"| {row['peak'] / 1e6:,.0f} | {row['loss']:.5f} |",
            flush=True,
        )


def _launch(count: int, settings: dict) -> dict:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    workers = [  # with the variables that torchrun would set
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.scaling", json.dumps(settings)],
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank in range(count)
    ]
    printed = [worker.communicate()[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        raise SystemExit("A process failed.")
    return json.loads(printed[0])


def _work(settings: dict) -> None:
    """Train, and print the figures of the process with the largest."""
    import afinar
    from afinar import distributed, progress

    sent = {}

    def listen(event: progress.Event) -> None:
        if not isinstance(event, str) and event.label == "Training":
            sent.setdefault(event.done, _bytes_sent())

    with progress.listening(listen), afinar.use_threads(1):
        data = ROOT / "examples" / "orders.jsonl"
        common = {
            "steps": _STEPS,
            "batch_size": 4,
            "dtype": "float32",
            "device": "cpu",
        }
        report = afinar.train(data=data, sync=False, **common, **settings)
    each_step = sent[_STEPS] - sent[_STEPS - 1]
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures = distributed.gather((each_step, peak))
    if distributed.rank() == 0:
        most_sent, highest = map(max, zip(*figures, strict=True))
        row = {"trained": report.trainable_parameters, "loss": report.final_loss}
        print(json.dumps(row | {"sent": most_sent, "peak": highest}))


def _bytes_sent() -> int:
    """The kernel's count, over this process's TCP sockets."""
    total = 0
    for entry in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # not a TCP socket
            if entry.is_socket():
                with socket.socket(fileno=os.dup(int(entry.name))) as own:
                    info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
                total += _BYTES_ACKED.unpack(info)[0]
    return total


if __name__ == "__main__":
    _work(json.loads(sys.argv[1])) if "LOCAL_RANK" in os.environ else main(*sys.argv[1:])
