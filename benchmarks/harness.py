"""Timing contenders in turn, and printing their medians."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Setup:
    """What a case may use to prepare its inputs."""

    work: Path
    """A folder that is kept between runs."""
    data: Path | None
    device: str = "cpu"
    """For the training cases."""

    @property
    def output(self) -> Path:
        """A folder for contenders to write in. It is emptied before each run."""
        return self.work / "output"

    def hub_model(self, repository: str) -> Path:
        """A hub model's local folder, so that no contender's time includes the network."""
        # In a process of its own: a child's peak memory starts at its parent's.
        code = f"from afinar.formats.references import locate; print(locate({repository!r})[0])"
        return Path(subprocess.check_output([sys.executable, "-c", code], text=True).strip())

    def data_file(self, name: str) -> Path:
        if self.data is None or not (self.data / name).is_file():
            raise SystemExit(f"This case needs {name}: give the folder that holds it as --data.")
        return self.data / name


@dataclass(frozen=True)
class Contender:
    """One row of a case's table. The first is afinar, which the others are compared with."""

    label: str
    commands: Sequence[Command]
    """Run one after another: their times add up, and the largest peak counts."""
    figures: Sequence[str] = ()
    """Keys to show from the JSON that the last command prints. The first is compared: a rate, or
    `seconds` in the place of the whole process's."""
    warm_up: bool = False
    """Run once untimed first, to fill the kernel cache and the page cache."""
    once: bool = False
    """Too slow to repeat."""


def compare(title: str, contenders: Sequence[Contender], setup: Setup, repeats: int) -> None:
    for contender in contenders:
        if contender.warm_up:
            _measure(contender, setup)
    runs: dict[str, list[dict[str, float]]] = {contender.label: [] for contender in contenders}
    for turn in range(repeats):
        for contender in contenders:
            if turn == 0 or not contender.once:
                runs[contender.label].append(_measure(contender, setup))
    shutil.rmtree(setup.output)

    figures = contenders[0].figures
    columns = [*dict.fromkeys(["seconds", "peak MB", *figures])]
    rate = figures[0] if figures and figures[0] != "seconds" else None
    medians = {
        label: {key: statistics.median(run[key] for run in measured) for key in columns}
        for label, measured in runs.items()
    }
    ours = medians[contenders[0].label]
    print(f"\n| {title} | runs | {' | '.join(columns)} | afinar's speed-up |")
    print("|---" + "|--:" * (len(columns) + 2) + "|")
    for label, row in medians.items():
        speed_up = ours[rate] / row[rate] if rate else row["seconds"] / ours["seconds"]
        cells = " | ".join(f"{row[key]:.{0 if row[key] >= 100 else 2}f}" for key in columns)
        print(f"| {label} | {len(runs[label])} | {cells} | {speed_up:.2f}× |", flush=True)


def _measure(contender: Contender, setup: Setup) -> dict[str, float]:
    shutil.rmtree(setup.output, ignore_errors=True)
    setup.output.mkdir(parents=True)
    os.sync()  # the last contender's unwritten pages are not this one's cost
    results = [_run(command) for command in contender.commands]
    printed = json.loads(results[-1][2]) if contender.figures else {}
    return {
        "seconds": sum(seconds for seconds, _, _ in results),
        "peak MB": max(peak for _, peak, _ in results) / 1e6,
        **{key: printed[key] for key in contender.figures},
    }


def _run(command: Command) -> tuple[float, int, bytes]:
    """A command's wall time, its peak resident bytes and its standard output."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            words = " ".join(map(str, command))
            raise SystemExit(f"{words} failed:\n{errors.read().decode()[-2000:]}")
        return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output.read()
