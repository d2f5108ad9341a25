"""What a training checkpoint must hold. A fused optimizer checks no shapes, so all are checked."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import torch

from afinar.checkpoint import Json, Tensor
from afinar.checkpoint.dtypes import FLOAT64
from afinar.errors import refuse_any
from afinar.formats import safetensors
from afinar.training.state import TrainState

_ELEMENTWISE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
_OF_ADAM = {"step", "exp_avg", "exp_avg_sq"}

_Count = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
_Step = Annotated[str, pydantic.Field(pattern=r"^[0-9]{1,10}$")]


class _Scaling(pydantic.BaseModel, strict=True, defer_build=True):
    scale: Annotated[float, pydantic.Field(ge=0, le=3e38)]
    growth_factor: float
    backoff_factor: float
    growth_interval: _Count
    growth_tracker: _Count = pydantic.Field(alias="_growth_tracker")


class _State(pydantic.BaseModel, strict=True, defer_build=True):
    settings: dict[str, Any]
    step: _Count
    seconds: pydantic.FiniteFloat
    validation_losses: dict[_Step, float]
    metrics: list[str]
    validation_metrics: dict[_Step, dict[str, float]]
    optimizer: dict[str, dict[str, Any]]
    loss_scaling: _Scaling | Annotated[dict[str, Any], pydantic.Field(max_length=0)]


def check_state(path: Path, state: Json) -> None:
    try:
        _State.model_validate(state)
    except pydantic.ValidationError as error:
        keys = dict.fromkeys(problem["loc"][0] for problem in error.errors())
        _refuse(path, [f"its {key} is missing or malformed" for key in keys])


def check_tensors(path: Path, state: Json, train_state: TrainState) -> None:
    """Call it once the weights are known to fit."""
    tensors = safetensors.read_tensors(path)[0]
    history = tensors.pop("history", None)
    if not (history and _is_history(history, state)):
        _refuse(path, [f"it lacks the history of its {state['step']} steps"])
    _refuse(path, list(_misfits(tensors, state["optimizer"], train_state)))


def _is_history(tensor: Tensor, state: Json) -> bool:
    fits = (tensor.shape, tensor.dtype) == ((4 + len(state["metrics"]), state["step"]), FLOAT64)
    return fits and bool(np.isfinite(tensor.numpy()[3]).all())


def _misfits(tensors: Mapping[str, Tensor], plain: Json, train_state: TrainState) -> Iterator[str]:
    shapes = {name: tuple(weight.shape) for name, weight in train_state.weights().items()}
    keys = {name: set[str]() for name in train_state.parameters}
    for place, tensor in tensors.items():
        kind, _, name = place.partition("/")
        if kind == "optimizer":
            key, _, name = name.partition("/")
            if name in keys and _is_state(key, tensor, shapes[name]):
                keys[name].add(key)
                continue
        elif kind in ("weights", "best") and tensor.shape == shapes.get(name):
            continue
        yield f"{place} ({tensor.stored_as} {list(tensor.shape)}) has no place in this run"
    is_adam = isinstance(train_state.optimizer, torch.optim.Adam)
    for name, found in keys.items():
        numbers = plain.get(name, {})
        is_partial = is_adam and (found or numbers) and not found >= _OF_ADAM
        if is_partial or any(numbers.get(key) is not None for key in _ELEMENTWISE):
            yield f"the optimizer's state for {name} is incomplete"


def _is_state(key: str, tensor: Tensor, weight: tuple[int, ...]) -> bool:
    """Other optimizers' keys may have any shape."""
    if key == "step":
        return tensor.size == 1
    return key not in _ELEMENTWISE or tensor.shape == weight


def _refuse(path: Path, problems: list[str]) -> None:
    refuse_any(problems, f"{path} is damaged", "Start again with --force and no --resume.")
