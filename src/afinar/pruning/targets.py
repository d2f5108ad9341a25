"""Which weights get zeros, and how many."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from afinar.checkpoint import Checkpoint
from afinar.checkpoint.dtypes import is_float
from afinar.checkpoint.experts import stacked_tensors
from afinar.checkpoint.layers import is_conv1d, is_table_or_head
from afinar.checkpoint.names import split_layer
from afinar.errors import InputError, refuse_any
from afinar.formats import keras
from afinar.wording import counted


@dataclass(frozen=True)
class Pattern:
    """N:M sparsity: of each `group` neighbouring inputs to one output, `kept` keep their weight."""

    kept: int
    group: int

    @property
    def sparsity(self) -> float:
        return 1 - self.kept / self.group

    def __str__(self) -> str:
        return f"{self.kept}:{self.group}"


Amount = float | Pattern
"""The share of weights that become zero, wherever they lie; or a pattern."""


def choose_targets(
    model: Checkpoint, amount: Amount, include: Sequence[str], exclude: Sequence[str]
) -> list[str]:
    """The matrices of the model's layers, with exceptions as regular expressions."""
    floats = [name for name, tensor in model.items() if is_float(tensor.dtype) and tensor.size]
    usual = {name for name in floats if _is_usual(name, model)}
    spared = [name for name in floats if name not in usual]
    chosen = {*usual, *_matching(include, spared, "that is spared")}
    chosen -= _matching(exclude, [name for name in floats if name in chosen], "that is pruned")
    if not chosen:
        raise InputError(f"Nothing in {model.name} is left to prune. --include adds tensors.")
    names = [name for name in model if name in chosen]
    if isinstance(amount, Pattern):
        _check_pattern(model, names, amount)
    return names


def _is_usual(name: str, model: Checkpoint) -> bool:
    if len(model[name].shape) < 2 or is_table_or_head(name):
        return False
    if not model.config:
        return not name.endswith("bias")
    # Heads lie outside the numbered layers, and fused experts are not called weights.
    return bool(split_layer(name)) and name.endswith((".weight", "_proj"))


def _matching(patterns: Sequence[str], names: Sequence[str], which: str) -> set[str]:
    found = {pattern: [name for name in names if re.search(pattern, name)] for pattern in patterns}
    refuse_any(
        [pattern for pattern in patterns if not found[pattern]],
        f"These match no tensor {which}",
        f"Those have names such as {names[0]} and {names[-1]}." if names else "",
    )
    return {name for matched in found.values() for name in matched}


def inputs_run_down(name: str, model: Checkpoint) -> bool:
    """Whether a matrix is [inputs, outputs], as GPT-2's and Keras's are."""
    is_keras = model.container is not None and model.container.framework == keras.FRAMEWORK
    return is_keras or is_conv1d(name, model.config)


def _check_pattern(model: Checkpoint, names: Sequence[str], pattern: Pattern) -> None:
    problems, stacks = [], stacked_tensors(model)
    for name in names:
        shape = stacks[name].shape[1:] if name in stacks else model[name].shape
        if len(shape) != 2:
            problems.append(f"{name} is {list(shape)}, and not a matrix")
        elif (inputs := shape[0 if inputs_run_down(name, model) else 1]) % pattern.group:
            problems.append(
                f"{name} has {counted(inputs, 'input')}, not a multiple of {pattern.group}"
            )
    refuse_any(problems, f"These cannot take the pattern {pattern}", "Spare them with --exclude.")
