"""Saving a run, so that it can go on as if it had never stopped.

A checkpoint is one safetensors file, so one rename replaces it. Its tensors are `weights/NAME`,
`best/NAME`, `optimizer/KEY/NAME` and `history`; the rest is JSON in its metadata. It needs no
random state and no place in the data: both follow from the seed and the step.

`history` has a column for each step. Its rows are losses, rates, gradient norms and counts of
tokens, and then a row for each of the `metrics`. Version 1 had no metrics.
"""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import torch

from afinar import distributed
from afinar.checkpoint import Json, Tensor
from afinar.checkpoint.side_files import parse_json
from afinar.errors import InputError, refuse_any
from afinar.formats import safetensors
from afinar.nn import sharding
from afinar.storage import atomic
from afinar.storage.disk_space import writing
from afinar.training import checkpoint_layout, tensor_file
from afinar.training.history import History
from afinar.training.state import TrainState

FORMAT_VERSION = 2
FILE_NAME = "checkpoint.safetensors"
_UNPROVEN = "next.safetensors"
_METADATA_KEY = "afinar.run"

_SECONDS_APART = 300
_WORK_TO_SAVING = 20
"""A large model's checkpoints come further apart, so that they take a twentieth of the time."""


@dataclass(frozen=True)
class Checkpoints:
    """Where a run is saved, and how often: its trained parameters, buffers and optimizer."""

    folder: str | os.PathLike[str]
    _: KW_ONLY
    every: int | None = None
    """Steps between checkpoints. The default is to save every five minutes."""
    resume: bool = False
    """Go on from the folder's checkpoint, if it has one."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """JSON values that describe the run. A checkpoint that was made with others is refused."""

    def __post_init__(self) -> None:
        if self.every is not None and self.every < 1:
            raise InputError(f"Checkpoints cannot come every {self.every} steps.")


def stored_state(path: Path) -> Json:
    """A checkpoint's JSON, as the newest version has it."""
    state = parse_json(safetensors.read_tensors(path)[1].get(_METADATA_KEY, "{}").encode(), path)
    if state.get("format_version") not in (1, FORMAT_VERSION):
        raise InputError(
            f"{path} is not a training checkpoint of version 1 or {FORMAT_VERSION}. If a newer "
            "afinar wrote it, upgrade."
        )
    state = {"metrics": [], "validation_metrics": {}} | state
    checkpoint_layout.check_state(path, state)
    return state


def saved_state(checkpoints: Checkpoints) -> Json | None:
    """What the checkpoint to resume from says of itself, if there is one and it fits."""
    path = Path(checkpoints.folder, FILE_NAME)
    if not path.exists():
        return None
    if not checkpoints.resume:
        raise InputError(f"{path} is from an earlier run. Resume it, or choose another folder.")
    state = stored_state(path)
    refuse_any(
        differences(state["settings"], json.loads(json.dumps(dict(checkpoints.settings)))),
        f"The run in {checkpoints.folder} cannot be resumed, since it has changed",
        "Give the same data and options, or start again with --force and no --resume.",
    )
    return state


def discard(folder: Path) -> None:
    (folder / FILE_NAME).unlink(missing_ok=True)
    _discard_unfinished(folder)


def _discard_unfinished(folder: Path) -> None:
    """What a killed run may have left."""
    with atomic.claim(folder / _UNPROVEN):
        (folder / _UNPROVEN).unlink(missing_ok=True)


def differences(old: Json, new: Json) -> list[str]:
    """An option that a later release adds is no difference while it is off."""
    return [
        f"{key}: {json.dumps(old.get(key))} against {json.dumps(new.get(key))}"
        for key in {**old, **new}
        if old.get(key) != new.get(key) and (key in old or new[key])
    ]


def stored_weights(path: Path) -> dict[str, Tensor]:
    """The weights in a checkpoint, to be read lazily."""
    tensors = safetensors.read_tensors(path)[0].items()
    return {name.removeprefix("weights/"): t for name, t in tensors if name.startswith("weights/")}


class Saver:
    def __init__(self, checkpoints: Checkpoints, train_state: TrainState) -> None:
        self._checkpoints, self._train_state = checkpoints, train_state
        self.path = Path(checkpoints.folder, FILE_NAME)
        self.step: int | None = None
        """Of the checkpoint at `path`."""
        self._unproven_step: int | None = None
        if state := distributed.on_first(lambda: saved_state(checkpoints)):
            self._restore(state)
            self.step = train_state.history.steps
        if distributed.rank() == 0:
            _discard_unfinished(self.path.parent)
        self._next_time = time.monotonic() + _SECONDS_APART

    def is_due(self, step: int) -> bool:
        every = self._checkpoints.every
        return step % every == 0 if every else time.monotonic() >= self._next_time

    def save(self) -> None:
        """The last checkpoint stays until `approve`: no loss has been seen with these weights."""
        started = time.monotonic()
        train_state, history = self._train_state, self._train_state.history
        columns = [history.losses, history.rates, history.gradient_norms, history.tokens]
        columns += history.metrics.values()
        tensors = {"history": torch.tensor(columns, dtype=torch.float64)}
        weights = train_state.weights()
        tensors |= {f"weights/{name}": weight for name, weight in weights.items()}
        for name, part in train_state.best.items():
            tensors[f"best/{name}"] = sharding.from_parts(part, weights[name])
        plain: dict[str, Json] = {}
        for name, parameter in train_state.optimized.items():
            for key, value in train_state.optimizer.state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor):
                    whole = sharding.from_parts(value, weights[name]) if value.ndim else value
                    tensors[f"optimizer/{key}/{name}"] = whole
                else:
                    plain.setdefault(name, {})[key] = value
        state = {
            "format_version": FORMAT_VERSION,
            "settings": dict(self._checkpoints.settings),
            "step": history.steps,
            "seconds": history.seconds,
            "validation_losses": history.validation_losses,
            "metrics": list(history.metrics),
            "validation_metrics": history.validation_metrics,
            "optimizer": plain,
            "loss_scaling": train_state.scaler.state_dict(),
        }
        metadata = {_METADATA_KEY: json.dumps(state)}
        tensor_file.write(self.path.with_name(_UNPROVEN), tensors, metadata)
        self._unproven_step = history.steps
        now = time.monotonic()
        self._next_time = now + max(_SECONDS_APART, _WORK_TO_SAVING * (now - started))

    def approve(self) -> None:
        if self._unproven_step is not None:
            if distributed.rank() == 0:
                with writing(self.path):
                    self.path.with_name(_UNPROVEN).replace(self.path)
            self.step, self._unproven_step = self._unproven_step, None

    def _restore(self, state: Json) -> None:
        train_state, weights = self._train_state, self._train_state.weights()
        distributed.on_first(lambda: self._check_fit(weights, state))
        moments = {name: state["optimizer"].get(name, {}) for name in train_state.parameters}
        for path, values in tensor_file.read(self.path, train_state.device):
            kind, _, name = path.partition("/")
            if kind == "weights":
                sharding.local(weights[name]).copy_(sharding.part_of(values, weights[name]))
            elif kind == "best":
                train_state.best[name] = _own_part(values, weights[name])
            elif kind == "optimizer":
                key, _, name = name.partition("/")
                moments[name][key] = _own_part(values, weights[name]) if values.ndim else values
            else:
                train_state.history = _history(values.tolist(), state)
        by_index = {index: kept for index, kept in enumerate(moments.values()) if kept}
        train_state.optimizer.load_state_dict(
            train_state.optimizer.state_dict() | {"state": by_index}
        )
        if state["loss_scaling"]:
            train_state.scaler.load_state_dict(state["loss_scaling"])

    def _check_fit(self, weights: Mapping[str, torch.Tensor], state: Json) -> None:
        stored = {name: tensor.shape for name, tensor in stored_weights(self.path).items()}
        refuse_any(
            differences(stored, {name: tuple(weight.shape) for name, weight in weights.items()}),
            f"The shapes in {self.path} are not those of this network",
        )
        checkpoint_layout.check_tensors(self.path, state, self._train_state)


def _history(rows: list[list[float]], state: Json) -> History:
    losses, rates, norms, tokens, *metrics = rows
    return History(
        losses,
        rates,
        norms,
        list(map(int, tokens)),
        {int(step): loss for step, loss in state["validation_losses"].items()},
        state["seconds"],
        dict(zip(state["metrics"], metrics, strict=True)),
        {int(step): found for step, found in state["validation_metrics"].items()},
    )


def _own_part(values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Laid out in memory as the weight is: a fused optimizer pairs elements by their addresses."""
    part, like = sharding.part_of(values, weight), sharding.local(weight)
    if part.shape != like.shape:
        return part.to(like.device, copy=True)
    return torch.empty_like(like, dtype=part.dtype).copy_(part)
