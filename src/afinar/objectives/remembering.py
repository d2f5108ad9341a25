"""Running a model that never changes only once on each row: a reference, or a teacher."""

import shutil
import tempfile
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from afinar import distributed, progress
from afinar.data.mixture import digests
from afinar.data.store import Groups
from afinar.kernels.devices import send
from afinar.objectives.protocol import Setting
from afinar.storage.disk_space import keeping
from afinar.wording import size

Scorer = Callable[[Groups], Tensor]
"""Gives a row for each supervised token."""

_SHARE_OF_DISK = 0.5


def remembering(
    score: Scorer, token_bytes: int, setting: Setting, name: str
) -> Callable[[int | None], Scorer]:
    """The scorer for a step, or for the held-out rows. It lets go of `score` if it can.

    Rows that will come again are scored now, in the file's order. Results depend slightly on what
    shares a micro-batch, and so a resumed run gets the very same ones.
    """
    job = setting.job

    def scorer(groups: Groups | None, come_again: bool) -> Scorer | None:
        if not (groups and come_again):
            return score if groups else None
        groups = groups.select(np.sort(np.unique(digests(groups), return_index=True)[1]))
        needed = int(groups.examples.targets.sum()) * token_bytes
        if any(distributed.gather(needed > _SHARE_OF_DISK * _free_bytes())):
            progress.say(
                f"The {name} is run on each row every time: its results would take {size(needed)} "
                f"in {tempfile.gettempdir()}. TMPDIR can name a larger folder."
            )
            return score
        return _Results(score, groups, setting, name)

    for_held_out, for_steps = scorer(job.held_out, True), scorer(job.rows, job.repeats)
    assert for_steps
    return lambda step: for_held_out if for_held_out and step is None else for_steps


def _free_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free // distributed.count_on_this_machine()


class _Results:
    """In an unnamed file."""

    def __init__(self, score: Scorer, groups: Groups, setting: Setting, name: str) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._device, self._places = setting.network.compute.device, dict[int, tuple[int, int]]()
        keys, counts = digests(groups), groups.totals(groups.examples.targets)
        with progress.task(f"Running the {name}", len(groups), "rows") as task:
            for indices, found in setting.splitting.map(lambda part: score(part).cpu(), groups):
                self._dtype, self._shape = found.dtype, found.shape[1:]
                parts = found.split(counts[indices].tolist())
                for key, part in zip(keys[indices].tolist(), parts, strict=True):
                    self._places[key] = self._file.tell(), part.nbytes
                    with keeping(f"the {name}'s results"):
                        self._file.write(part.contiguous().view(torch.uint8).numpy().data)
                        self._file.flush()
                task.advance(len(indices))

    def __call__(self, groups: Groups) -> Tensor:
        found = bytearray()
        for offset, count in map(self._places.__getitem__, digests(groups).tolist()):
            self._file.seek(offset)
            found += self._file.read(count)
        return send(torch.frombuffer(found, dtype=self._dtype).view(-1, *self._shape), self._device)
