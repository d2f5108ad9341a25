"""What a walk has found so far, kept so that a stopped run goes on from its last finished layer.

Beside the output there is a file for each finished layer, and one with the hidden states at the
start of a recent layer. They are a cache: their names begin with a digest of afinar's version and
of all that the results depend on, and one that is missing or damaged is computed again.
"""

import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from afinar import progress
from afinar.calibration.spill import Spill
from afinar.calibration.windows import Calibration
from afinar.checkpoint import Checkpoint, Tensor
from afinar.checkpoint.side_files import text_config
from afinar.errors import AfinarError, InputError
from afinar.formats import safetensors
from afinar.storage import atomic
from afinar.storage.disk import write_files
from afinar.storage.disk_space import check_disk_space
from afinar.storage.run_dir import calibration_dir
from afinar.version import __version__

Parts = Mapping[str, Tensor]

_SECONDS_BETWEEN_STATES = 10
"""Hidden states are large, and a few layers are quickly run again with their kept weights."""


class Journal:
    def __init__(
        self, model: Checkpoint, calibration: Calibration, purpose: object, expected_bytes: int
    ) -> None:
        """`purpose` tells this walk from others over the same model and data, as JSON."""
        self.results: dict[str, Parts] = {}
        """By the name of the linear layer, or of whatever else was measured."""
        self.layers = 0
        """How many are finished. The head counts as the last."""
        self._spill, self._unwritten = Spill(expected_bytes), set[str]()
        self._states_time = time.monotonic()
        self._stem: Path | None = None
        if folder := calibration_dir():
            self._stem = folder / _digest(model, calibration, purpose)
            with suppress(InputError):  # at the first file that is missing or damaged
                while True:
                    self._read_layer()
            if not (self.layers or _has_room(folder, model, calibration, expected_bytes)):
                self._stem = None

    def keep(self, name: str, parts: Parts) -> Parts:
        self.results[name] = {key: self._spill.keep(part) for key, part in parts.items()}
        self._unwritten.add(name)
        return self.results[name]

    def finish(self, layers: int, states: Sequence[torch.Tensor] = ()) -> None:
        """So many layers are done. `states` are the next one's inputs, if those are all that the
        rest of the model needs of them."""
        if layers > self.layers:
            kept = ((name, self.results[name]) for name in sorted(self._unwritten))
            self._write(layers, {f"{n}/{k}": t for n, parts in kept for k, t in parts.items()})
            self.layers, self._unwritten = layers, set()
        if states and time.monotonic() - self._states_time >= _SECONDS_BETWEEN_STATES:
            arrays = (Tensor.of(x.cpu().numpy(), "A hidden state") for x in states)
            self._write("states", {str(i): x for i, x in enumerate(arrays)}, layers=str(layers))
            self._states_time = time.monotonic()

    def states(self) -> tuple[int, list[Tensor]]:
        """How many layers need not run again, and the inputs of the next."""
        if self.layers:
            with suppress(InputError):
                tensors, notes = safetensors.read_tensors(self._path("states"))
                if (layers := int(notes["layers"])) <= self.layers:
                    return layers, list(tensors.values())
        return 0, []

    def _read_layer(self) -> None:
        found: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for path, tensor in safetensors.read_tensors(self._path(self.layers + 1))[0].items():
            name, _, key = path.rpartition("/")
            found[name][key] = self._spill.keep(tensor)
        self.results |= found
        self.layers += 1

    def _path(self, label: object) -> Path:
        return Path(f"{self._stem}-{label}.safetensors")

    def _write(self, label: object, tensors: Parts, **notes: str) -> None:
        if self._stem:
            unseen = progress.Task("", None, "", lambda event: None)
            with atomic.staged(self._path(label)) as staging:
                write_files([(staging, safetensors.plan_tensors(tensors, notes))], unseen)


def _digest(model: Checkpoint, calibration: Calibration, purpose: object) -> str:
    """Of every weight: one more reading of them is nothing beside calibration's own work."""
    compute, windows = calibration.compute, [window.tolist() for window in calibration.windows]
    facts = [__version__, purpose, model.config, compute.name, compute.device.type, windows]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    model.prepare()
    with progress.waiting(f"Reading {model.name}"):
        for name, tensor in model.items():
            digest.update(b"".join([ascii(name).encode(), *_tile_digests(tensor)]))
    return digest.hexdigest()[:16]


def _tile_digests(tensor: Tensor) -> list[bytes]:
    return tensor.map_tiles(
        lambda rows: hashlib.sha256(tensor.read(rows).ravel().view(np.uint8).data).digest()
    )


def _has_room(folder: Path, model: Checkpoint, calibration: Calibration, kept_bytes: int) -> bool:
    """The output comes first. States are float32, for one and a half runs over the tokens."""
    states = 6 * calibration.tokens * text_config(model.config).get("hidden_size", 0)
    try:
        check_disk_space(folder, max(model.nbytes, kept_bytes) + kept_bytes + 2 * states)
    except AfinarError:
        progress.say(f"There is little room for {folder}, so a stopped run would start again.")
        return False
    return True
