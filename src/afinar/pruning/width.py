"""Narrowing MLPs: removing hidden neurons, the same number from every layer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from afinar.checkpoint import Array, Checkpoint, SideFiles, Tensor
from afinar.checkpoint.layers import is_conv1d, layers_of, main_stack
from afinar.checkpoint.scheduler import once
from afinar.checkpoint.side_files import text_config, with_setting
from afinar.checkpoint.views import gather
from afinar.errors import InputError, refuse_any

_LAYOUTS = (
    (("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
    (("mlp.gate_up_proj",), "mlp.down_proj"),
    (("mlp.up_proj",), "mlp.down_proj"),
    (("mlp.c_fc",), "mlp.c_proj"),
    (("mlp.dense_h_to_4h",), "mlp.dense_4h_to_h"),
    (("mlp.fc_in",), "mlp.fc_out"),
    (("mlp.fc1",), "mlp.fc2"),
    (("fc1",), "fc2"),
    (("intermediate.dense",), "output.dense"),
    (("ffn.lin1",), "ffn.lin2"),
)
"""Within a layer: the modules that make the neurons, and the one that reads them."""

_WIDTH_KEYS = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim")
_UNSTATED = dict.fromkeys(("gpt2", "gptj", "gpt_bigcode"), "n_inner")
"""The key of models whose config may leave the width to follow from the hidden size."""


@dataclass(frozen=True)
class Mlp:
    width: int
    reader: str
    """The weight that takes the neurons as its inputs."""
    along_rows: Mapping[str, bool]
    """Each tensor with a slice for every neuron, and whether the slices are rows or columns.
    A fused gate and up projection has two slices for each, a `width` apart."""


def find_mlps(model: Checkpoint, width: int) -> list[Mlp]:
    """One for each layer. Refuses a model whose MLPs cannot be narrowed to `width`."""
    stack, depth = main_stack(model)
    layers = enumerate(layers_of(model, stack, depth))
    mlps = [_mlp(model, f"{stack}{index}.", parts) for index, parts in layers]
    if len(widths := {mlp.width for mlp in mlps}) > 1:
        raise InputError(f"The MLPs of {model.name} differ in width: {sorted(widths)}.")
    if width >= mlps[0].width:
        raise InputError(f"The MLPs of {model.name} are {mlps[0].width} wide. Choose fewer.")
    return mlps


def _mlp(model: Checkpoint, layer: str, parts: Iterable[str]) -> Mlp:
    fitting = (
        (makers, reader)
        for makers, reader in _LAYOUTS
        if all(f"{layer}{module}.weight" in model for module in (*makers, reader))
    )
    if not (layout := next(fitting, None)):
        raise InputError(f"{layer[:-1]} of {model.name} has no dense MLP that afinar knows.")
    makers, reader = layout[0], f"{layer}{layout[1]}.weight"
    is_across = is_conv1d(reader, model.config)
    along_rows = {reader: is_across}
    along_rows |= {f"{layer}{maker}.weight": not is_across for maker in makers}
    along_rows |= {bias: False for maker in makers if (bias := f"{layer}{maker}.bias") in model}
    width = model[reader].shape[0 if is_across else 1]
    known = {*along_rows, f"{layer}{layout[1]}.bias"}
    inside = (layer + part[1:] for part in parts if part.startswith(".mlp."))
    refuse_any(
        [name for name in inside if name not in known and width in model[name].shape],
        f"The MLPs of {model.name} have parts that afinar cannot narrow",
    )
    return Mlp(width, reader, along_rows)


def narrower(model: Checkpoint, width: int) -> Checkpoint:
    """Narrow the MLPs with no data to go by."""
    choices = [(mlp, _by_weights(model, mlp, width)) for mlp in find_mlps(model, width)]
    return narrowed(model, choices, width)


def _by_weights(model: Checkpoint, mlp: Mlp, width: int) -> Callable[[], Array]:
    """The neurons for which the product of their largest weights, in and out, is greatest.

    On SmolLM2, going by the weights' norms does far worse than chance.
    """

    def peaks(name: str) -> Array:
        tensor, axis = model[name], int(mlp.along_rows[name])
        found = tensor.map_tiles(lambda rows: np.abs(tensor.values(rows)).max(axis))
        return np.reshape(np.concatenate(found) if axis else np.max(found, 0), (-1, mlp.width))

    @once
    def neurons() -> Array:
        weights = [peaks(name) for name in mlp.along_rows if name.endswith(".weight")]
        return np.sort(np.argsort(-np.concatenate(weights).prod(0), stable=True)[:width])

    return neurons


def narrowed(
    model: Checkpoint, choices: list[tuple[Mlp, Callable[[], Array]]], width: int
) -> Checkpoint:
    """Each choice gives its MLP's `width` remaining neurons, and is not called until a read."""
    tensors = dict(model)
    for mlp, neurons in choices:
        for name, along_rows in mlp.along_rows.items():
            tensors[name] = _sliced(model[name], along_rows, neurons, mlp.width, width)
    files = _config(model, choices[0][0].width, width)
    return replace(model, tensors=tensors, files=files, container=None)


def _sliced(
    tensor: Tensor, along_rows: bool, neurons: Callable[[], Array], old: int, new: int
) -> Tensor:
    starts = np.arange(0, tensor.shape[0 if along_rows else -1], old)
    places = once(lambda: np.add.outer(starts, neurons()).ravel())
    length = len(starts) * new

    def read(rows: slice) -> Array:
        return gather(tensor, places()[rows]) if along_rows else tensor.read(rows).take(places(), 1)

    shape = (length, tensor.width) if along_rows else (*tensor.shape[:-1], length)
    return Tensor(shape, tensor.dtype, read, tensor.label)


def _config(model: Checkpoint, old: int, new: int) -> SideFiles:
    config, files = text_config(model.config), model.files
    keys = [key for key in _WIDTH_KEYS if config.get(key) == old]
    if unstated := _UNSTATED.get(config.get("model_type", "")):
        keys.append(unstated)
    if config and not keys:
        raise InputError(f"The config of {model.name} has no setting for its MLPs' width of {old}.")
    for key in keys:
        files = with_setting(files, key, new)
    return files
